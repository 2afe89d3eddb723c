"""Mosaic's IR, through JAX's private bindings. Both the project's JAX and the old one import this."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lib import tpu
from jaxlib.mlir import ir, passmanager

DESERIALIZE = "mosaic-serde{serialize=false}"


def transform(source: str | bytes, passes: Sequence[str]) -> Any:
    """Run `passes` on `source` and return the module. Raises `ir.MLIRError` if a pass refuses it."""
    context = mlir.make_ir_context()
    tpu.register_dialect(context)
    context.allow_unregistered_dialects = True
    module = ir.Module.parse(source, context)
    passmanager.PassManager.parse(f"builtin.module({','.join(passes)})", context).run(module.operation)
    return module


def children(parent: Any) -> Iterator[Any]:
    """Yield the operations directly inside `parent`, which is an operation or a region."""
    regions = [parent] if isinstance(parent, ir.Region) else parent.regions
    return (child.operation for region in regions for block in region for child in block)


def operations(root: Any) -> Iterator[Any]:
    """Yield all operations inside `root`, in pre-order."""
    for child in children(root):
        yield child
        yield from operations(child)


def producer(value: Any) -> Any:
    """Return the operation that defines `value`, or None for an argument."""
    return getattr(value.owner, "operation", None)


def constant(value: Any) -> int | None:
    source = producer(value)
    return source.attributes["value"].value if source is not None and source.name == "arith.constant" else None
