"""Find the devices of an XLA platform, and say which targets they can run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from nojit.errors import ArgumentError
from nojit.format.blobs import Blob
from nojit.format.index import OpEntry, TargetEntry
from nojit.op import LoadedOp
from nojit.runtime import Options, Runtime
from nojit.xla import forks, host
from nojit.xla.chips import CHIPS, chip_of

# JAX takes most of a second to import, so the modules that need it are imported once a platform is chosen.


def find_runtime(platform: str, options: Options) -> Runtime | str:
    """Return the runtime of `platform` on `options.device`, or the reason why there is none."""
    asked, index = _parse_device(options.device)
    if asked not in (None, platform):
        return f"device={options.device} is not a {platform} device"
    if platform == "tpu" and asked is None and not host.has_tpu():
        return "this machine has no TPU"
    if find_spec("jax") is None:
        return 'JAX is not installed; install the `jax` extra: pip install "nojit[jax]"'
    import jax

    forks.claim_process()
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError as error:
        hint = '; install the `tpu` extra: pip install "nojit[tpu]"' * (platform == "tpu" and not host.libtpu_version())
        return _Unusable(f"JAX cannot open its {platform} back end: {error}{hint}")
    if options.device in devices:
        index = devices.index(options.device)
    if not 0 <= index < len(devices):
        raise ArgumentError(
            f"device: expected a {platform} device from 0 to {len(devices) - 1}, found {options.device}"
        )
    return XlaRuntime(devices, index, options)


def _parse_device(device: Any) -> tuple[str | None, int]:
    """Return the platform, if `device` names one, and the device's index."""
    if device is None or type(device) is int:
        return None, device or 0
    if hasattr(device, "platform"):
        return device.platform, -1  # a JAX device is looked up
    if not (match := re.fullmatch(r"([a-z]+)(?::(\d+))?", str(device))):
        raise ArgumentError(f'device: expected an index, a name such as "tpu:1", or a device; found {device!r}')
    return match[1], int(match[2] or 0)


@dataclass(frozen=True)
class _Unusable:
    """Hardware that is present but cannot be opened. It refuses all targets, so `load` does not fall back to `cpu`."""

    reason: str

    def refusal(self, target: str, entry: TargetEntry) -> str:
        return self.reason

    def open(self, target: str, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes]) -> LoadedOp:
        raise AssertionError("every target is refused")


@dataclass(frozen=True)
class XlaRuntime:
    devices: list[Any]
    first: int
    options: Options

    def refusal(self, target: str, entry: TargetEntry) -> str | None:
        from nojit.xla import fingerprint

        device = self.devices[self.first]
        chip = chip_of(device.device_kind) if device.platform == "tpu" else None
        if chip and (reason := self._other_slice(target, chip)):
            return reason
        if reason := self._too_few_devices(entry):
            return reason
        if all(variant.executable for op in entry.ops.values() for variant in op.variants):
            return fingerprint.mismatch(entry.fingerprint, fingerprint.take(chip))
        if self.options.allow_compile:
            return None
        return (
            "it was built with --lower-only and has no executables; build it with libtpu installed, "
            "or pass allow_compile=True to compile it while it loads"
        )

    def open(self, target: str, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes]) -> LoadedOp:
        from nojit.xla.custom_calls import load_custom_calls
        from nojit.xla.op import XlaOp
        from nojit.xla.trees import TreeOp, has_trees

        for blob in filter(None, (variant.export or variant.executable for variant in entry.variants)):
            load_custom_calls(name, blobs[blob])
        kind = TreeOp if has_trees(entry.signature) else XlaOp
        op = kind(name, entry, blobs, self.devices[self.first :][: entry.signature.shards], self.options.check)
        if not all(variant.executable for variant in entry.variants):
            op.preload()  # after `load`, nothing compiles
        return op

    def _too_few_devices(self, entry: TargetEntry) -> str | None:
        shards, found = max((op.signature.shards for op in entry.ops.values()), default=1), self.devices[self.first :]
        if shards <= len(found):
            return None
        hint = f"; set JAX_NUM_CPU_DEVICES={self.first + shards}" if found[0].platform == "cpu" else ""
        return f"built for {shards} devices, found {len(found)} from {found[0]} on{hint}"

    def _other_slice(self, target: str, chip: str) -> str | None:
        _, built, topology, *_ = *target.split(":"), "", ""
        if built != chip:
            return f"built for a TPU {built}, found a {chip}; add tpu:{chip} to the manifest's targets"
        if topology and (count := CHIPS[chip].device_count(topology)) != len(self.devices):
            return f"built for a {topology} slice of {count} devices, found {len(self.devices)}"
        return None
