"""Keep the secret parts of a URL, which are its credentials and its query, out of messages and logs."""

import contextlib
import functools
import logging
import re
import traceback
import warnings
from typing import Any
from urllib.parse import unquote

# A word is hidden if it has this many letters or digits in a row in common with the secret.
_FRAGMENT_LENGTH = 4


def redact_url(url: str) -> str:
    """Return `url` without its credentials and its query."""
    return _split(url)[0]


def redact(text: str, url: str) -> str:
    """Hide each word of `text` that holds part of the secret in `url`. A library may cut a URL up, or re-encode it."""
    secrets = [secret for secret in map(_normalize, _split(url)[1]) if secret]
    fragments = {
        secret[at : at + _FRAGMENT_LENGTH]
        for secret in secrets
        for at in range(max(len(secret) - _FRAGMENT_LENGTH, 0) + 1)
    }

    def hide(word: re.Match[str]) -> str:
        letters = _normalize(word[0])
        return "***" if any(fragment in letters for fragment in fragments) else word[0]

    return re.sub(r"\S+", hide, text)


def describe_error(error: Exception, url: str) -> str:
    """Return the type and the message of a library's `error`, without the secret in `url`."""
    return f"{type(error).__name__}: {redact(str(error), url)}"


@functools.cache
def redact_library_logs(url: str) -> None:
    """Hide the secret in `url` from other libraries' logs and warnings. This lasts, as their threads outlive a call."""
    if redact_url(url) == url:
        return
    # Filters would not do: a logger's filter skips its children's records, and handlers may be added later.
    make_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def make_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if not str(record.name).startswith("nojit"):
            # A logging call must not raise. The handler reports a malformed one.
            with contextlib.suppress(Exception):
                text = record.getMessage()
                if record.exc_info:
                    text += "\n" + "".join(traceback.format_exception(record.exc_info[1])).rstrip()
                if (redacted := redact(text, url)) != text:
                    record.msg, record.args, record.exc_info = redacted, (), None
        return record

    logging.setLogRecordFactory(make_redacted_record)
    warnings.formatwarning = lambda *arguments, **options: redact(format_warning(*arguments, **options), url)


def _split(url: str) -> tuple[str, tuple[str, ...]]:
    """Return what may be shown, and the secrets. No parser is used, since a password may hold any character."""
    if ":" not in url:
        return url, ()
    scheme = match[0] if (match := re.match(r"(?:[\w+.-]+::)*[\w+.-]+://", url)) else ""
    rest = url.removeprefix(scheme)
    # Where a "?" comes before an "@", either side may be the secret, and nothing is left to show.
    start, end = rest.rfind("@") + 1, len(re.split(r"[?#]", rest)[0])
    return scheme + rest[start:end], (rest[:start], rest[end:])


def _normalize(text: str) -> str:
    return re.sub(r"[\W_]", "", unquote(text)).lower()
