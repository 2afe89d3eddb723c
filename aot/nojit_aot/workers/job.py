"""What passes between a command and its worker processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar


@dataclass(frozen=True)
class Job:
    """A function call to make in a worker process."""

    # Names the job in progress reports and errors.
    label: str
    # As "module:function", so that only the worker imports it.
    function: str
    arguments: tuple[Any, ...]
    # The back end whose compiler the job loads. That takes seconds, so a process serves only one.
    backend: str = ""
    # The packages of the op whose code the job runs. A process runs no other op's, since an op may change global state.
    op_packages: tuple[str, ...] = ()


class Outcome(NamedTuple):
    # What the function returned, or a `nojit.Error`.
    result: Any
    # The end of what the process printed meanwhile.
    output: str = ""


J = TypeVar("J", bound=Job)


class Workers(Protocol):
    def run(self, jobs: Sequence[J], keep_going: bool = False) -> Iterator[tuple[J, Outcome]]:
        """Run `jobs`, and yield each as it ends. After a failure no new job starts, unless `keep_going`."""

    def close(self) -> None:
        """Stop the workers."""
