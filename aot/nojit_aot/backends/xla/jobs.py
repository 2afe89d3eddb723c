"""The jobs of an XLA target, as a worker runs them. Except in `check_padding`, each spec has one bucket."""

from nojit.format.signature import Signature
from nojit_aot.authoring.targets import Target
from nojit_aot.backends import Product
from nojit_aot.backends.xla import compile as compiler
from nojit_aot.backends.xla import padding_check
from nojit_aot.backends.xla.devices import devices_for
from nojit_aot.spec import OpSpec


def fingerprint(target: Target, lower_only: bool) -> Product:
    return Product(compiler.fingerprint(target, lower_only))


def trace(spec: OpSpec) -> Product:
    compiler.configure()
    spec.check_fits()
    return Product(content=compiler.export_variant(spec, next(spec.variants())))


def check_padding(spec: OpSpec) -> Product:
    compiler.configure()
    return Product(padding_check.check_padding(spec))


def compile(export: bytes, signature: Signature, target: Target) -> Product:
    compiler.configure()
    return Product(content=compiler.build_executable(export, signature, devices_for(target, signature)))
