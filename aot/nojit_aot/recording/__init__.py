"""`nojit record`: run a command with the recorder in its processes, and add what they saw to a recording."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nojit import startup
from nojit.format.recorded import Observation
from nojit.format.schema import encode
from nojit.triton import journal
from nojit_aot.errors import ManifestError
from nojit_aot.files import replace_file
from nojit_aot.manifest import read_recording
from nojit_aot.manifest.recordings import journal_path, read_journal
from nojit_aot.recording.command import run_command
from nojit_aot.recording.render import render
from nojit_aot.spec.recording import Recording


class Merged(NamedTuple):
    recording: Recording
    new_variants: int
    # What the processes could not record, and the kernels of Inductor.
    notes: list[dict[str, str]]


def record(out: Path, command: Sequence[str]) -> int:
    """Run `command`, and journal its Triton launches beside the recording `out`. Return its `Popen.returncode`."""
    recording = merge(out).recording
    with tempfile.NamedTemporaryFile("w", suffix=".json") as choices:
        json.dump(encode({digest: kernel.choices for digest, kernel in recording.kernels.items()}), choices)
        choices.flush()
        settings = {"record": str(journal_path(out).absolute()), "known_choices": choices.name}
        return run_command(command, startup.environment(**settings))


def merge(out: Path, misses: Sequence[Path] = ()) -> Merged:
    """Add its own journal, and any files of saved `misses`, to the recording `out`, which is created if need be.

    Launches with another toolchain than the recording's are set aside, and reported once the others have been added.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    with journal.locked(own := journal_path(out)):
        recording = read_recording(out, with_journal=False) if out.exists() else Recording(str(out))
        before, known, notes, refused = render(recording), _count(recording), [], []
        for path in (*([own] if own.exists() else []), *misses):
            for seen in read_journal(path):
                if not isinstance(seen, Observation):
                    notes += [seen] * (seen not in notes)
                    continue
                try:
                    recording.observe(seen)
                except ManifestError as error:
                    refused.append((seen, error))
        if (text := render(recording)) != before or not out.exists():
            replace_file(out.resolve(), text.encode())
        if refused:  # they leave the journal, or they would stop every later command
            _keep(kept := own.with_suffix(".refused"), [seen for seen, _ in refused])
        own.unlink(missing_ok=True)
    if refused:
        raise ManifestError(f"{refused[0][1]}. `nojit record --merge {kept}` adds it to another file.")
    return Merged(recording, _count(recording) - known, notes)


def _keep(path: Path, observations: list[Observation]) -> None:
    """Add `observations` to the journal `path`, whose folder the caller has locked."""
    lines = dict.fromkeys(map(journal.line, [*(read_journal(path) if path.exists() else ()), *observations]))
    replace_file(path, "".join(lines).encode())


def _count(recording: Recording) -> int:
    return sum(variant.count() for kernel in recording.kernels.values() for variant in kernel.variants)
