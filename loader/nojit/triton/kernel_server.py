"""Serve the launches of one `JITFunction`: match it to a recorded kernel, and each launch to a variant."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import triton

from nojit.cuda import compatibility, driver
from nojit.errors import IncompatibleBundleError
from nojit.format.blobs import Blob
from nojit.format.recorded import (
    SLOW_KINDS,
    BuiltVariant,
    Definition,
    Recorded,
    RecordedKernel,
    VariantTable,
    parse_blob,
)
from nojit.triton import guards, matching, triton_private
from nojit.triton.bound_launch import BoundLaunch
from nojit.triton.capture import CaptureError, KernelCapture, Watch, name_of
from nojit.triton.compiled import Relauncher, ServedKernel
from nojit.triton.guard_source import GuardSource
from nojit.triton.launches import Launch, describe_launch
from nojit.triton.misses import Misses, NotBuilt


class Catalog(NamedTuple):
    """What all the kernel servers of a process share."""

    recorded: Recorded
    fingerprint: Mapping[str, str]
    blobs: Mapping[Blob, bytes]
    exact: bool
    misses: Misses
    # Triton's own `JITFunction.run`.
    jit_run: Callable[..., Any]
    # Those that have been parsed.
    tables: dict[Blob, VariantTable]

    def parse(self, kind: Any, blob: Blob) -> Any:
        return parse_blob(kind, blob, self.blobs[blob])

    def table(self, entry: RecordedKernel) -> VariantTable:
        if entry.table not in self.tables:
            self.tables[entry.table] = self.parse(VariantTable, entry.table)
        return self.tables[entry.table]


class _Guard(NamedTuple):
    launch: Callable[..., Any]
    table: dict[Any, BoundLaunch]
    # The keys that no variant serves, and whether each has been reported.
    missed: dict[tuple[Any, ...], bool]


class KernelServer:
    def __init__(self, kernel: Any, catalog: Catalog) -> None:
        self.kernel, self.catalog, self.name = kernel, catalog, name_of(kernel)
        self.guards = guards.Guards(self._without_guard)
        self._identify()

    def refresh(self) -> None:
        """Match the kernel again if its source, a helper or a global has changed."""
        if self.capture and not self.capture.is_current():
            self._identify()

    def run(self, grid: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], stream: int | None = None) -> Any:
        """Launch, calling the launch hooks that profilers set."""
        runtime = triton.knobs.runtime
        if not (has_hook(runtime.launch_enter_hook) or has_hook(runtime.launch_exit_hook)):
            return self.guards.launch(grid, *args, _nj_stream=stream, **kwargs)
        try:
            launch, variant = self._resolve(args, kwargs)
        except NotBuilt:
            return self.guards.launch(grid, *args, _nj_stream=stream, **kwargs)  # Triton calls the hooks itself
        device, current = self._device_and_stream(stream)
        compiled = self._load(variant, device, launch, kwargs)
        named = {leaf.path: leaf.value for leaf in launch.leaves}
        described = grid(named) if callable(grid) else grid, compiled.metadata, named
        metadata = triton_private.launch_metadata(
            compiled.name, compiled.function, current, self.kernel.launch_metadata, *described
        )
        if runtime.launch_enter_hook:
            runtime.launch_enter_hook(metadata)
        self.guards.launch(grid, *args, _nj_stream=stream, **kwargs)
        if runtime.launch_exit_hook:
            runtime.launch_exit_hook(metadata)
        return compiled

    def warm_up(self, grid: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Put the variant for these arguments on the device, as `kernel.warmup` would compile it."""
        try:
            launch, variant = self._resolve(args, kwargs)
        except NotBuilt as miss:
            self.catalog.misses.miss(self.name, self.capture, miss)
            return self._run_jit(grid, args, kwargs, warmup=True)
        self._is_slow(launch, variant)
        return self._load(variant, self._device_and_stream(None)[0], launch, kwargs)

    def guard_source(self, leaves: list[triton_private.Leaf]) -> GuardSource:
        """Begin a guard for launches with the types of `leaves`. It fails once the kernel has changed."""
        read = self.capture.parameters_read if self.capture else frozenset(self.kernel.arg_names)
        source = GuardSource(self.kernel, leaves, read)
        for owner, name in ((self.guards, "generation"), *triton_private.launch_settings(self.kernel)):
            source.watch(Watch(owner, name, getattr(owner, name)))
        for watch in self.capture.watches if self.capture else ():
            source.watch(watch)
        return source

    def _identify(self) -> None:
        catalog = self.catalog
        self.guards.clear()
        # Guards know some constants by their ids, which must not be reused.
        self._constants: list[Any] = []
        namesakes = [entry for entry in catalog.recorded.kernels.values() if entry.name == self.name]
        parsed = {digest: names for entry in namesakes for digest, names in catalog.table(entry).names.items()}
        try:
            self.capture: KernelCapture | None = KernelCapture(self.kernel, parsed)
        except CaptureError as error:
            self.capture, self.entry, self._absence = None, None, f"it cannot be recorded: {error}"
        else:
            self.entry, self._absence = catalog.recorded.kernels.get(self.capture.digest), "it was not recorded"
            if namesakes and not self.entry:
                recorded = catalog.parse(dict[str, Definition], namesakes[-1].source)
                self._absence = matching.explain_source(recorded, self.capture.definitions)
        self.table = catalog.table(self.entry) if self.entry else VariantTable(())
        self.choices = matching.Choices(self.table.choices)
        self.counts = catalog.misses.counts(self.name)

    def _resolve(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Launch, BuiltVariant]:
        """Return the variant for a launch, or raise `NotBuilt`."""
        self.refresh()
        if mismatch := self.catalog.recorded.toolchain.mismatch(triton_private.toolchain()):
            raise IncompatibleBundleError(f"{self.name}: the bundle's kernels were {mismatch}")
        if self.capture is None:
            raise NotBuilt(self._absence)
        try:
            launch = describe_launch(self.kernel, self.capture, args, kwargs)
        except CaptureError as error:
            raise NotBuilt(f"this launch cannot be recorded: {error}") from None
        if self.entry is None:
            raise NotBuilt(self._absence, launch)
        variants, exact = self.table.variants, self.catalog.exact
        if (variant := matching.choose_variant(variants, launch.specialization, exact)) is None:
            raise NotBuilt(matching.explain_variant(variants, launch.specialization, exact), launch)
        return launch, variant

    def _without_guard(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stream: int | None) -> Any:
        """Serve a launch whose argument types no guard takes: make that guard, and launch through it."""
        self.refresh()
        leaves, _ = triton_private.specialize(self.kernel, args, kwargs)
        table, missed = dict[Any, BoundLaunch](), dict[tuple[Any, ...], bool]()

        def unknown(key: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stream: int | None) -> Any:
            return self._with_new_key(_Guard(launch, table, missed), key, grid, args, kwargs, stream)

        source = self.guard_source(leaves)
        launch = self.guards.add(functools.partial(guards.kernel_guard, source, self.kernel, table, unknown))
        return launch(grid, *args, _nj_stream=stream, **kwargs)

    def _with_new_key(
        self, guard: _Guard, key: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stream: int | None
    ) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if value is not None or name in self.kernel.arg_names}
        if key in guard.missed and self.catalog.misses.probing.active:
            raise NotBuilt("")
        if guard.missed.get(key):
            self.counts.misses += 1
            return self._launch_with_jit(grid, args, kwargs, stream)
        self._constants += [value for value in (*args, *kwargs.values()) if callable(value)]
        try:
            launch, variant = self._resolve(args, kwargs)
        except NotBuilt as miss:
            guard.missed[key] = False
            self.catalog.misses.miss(self.name, self.capture, miss)
            guard.missed[key] = True
            return self._launch_with_jit(grid, args, kwargs, stream)
        if self.capture and self.capture.watch_also(launch.watches):
            # A function among the arguments is part of the kernel, so guards must watch its globals too.
            self.guards.clear()
            return self.guards.launch(grid, *args, _nj_stream=stream, **kwargs)
        device, current = self._device_and_stream(stream)
        compiled = self._load(variant, device, launch, kwargs)
        assert self.entry is not None
        bound = BoundLaunch(variant, self.entry.cubin_of(variant), compiled.function, launch.leaves, device, current)
        bound.compiled, compiled.bound = compiled, bound
        bound.counter = self.counts.slow if self._is_slow(launch, variant) else self.counts.hits
        guards.remember(guard.table, key, bound)
        return guard.launch(grid, *args, _nj_stream=stream, **kwargs)

    def _is_slow(self, launch: Launch, variant: BuiltVariant) -> bool:
        """Report a launch that gets one of the slow fallbacks, and tell whether this is one."""
        if variant.kind not in SLOW_KINDS or not (lost := matching.lost_hints(variant, launch.specialization)):
            return False
        self.catalog.misses.slow(self.capture, launch, variant.kind, lost)
        return True

    def _run_jit(self, grid: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], warmup: bool) -> Any:
        kernel = self.kernel
        if kernel.pre_run_hooks:  # they have been called already
            kernel = copy.copy(kernel)
            kernel.pre_run_hooks = []
        return self.catalog.jit_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    def _launch_with_jit(self, grid: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], stream: int | None) -> Any:
        compiled = self._run_jit(grid, args, kwargs, warmup=stream is not None)
        if stream is not None:  # from a `Relauncher`, which passes every argument
            by_keyword = (kwargs[name] for name in self.kernel.arg_names[len(args) :])
            compiled[(*grid, 1, 1)[:3]](*args, *by_keyword, stream=stream)
        return compiled

    def _load(
        self, variant: BuiltVariant, gpu: driver.Device, launch: Launch, kwargs: Mapping[str, Any]
    ) -> ServedKernel:
        """Put the variant's cubin on `gpu`, unless it is there, and return what the program gets for `launch`."""
        assert self.entry is not None
        kernel = self.entry.cubin_of(variant)
        if refusal := compatibility.refusal(self.catalog.fingerprint, [kernel], gpu):
            raise IncompatibleBundleError(f"{self.name}: {refusal}")
        relaunch = Relauncher(self.run, self.kernel.arg_names, launch.leaves, kwargs)
        return ServedKernel(kernel, self.catalog.blobs[kernel.cubin], gpu, relaunch)

    def _device_and_stream(self, stream: int | None) -> tuple[driver.Device, int]:
        current_device, current_stream = triton_private.device_and_stream()
        ordinal = current_device()
        return driver.device(ordinal), current_stream(ordinal) if stream is None else stream


def has_hook(hook: Any) -> bool:
    """A launch hook is None, a function, or a chain of functions, which is usually empty."""
    return bool(getattr(hook, "calls", hook))
