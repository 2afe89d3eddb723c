"""Whatever happens to a build, a reader sees a whole bundle, and files that are not ours stay as they are."""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nojit
from nojit.format.blobs import describe, read_blob
from nojit.format.index import Index, OpEntry, TargetEntry, Variant
from nojit.format.signature import Array, Signature
from nojit_aot.build.publish import publish
from nojit_aot.errors import BuildError

OLD, NEW, LATER = (b"shared", b"old"), (b"shared", b"new", b"newer" * 1000), (b"later",)


def put(folder, contents):
    rows = tuple(range(1, len(contents) + 1))
    variants = tuple(Variant({"rows": row}, export=describe(contents[row - 1])) for row in rows)
    arrays = (Array("x", "int32", ("rows",)),)
    op = OpEntry("kernel", {}, Signature(arrays, arrays), {"rows": rows}, {"rows": ""}, variants)
    publish(folder, {"cpu": TargetEntry({}, {"op": op})}, {describe(content): content for content in contents})


def contents_of(folder):
    return tuple(read_blob(folder, variant.export) for variant in Index(folder)["cpu"].ops["op"].variants)


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def is_tidy(folder):
    named = {blob.path for target in Index(folder).values() for blob in target.blobs()}
    return files_in(folder).keys() == named | {"index.json", ".nojit-journal"}


def interrupted(folder, step, fault):
    """Publishes NEW in a child, and strikes before its `step`th call into the system. Returns 0 if it has fewer."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    steps = itertools.count()

    def strike(frame, event, function):
        is_system = event == "c_call" and (
            function.__module__ in ("posix", "io", "_io") or function.__name__ == "flush"
        )
        if is_system and function.__name__ != "fspath" and next(steps) == step:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    status = 1
    try:
        sys.setprofile(strike)
        put(folder, NEW)
        sys.setprofile(None)
        status = 0 if next(steps) <= step else 2
    except nojit.Error:
        status = 2
    finally:
        os._exit(status)


def interrupt_at_every_step(root, fault):
    seen = set()
    for step in itertools.count():
        put(folder := Path(root, str(step)), OLD)
        status = interrupted(folder, step, fault)
        assert status in (0, 2, -signal.SIGKILL), (step, status)
        seen.add((contents_of(folder), status == 0))
        put(folder, LATER)
        assert is_tidy(folder), step
        if status == 0:
            break
    assert seen == {(OLD, False), (NEW, False), (NEW, True)}
    assert step > 30


def fill_the_disk(root, _):
    put(folder := Path(root), OLD)
    before = files_in(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    with pytest.raises(BuildError, match=r"cannot write the bundle in .*File too large"):
        put(folder, NEW)
    assert files_in(folder) == before


@pytest.mark.parametrize(
    ("scenario", "fault"), [(interrupt_at_every_step, "kill"), (interrupt_at_every_step, "full"), (fill_the_disk, "")]
)
def test_an_interrupted_build_leaves_a_whole_bundle_and_the_next_clears_up(project, scenario, fault):
    # In a process with no JAX in it, which can fork.
    script = f"import runpy, sys; runpy.run_path({__file__!r})[{scenario.__name__!r}](*sys.argv[1:])"
    subprocess.run([sys.executable, "-B", "-c", script, project.out, fault], env=project.environment(), check=True)


def test_eight_builds_into_one_folder_beside_a_reader(built):
    choices = [(16,), (64,), (16, 64)]
    builds = []
    for at in range(8):
        (built.root / str(at)).mkdir()
        shutil.copy(built.declare("cpu", rows=choices[at % 3]).manifest, built.root / str(at))
        builds.append(built.start("build", at, "--out", "out"))
    with ThreadPoolExecutor(1) as thread:
        outputs = thread.submit(lambda: [build.communicate()[0] for build in builds])
        while True:
            assert nojit.load(built.out, target="cpu")["toy/scale"].buckets["rows"] in choices
            if outputs.done():
                break
    assert [build.returncode for build in builds] == [0] * 8, outputs.result()
    assert any(Index(built.out).digest in output for output in outputs.result())
    assert is_tidy(built.out)


def test_writers_take_turns(tmp_path):
    bundles = [(b"shared", b"%d" % at, b"%d" % (at + 1)) for at in range(64)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(put, itertools.repeat(tmp_path), bundles))
    assert contents_of(tmp_path) in bundles
    assert is_tidy(tmp_path)


@pytest.mark.parametrize("and_back", [False, True])
def test_a_load_that_a_build_overtakes_starts_again(built, monkeypatch, and_back):
    def overtaken(folder, blob):
        monkeypatch.setattr(nojit.bundle, "read_blob", read_blob)
        built.declare("cpu", rows=(64,)).build()
        try:
            return read_blob(folder, blob)
        finally:
            if and_back:
                built.declare("cpu", rows=(16,)).build()

    built.declare("cpu", rows=(16,)).build()
    monkeypatch.setattr(nojit.bundle, "read_blob", overtaken)
    assert nojit.load(built.out, target="cpu")["toy/scale"].buckets == {"rows": (16,) if and_back else (64,)}


def test_a_server_outlives_its_bundle(built):
    scale = nojit.load(built.out, target="cpu")["toy/scale"]
    built.declare("cuda:sm90").build()
    assert is_tidy(built.out)
    assert scale(np.ones(50, np.float32)).tolist() == [2] * 50


def test_other_files_stay_even_those_that_look_like_blobs(tmp_path):
    theirs = {"README.md": b"read me", "blobs/notes": b"notes", describe(b"weights").path: b"weights"}
    (tmp_path / "blobs").mkdir()
    for name, content in theirs.items():
        (tmp_path / name).write_bytes(content)
    for contents in (OLD, NEW, LATER):
        put(tmp_path, contents)
    assert files_in(tmp_path).items() >= theirs.items()
    assert files_in(tmp_path).keys() - theirs.keys() == {"index.json", ".nojit-journal", describe(b"later").path}


@pytest.mark.parametrize("left", [0, 100, None], ids=["emptied", "cut", "deleted"])
def test_a_lost_index_strands_no_blob_and_costs_no_other_file(tmp_path, left):
    put(tmp_path, OLD)
    (theirs := tmp_path / describe(b"weights").path).write_bytes(b"weights")
    if left is not None:
        os.truncate(tmp_path / "index.json", left)
        with pytest.raises(BuildError, match="; remove it, or choose"):
            put(tmp_path, NEW)
    (tmp_path / "index.json").unlink()
    put(tmp_path, NEW)
    theirs.unlink()
    assert contents_of(tmp_path) == NEW
    assert is_tidy(tmp_path)


def test_a_bundle_that_came_without_a_journal_is_replaced_or_else_its_blobs_are_named(tmp_path):
    put(tmp_path, OLD)
    (tmp_path / ".nojit-journal").unlink()
    put(tmp_path, NEW)
    assert is_tidy(tmp_path)
    (tmp_path / ".nojit-journal").unlink()
    os.truncate(tmp_path / "index.json", 100)
    with pytest.raises(BuildError, match=r"remove it and its blobs in .*/blobs,"):
        put(tmp_path, LATER)


def test_a_folder_does_not_depend_on_what_it_held_before(tmp_path):
    for contents in (OLD, LATER, NEW):
        put(tmp_path / "used", contents)
    put(tmp_path / "fresh", NEW)
    assert files_in(tmp_path / "used") == files_in(tmp_path / "fresh")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("index.json", b'{"pages": []}'),
        ("index.json", b""),
        ("index.json", b'{"format": 1, "targets": {"all": "make all"}}'),
        ("index.json/page", b"mine"),
        ("blobs", b"mine"),
        (describe(b"old").path, b"mine"),
    ],
)
def test_a_file_that_is_in_the_way_is_refused_and_kept(tmp_path, name, content):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BuildError, match=name.partition("/")[0]):
        put(tmp_path, OLD)
    assert files_in(tmp_path) == {name: content}


@pytest.mark.parametrize("name", ["index.json", "blobs"])
def test_a_link_into_another_bundle_is_refused(tmp_path, name):
    put(tmp_path / "other", OLD)
    (tmp_path / name).symlink_to(tmp_path / "other" / name)
    with pytest.raises(BuildError, match="is a link"):
        put(tmp_path, NEW)
    assert contents_of(tmp_path / "other") == OLD


def test_a_build_mends_its_damaged_blobs(tmp_path):
    put(tmp_path, OLD)
    (tmp_path / describe(b"old").path).write_bytes(b"odd")
    (tmp_path / describe(b"shared").path).unlink()
    put(tmp_path, OLD)
    assert contents_of(tmp_path) == OLD


def test_an_index_that_would_not_load_does_not_replace_the_old_one(tmp_path):
    put(tmp_path, OLD)
    before = files_in(tmp_path)
    with pytest.raises(BuildError, match=r"was not written: cpu\.fingerprint\.jax: expected a string"):
        publish(tmp_path, {"cpu": TargetEntry({"jax": 1}, {})}, {})
    assert files_in(tmp_path) == before
