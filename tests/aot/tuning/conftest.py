import json

import pytest

from nojit.format.index import Index
from nojit_aot.authoring.targets import parse_target
from nojit_aot.build import build
from nojit_aot.manifest import read_manifest
from nojit_aot.tuning import search

# Each single change wins, and so does their union, except that two warps suit only the smallest bucket.
TIMES = {
    "us rows=16 warps=2 block=16": 60,
    "us rows=16 warps=2": 70,
    "us warps=8 block=16": 75,
    "us warps=8": 80,
    "us warps=4 block=16": 90,
}


class Project:
    def __init__(self, root, cache, monkeypatch):
        self.root, self.cache = root, cache
        self.manifest, self.file, self._script = root / "m.toml", root / "m.tunings.json", root / "script.json"
        monkeypatch.setenv("BENCH_SCRIPT", str(self._script))
        self.declare()

    def declare(self, rows=(16, 64, 128), name="double", kernel="DOUBLE", more=""):
        table = f'[ops.{name}]\nkernel = "support.knobbed:{kernel}"\nbuckets.rows = {list(rows)}\n{more}'
        self.manifest.write_text(f'targets = ["cuda:sm90"]\n{table}')

    def script(self, script):
        self._script.write_text(json.dumps(script))
        self._script.with_suffix(".log").write_text("")

    def tune(self, script=TIMES, **options):
        self.script(script)
        options = {"cache": self.cache, "bench": "support.scripted_bench:Bench"} | options
        return search.tune([self.root], parse_target("cuda:sm90"), **options)

    def asked(self, stage):
        return [line for line in self._script.with_suffix(".log").read_text().splitlines() if line.startswith(stage)]

    def build(self, out="out"):
        build(read_manifest(self.manifest), self.root / out, cache=self.cache)
        return next(iter(Index(self.root / out)["cuda:sm90"].ops.values()))


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def project(tmp_path, cache, monkeypatch):
    return Project(tmp_path, cache, monkeypatch)


@pytest.fixture(scope="session")
def tuned_once(tmp_path_factory, cache):
    with pytest.MonkeyPatch.context() as patch:
        project = Project(tmp_path_factory.mktemp("tuned"), cache, patch)
        project.buckets = project.tune()
    return project


@pytest.fixture
def tuned(project, tuned_once):
    """A copy in another folder."""
    project.file.write_bytes(tuned_once.file.read_bytes())
    return project
