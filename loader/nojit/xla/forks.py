"""Refuse to use JAX in a forked process. XLA's threads do not survive a fork, so a call would wait for ever."""

import atexit
import os

from nojit.errors import DeviceError

# The process in which `load` started JAX. Unlike `os.register_at_fork`, this also sees a fork from C, as in uWSGI.
_owner: int | None = None


def claim_process() -> None:
    """Record that JAX, which must have been imported, is about to start in this process."""
    global _owner
    check_not_forked()
    if _owner is None:
        _owner = os.getpid()
        atexit.register(_keep_clients_if_forked)  # after JAX's own handler, so it runs before it


def check_not_forked() -> None:
    if _owner is not None and _owner != os.getpid():
        raise DeviceError(
            "this process was forked after nojit.load had started JAX, which cannot run after a fork; call nojit.load "
            'only after forking (in gunicorn, drop --preload), or use the "spawn" start method'
        )


def _keep_clients_if_forked() -> None:
    """Leak XLA's clients at exit. Destroying one joins its threads, which a forked process does not have."""
    if _owner != os.getpid():
        import ctypes

        from jax.extend.backend import backends

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(backends().values())))
