"""The exceptions that the loader raises."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base of all of nojit's errors."""


class ArgumentError(Error):
    """A call's arguments do not match what the op was built for."""


class NoBucketError(Error):
    """Nothing was built for a call: it fits no bucket, or it is a miss of a recorded kernel in strict mode."""


class IncompatibleBundleError(Error):
    """The bundle was built for other hardware or other software."""


class CorruptBundleError(Error):
    """A file of the bundle is missing, malformed or does not match its hash."""


class DeviceError(Error):
    """The accelerator's driver refused a request, or the process was forked after `load`."""


class UnknownOpError(Error, KeyError):
    """The bundle has no op of that name."""

    __str__ = Exception.__str__  # KeyError would quote the whole message


@contextlib.contextmanager
def naming_errors(op_name: str) -> Iterator[None]:
    """Prefix `op_name` to the message of any `ArgumentError` that the block raises."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{op_name}: {error}") from None
