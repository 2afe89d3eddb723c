"""One op of a manifest for one target, with its overrides applied: the unit that is built and verified."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nojit.format.index import OpEntry, Variant, check_signature
from nojit.format.schema import MAX_COUNT, SchemaError, decode, encode
from nojit.format.signature import Signature
from nojit.format.stage import Stage
from nojit.runtime import PLATFORMS
from nojit_aot.authoring.op import Backend, Op, backend_name, find_op, op_reference, resolve_backend
from nojit_aot.authoring.targets import Target, parse_target
from nojit_aot.errors import BuildError, ManifestError
from nojit_aot.spec.tunings import Tuning, short_hash

known_op = functools.cache(find_op)


@dataclass(frozen=True)
class OpSpec:
    """One op for one target. It holds only plain data, so that it can be sent to a worker."""

    name: str
    target: Target
    kernel: str
    # The manifest's keys, defaults filled in.
    keys: dict[str, Any]
    buckets: dict[str, tuple[int, ...]]
    static: dict[str, tuple[int, ...]]
    # Where the manifest gives each axis and each static size.
    origins: dict[str, str]
    shards: int = 1
    # The knobs of each tuned bucket, by its `bounds`.
    tunings: dict[tuple[int, ...], dict[str, int]] = field(default_factory=dict)
    # Each bucket's tuning from the file beside the manifest. A build uses those that are still valid.
    saved_tunings: dict[str, Tuning] | None = None
    # The axes whose last bucket also serves every larger size.
    open_ended: tuple[str, ...] = ()
    # The named axes of the `shards`.
    mesh: dict[str, int] | None = None
    # Set if this stands for one stage of the op.
    part: Literal["schedule", "layer"] | None = None

    @classmethod
    def from_entry(cls, name: str, target: str, entry: OpEntry) -> "OpSpec":
        """Return the spec that the op `name` was built from for `target`, given its `entry` in an index."""
        sizes = entry.buckets, entry.static, entry.origins, entry.signature.shards
        spec = cls(name, parse_target(target), entry.kernel, entry.params, *sizes, open_ended=entry.open_ended)
        return replace(spec, mesh=entry.signature.mesh).tuned_as(entry.variants)

    @property
    def short_name(self) -> str:
        return short_name(self.name)

    @property
    def op_reference(self) -> str:
        """Where the op is defined, as "module:attribute"."""
        return op_reference(self.kernel)

    @property
    def op(self) -> Op[Any]:
        return known_op(self.kernel)

    @property
    def params(self) -> Any:
        return decode(self.op.params, self.keys)

    @property
    def shard_params(self) -> Any:
        """The params of one device's shard of the op."""
        if self.op.shard and self.shards > 1:
            return self.op.shard(self.params, self.signature.split_count)
        return self.params

    @property
    def signature(self) -> Signature:
        whole = replace(self.op.signature(self.params), shards=self.shards, mesh=self.mesh)
        if not (self.part and (stage := self.stage)):
            return whole
        return (stage.schedule_signature if self.part == "schedule" else stage.layer_signature)(whole, self.buckets)

    @property
    def backend_name(self) -> str | None:
        return backend_name(self._backend)

    def backend(self) -> Callable[..., Any]:
        """Return the op's host function or JAX function for this target. This imports its compiler."""
        return resolve_backend(self._backend)

    @property
    def _backend(self) -> Backend | None:
        kind = PLATFORMS[self.target.platform]
        backend: Backend | None = (
            getattr(self.op.stages, f"{kind}_{self.part}", None) if self.part else getattr(self.op, kind)
        )
        return backend

    @property
    def stage(self) -> Stage | None:
        """The op's stage on this target. It has a state only where the op has functions for its parts."""
        if not (stage := self.op.stages and self.op.stages.declare(self.params)):
            return None
        if replace(self, part="schedule")._backend:
            return stage
        return None if self.target.platform == "cuda" else replace(stage, state=())

    def parts(self) -> list["OpSpec"]:
        """Return the specs of `schedule` and of a layer, if this target builds them."""
        return [replace(self, part="schedule"), replace(self, part="layer")] if self.stage and self.stage.state else []

    def packages(self) -> tuple[str, ...]:
        """Return the top-level packages that hold the op and its function for this target."""
        return tuple(sorted({re.split("[.:]", str(name))[0] for name in (self.op_reference, self.backend_name)}))

    def keys_hash(self) -> str:
        """Hash the keys that a tuning depends on."""
        keys = sorted((key, value) for key, value in self.keys.items() if key not in self.op.static_sizes)
        return short_hash((self.kernel, keys))

    def check_fits(self) -> None:
        """Refuse buckets that the op or the target's memories do not allow. This may import the target's compiler."""
        self._check_signature()
        for axis, multiple in (self.signature.multiples or {}).items():
            for size in (self.buckets | self.static).get(axis, ()):
                if size % multiple:
                    raise ManifestError(f"{self.origins[axis]}: the op takes multiples of {multiple}, found {size}")
        for variant in self.variants():
            if error := self._refusal(variant.bucket | variant.static):
                in_manifest = f"ops.{self.short_name}.{error.key} in {self.name.partition('/')[0]}.toml"
                place = self.origins.get(error.key.removeprefix("buckets."), in_manifest)
                raise ManifestError(f"{self.label(variant)}: {place}: {error.problem}")
            if (axes := self.open_axes(variant.bucket)) and (
                error := self._refusal(variant.bucket | dict.fromkeys(axes, MAX_COUNT))
            ):
                advice = f"remove {' or '.join(axes)} from `open_ended`, since the op has a limit"
                raise ManifestError(f"{self.label(variant)}: {advice}: {error.problem}")

    def _check_signature(self) -> None:
        """Refuse a signature that the loader would not read back from a bundle."""
        try:
            check_signature(decode(Signature, encode(replace(self, part=None).signature)), self.buckets | self.static)
        except SchemaError as error:
            problem = str(error).removeprefix("signature: ")
            raise BuildError(f"a bundle cannot hold the signature of {self.kernel}: {problem}") from None

    def _refusal(self, sizes: Mapping[str, int]) -> SchemaError | None:
        try:
            if self.op.check:
                self.op.check(self.shard_params, self.target, sizes)
        except SchemaError as error:
            return error
        return None

    def variants(self) -> Iterator[Variant]:
        """Yield a variant with no artifacts for every combination of buckets and static sizes."""
        for bucket, static in itertools.product(_combinations(self.buckets), _combinations(self.static)):
            yield Variant(bucket, static, tuning=self.tuning(bucket) or None)

    def bounds(self, bucket: Mapping[str, int]) -> tuple[int, ...]:
        """Return the bounds of `bucket` in the order of the op's axes, each capped at the largest built."""
        return tuple(min(bucket[axis], sizes[-1]) for axis, sizes in self.buckets.items())

    def open_axes(self, bucket: Mapping[str, int]) -> tuple[str, ...]:
        """Return the axes on which `bucket` also serves every larger size."""
        return tuple(axis for axis in self.open_ended if bucket[axis] >= self.buckets[axis][-1])

    def served(self, bucket: Mapping[str, int]) -> dict[str, range]:
        """Return, on each axis, the valid sizes up to the bound for which `bucket` is the smallest that fits."""
        steps = {axis: self.signature.multiple_of(axis) for axis in bucket}
        below = {axis: max((size for size in self.buckets[axis] if size < bucket[axis]), default=0) for axis in bucket}
        return {axis: range(below[axis] + steps[axis], bound + 1, steps[axis]) for axis, bound in bucket.items()}

    def tuning(self, bucket: Mapping[str, int]) -> dict[str, int]:
        """Return the knobs that `bucket` is tuned with."""
        return self.tunings.get(self.bounds(bucket), {})

    def tuned_as(self, variants: Iterable[Variant]) -> "OpSpec":
        """Return a copy whose only tunings are those of `variants`."""
        tunings = {self.bounds(each.bucket): each.tuning for each in variants if each.tuning}
        return replace(self, tunings=tunings, saved_tunings=None)

    def only(self, variant: Variant) -> "OpSpec":
        """Return a copy whose only bucket is that of `variant`."""
        buckets, static = _as_axes(variant.bucket), _as_axes(variant.static)
        spec = replace(self, buckets=buckets, static=static, open_ended=self.open_axes(variant.bucket))
        return spec.tuned_as([variant])

    def label(self, variant: Variant) -> str:
        """Name the op, its target and the bucket of `variant`, for messages."""
        sizes = ", ".join(f"{axis}={size}" for axis, size in (variant.bucket | variant.static).items())
        return f"{f'the {self.part} of ' if self.part else ''}{self.name} for {self.target} ({sizes})"


def short_name(op: str) -> str:
    """Return the name of the table of `op` in its manifest, such as "layer" for "model/layer"."""
    return op.rpartition("/")[2]


def _as_axes(sizes: dict[str, int]) -> dict[str, tuple[int, ...]]:
    return {axis: (size,) for axis, size in sizes.items()}


def _combinations(axes: dict[str, tuple[int, ...]]) -> list[dict[str, int]]:
    return [dict(zip(axes, sizes, strict=True)) for sizes in itertools.product(*axes.values())]
