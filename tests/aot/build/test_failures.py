"""A kernel that fails says why, and costs no finished work."""

import signal
from pathlib import Path

import pytest

from nojit.format.index import Index
from nojit_aot.errors import BuildError, ManifestError


@pytest.mark.parametrize(
    ("target", "fault", "message"),
    [
        ("cuda:sm90", "crash", r"the worker process crashed \(Killed.*\)\nLLVM ERROR: out of registers"),
        ("cuda:sm90", "raise", r"the host function cannot be traced: ArithmeticError: no such schedule\n.*gpu.py:\d+"),
        ("cpu", "raise", r"ArithmeticError: no such schedule\n  in strike at .*faults.py:\d+"),
    ],
)
def test_a_failure_names_the_op_and_bucket_and_leaves_the_old_bundle(built, target, fault, message):
    built.declare(target, rows=(16, 64), scale=f'fault = "{fault}"')
    with pytest.raises(BuildError, match=rf"toy/scale for {target} \(rows=64\): {message}"):
        built.build()
    assert Index(built.out).digest == built.first.digest
    again = built.declare(target, rows=(16,), scale=f'fault = "{fault}"').build()
    assert (again.traced, again.compiled) == (0, 0)


def test_a_front_end_error_quotes_the_kernel(built):
    built.edit("helpers.py", "x + 10", "x + no_such_name")
    with pytest.raises(BuildError, match=r"(?s)toy/scale for cuda:sm90 \(rows=16\).*x \+ no_such_name.*not defined"):
        built.build()


def test_what_compiled_before_a_back_end_error_is_kept(built):
    built.declare("cuda:sm90", rows=(16, 64), negate='fault = "ptxas"')
    with pytest.raises(BuildError, match=r"(?s)toy/negate for cuda:sm90 \(rows=64\).*no_such_instruction") as caught:
        built.build()
    assert len(str(caught.value)) < 6000
    again = built.declare("cuda:sm90", rows=(16,), negate='fault = "ptxas"').build()
    assert (again.traced, again.compiled, again.reused) == (0, 0, 1)


def test_a_bucket_that_does_not_fit_is_refused_before_anything_compiles(built):
    done = []
    with pytest.raises(ManifestError, match=r"ops.scale.buckets.rows in toy.toml: too many rows"):
        built.declare("cuda:sm90", rows=(128, 1 << 21)).build(progress=lambda label, *_: done.append(label))
    assert done == ["trace toy/scale for cuda:sm90 (rows=128)"]


def test_a_killed_build_keeps_its_work_and_leaves_no_worker(built):
    (built.package / "fuse").touch()
    built.declare("cuda:sm90", rows=(16, 64), scale='fault = "parent"')
    built.run("build", "toy.toml", "--out", "out", "--jobs", 1, status=-signal.SIGKILL)
    assert Index(built.out).digest == built.first.digest
    assert built.build().traced == 1
    (blown,) = built.package.glob("blown-*")
    assert not Path(f"/proc/{blown.name.removeprefix('blown-')}/exe").exists()
