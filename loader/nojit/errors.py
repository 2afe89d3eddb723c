"""The errors that nojit raises on purpose."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base of all of nojit's errors."""


class ArgumentError(Error):
    """A call's arguments do not match what the op was built for."""


class NoBucketError(Error):
    """A call is larger than every bucket."""


class IncompatibleBundleError(Error):
    """The bundle was built for other hardware or other software."""


class CorruptBundleError(Error):
    """A file of the bundle is missing, malformed or does not match its hash."""


class DeviceError(Error):
    """The accelerator's driver refused a request."""


class UnknownOpError(Error, KeyError):
    """The bundle has no op of that name."""

    __str__ = Exception.__str__  # KeyError would quote the whole message


@contextlib.contextmanager
def naming_errors(op_name: str) -> Iterator[None]:
    """Put the op's name in front of any `ArgumentError` that is raised inside."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{op_name}: {error}") from None
