"""With this folder on PYTHONPATH, each process notes in $AUDIT_LOG what its Python code runs and writes."""

import json
import os
import sys

_LOG = os.open(os.environ["AUDIT_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _note(event: str, arguments: tuple) -> None:
    if event in ("subprocess.Popen", "os.system"):
        command = arguments[1] if event == "subprocess.Popen" else arguments
        entry = "runs", [os.fsdecode(word) for word in command]
    elif event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        if isinstance(arguments[0], int) or (event == "os.mkdir" and os.access(arguments[0], os.F_OK)):
            return
        entry = "writes", os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 (pathlib may be half imported)
    else:
        return
    os.write(_LOG, f"{json.dumps(entry)}\n".encode())


sys.addaudithook(_note)
