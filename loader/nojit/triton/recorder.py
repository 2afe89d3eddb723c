"""Watch Triton's JIT in one process of `nojit record`, and write what it compiles to a journal."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from nojit.cuda.cubin import machine_code_digest
from nojit.format.recorded import Choice
from nojit.triton import journal, triton_private
from nojit.triton.capture import KernelCapture
from nojit.triton.launches import COMPILED_DIRECTLY, Launch, describe_config, describe_key, describe_launch, observation


class _KernelLog:
    """What this process has already written about one kernel."""

    def __init__(self, kernel: Any) -> None:
        self.capture = KernelCapture(kernel)
        self.specializations: set[str] = set()
        self.steady: dict[str, int] | None = None


class _Candidates(threading.local):
    # Whether an autotuner is compiling or timing its candidates, which are not recorded.
    active = False


class Recorder:
    """It changes nothing that the program sees, except that an autotuner reuses the choices in `known`."""

    def __init__(self, path: Path, known: Mapping[str, tuple[Choice, ...]] | None = None) -> None:
        """`path` is the journal. `known` has the choices of earlier runs, by each kernel's digest."""
        self._path, self._known, self._candidates = path, known or {}, _Candidates()
        self._logs: dict[int, tuple[Any, _KernelLog]] = {}
        self._written: set[object] = set()
        watched = {
            (triton.JITFunction, "run"): self._launch,
            (Autotuner, "run"): self._autotune,
            (Autotuner, "_bench"): self._unrecorded,
            (Autotuner, "warmup"): self._warm_up_tuner,
        }
        patches = [(*at, _around(getattr(*at), it)) for at, it in watched.items()]
        self._patches = triton_private.Patches([*patches, *triton_private.patches_to_watch_compiles(self._compile)])

    def stop(self) -> None:
        self._patches.undo()

    def _launch(self, run: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        compiled = run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if compiled is not None and not self._candidates.active:
            with self._noting_failure(kernel):
                self._observe(kernel, args, kwargs, compiled)
        return compiled

    def _observe(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: Any) -> None:
        log = self._log(kernel)
        launch = describe_launch(kernel, log.capture, args, kwargs)
        integers, before = launch.integers(), log.steady
        log.steady = integers if before is None else dict(before.items() & integers.items())
        if (text := repr(launch.specialization)) not in log.specializations:
            log.specializations.add(text)
            triton_private.when_compiled(compiled, functools.partial(self._write_variant, kernel, log, launch))
        elif log.steady != before:
            journal.append(self._path, observation(log.capture, steady=log.steady))

    def _write_variant(self, kernel: Any, log: _KernelLog, launch: Launch, cubin: bytes) -> None:
        # With assertions, the machine code holds line numbers, which a build does not reproduce.
        code = None if "debug" in launch.specialization.options else machine_code_digest(cubin)
        with self._noting_failure(kernel):
            journal.append(self._path, observation(log.capture, launch, jit_code=code, steady=log.steady))

    def _autotune(self, run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernel, named = triton_private.innermost(tuner), dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        if kernel is None or len(tuner.configs) == 1 or self._candidates.active:
            return run(tuner, *args, **kwargs)
        if (id(tuner), key := triton_private.autotune_key(tuner, named)) in self._written:
            return run(tuner, *args, **kwargs)
        choice = None
        with self._noting_failure(kernel):
            capture = self._log(kernel).capture
            choice = describe_key(tuner, capture, named)
            # Timing again might choose another config by chance, and the recording would grow with every run.
            if key not in tuner.cache and (config := self._known_config(tuner, capture, choice)):
                triton_private.set_choice(tuner, key, config, named)
        compiled = run(tuner, *args, **kwargs)
        self._written.add((id(tuner), key))
        with self._noting_failure(kernel):
            if choice:
                choice = dataclasses.replace(choice, config=describe_config(capture, tuner.best_config))
                journal.append(self._path, observation(capture, choice=choice))
        return compiled

    def _known_config(self, tuner: Any, capture: KernelCapture, wanted: Choice) -> Any:
        """Return the config that an earlier run timed for the key of `wanted`, or None."""
        for known in self._known.get(capture.digest, ()):
            if known.timed and (known.key, known.dtypes) == (wanted.key, wanted.dtypes):
                return next((each for each in tuner.configs if describe_config(capture, each) == known.config), None)
        return None

    def _unrecorded(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._candidates.active = self._candidates.active, True
        try:
            return method(*args, **kwargs)
        finally:
            self._candidates.active = outer

    def _warm_up_tuner(self, warm_up: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A warm-up compiles every candidate, and chooses none. An only config is the winner already."""
        if len(tuner.configs) == 1:
            return warm_up(tuner, *args, **kwargs)
        return self._unrecorded(warm_up, tuner, *args, **kwargs)

    def _compile(self, name: str, by_inductor: bool) -> None:
        self._note({"inductor": name} if by_inductor else {"unrecorded": name, "reason": COMPILED_DIRECTLY})

    def _log(self, kernel: Any) -> _KernelLog:
        if id(kernel) not in self._logs or not self._logs[id(kernel)][1].capture.is_current():
            self._logs[id(kernel)] = kernel, _KernelLog(kernel)
        return self._logs[id(kernel)][1]

    @contextlib.contextmanager
    def _noting_failure(self, kernel: Any) -> Iterator[None]:
        """A kernel that cannot be recorded is reported in the summary, and the program goes on."""
        try:
            yield
        except Exception as error:
            self._note({"unrecorded": f"{kernel.__module__}:{kernel.__name__}", "reason": str(error)})

    def _note(self, note: dict[str, str]) -> None:
        if (key := tuple(note.items())) not in self._written:
            self._written.add(key)
            try:
                journal.append(self._path, note)
            except OSError as error:
                from nojit.log import logger

                logger.error("the recording is incomplete, because %s cannot be written: %s", self._path, error)


def _around(original: Any, wrapper: Any) -> Any:
    """Return a function that calls `wrapper(original, ...)`, except while `torch.compile` traces through it."""

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if triton_private.is_dynamo_tracing():
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    return patched
