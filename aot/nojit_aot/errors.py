"""The errors of the build side."""

import contextlib
from collections.abc import Iterator

from nojit import Error


class ManifestError(Error):
    """A manifest cannot be built as it is written."""


class BuildError(Error):
    """An artifact could not be made."""


class WorkerError(BuildError):
    """A worker process crashed or hung."""


class LogError(Error):
    """A log of traffic cannot be read, or cannot be planned from."""


class TuningError(Error):
    """An op cannot be tuned, or a file of tunings cannot be read."""


class ModelError(Error):
    """No manifest can be written from a model's configuration."""


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside into an error that names the `extra` to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BuildError(f'{error}; install the `{extra}` extra: pip install "nojit[{extra}]"') from None
