"""Run an op's Triton kernels under Triton's interpreter, in a process of their own."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np

from nojit_aot.authoring.targets import CUDA_ARCHS
from support.interpreter_extensions import extend_interpreter

# Few, since the interpreter runs programs one by one, but enough that long sequences are split.
MULTIPROCESSORS = 6


def interpret(spec, bucket, arguments):
    """The results for NumPy `arguments`. The spec's target must be cuda:sm80 or sm89: later ones need inline PTX."""
    return call(_run, spec, bucket, arguments)


def call(function, *args):
    """In the interpreter's process."""
    return _worker().submit(function, *args).result()


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _start():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    np.seterr(all="ignore")
    _mend_interpreter()
    extend_interpreter()


def _mend_interpreter():
    """It multiplies bfloat16 and float8 as integers, rounds them wrongly, and rounds twice in `fma`."""
    import triton.language as tl
    from triton.runtime import interpreter

    narrow = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}

    def numbers(handle):
        return handle.data.view(narrow.get(handle.dtype.scalar.name, handle.data.dtype))

    def cast(self, source, kind, rounding=None):
        storage = interpreter._get_np_dtype(kind)
        data = numbers(source).astype(narrow.get(kind.scalar.name, storage))
        return interpreter.TensorHandle(data.view(storage), kind.scalar)

    def dot(self, left, right, addend, *precision):
        product = numbers(left).astype(np.float32) @ numbers(right).astype(np.float32)
        return interpreter.TensorHandle(product + addend.data, addend.dtype.scalar)

    def fma(self, left, right, addend):
        exact = left.data.astype(np.float64) * right.data + addend.data
        return interpreter.TensorHandle(exact.astype(addend.data.dtype), addend.dtype.scalar)

    builder = interpreter.InterpreterBuilder
    builder.create_fma = fma
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.create_dot = dot
    builder.get_bf16 = lambda self, value: cast(self, self.get_fp32(value), tl.bfloat16)

    # It patches the whole language again at each call of a helper, which is most of its time.
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    patch_language = interpreter._patch_lang

    def patch_once(function):
        scope = patch_language(function)
        patch_language(tl.standard.cdiv.fn)
        tl.tensor.__index__ = lambda self: self.handle.data.item()  # NumPy 2.4 refuses int() of a vector of one
        interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
        return type(scope)()

    interpreter._patch_lang = patch_once


def _run(spec, bucket, arguments):
    from nojit.tensors import to_numpy, to_torch

    tensors = {name: to_torch(value, "cpu") for name, value in arguments.items()}
    return tuple(map(to_numpy, run_on_tensors(spec, bucket, tensors)))


def run_on_tensors(spec, bucket, tensors):
    """Only within `call`."""
    import torch

    from nojit_aot.backends.cuda.jit import TorchGpu, bind_jit

    class PoisonedGpu(TorchGpu):
        def empty(self, shape, dtype):
            array = super().empty(shape, dtype)
            array.view(-1).view(torch.uint8).fill_(0xFF)  # NaN, or -1
            return array

    gpu = PoisonedGpu(CUDA_ARCHS[spec.target.chip], bucket, MULTIPROCESSORS, torch.device("cpu"))
    return bind_jit(spec, gpu, tensors)()
