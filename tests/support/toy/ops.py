from dataclasses import dataclass, replace
from typing import Annotated

from nojit_aot import Array, Count, Op, SchemaError, Signature, dtype_among


@dataclass(frozen=True)
class Params:
    dtype: Annotated[str, dtype_among("float32", "bfloat16")] = "float32"
    factor: int = 2
    slots: Count | tuple[Count, ...] | None = None
    # What goes wrong in the bucket of 64 rows.
    fault: str = ""


def signature(params):
    return Signature((Array("x", params.dtype, ("rows",)),), (Array("out", params.dtype, ("rows",)),))


def check(params, target, sizes):
    if sizes["rows"] > 1 << 20:
        raise SchemaError("buckets.rows", "too many rows for this chip")


def _op(**backends):
    names = {platform: f"{__package__}.{name}" for platform, name in backends.items()}
    return Op(params=Params, axes=("rows",), signature=signature, check=check, sources=(__package__,), **names)


SCALE = _op(cuda="gpu:scale", xla="host:scale")
NEGATE = _op(cuda="other:negate")
WRONG = replace(SCALE, reference=lambda params, *, x: x * (params.factor if len(x) <= 16 else -1))
