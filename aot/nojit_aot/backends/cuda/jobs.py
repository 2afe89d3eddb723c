"""The jobs of a CUDA target, as a worker process runs them. Each spec has one bucket."""

import operator
import pkgutil

import triton

from nojit.format.schema import encode
from nojit_aot.authoring.targets import CUDA_ARCHS, Target
from nojit_aot.backends import Product
from nojit_aot.backends.cuda import compile as compiler
from nojit_aot.backends.cuda import triton_private
from nojit_aot.errors import TuningError
from nojit_aot.spec import OpSpec
from nojit_aot.spec.tunings import Stamp, short_hash

triton_private.start_without_torch()


def fingerprint(target: Target, lower_only: bool) -> Product:
    return Product(triton_private.toolchain(CUDA_ARCHS[target.chip].capability))


def trace(spec: OpSpec) -> Product:
    spec.check_fits()
    return Product({"draft": encode(compiler.draft_plan(spec, _bucket(spec)))})


def trial_trace(spec: OpSpec) -> Product:
    """Trace with the spec's tuning, and also report the op's knobs and the tuning's stamp."""
    if spec.op.tuner is None:
        raise TuningError("the op has no tuner")
    bucket = _bucket(spec)
    offered = pkgutil.resolve_name(spec.op.tuner.knobs)(spec.params, CUDA_ARCHS[spec.target.chip], bucket)
    knobs = {str(name): tuple(map(operator.index, values)) for name, values in offered.items()}
    for name, value in spec.tuning(bucket).items():
        if value not in knobs.get(name, ()):
            raise TuningError(f"the op's knobs have changed, or the file has: no knob {name!r} takes {value}")
    spec.check_fits()
    draft = compiler.draft_plan(spec, bucket)
    stamp = Stamp(spec.keys_hash(), short_hash(sorted(knobs.items())), short_hash((triton.__version__, draft)))
    return Product(encode({"draft": draft, "knobs": knobs, "stamp": stamp}))


def compile(spec: OpSpec, key: str) -> Product:
    compiled = compiler.compile_launch(spec, _bucket(spec), key)
    return Product(encode(compiled.kernel), compiled.cubin)


def _bucket(spec: OpSpec) -> dict[str, int]:
    return next(spec.variants()).bucket
