import pytest
from click.testing import CliRunner

from nojit_aot.cli import main
from support.xla_ops import TABLES, specs_of, write_bundle


@pytest.fixture(scope="session")
def store_folder(tmp_path_factory):
    """A `cpu` bundle with one op, "toy/store", whose buckets are rows = [4, 8] and picks = [3]."""
    folder = tmp_path_factory.mktemp("store")
    return write_bundle(folder, specs_of(folder, {"store": TABLES["store"]}))


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Runs `nojit plan` on a log with this content, in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(content, *options, status=0):
        (tmp_path / "log").write_bytes(content.encode() if isinstance(content, str) else content)
        result = CliRunner().invoke(main, ["plan", "log", *map(str, options)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
