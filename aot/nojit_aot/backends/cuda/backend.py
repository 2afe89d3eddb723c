"""The CUDA back end: a bucket becomes a launch plan and its cubins."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nojit import IncompatibleBundleError
from nojit.cuda import driver
from nojit.format.index import TargetEntry, Variant
from nojit.format.schema import decode
from nojit_aot.backends import Artifact, Backend, Compilation, Product, Results, Runner, as_tuple
from nojit_aot.backends.cuda.plan import CompiledKernel, Draft
from nojit_aot.spec import OpSpec

# The GPU memory needed to check an example, as a multiple of its largest array.
_EXAMPLE_COPIES = 8


def _draft(traced: Product) -> Draft:
    """Decode a trace's draft. Most buckets of an op have the same one, and decoding is most of an unchanged build."""
    return _decode_draft(json.dumps(traced.facts["draft"]))


@functools.lru_cache(maxsize=1024)
def _decode_draft(text: str) -> Draft:
    return decode(Draft, json.loads(text))


class _Cuda:
    static_shapes = False
    pads = False
    tunable = True
    compilers: tuple[str, ...] = ("triton",)
    compiler_variables: tuple[str, ...] = (
        *("TRITON_", "PTXAS_", "LLVM_EXTRACT_", "LLVM_PASS_", "USE_IR_LOC", "ALLOW_LHS_"),
        *("DISABLE_LLVM_", "DISABLE_MMA_", "DISABLE_PTXAS_"),
    )

    def machine_facts(self, platform: str) -> dict[str, str]:
        return {}

    def check_shards(self, spec: OpSpec) -> None:
        raise ValueError(f"{spec.target} runs an op on one device; move this key to an `on.tpu` or `on.cpu` table")

    def compilations(self, spec: OpSpec, traced: Product, lower_only: bool) -> list[Compilation]:
        return [Compilation((spec, launch.key), launch.key, imports_op=True) for launch in _draft(traced).launches]

    def link(self, traced: Product, compiled: Sequence[Product]) -> Artifact:
        kernels = [decode(CompiledKernel, product.facts) for product in compiled]
        return Artifact(plan=_draft(traced).finish(kernels))

    def requirements(self, entry: TargetEntry) -> set[str]:
        return set()

    def require_jit(self) -> None:
        """Triton's JIT runs on torch tensors, whichever framework the server uses."""
        import torch
        import triton  # noqa: F401

        if not torch.cuda.is_available():
            raise IncompatibleBundleError(f"the JIT needs a torch that sees the GPU, found {torch.__version__}")

    def runner(self, call: Callable[..., Any]) -> Runner:
        from nojit.tensors import to_numpy, to_torch

        def run(arguments: Mapping[str, Any]) -> Results:
            tensors = {name: to_torch(value, "cuda") for name, value in arguments.items()}
            return tuple(map(to_numpy, as_tuple(call(**tensors))))

        return run

    def jit_runner(self, spec: OpSpec, variant: Variant) -> Runner:
        from nojit_aot.backends.cuda.jit import current_gpu, jit_as_built

        return self.runner(jit_as_built(spec, current_gpu(spec, variant.bucket)))

    def hardware_error(self, spec: OpSpec, variant: Variant) -> float:
        return 0.0

    def padding_leaks(
        self, spec: OpSpec, variant: Variant, artifact: Runner, points: Sequence[Mapping[str, int]], seed: int
    ) -> Iterator[str]:
        return iter(())

    def most_processes(self, platform: str, example_bytes: int) -> int:
        gpu = driver.device(0)
        return 1 if gpu.is_exclusive() else gpu.free_bytes() // (_EXAMPLE_COPIES * example_bytes)


BACKEND: Backend = _Cuda()
