"""The jobs of a build, and the keys under which their products are cached.

A bucket is first traced, which is cheap. Its trace is then compiled, which is slow, and is keyed on the traced program
alone. A trace may read anything, so it is cached only if the op declares its `sources`.
"""

import dataclasses
import functools
import os
import pkgutil
from dataclasses import dataclass
from typing import Any

from nojit.format.index import Variant
from nojit.runtime import PLATFORMS
from nojit_aot.authoring.targets import Target
from nojit_aot.backends import Product, backend_of
from nojit_aot.build.toolchain import ABSENT, Toolchain, differences, source_digests
from nojit_aot.errors import BuildError, needing_extra
from nojit_aot.files import digest_of
from nojit_aot.spec import OpSpec
from nojit_aot.workers.job import Job


@dataclass(frozen=True, kw_only=True)
class BuildJob(Job):
    """A job whose product has a cache key."""

    # Equal for jobs of one build that have the same product.
    key: str
    # Whether the key covers all that the product depends on. If not, the job runs on this machine, on every build.
    cacheable: bool
    # If it fails, the build goes on. The compiler's output is not shown.
    optional: bool = False


class Jobs:
    """Makes the jobs of one build."""

    def __init__(self, toolchain: Toolchain, lower_only: bool) -> None:
        self._toolchain, self._lower_only = toolchain, lower_only

    def fingerprint(self, target: Target) -> BuildJob:
        """Make the job that describes the compiler and hardware of `target`."""
        arguments = target, self._lower_only and target.platform == "tpu"
        return self.job(str(target), target, "jobs:fingerprint", arguments, arguments)

    def trace(self, spec: OpSpec, variant: Variant, step: str = "trace") -> BuildJob:
        """Make the job that traces `variant` of `spec`. `step` may also be "trial_trace"."""
        return self._op_job(spec.label(variant), spec.only(variant), step)

    def check_padding(self, spec: OpSpec) -> BuildJob:
        """Make the job that checks that padding does not change the op's results."""
        return self._op_job(f"{spec.name} for {spec.target}", spec, "check_padding")

    def _op_job(self, subject: str, spec: OpSpec, step: str) -> BuildJob:
        packages = spec.packages()
        sources = self._toolchain.sources(tuple(sorted({*packages, *spec.op.sources}))) if spec.op.sources else {}
        for name in (name for name, digest in sources.items() if digest == ABSENT):
            raise BuildError(f"{spec.name}: cannot find {name}; `sources` must name top-level packages or modules")
        # Every field of the spec counts, except those that only name things.
        fields = dataclasses.asdict(dataclasses.replace(spec, name="", origins={}))
        inputs = fields, spec.signature, spec.op_reference, spec.backend_name
        job = self.job(subject, spec.target, f"jobs:{step}", (spec,), inputs, packages, sources)
        return dataclasses.replace(job, cacheable=bool(sources))

    def compiles(self, spec: OpSpec, variant: Variant, traced: Product) -> list[BuildJob]:
        """Make the jobs that compile `variant` of `spec`, given the product of its trace."""
        label, target, packages = spec.label(variant), spec.target, spec.packages()
        return [
            self.job(label, target, "jobs:compile", arguments, program, packages if imports_op else ())
            for arguments, program, imports_op in backend_of(target.platform).compilations(
                spec.only(variant), traced, self._lower_only
            )
        ]

    def job(
        self,
        subject: str,
        target: Target,
        function: str,
        arguments: tuple[Any, ...],
        inputs: Any,
        packages: tuple[str, ...] = (),
        sources: dict[str, str] | None = None,
    ) -> BuildJob:
        """Make a job that calls `function(*arguments)` of the back end of `target`.

        Args:
            subject: what the job works on, for its label.
            inputs: the data that goes into its cache key, beside the toolchain.
            packages: the op's packages, if the job runs their code.
            sources: the hashes of the op's source, which also go into the key.
        """
        backend, facts = PLATFORMS[target.platform], self._toolchain.facts(target.platform)
        return BuildJob(
            f"{function.partition(':')[2].replace('_', ' ')} {subject}",
            f"{__name__}:run_checked",
            (target.platform, facts, sources or {}, f"nojit_aot.backends.{backend}.{function}", arguments),
            backend,
            packages,
            key=digest_of(function, target, facts, sources, inputs),
            cacheable=True,
        )


@functools.cache
def _own_toolchain() -> Toolchain:
    return Toolchain(os.environ)


def run_checked(
    platform: str, facts: dict[str, str], sources: dict[str, str], function: str, arguments: tuple[Any, ...]
) -> Product:
    """In a worker: call `function`, if this process has the toolchain `facts` and the op `sources` of the job's key."""
    if found := differences(facts, _own_toolchain().facts(platform)):
        raise BuildError(f"the worker has another toolchain: {found}; give it the build's environment")
    with needing_extra("build"):
        run = pkgutil.resolve_name(function)
    product: Product = run(*arguments)
    if found := differences(sources, source_digests(name.rpartition(" ")[2] for name in sources)):
        raise BuildError(f"the worker has other code, or it changed during the build: {found}")
    return product
