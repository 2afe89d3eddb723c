"""Count, log and save the launches that a bundle does not serve, or serves only with a slow fallback."""

import threading
from pathlib import Path
from typing import Any

from nojit.errors import NoBucketError
from nojit.format.recorded import Choice
from nojit.log import logger
from nojit.stats import CallCounter
from nojit.triton import journal
from nojit.triton.capture import KernelCapture
from nojit.triton.launches import Launch, observation


class NotBuilt(Exception):
    """No variant serves a launch. `launch` is None if it cannot even be described."""

    def __init__(self, reason: str, launch: Launch | None = None) -> None:
        super().__init__(reason)
        self.launch = launch


class Counts:
    """The launches of one kernel."""

    def __init__(self) -> None:
        self.hits, self.slow, self.misses = CallCounter(), CallCounter(), 0

    def summary(self) -> dict[str, int]:
        return {"hits": self.hits.calls, "slow": self.slow.calls, "misses": self.misses}


class _Probing(threading.local):
    # Whether an autotuner is trying a config. A miss is then raised as `NotBuilt`, so that it can try the next.
    active = False


class Misses:
    def __init__(self, strict: bool, path: Path | None) -> None:
        """With `strict`, a miss raises. `path` is the journal to save misses in."""
        self.strict, self._path, self.probing = strict, path, _Probing()
        self._counts: dict[str, Counts] = {}
        self._reported: set[object] = set()
        # The kernels that Inductor has passed to Triton's compiler in this process.
        self.inductor = 0

    def counts(self, name: str) -> Counts:
        return self._counts.setdefault(name, Counts())

    def summary(self) -> dict[str, Any]:
        kernels = {name: counts.summary() for name, counts in sorted(self._counts.items())}
        totals = {key: sum(each[key] for each in kernels.values()) for key in ("hits", "slow", "misses")}
        return totals | {"inductor": self.inductor, "kernels": kernels}

    def miss(self, name: str, capture: KernelCapture | None, miss: NotBuilt, counts: bool = True) -> None:
        """Report a launch of the kernel `name` that is about to be compiled, or refuse it."""
        if self.probing.active:
            raise miss
        self.counts(name).misses += counts
        if capture and miss.launch:
            self._save_launch(capture, miss.launch)
        problem = f"{name} is not in the bundle: {miss}"
        if self.strict:
            raise NoBucketError(f"{problem}; record this launch, or add it to the recording, and build again") from None
        if self._is_new(problem):
            logger.warning("%s. Triton compiles it now.", problem)

    def slow(self, capture: KernelCapture | None, launch: Launch, kind: str, lost: list[str]) -> None:
        """Report a launch that gets a variant of this `kind`, without the hints of the arguments in `lost`."""
        assert capture is not None
        self._save_launch(capture, launch)
        if self._is_new((capture.name, kind)):
            message = "%s runs on its %s variant, without hints on %s, which can be much slower; record this launch."
            logger.warning(message, capture.name, repr(kind), ", ".join(lost[:8]))

    def save_choice(self, capture: KernelCapture, choice: Choice) -> None:
        self._save((capture.digest, repr(choice)), capture, None, choice=choice)

    def _save_launch(self, capture: KernelCapture, launch: Launch) -> None:
        self._save((capture.digest, launch.specialization.digest()), capture, launch, steady=launch.integers())

    def _save(self, key: object, capture: KernelCapture, launch: Launch | None, **fields: Any) -> None:
        if self._path and self._is_new(key):
            try:
                journal.append(self._path, observation(capture, launch, **fields))
            except OSError as error:  # a full disk must not stop a server
                logger.warning("a miss of %s cannot be saved in %s: %s", capture.name, self._path, error)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._reported
        self._reported.add(key)
        return is_new
