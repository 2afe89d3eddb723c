"""`nojit verify` and its processes."""

import re
import signal
from pathlib import Path

import psutil
import pytest

from nojit_aot.backends import backend_of
from support.bundles import gpu_target
from support.fake_gpu import FakeDriver

# So that a machine with little memory also uses processes.
ROOMY = "from nojit_aot import verify; verify.HOST_COPIES = 1"


def strike_in_verify(project, fault):
    """A bundle whose source goes wrong only once it has been built."""
    project.declare("cpu", rows=(16, 64)).build()
    project.edit("faults.py", f'params.fault == "{fault}"', "True")
    return "verify", "out", "--jobs", 2


@pytest.mark.parametrize("jobs", [1, 3])
def test_each_bucket_is_reported_in_order_and_a_wrong_one_fails(project, command, jobs):
    project.declare("cpu", rows=(8, 16, 64), wrong="").build()
    _, *lines, last = command("verify", project.out, "--jobs", jobs, status=1).splitlines()
    assert [line.partition(":")[0] for line in lines] == [
        "FAILED  toy/wrong for cpu (rows=64)",
        "ok      toy/wrong for cpu (rows=16)",
        "ok      toy/wrong for cpu (rows=8)",
    ]
    assert "at {'rows': 17}, out against the reference" in lines[0]
    assert last == "Error: 1 of the checks failed"


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "toy/scale for cpu (rows=64): ArithmeticError: no such schedule"), ("crash", "pass fewer --jobs")],
)
def test_a_check_that_cannot_end_fails_the_command_and_hides_no_other(project, fault, message):
    output = project.run(*strike_in_verify(project, fault), before=ROOMY, status=1)
    assert message in output
    assert "ok      toy/scale for cpu (rows=16)" in output


def test_no_process_outlives_a_killed_command(project):
    arguments = strike_in_verify(project, "parent")
    (project.package / "fuse").touch()
    with project.start(*arguments, before=ROOMY) as process:
        assert process.wait() == -signal.SIGKILL
    (blown,) = project.package.glob("blown-*")
    orphans = [each for each in psutil.process_iter() if each.pid == int(blown.name.removeprefix("blown-"))]
    _, alive = psutil.wait_procs(orphans, timeout=30)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(("mode", "free_bytes", "count"), [(0, 3 << 23, 3), (0, 1 << 20, 0), (3, 80 << 30, 1)])
def test_the_gpu_limits_how_many_run_at_once(monkeypatch, mode, free_bytes, count):
    gpu = FakeDriver().install(monkeypatch)
    gpu.compute_mode, gpu.free_bytes = mode, free_bytes
    assert backend_of("cuda").most_processes("cuda", 1 << 20) == count


def test_the_jit_gets_a_cache_of_its_own_which_then_goes(project):
    project.declare("cpu").build()
    project.edit(
        "host.py",
        "    faults.strike",
        "    raise LookupError(__import__('os').environ['TRITON_CACHE_DIR'])\n    faults.strike",
    )
    output = project.run("verify", "out", status=1, TRITON_CACHE_DIR=str(project.root))
    assert not Path(re.search(r"LookupError: (\S+)", output)[1]).exists()


@pytest.mark.gpu
def test_an_edit_that_tritons_cache_would_miss_is_seen(project):
    project.declare(gpu_target()).build()
    project.run("verify", "out")
    project.edit("constants.py", "constexpr(1)", "constexpr(1000)")
    assert "is not the JIT's, bit for bit" in project.run("verify", "out", status=1)
