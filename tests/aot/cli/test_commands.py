"""`nojit` as a command: its output, its failures, and what works in a plain install."""

import hashlib
import json
import types

import pytest

import nojit
from nojit.cuda import driver
from support.fake_gpu import FakeDriver

EXTRAS = ("jax", "jaxlib", "triton", "torch", "fsspec", "dask", "distributed", "matplotlib", "tomlkit")
PLAIN_INSTALL = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))"


def test_inspect_lists_each_artifact(built, command):
    report = json.loads(command("inspect", built.out, "--json"))
    assert report["digest"] == built.first.digest
    kinds = {"cpu": ("executable", "export"), "cuda:sm90": ("cubin",), "tpu:v6e": ("export",)}
    assert [(each["op"], each["target"], each["bucket"], each["kind"]) for each in report["artifacts"]] == [
        ("toy/scale", target, {"rows": rows}, kind) for target in kinds for rows in (16, 64) for kind in kinds[target]
    ]
    for each in report["artifacts"]:
        content = (built.out / each["path"]).read_bytes()
        assert (hashlib.sha256(content).hexdigest(), len(content)) == (each["sha256"], each["bytes"])
    table = command("inspect", built.out)
    assert all(text in table for text in (*kinds, "toy/scale", "scratch", built.first.digest))


@pytest.mark.parametrize(("capability", "reason"), [((9, 0), None), ((8, 9), "GPU 0 has compute capability 8.9")])
def test_inspect_says_what_this_machine_can_run(built, command, monkeypatch, capability, reason):
    gpu = FakeDriver(capabilities=[capability]).install(monkeypatch)
    targets = json.loads(command("inspect", built.out, "--json"))["targets"]
    assert all(target.pop("built_with") for target in targets.values())
    assert targets["cpu"] == {"runs_here": True, "reason": None}
    assert targets["tpu:v6e"] == {"runs_here": False, "reason": "this machine has no TPU"}
    reason = reason and f"built for sm_90a, but {reason}"
    assert targets["cuda:sm90"] == {"runs_here": not reason, "reason": reason, "oldest_driver": "12.0"}
    assert gpu.modules == []


@pytest.mark.parametrize(("status", "has_gpu"), [(100, False), (34, False), (803, True)])
def test_a_broken_driver_is_reported_and_cpu_serves_only_where_there_is_no_gpu(built, monkeypatch, status, has_gpu):
    library = FakeDriver()
    library.cuInit = lambda flags: status
    monkeypatch.setattr(driver, "ctypes", types.SimpleNamespace(CDLL=lambda name: library))
    monkeypatch.setattr(driver, "library", driver.library.__wrapped__)
    if has_gpu:
        with pytest.raises(nojit.IncompatibleBundleError, match="cuda:sm90: cuInit failed with CUDA error 803"):
            nojit.load(built.out)
    assert nojit.load(built.out, target="cpu" if has_gpu else None).target == "cpu"


def test_a_plain_install_can_inspect_compare_and_check_hashes(built):
    table = built.run("inspect", "out", before=PLAIN_INSTALL)
    assert all(text in table for text in ("toy/scale", "registers", "cannot run it: JAX is not installed"))
    assert "No differences" in built.run("diff", "out", "out", before=PLAIN_INSTALL)
    (built.root / "sitecustomize.py").write_text(PLAIN_INSTALL)  # for its worker processes too
    output = built.run("verify", "out")
    assert output.startswith("ok      the hashes of 8 files")
    assert "not run cpu: JAX is not installed" in output
    (blob := next((built.out / "blobs").iterdir())).write_bytes(b"")
    assert blob.name in built.run("verify", "out", before=PLAIN_INSTALL, status=1)


def test_a_plain_install_can_write_a_manifest_and_names_a_missing_file(project):
    config = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
    (project.root / "small.json").write_text(json.dumps(config))
    assert "Wrote shapes/small.toml" in project.run("init", "small.json", before=PLAIN_INSTALL)
    assert project.run("init", "large.json", status=1) == "Error: large.json: No such file or directory\n"


def test_a_command_that_needs_an_extra_names_it(project):
    output = project.run("build", project.declare("cpu").manifest, "--scheduler", "x", before=PLAIN_INSTALL, status=1)
    assert 'pip install "nojit[dask]"' in output
    (project.root / "jax.py").write_text("raise ModuleNotFoundError(\"No module named 'jax'\")")
    assert 'pip install "nojit[build]"' in project.run("build", project.manifest, status=1)


def test_build_defaults_to_shapes_artifacts_and_a_local_cache(built):
    (built.root / "shapes").mkdir()
    built.manifest.rename(built.root / "shapes/toy.toml")
    (built.root / "xdg").mkdir()
    built.cache.rename(built.root / "xdg/nojit")
    output = built.run(
        "build", "--target", "tpu:v6e", "--lower-only", NOJIT_CACHE="", XDG_CACHE_HOME=built.root / "xdg"
    )
    assert "Traced 0 buckets" in output
    assert "Built artifacts for tpu:v6e in" in output
    assert "lowered only" in output
    assert (built.root / "artifacts/index.json").exists()


def test_without_a_cache_all_is_done_again_and_each_job_is_logged(built, command):
    output = command("build", built.manifest, "--out", built.out, "--target=tpu:v6e", "--lower-only", "--no-cache")
    assert "[3/3] trace toy/scale for tpu:v6e (rows=" in output
    assert not (built.root.parent / "default-cache").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("build", 1, "shapes: No such file or directory"),
        ("build out", 1, "out: there is no manifest"),
        ("build out/index.json", 1, "index.json: not valid TOML"),
        ("build toy.toml --target sm90", 2, "did you mean 'cuda:sm90'?"),
        ("build toy.toml --jobs 0", 2, "--jobs"),
        ("build toy.toml --out toy.toml", 2, "is a file"),
        ("build toy.toml --out toy.toml/below --lower-only --cache cache", 1, "cannot write the bundle in toy.toml"),
        ("inspect nowhere", 1, "there is no nowhere/index.json"),
        ("inspect toy.toml", 1, "there is no toy.toml/index.json"),
        ("verify nowhere", 1, "there is no nowhere/index.json"),
        ("verify out --target cuda:sm120", 1, "1 of the checks failed"),
        ("diff out nowhere", 1, "nowhere/index.json"),
        ("cache prune --cache nosuch://bucket", 1, "cannot prune the cache at nosuch://bucket"),
    ],
)
def test_a_failure_is_a_short_message(built, command, monkeypatch, arguments, status, message):
    monkeypatch.chdir(built.root)
    output = command(*arguments.split(), status=status)
    assert message in output.splitlines()[-1]
    assert len(output.splitlines()) <= 4


def test_even_a_fault_in_an_op_s_declaration_is_a_short_message(project):
    project.edit("ops.py", "return Signature(", "return 1 / 0 or Signature(")
    output = project.run("build", project.declare("cpu").manifest, status=1)
    assert output.splitlines()[-1] == "Error: ZeroDivisionError: division by zero; NOJIT_TRACEBACK=1 shows where"


SERVE = """
import os, sys
def forbid(event, arguments):
    writes = event == "open" and not isinstance(arguments[0], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (writes and arguments[0] != os.devnull) or event in ("os.mkdir", "os.rename", "os.remove", "os.utime"):
        os.write(1, f"{event} {arguments}".encode())
        os._exit(3)
sys.addaudithook(forbid)
import numpy as np, nojit
print(nojit.load("out", target="cpu")["toy/scale"](np.float32([21])).tolist())
sys.exit()
"""


def test_a_read_only_bundle_and_no_home_are_enough(built):
    """Modes do not bind root, so every attempt to write is also caught."""
    paths = [built.out, *built.out.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    try:
        nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(built.manifest / "nowhere"))
        output = built.run(before=SERVE, PYTHONDONTWRITEBYTECODE="1", JAX_PLATFORMS="cpu", **nowhere)
        assert output.endswith("[42.0]\n")
    finally:
        for path in paths:
            path.chmod(0o755)
