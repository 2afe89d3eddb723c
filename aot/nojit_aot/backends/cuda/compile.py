"""Compile the kernels of a trace, with no GPU."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from triton.compiler.errors import CompilationError

from nojit.format.blobs import describe
from nojit.format.plan import Argument, Kernel
from nojit_aot.authoring.targets import CUDA_ARCHS
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.plan import HIDDEN_ARGUMENTS, CompiledKernel, Draft, DraftLaunch
from nojit_aot.backends.cuda.resources import registers_and_spills
from nojit_aot.backends.cuda.trace import Trace, TracedLaunch, trace
from nojit_aot.errors import BuildError
from nojit_aot.spec import OpSpec

_TENSOR_MEMORY_COLUMNS = 512
# PTX declares a tensor map as an array of bytes.
_BITS = {"ptr": 64, "tensor_map": 8, "u1": 8, "i32": 32, "u32": 32, "i64": 64, "u64": 64, "fp32": 32, "fp64": 64}


def draft_plan(traced: Trace) -> Draft:
    """Return the launch plan of `traced`, with a key in place of each kernel."""
    return Draft(tuple(map(_draft_launch, traced.launches)), traced.scratch_bytes, traced.checks)


def compile_launch(spec: OpSpec, bucket: Mapping[str, int], key: str) -> tuple[CompiledKernel, bytes]:
    """Compile the kernel of `spec` at `bucket` that has this `key`, and return its description and its cubin.

    A Triton kernel cannot be pickled, so the op is traced again.
    """
    launch = next((launch for launch in trace(spec, bucket).launches if _key(launch) == key), None)
    if launch is None:
        raise BuildError("the op traced to another program this time: the worker has other code or data, or it changed")
    compiled = launch.kernel.compile()
    kernel, tensor_maps = describe_kernel(compiled, spec.target.chip), tuple(triton_private.tensor_maps(compiled))
    _check_parameters(_draft_launch(launch).parameters(bool(tensor_maps)), compiled.asm["ptx"])
    return CompiledKernel(kernel, tensor_maps), compiled.asm["cubin"]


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
    """Return the width of each parameter of the kernel in `ptx`."""
    entry = ptx.partition(".entry ")[2].partition(")")[0]
    return [max(int(bits), 8) for bits in re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)", entry)]


def _draft_launch(launch: TracedLaunch) -> DraftLaunch:
    return DraftLaunch(_key(launch), launch.grid, launch.arguments, launch.descriptors)


def _key(launch: TracedLaunch) -> str:
    try:
        return launch.kernel.key
    except CompilationError:
        if launch.knob is None:
            raise
        # An autotune config may fail a `static_assert`. Its compile then fails too, and the build takes the next.
        return f"{launch.kernel.source.hash()} {launch.kernel.options.hash()}"


def _check_parameters(arguments: Sequence[Argument], ptx: str) -> None:
    planned = [_BITS[argument.type] for argument in (*arguments, *HIDDEN_ARGUMENTS)]
    if (found := entry_parameter_bits(ptx)) != planned:
        raise BuildError(f"the launch plan passes parameters of {planned} bits, but this Triton's cubin takes {found}")
