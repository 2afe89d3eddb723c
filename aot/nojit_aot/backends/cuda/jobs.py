"""The jobs of a CUDA target, as a worker process runs them. Each spec has one bucket."""

import operator
import pkgutil
from typing import Any

import triton

from nojit.format.schema import encode
from nojit_aot.authoring.targets import CUDA_ARCHS, Target
from nojit_aot.backends import Product
from nojit_aot.backends.cuda import compile as compiler
from nojit_aot.backends.cuda import trace as tracer
from nojit_aot.backends.cuda import triton_private
from nojit_aot.errors import TuningError
from nojit_aot.spec import OpSpec
from nojit_aot.spec.tunings import Stamp, short_hash

triton_private.start_without_torch()


def fingerprint(target: Target, lower_only: bool) -> Product:
    """Describe the toolchain that compiles for `target`."""
    return Product(triton_private.toolchain(CUDA_ARCHS[target.chip].capability))


def trace(spec: OpSpec) -> Product:
    """Trace `spec` to a draft of its launch plan."""
    return Product(encode(_facts(spec)))


def trial_trace(spec: OpSpec) -> Product:
    """Trace `spec` with its tuning, and also report all of its knobs and the tuning's stamp."""
    bucket, tuner, facts = _bucket(spec), spec.op.tuner, _facts(spec)
    offered = pkgutil.resolve_name(tuner.knobs)(spec.params, CUDA_ARCHS[spec.target.chip], bucket) if tuner else {}
    knobs = {str(name): tuple(map(operator.index, values)) for name, values in offered.items()} | facts["configs"]
    for name, value in spec.tuning(bucket).items():
        if value not in knobs.get(name, ()):
            raise TuningError(f"the op's knobs have changed, or the file has: no knob {name!r} takes {value}")
    program = triton.__version__, *facts["draft"].identity()
    stamp = Stamp(spec.keys_hash(), short_hash(sorted(knobs.items())), short_hash(program))
    return Product(encode(facts | {"knobs": knobs, "stamp": stamp}))


def compile(spec: OpSpec, key: str) -> Product:
    """Compile the kernel of `spec` that has this `key`."""
    compiled, cubin = compiler.compile_launch(spec, _bucket(spec), key)
    return Product(encode(compiled), cubin)


def _facts(spec: OpSpec) -> dict[str, Any]:
    spec.check_fits()
    traced = tracer.trace(spec, _bucket(spec))
    return {
        "draft": compiler.draft_plan(traced),
        # The knobs that choose autotune configs, with their values.
        "configs": traced.knobs,
        # These have an item for each launch.
        "launch_knobs": [launch.knob for launch in traced.launches],
        "unhinted": [launch.unhinted for launch in traced.launches],
    }


def _bucket(spec: OpSpec) -> dict[str, int]:
    return next(spec.variants()).bucket
