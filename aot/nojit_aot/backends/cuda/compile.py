"""Compile the kernels of a traced plan, with no GPU."""

import re
from collections.abc import Mapping
from typing import Any

from nojit.format.blobs import describe
from nojit.format.plan import Kernel
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda.plan import HIDDEN_ARGUMENTS, CompiledKernel, Draft, DraftLaunch
from nojit_aot.backends.cuda.resources import registers_and_spills
from nojit_aot.backends.cuda.trace import TracedLaunch, trace
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

_TENSOR_MEMORY_COLUMNS = 512
_BITS = {"ptr": 64, "u1": 8, "i32": 32, "u32": 32, "i64": 64, "u64": 64, "fp32": 32, "fp64": 64}


def draft_plan(spec: OpSpec, bucket: Mapping[str, int]) -> Draft:
    traced = trace(spec, bucket)
    launches = (DraftLaunch(launch.kernel.key, launch.grid, launch.arguments) for launch in traced.launches)
    return Draft(tuple(launches), traced.scratch_bytes)


def compile_launch(spec: OpSpec, bucket: Mapping[str, int], key: str) -> CompiledKernel:
    """Compile the bucket's kernel that has this key. A Triton kernel cannot be pickled, so the op is traced again."""
    launch = next((launch for launch in trace(spec, bucket).launches if launch.kernel.key == key), None)
    if launch is None:
        raise BuildError("the op traced to another program this time: the worker has other code or data, or it changed")
    compiled = launch.kernel.compile()
    kernel = describe_kernel(compiled, spec.target.chip)
    if kernel.cluster_size > 1 or kernel.cooperative:
        raise BuildError(f"{kernel.name} uses clusters or a cooperative grid, which a launch plan cannot express")
    _check_parameters(launch, compiled.asm["ptx"])
    return CompiledKernel(kernel, compiled.asm["cubin"])


def describe_kernel(compiled: Any, arch: str) -> Kernel:
    """Describe what Triton compiled for `arch`, such as "sm90", with the checks that Triton makes when it loads."""
    facts, cubin = compiled.metadata, compiled.asm["cubin"]
    if facts.shared > (limit := CUDA_ARCHS[arch].shared_bytes):
        raise BuildError(f"{facts.name} needs {facts.shared} bytes of shared memory, and cuda:{arch} has {limit}")
    if (columns := facts.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise BuildError(
            f"{facts.name} needs {columns} columns of tensor memory, and a GPU has {_TENSOR_MEMORY_COLUMNS}"
        )
    if facts.profile_scratch_size:
        raise BuildError(f"{facts.name} is instrumented for a profiler or a sanitizer, which a bundle cannot serve")
    resources = facts.num_warps * 32, facts.shared, bool(facts.launch_pdl), facts.global_scratch_size
    launch = facts.global_scratch_align, facts.num_ctas, bool(facts.launch_cooperative_grid)
    return Kernel(describe(cubin), facts.name, *resources, *registers_and_spills(cubin), *launch)


def entry_parameter_bits(ptx: str) -> list[int]:
    """The width of each parameter of the kernel's entry."""
    entry = ptx.partition(".entry ")[2].partition(")")[0]
    return [max(int(bits), 8) for bits in re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)", entry)]


def _check_parameters(launch: TracedLaunch, ptx: str) -> None:
    planned = [_BITS[argument.type] for argument in (*launch.arguments, *HIDDEN_ARGUMENTS)]
    if (found := entry_parameter_bits(ptx)) != planned:
        raise BuildError(f"the plan passes parameters of {planned} bits, but this Triton's cubin takes {found}")
