"""The jobs of a recording, as a worker process runs them."""

import ast
import functools
import itertools
import json
from typing import Any

from nojit.cuda.cubin import machine_code_digest
from nojit.format.recorded import (
    EQUAL_TO_1,
    MULTIPLE_OF_16,
    Definition,
    Specialization,
    Toolchain,
    is_constant,
    without_hint,
)
from nojit.format.schema import decode, encode, suggest
from nojit.triton.triton_private import toolchain
from nojit_aot.backends import Product
from nojit_aot.backends.cuda import triton_private
from nojit_aot.backends.cuda.compile import describe_kernel, entry_parameter_bits
from nojit_aot.backends.cuda.rebuild import Rebuilt
from nojit_aot.errors import BuildError, ManifestError

triton_private.start_without_torch()


def check_toolchain(recorded: Toolchain) -> Product:
    if mismatch := recorded.mismatch(toolchain(recorded.arch)):
        raise ManifestError(f"its kernels were {mismatch}")
    return Product()


def compile(definitions: str, specialization: Specialization, arch: str, required: bool) -> Product:
    """Compile one variant. `definitions` are JSON. If it fails and is not `required`, the product is empty."""
    try:
        specialized = _specialize(definitions, specialization, arch)
        with triton_private.names_read() as read:
            compiled = specialized.compile_as_the_jit()
        kernel = describe_kernel(compiled, arch)
    except Exception:  # a kernel may need a hint, such as a stride that is 1
        if required:
            raise
        return Product()
    function = specialized.source.fn
    assigned = {
        it.id for it in ast.walk(function.parse()) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)
    }
    declared = {parameter.name for parameter in function.params if parameter.is_constexpr}
    facts = {
        "kernel": kernel,
        "parameters": len(entry_parameter_bits(compiled.asm["ptx"])),
        "unread": sorted(declared & specialization.arguments.keys() - read - assigned),
        "tensor_maps": triton_private.tensor_maps(compiled),
    }
    return Product(encode(facts), compiled.asm["cubin"])


def jit_code(definitions: str, specialization: Specialization, arch: str) -> str:
    """Compile a variant with the JIT's own settings, line information included, and hash its machine code."""
    return machine_code_digest(_specialize(definitions, specialization, arch).compile(line_info=True).asm["cubin"])


@functools.lru_cache(maxsize=64)
def _rebuilt(definitions: str) -> Rebuilt:
    return Rebuilt(decode(dict[str, Definition], json.loads(definitions)))


def _specialize(definitions: str, specialization: Specialization, arch: str) -> triton_private.Specialized:
    rebuilt = _rebuilt(definitions)
    texts, kernel = dict(specialization.arguments), rebuilt.kernel
    arguments = {name: _argument(name, texts, rebuilt) for name in kernel.arg_names}
    for name in texts:
        raise BuildError(f"the kernel has no argument {name!r}; {suggest(name, kernel.arg_names)}")
    options = {name: rebuilt.evaluate(text[1:]) for name, text in specialization.options.items()}
    return triton_private.specialize_as(kernel, arguments, options, int(arch.removeprefix("sm")))


def _argument(path: str, texts: dict[str, str], rebuilt: Rebuilt) -> tuple[Any, Any, Any]:
    """Take an argument out of `texts`. Return its value if it is constant, and the JIT's type and hint for it."""
    text = texts.pop(path, "=None")  # the kernel does not read a constexpr that is left out
    if is_constant(text) or text == f"i32{EQUAL_TO_1}":
        value = rebuilt.evaluate(text.partition("=")[2])
        return value, "constexpr", value
    if text.startswith("tuple"):
        paths = itertools.takewhile(texts.__contains__, (f"{path}.{position}" for position in itertools.count()))
        items = [_argument(each, texts, rebuilt) for each in paths]
        make = tuple if text == "tuple" else rebuilt.evaluate(text.partition("=")[2])._make
        values, types, hints = (make(item[part] for item in items) for part in range(3))
        return values, types, hints
    return None, without_hint(text), "D" if text.endswith(MULTIPLE_OF_16) else None
