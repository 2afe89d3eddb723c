"""However a command ends, its workers and their subprocesses end with it, even in a job that holds the GIL."""

import os
import signal

import psutil
import pytest

from nojit_aot.workers.job import Job
from nojit_aot.workers.process import Process
from support.hangs import hang_in_64_rows, killed_while_hanging


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_build(project, signal_number):
    hang_in_64_rows(project.declare("tpu:v6e", rows=(64,)))
    command = project.start("build", "toy.toml", "--lower-only")
    assert killed_while_hanging(command, project.root, signal_number) == []


def test_verify(built):
    hang_in_64_rows(built)
    command = built.start("verify", "out", "--target", "cpu", "--jobs", 1)
    assert killed_while_hanging(command, built.root, signal.SIGTERM) == []


def test_tune(project):
    """The process that drives the GPU. The others are a build's."""
    script = """
from nojit_aot.tuning.comparison import Comparisons
Comparisons("bench:Bench", [], None).call("check")
"""
    (project.root / "bench.py").write_text(
        "from support.hangs import hang\n"
        "class Bench:\n"
        "    def set_steps(self, steps): pass\n"
        "    def check(self): hang('.')\n"
    )
    assert killed_while_hanging(project.start(before=script), project.root, signal.SIGTERM) == []


@pytest.mark.parametrize("job", [Job("ends", "os:getpid", ()), Job("crashes", "os:_exit", (1,))])
def test_a_closed_worker_leaves_no_process_and_no_open_file(job):
    before = psutil.Process().children(), psutil.Process().num_fds()
    process = Process(os.environ)
    process.run(job)
    process.close()
    assert set(psutil.Process().children()) <= set(before[0])
    assert psutil.Process().num_fds() <= before[1]
