import itertools
import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner
from hypothesis import settings

from nojit_aot.build import build
from nojit_aot.cli import main
from nojit_aot.manifest import read_manifest
from support.pages import ROOT

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

_serial = itertools.count()


class Project:
    """A folder with its own copy of the toy ops, a manifest, a cache and a bundle."""

    def __init__(self, root, package=None):
        self.root, self.name = root, package or f"toy{next(_serial)}"
        self.package, self.manifest = root / self.name, root / "toy.toml"
        self.cache, self.out = root / "cache", root / "out"
        shutil.copytree(ROOT / "tests/support/toy", self.package, ignore=shutil.ignore_patterns("__pycache__"))

    def declare(self, targets, rows=(16,), **ops):
        """Each op is named after its kernel, and given as further lines of its table."""
        tables = (
            f'[ops.{name}]\nkernel = "{self.name}.ops:{name.upper()}"\nbuckets.rows = {list(rows)}\n{lines}\n'
            for name, lines in (ops or {"scale": ""}).items()
        )
        self.manifest.write_text(f"targets = {targets.split()}\n{''.join(tables)}")
        return self

    def edit(self, file, old, new):
        path = self.package / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def build(self, **options):
        options = {"cache": self.cache, "lower_only": True} | options
        return build(read_manifest(self.manifest), options.pop("out", self.out), **options)

    def environment(self, **more):
        return os.environ | {"PYTHONPATH": os.pathsep.join([str(self.root), *sys.path])} | more

    def start(self, *arguments, before="", **environment):
        """The command, in a process of its own that first runs `before`."""
        command = [sys.executable, "-c", f"{before}\nfrom nojit_aot.cli import main; main()", *map(str, arguments)]
        environment = self.environment(NOJIT_CACHE=str(self.cache)) | environment
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=self.root, env=environment, text=True, **pipes)

    def run(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        output, _ = process.communicate()
        assert process.returncode == status, output
        assert "Traceback" not in output
        return output


@pytest.fixture
def new_project(monkeypatch):
    def new(root, package=None):
        project = Project(root, package)
        monkeypatch.syspath_prepend(root)
        return project

    return new


@pytest.fixture
def project(new_project, tmp_path):
    return new_project(tmp_path)


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built")).declare("cuda:sm90 tpu:v6e cpu", rows=(16, 64))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(project.root)
        project.first = project.build()
    return project


@pytest.fixture
def built(built_once, new_project, tmp_path):
    """A copy, in another folder, of a project that was built for every platform."""
    project = new_project(tmp_path / "copy", built_once.name)
    shutil.copy(built_once.manifest, project.manifest)
    for folder in ("cache", "out"):
        shutil.copytree(built_once.root / folder, project.root / folder)
    project.first = built_once.first
    return project


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs `nojit` in this process, and returns what it printed."""
    monkeypatch.setenv("NOJIT_CACHE", str(tmp_path / "default-cache"))
    monkeypatch.setenv("NOJIT_TRACEBACK", "1")

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run
