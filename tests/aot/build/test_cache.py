"""What makes a build do work again, and what does not."""

import dataclasses
import os
import re
import shutil
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import nojit
import nojit_aot
from nojit.format.index import Index
from nojit_aot.authoring.targets import parse_target
from nojit_aot.build.cache import Store
from nojit_aot.build.jobs import Jobs
from nojit_aot.build.toolchain import Toolchain
from nojit_aot.errors import BuildError
from nojit_aot.manifest import read_manifest
from nojit_aot.spec import OpSpec


def cubins(project, name="toy/scale", target="cuda:sm90"):
    op = Index(project.out)[target].ops[name]
    return {blob for variant in op.variants for _, blob in op.artifacts(variant)}


def work(built):
    return built.traced, built.compiled


def test_an_unchanged_build_in_another_folder_starts_no_process_and_imports_no_compiler(built):
    forbid = "import sys, subprocess; sys.modules.update(jax=None, jaxlib=None, triton=None); del subprocess.Popen"
    before = (built.out / "index.json").stat()
    output = built.run("build", "toy.toml", "--out", "out", "--lower-only", before=forbid)
    assert work(built.first) == (6, 4)
    assert "Traced 0 buckets, compiled 0 artifacts, reused 4." in output
    assert built.first.digest in output
    assert (built.out / "index.json").stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        pytest.param("helpers.py", "x + 10", "x + 11", id="a helper's body"),
        pytest.param("gpu.py", "constexpr(100)", "constexpr(101)", id="a global constant"),
        pytest.param("constants.py", "constexpr(1)", "constexpr(2)", id="a constant of another module"),
        pytest.param("gpu.py", "32))", "32), num_warps=2)", id="a launch option"),
    ],
)
def test_an_edit_gives_new_cubins_and_leaves_the_other_targets_alone(built, file, old, new):
    before = cubins(built)
    built.edit(file, old, new)
    assert work(built.build()) == (6, 2)
    assert not before & cubins(built)
    assert not any((built.out / blob.path).exists() for blob in before)


def test_an_edit_that_python_would_miss_is_seen_and_undoing_it_is_free(built, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    built.run("--version", before=f"import {built.name}.host")  # leaves a .pyc file
    stamp = (source := built.package / "host.py").stat()
    built.edit("host.py", "x * params", "x + params")
    os.utime(source, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    built.declare("cpu")
    assert work(built.build()) == (1, 1)
    assert nojit.load(built.out, target="cpu")["toy/scale"](np.float32([5])).tolist() == [7]
    built.edit("host.py", "x + params", "x * params")
    assert work(built.build()) == (0, 0)
    assert nojit.load(built.out, target="cpu")["toy/scale"](np.float32([5])).tolist() == [10]


def test_comments_and_line_numbers_compile_nothing(built):
    for file in ("gpu.py", "host.py"):
        built.edit(file, "from . import", "# Moved down.\nfrom . import")
    built.edit("helpers.py", "x + 10", "x + 10  # ten")
    again = built.build()
    assert (work(again), again.digest) == ((6, 0), built.first.digest)


READS = {
    "a file, through a thread": "ThreadPoolExecutor().submit(np.loadtxt, DATA).result()",
    "a file, through a subprocess": "float(subprocess.check_output(['cat', DATA]))",
    "whether a file is there": "2 + DATA.with_name('3').exists()",
    "a variable": "float(os.environ['TOY_FACTOR'])",
}


@pytest.mark.parametrize("read", READS)
def test_an_op_that_declares_no_sources_is_traced_every_time_and_compiled_when_it_changes(project, monkeypatch, read):
    project.edit("ops.py", "sources=(__package__,), ", "")
    imports = "import os, pathlib, subprocess, numpy as np\nfrom concurrent.futures import ThreadPoolExecutor\n"
    project.edit("host.py", "from .", f"{imports}DATA = pathlib.Path(__file__).with_name('data')\nfrom .")
    project.edit("host.py", "params.factor", f"float({READS[read]})")
    for factor, compiled in [(2, 1), (3, 1), (3, 0)]:
        (project.package / "data").write_text(str(factor))
        (project.package / str(factor)).touch()
        monkeypatch.setenv("TOY_FACTOR", str(factor))
        assert work(project.declare("cpu").build()) == (1, compiled)
        assert nojit.load(project.out)["toy/scale"](np.float32([5])).tolist() == [5 * factor]


def test_each_package_that_an_op_declares_counts_and_must_exist(project):
    project.edit("ops.py", "sources=(__package__,)", f"sources=('{project.name}_factor',)")
    project.edit("host.py", "params.factor", f"__import__('{project.name}_factor').FACTOR")
    with pytest.raises(BuildError, match=f"cannot find the source of {project.name}_factor"):
        project.declare("tpu:v6e").build()
    for factor, traced in [(2, 1), (2, 0), (3, 1)]:
        (project.root / f"{project.name}_factor.py").write_text(f"FACTOR = {factor}")
        assert project.build().traced == traced
    project.edit("host.py", "x *", "x +")  # its own package counts unnamed
    assert project.build().traced == 1


def test_an_edit_during_a_build_is_refused(project):
    project.edit("host.py", "    faults.strike", "    open(__file__, 'a').write('# edited')\n    faults.strike")
    with pytest.raises(BuildError, match=f"changed during the build: the source of {project.name}"):
        project.declare("tpu:v6e").build()


def test_names_order_and_unrelated_settings_do_no_work(built, monkeypatch):
    for name in ("TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "USER", "BUILD_NUMBER"):
        monkeypatch.setenv(name, "other")
    for file in built.package.iterdir():
        os.utime(file)
    built.declare("cpu cuda:sm90", rows=(64,))
    built.manifest.write_text(built.manifest.read_text().replace("ops.scale", "ops.renamed"))
    assert work(built.build()) == (0, 0)
    assert list(Index(built.out)["cpu"].ops) == ["toy/renamed"]


def test_another_architecture_or_ptxas_compiles_again(built, monkeypatch):
    import triton

    built.declare("cuda:sm80")
    assert work(built.build()) == (1, 1)
    ptxas = built.root / "ptxas"
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    seen = [cubins(built, target="cuda:sm80")]
    for flags in ("-O1", "-O0"):  # at one path, and of one version
        ptxas.write_text(f'#!/bin/sh\nexec {Path(triton.__file__).parent}/backends/nvidia/bin/ptxas "$@" {flags}\n')
        ptxas.chmod(0o755)
        assert work(built.build()) == (1, 1)
        assert cubins(built, target="cuda:sm80") not in seen
        seen.append(cubins(built, target="cuda:sm80"))


def trace_key(spec, **environment):
    return Jobs(Toolchain(environment), False).trace(spec, next(spec.variants())).key


def test_every_field_of_a_spec_is_in_the_key_but_for_its_names(project):
    (spec,) = read_manifest(project.declare("cuda:sm90").manifest)

    @dataclasses.dataclass(frozen=True)
    class Extended(OpSpec):
        later: int = 0

    others = [
        dataclasses.replace(spec, target=parse_target("cuda:sm89")),
        dataclasses.replace(spec, kernel=f"{project.name}.ops:NEGATE"),
        dataclasses.replace(spec, keys=spec.keys | {"factor": 3}),
        dataclasses.replace(spec, buckets={"rows": (32,)}),
        dataclasses.replace(spec, static={"slots": (8,)}),
        dataclasses.replace(spec, shards=2),
        Extended(**vars(spec), later=1),
        Extended(**vars(spec), later=2),
    ]
    assert len(set(map(trace_key, [spec, *others]))) == len(others) + 1
    assert trace_key(dataclasses.replace(spec, name="a/b", origins={}, buckets={"rows": (16, 99)})) == trace_key(spec)


@pytest.mark.parametrize(
    ("target", "own", "foreign", "compiler"),
    [("cuda:sm90", "PTXAS_OPTIONS", "XLA_FLAGS", "triton"), ("cpu", "XLA_FLAGS", "PTXAS_OPTIONS", "jaxlib")],
)
def test_a_target_s_own_compiler_and_settings_are_in_the_key(project, target, own, foreign, compiler):
    (spec,) = read_manifest(project.declare(target).manifest)
    keys = [trace_key(spec), trace_key(spec, **{own: "-a"}), trace_key(spec, **{own: "-b"})]
    assert trace_key(spec, **{foreign: "-a"}) == keys[0]
    (project.root / compiler).mkdir()
    for file, content in [("__init__.py", "1"), ("__init__.py", "2"), ("tool", "old"), ("tool", "newer")]:
        (project.root / compiler / file).write_text(content)
        keys.append(trace_key(spec))
    assert len(set(keys)) == len(keys)


def test_the_builder_s_own_code_is_in_the_key_as_far_as_a_job_runs_it(project):
    for package in (nojit, nojit_aot):
        shutil.copytree(Path(package.__file__).parent, project.root / package.__name__)
    script = """
import sys
import nojit_aot.build.jobs, nojit_aot.backends.cuda.jobs, nojit_aot.workers.serve, nojit_aot.backends.xla.jobs
from nojit_aot.build.toolchain import UNUSED_BY_JOBS, Toolchain
print(Toolchain({}).facts("cuda")["the source of nojit_aot"])
for file in ("cli/build.py", "backends/cuda/compile.py"):
    with open(f"nojit_aot/{file}", "a") as source:
        source.write("EDITED = 1")
    print(Toolchain({}).facts("cuda")["the source of nojit_aot"])
sys.exit(", ".join(name for name in sys.modules if name.replace(".", "/").startswith(UNUSED_BY_JOBS)) or 0)
"""
    original, other_command, other_compile = project.run(before=script).split()
    assert original == other_command != other_compile


def test_a_worker_traces_without_torch_and_an_op_may_still_import_it(project):
    pytest.importorskip("torch")
    project.declare("cuda:sm90")
    script = """
import pathlib, sys
from nojit_aot.backends.cuda.jobs import trace
from nojit_aot.errors import BuildError
from nojit_aot.manifest import read_manifest
trace(*read_manifest(pathlib.Path("toy.toml")))
print("torch" in sys.modules)
import torch
sys.exit()
"""
    assert project.run(before=script).split() == ["False"]


def test_a_damaged_cache_costs_only_time(built):
    built.declare("cuda:sm90", rows=(16, 64))
    digest = built.build().digest
    entries = sorted(built.cache.iterdir())
    contents = [entry.read_bytes() for entry in entries]
    for at, (entry, content) in enumerate(zip(entries, contents, strict=True)):
        flipped = content[:-1] + bytes([content[-1] ^ 1])
        entry.write_bytes([b"", content[:-1], flipped, contents[at - 1]][at % 4])
        assert Store(built.cache).get(entry.stem) is None
    again = built.build()
    assert (work(again), again.digest) == ((2, 2), digest)
    assert work(built.build()) == (0, 0)


def test_a_cache_at_a_url_serves_a_build_and_can_be_pruned(built, command):
    url, local = f"memory://{built.name}/team", Store(built.cache)
    for entry in built.cache.iterdir():
        Store(url).put(entry.stem, local.get(entry.stem))
    assert work(built.build(cache=url)) == (0, 0)
    assert "Kept 0 entries" in command("cache", "prune", "--cache", url, "--days", 0)
    assert Store(url).get(entry.stem) is None


def test_an_unreachable_cache_warns_once_and_shows_no_password(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"ftp://team:hunter2@127.0.0.1:{closed.getsockname()[1]}/cache"
        output = project.run("build", project.declare("tpu:v6e").manifest, "--lower-only", "--cache", url)
    (warning,) = (line for line in output.splitlines() if "the cache" in line)
    assert "Traced 1 buckets" in output
    assert re.match(r"cannot read or write the cache at ftp://127.0.0.1:\d+/cache .*refused.*without it", warning)
    assert "hunter2" not in output


@pytest.mark.parametrize("location", ["{}/file", "{}/file/below", "nosuch://bucket"])
def test_a_location_that_cannot_be_a_cache_is_always_a_miss(tmp_path, location, caplog):
    (tmp_path / "file").write_text("mine")
    store = Store(location.format(tmp_path))
    for _ in range(3):
        store.put("0" * 64, b"content")
        assert store.get("0" * 64) is None
    assert 1 <= len(caplog.messages) <= 2
    assert (tmp_path / "file").read_text() == "mine"


def test_pruning_keeps_what_was_used_last_and_all_that_is_not_ours(tmp_path, command):
    store, keys = Store(tmp_path), [str(digit) * 64 for digit in range(4)]
    for age, key in enumerate(keys):
        store.put(key, bytes(1000))
        os.utime(tmp_path / f"{key}.nojit", (time.time() - (age * 20 + 1) * 86400,) * 2)
    foreign = {tmp_path / "notes.nojit", tmp_path / keys[0]}
    for file in foreign:
        file.touch()
        os.utime(file, (0, 0))
    assert store.get(keys[3])
    assert "Removed 1 entries" in command("cache", "prune", "--cache", tmp_path)
    assert "Removed 1 entries" in command("cache", "prune", "--cache", tmp_path, "--gigabytes", 2.5e-6)
    assert set(tmp_path.iterdir()) == foreign | {tmp_path / f"{key}.nojit" for key in (keys[0], keys[3])}
