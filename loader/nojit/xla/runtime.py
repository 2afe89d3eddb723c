"""Find the devices of an XLA platform, and say which targets they can run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from nojit.errors import ArgumentError, IncompatibleBundleError
from nojit.format.blobs import Blob
from nojit.format.index import OpEntry, TargetEntry
from nojit.op import LoadedOp
from nojit.runtime import Options, Runtime
from nojit.xla import forks, host
from nojit.xla.chips import CHIPS, Slice, named_slice, slice_of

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
        devices, all_devices = jax.local_devices(backend=platform), jax.devices(platform)
    except RuntimeError as error:
        hint = '; install the `tpu` extra: pip install "nojit[tpu]"' * (platform == "tpu" and not host.libtpu_version())
        return _Unusable(f"JAX cannot open its {platform} back end: {error}{hint}")
    if options.device in devices:
        index = devices.index(options.device)
    if not 0 <= index < len(devices):
        raise ArgumentError(
            f"device: expected a {platform} device from 0 to {len(devices) - 1}, found {options.device}"
        )
    return XlaRuntime(devices, all_devices, index, options, slice_of(all_devices) if platform == "tpu" else None)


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
    # This process's devices, and those of all processes.
    devices: list[Any]
    all_devices: list[Any]
    first: int
    options: Options
    # None on a CPU.
    tpus: Slice | None
    # The targets that were accepted only because `allow_compile` lets their modules be compiled here.
    _to_compile: set[str] = field(default_factory=set)

    def refusal(self, target: str, entry: TargetEntry) -> str | None:
        if reason := self._other_hardware(target) or self._too_few_devices(entry):
            return reason
        if (reason := self._unusable_executables(target, entry)) is None:
            self._report_flags(target, entry)
        elif self.options.allow_compile:
            _warn("compiling %s while it loads: %s", target, reason)
            self._to_compile.add(target)
        else:
            return f"{reason}, or pass allow_compile=True to compile it while it loads"
        return None

    def open(self, target: str, name: str, entry: OpEntry, blobs: Mapping[Blob, bytes]) -> LoadedOp:
        from nojit.xla.custom_calls import load_custom_calls
        from nojit.xla.op import XlaOp

        for blob in filter(None, (variant.export or variant.executable for variant in entry.variants)):
            load_custom_calls(name, blobs[blob])
        devices = self._devices_for(entry.signature.shards)
        if target not in self._to_compile:
            op = XlaOp(name, entry, blobs, devices, self.options.check)
            try:
                # A CPU's fingerprint is all that its executables need. Only libtpu knows what a TPU's need.
                if self.tpus:
                    op.preload()
                return op
            except IncompatibleBundleError as error:
                if not self.options.allow_compile:
                    raise IncompatibleBundleError(f"{error}, or pass allow_compile=True") from error.__cause__
                _warn("compiling %s while it loads: %s", name, error)
        modules = replace(entry, variants=tuple(replace(variant, executable=None) for variant in entry.variants))
        op = XlaOp(name, modules, blobs, devices, self.options.check)
        op.preload()  # after `load`, nothing compiles
        return op

    def _devices_for(self, count: int) -> list[Any]:
        """Return `count` devices if there are so many: this process's, from the first on, or those of all processes."""
        own = self.devices[self.first :][:count]
        return self.all_devices if len(own) < count == len(self.all_devices) and self.first == 0 else own

    def _too_few_devices(self, entry: TargetEntry) -> str | None:
        for count in sorted({op.signature.shards for op in entry.ops.values()}, reverse=True):
            if len(found := self._devices_for(count)) < count:
                everywhere = f", and {len(self.all_devices)} in all processes" * (self.all_devices != self.devices)
                hint = "" if self.tpus else f"; set JAX_NUM_CPU_DEVICES={self.first + count}"
                return f"built for {count} devices, found {len(found)} from {found[0]} on{everywhere}{hint}"
        return None

    def _other_hardware(self, target: str) -> str | None:
        """Say why not even the target's modules are for this machine, or return None."""
        if self.tpus is None:
            return None
        found, (chip, topology) = self.tpus, _chip_and_topology(target)
        if found.chip not in CHIPS:
            return f'found a {found.chip}, which this nojit does not know; upgrade nojit, or pass target="cpu"'
        if chip != found.chip:
            return f"built for a TPU {chip}, found a {found.chip}; {_what_to_add(found)}"
        if topology and (built := named_slice(chip, topology))._replace(hosts=found.hosts) != found:
            hint = "; call jax.distributed.initialize() before nojit.load on every host" * (built.hosts > found.hosts)
            return f"built for {built}, found {found}; {_what_to_add(found)}{hint}"
        return None

    def _unusable_executables(self, target: str, entry: TargetEntry) -> str | None:
        from nojit.xla import fingerprint

        if not all(variant.executable for op in entry.ops.values() for variant in op.variants):
            return "it was built with --lower-only and has no executables; build it with libtpu installed"
        if self.tpus and (built := named_slice(*_chip_and_topology(target))) != self.tpus:
            return f"built for {built}, found {self.tpus}; {_what_to_add(self.tpus)}"
        if self.tpus and self.first:
            return "a TPU executable runs only on the devices that it was built for, from tpu:0 on; leave device= out"
        return fingerprint.mismatch(entry.fingerprint, fingerprint.take(self.tpus.chip if self.tpus else None))

    def _report_flags(self, target: str, entry: TargetEntry) -> None:
        from nojit.xla import fingerprint

        if flags := fingerprint.differing_flags(entry.fingerprint):
            _warn(
                "$LIBTPU_INIT_ARGS differs from that of the build of %s in %s. Its executables keep the build's "
                "compiler flags; build with this value to change them.",
                target,
                ", ".join(flags),
            )


def _chip_and_topology(target: str) -> tuple[str, str]:
    chip, _, topology = target.partition(":")[2].partition(":")
    return chip, topology


def _what_to_add(found: Slice) -> str:
    if named_slice(found.chip, found.topology) != found:
        return "no target has this arrangement of hosts and devices; serve from a slice that one has"
    topology = f":{found.topology}" * (found != named_slice(found.chip, ""))
    return f"add tpu:{found.chip}{topology} to the manifest's targets"


def _warn(message: str, *arguments: object) -> None:
    from nojit.log import logger  # late: by now JAX has paid for `logging`

    logger.warning(message, *arguments)
