"""The XLA back end, for `tpu` and `cpu`: a bucket becomes an exported module and its executable."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from packaging.version import Version

from nojit.errors import IncompatibleBundleError
from nojit.format.blobs import describe
from nojit.format.index import TargetEntry, Variant
from nojit.xla import host
from nojit_aot.backends import Artifact, Backend, Compilation, Product, Runner, as_tuple
from nojit_aot.backends.xla.shards import check_shards
from nojit_aot.files import digest_of
from nojit_aot.spec import OpSpec


class _Xla:
    static_shapes = True
    pads = True
    tunable = False
    compilers: tuple[str, ...] = ("jax", "jaxlib")
    compiler_variables: tuple[str, ...] = ("JAX_", "XLA_FLAGS", "LIBTPU_INIT_ARGS")

    def machine_facts(self, platform: str) -> dict[str, str]:
        if platform == "tpu":
            return {"libtpu": host.libtpu_version() or "absent"}
        return {"machine": host.machine(), "cpu_features": digest_of(sorted(host.cpu_features()))[:16]}

    def check_shards(self, spec: OpSpec) -> None:
        check_shards(spec)

    def compilations(self, spec: OpSpec, traced: Product, lower_only: bool) -> list[Compilation]:
        if lower_only and spec.target.platform == "tpu":
            return []
        export, signature = traced.content, spec.signature
        return [Compilation((export, signature, spec.target), (describe(export), signature), imports_op=False)]

    def link(self, traced: Product, compiled: Sequence[Product]) -> Artifact:
        return Artifact(export=describe(traced.content), executable=describe(compiled[0].content) if compiled else None)

    def requirements(self, entry: TargetEntry) -> set[str]:
        built = entry.fingerprint
        if entry.is_lowered_only():
            # JAX loads an export for six months, and has had a minor release about every three.
            major, minor, *_ = Version(built["jax"]).release
            return {f"jax>={built['jax']},<{major}.{minor + 2}"}
        pins = {f"jax=={built['jax']}", f"jaxlib=={built['jaxlib']}"}
        # A library from TPU_LIBRARY_PATH is known only by its hash, so pip cannot provide it.
        if built.get("libtpu", "")[:1].isdigit():
            pins.add(f"libtpu=={built['libtpu']}; sys_platform == 'linux'")
        return pins

    def require_jit(self) -> None:
        import jax.experimental.pallas  # it needs more than the loader does

        if jax.process_count() > 1:
            raise IncompatibleBundleError("verify runs in one process; verify a build for a slice of one host")

    def runner(self, call: Callable[..., Any]) -> Runner:
        return lambda arguments: tuple(map(np.asarray, as_tuple(call(**arguments))))

    def jit_runner(self, spec: OpSpec, variant: Variant) -> Runner:
        from nojit_aot.backends.xla.jit import Jit

        return Jit(spec, variant).run

    def hardware_error(self, spec: OpSpec, variant: Variant) -> float:
        if spec.target.platform != "tpu":
            return 0.0
        from nojit_aot.backends.xla.chip_error import chip_error
        from nojit_aot.backends.xla.trace import bucket_jaxpr

        return chip_error(spec.target.chip, bucket_jaxpr(spec, variant))

    def padding_leaks(
        self, spec: OpSpec, variant: Variant, artifact: Runner, points: Sequence[Mapping[str, int]], seed: int
    ) -> Iterator[str]:
        from nojit_aot.backends.xla.jit import Jit
        from nojit_aot.backends.xla.leaks import LeakCheck

        check = LeakCheck(Jit(spec, variant), np.random.default_rng(seed), artifact)
        padded = [sizes for sizes in points if sizes != variant.bucket | variant.static]
        padded.sort(key=lambda sizes: sum(sizes.values()))
        # A reference has already been run at every point. The smallest is enough for the check's other inputs.
        return filter(None, map(check.find, padded[:1] if spec.op.reference else padded))

    def most_processes(self, platform: str, example_bytes: int) -> int:
        return 1 if platform == "tpu" else sys.maxsize  # a TPU belongs to one process


BACKEND: Backend = _Xla()
