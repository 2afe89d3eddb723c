"""Compile the kernels of a traced plan, with no GPU."""

import re
from collections.abc import Mapping
from typing import Any

from nojit.format.blobs import describe
from nojit.format.plan import Kernel
from nojit_aot.authoring.targets import CUDA_ARCHS, Target
from nojit_aot.backends.cuda.plan import HIDDEN_ARGUMENTS, CompiledKernel, Draft, DraftLaunch
from nojit_aot.backends.cuda.resources import registers_and_spills
from nojit_aot.backends.cuda.trace import TracedLaunch, trace
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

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
    facts = compiled.metadata
    _check_supported(facts, spec.target)
    _check_parameters(launch, compiled.asm["ptx"])
    cubin = compiled.asm["cubin"]
    resources = facts.num_warps * 32, facts.shared, facts.launch_pdl, facts.global_scratch_size
    return CompiledKernel(Kernel(describe(cubin), facts.name, *resources, *registers_and_spills(cubin)), cubin)


def entry_parameter_bits(ptx: str) -> list[int]:
    """The width of each parameter of the kernel's entry."""
    entry = ptx.partition(".entry ")[2].partition(")")[0]
    return [max(int(bits), 8) for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]


def _check_supported(facts: Any, target: Target) -> None:
    if facts.shared > (limit := CUDA_ARCHS[target.chip].shared_bytes):
        raise BuildError(f"{facts.name} needs {facts.shared} bytes of shared memory, and {target} has {limit}")
    unsupported = {
        "thread block clusters": facts.num_ctas > 1,
        "a cooperative grid": facts.launch_cooperative_grid,
        "profiling scratch": facts.profile_scratch_size,
    }
    for feature, used in unsupported.items():
        if used:
            raise BuildError(f"{facts.name} uses {feature}, which a launch plan cannot express")


def _check_parameters(launch: TracedLaunch, ptx: str) -> None:
    planned = [_BITS[argument.type] for argument in (*launch.arguments, *HIDDEN_ARGUMENTS)]
    if (found := entry_parameter_bits(ptx)) != planned:
        raise BuildError(f"the plan passes parameters of {planned} bits, but this Triton's cubin takes {found}")
