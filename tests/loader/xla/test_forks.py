"""XLA's threads do not survive a fork."""

import pytest

from support.xla_ops import run_script

SCRIPT = """
import os, signal, sys, nojit, numpy as np
def load():
    return nojit.load(sys.argv[1])
def call(bundle):
    print(np.asarray(bundle["toy/halve"](np.arange(4))).tolist(), flush=True)
{before}
if not (child := os.fork()):
    signal.alarm(20)
    try:
        {in_child}
    except nojit.DeviceError as error:
        print(str(error).partition(",")[0])
    sys.exit()
print("status", os.waitpid(child, 0)[1])
call({after})
"""
RESULT = "[0, 0, 1, 1]"


@pytest.mark.parametrize("in_child", ["call(bundle)", "bundle.preload()", "load()"])
def test_a_child_forked_after_load_gets_an_error_and_can_exit(toy_folder, in_child):
    script = SCRIPT.format(before="bundle = load(); call(bundle)", in_child=in_child, after="bundle")
    refusal = "this process was forked after nojit.load had started JAX"
    assert run_script(script, toy_folder).splitlines() == [RESULT, refusal, "status 0", RESULT]


def test_a_child_forked_before_load_serves(toy_folder):
    script = SCRIPT.format(before="import jax, nojit.xla.op", in_child="call(load())", after="load()")
    assert run_script(script, toy_folder).splitlines() == [RESULT, "status 0", RESULT]
