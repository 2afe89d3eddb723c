"""`nojit record` and `nojit run` around real processes, over the fake driver."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from nojit.format.index import Index
from nojit_aot.manifest import read_recording
from support.pages import ROOT

pytestmark = pytest.mark.xdist_group("record-command")

EXAMPLE = ROOT / "examples/triton_program.py"
# Only the program's processes get the fake GPU, and with it torch. It also shows that this module is not hidden.
SITECUSTOMIZE = """
import os
if "NOJIT_TRITON" in os.environ and "NO_FAKE" not in os.environ:
    from support.fake_triton import install_for_process
    install_for_process()
"""
# It prints how many cubins its one launch put on the GPU, and the modules that it imported.
FIRST_LAUNCH = """
import sys, torch, triton
from nojit.cuda import driver

@triton.jit
def kernel(out, count, scale, flag, unused):
    triton.language.store(out + count + triton.language.arange(0, 512), scale, flag)

before = set(sys.modules)
kernel[(1,)](torch.zeros(528).cuda(), 16, 0.5, True, None)
print("loaded", len(driver.library().modules), "and imported", sorted(sys.modules.keys() - before))
"""
FAMILY = """
import multiprocessing, os, signal, sys
from support import recorded_kernels as kernels
from support.fake_gpu import on_gpu

def child(case):
    getattr(kernels, case)(on_gpu, 256)

if __name__ == "__main__":
    kernels.scale(on_gpu, 256)
    kernels.scale(on_gpu, 256, block=128)
    for method, case in [("fork", "fill"), ("spawn", "with_gluon")]:
        process = multiprocessing.get_context(method).Process(target=child, args=[case])
        process.start()
        process.join()
        assert process.exitcode == 0
    if sys.argv[1:] == ["kill"]:
        os.killpg(0, signal.SIGKILL)
"""


class Shell:
    def __init__(self, folder, caches):
        self.folder = folder
        (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
        (folder / "family.py").write_text(FAMILY)
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
        self._environment |= {"TRITON_CACHE_DIR": str(caches / "triton"), "NOJIT_CACHE": str(caches / "nojit")}

    def start(self, *arguments, **variables):
        command = [sys.executable, "-m", "nojit_aot", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self._environment | variables, process_group=0, **pipes)

    def run(self, *arguments, status=0, **variables):
        process = self.start(*arguments, **variables)
        output, _ = process.communicate("")
        assert process.returncode == status, output
        return output


@pytest.fixture
def shell(tmp_path, tmp_path_factory):
    return Shell(tmp_path, tmp_path_factory.getbasetemp())


NO_COMPILERS = {"CC": "/bin/false", "TRITON_PTXAS_PATH": "/bin/false", "TRITON_CACHE_DIR": "/proc/nowhere"}
RECORD = "record", "--out", "shapes/p.toml", "--"


def test_the_three_commands_on_the_example(shell):
    output = shell.run(*RECORD, sys.executable, EXAMPLE, 1, 100, 4096)
    assert "launched: 0 from the bundle, 3 by the JIT\nshapes/p.toml has 1 kernels and 3 variants, of which 3" in output
    text = (file := shell.folder / "shapes/p.toml").read_text()
    assert [path for path in (ROOT, shell.folder, sys.prefix) if str(path) in text] == []
    assert "of which 0 are new" in shell.run(*RECORD, sys.executable, EXAMPLE, 4096, 100)
    assert (file.read_text(), list(file.parent.iterdir())) == (text, [file])

    assert "Built artifacts for cuda:sm90" in shell.run("build")
    served = "run", "--strict", "artifacts", "--", sys.executable, EXAMPLE
    assert "launched: 3 from the bundle, 0 by the JIT" in shell.run(*served, 7, 640, 20000, **NO_COMPILERS)
    assert "__main__:rms_norm_kernel" in shell.run("inspect", "artifacts", COLUMNS="200")
    assert "ok      __main__:rms_norm_kernel for cuda:sm90" in shell.run("verify", "artifacts")
    assert f"triton=={read_recording(file).toolchain.triton}" in shell.run("pack", "artifacts")


def test_a_first_launch_imports_next_to_nothing_and_preloads_if_asked(shell):
    (shell.folder / "first.py").write_text(FIRST_LAUNCH)
    shell.run(*RECORD, sys.executable, "first.py")
    shell.run("build")
    cubins = len(Index(shell.folder / "artifacts")["cuda:sm90"].kernels())
    assert cubins > 1
    for options, loaded in [((), 1), (("--preload",), cubins)]:
        output = shell.run("run", "--strict", *options, "artifacts", "--", sys.executable, "first.py", **NO_COMPILERS)
        assert f"loaded {loaded} and imported ['nojit.cuda.runtime']" in output


def test_every_process_is_recorded_even_if_all_are_killed_and_then_served(shell):
    shell.run(*RECORD, sys.executable, "family.py", "kill", status=-signal.SIGKILL)
    assert (shell.folder / "shapes/p.toml.journal").exists()
    shell.run("build")
    shell.run("run", "--strict", "artifacts", "--", sys.executable, "family.py", **NO_COMPILERS)

    output = shell.run(*RECORD, "true")
    assert "has 3 kernels and 4 variants" in output
    assert "support.recorded_kernels:scale_kernel: BLOCK = 128, 512" in output
    assert "compiled 0 artifacts" in shell.run("build")


def test_misses_are_logged_saved_and_merged(shell):
    shell.run(*RECORD, sys.executable, EXAMPLE, 100)
    shell.run("build", "--out", "before")
    family = "before", "--", sys.executable, "family.py"
    assert "NoBucketError" in shell.run("run", "--strict", *family, status=1)
    output = shell.run("run", "--save-misses", "misses.jsonl", *family)
    assert output.count("nojit: support.recorded_kernels:scale_kernel is not in the bundle: it was not recorded") == 1
    assert "nojit: 0 launches were served, 0 more by slow variants, and 2 missed." in output
    assert "of which 4 are new" in shell.run("record", "--out", "shapes/p.toml", "--merge", "misses.jsonl")
    shell.run("build", "--out", "after")
    assert "cuda:sm90: kernel support.recorded_kernels:fill_kernel added" in shell.run("diff", "before", "after")
    artifacts = json.loads(shell.run("inspect", "after", "--json"))["artifacts"]
    assert {each["arguments"].get("BLOCK") for each in artifacts if "scale" in each["op"]} == {"=128", "=512"}


def test_a_program_may_clear_its_environment_and_reload_triton(shell):
    script = "import importlib, os; os.environ.clear(); import triton; importlib.reload(triton)"
    assert "has 0 kernels" in shell.run(*RECORD, sys.executable, "-c", script, NO_FAKE="1")


def test_a_triton_that_is_too_old_stops_the_program_even_if_it_could_do_without(shell):
    (shell.folder / "triton.py").write_text("__version__ = '3.1.0'")
    script = "import contextlib\nwith contextlib.suppress(ImportError): import triton"
    output = shell.run(*RECORD, sys.executable, "-c", script, status=1, NO_FAKE="1")
    assert "cannot record or serve kernels with Triton 3.1.0" in output


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -USR1 $$", -signal.SIGUSR1)])
def test_record_ends_as_its_command_does(shell, script, status):
    assert "has 0 kernels" in shell.run(*RECORD, "sh", "-c", script, status=status)


def test_record_forwards_a_signal_once_and_its_own_death(shell):
    script = "import signal, sys; signal.signal(15, lambda *_: print('term', flush=True)); print(flush=True); input()"
    for number in (signal.SIGTERM, signal.SIGKILL):
        with shell.start(*RECORD, sys.executable, "-c", script, NO_FAKE="1") as process:
            process.stdout.readline()
            children = psutil.Process(process.pid).children()
            process.send_signal(number)
            if number == signal.SIGTERM:
                assert process.stdout.readline() == "term\n"
                assert "term" not in process.communicate("\n")[0]
                assert process.returncode == 0
            else:
                assert process.stdout.read() == ""
                assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in children)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("record", "--out", "p.toml"), 2, "expected a command after --, or --merge"),
        (("record", "--out", "p.toml", "--", "no-such-program"), 1, "no-such-program: No such file"),
        (("record", "--out", "ops.toml", "--", "true"), 1, "record into a file of its own"),
        (("record", "--out", "p.toml", "--merge", "ops.toml"), 1, "ops.toml: line 1: expected what `--save-misses`"),
        (("run", ROOT / "tests/project/released/0.1.0/bundle", "--", "true"), 1, "has no recorded kernels"),
    ],
)
def test_a_mistake_is_a_short_message_and_loses_nothing(shell, arguments, status, message):
    (shell.folder / "ops.toml").write_text('targets = ["cpu"]\n')
    assert message in shell.run(*arguments, status=status)
    assert (shell.folder / "ops.toml").read_text() == 'targets = ["cpu"]\n'
