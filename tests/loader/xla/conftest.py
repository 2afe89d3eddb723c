import pytest

from support.xla_ops import TABLES, specs_of, write_bundle


@pytest.fixture(scope="session")
def toy_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    return write_bundle(folder, specs_of(folder, TABLES))
