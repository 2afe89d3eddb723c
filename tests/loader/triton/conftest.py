import pytest

import nojit
from support.fake_gpu import on_gpu
from support.fake_triton import FakeTriton
from support.recordings import Workshop, forget, usual_traffic


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture
def gpu(monkeypatch, caches):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(caches / "triton"))
    forget()
    yield FakeTriton(capabilities=[(9, 0), (9, 0), (8, 9)]).install(monkeypatch)
    forget()


@pytest.fixture
def workshop(tmp_path, caches):
    return Workshop(tmp_path, caches / "nojit")


@pytest.fixture(scope="session")
def recorded(tmp_path_factory, caches):
    """The usual traffic, recorded over the fake driver and built. It has the JIT's own launches too."""
    workshop = Workshop(tmp_path_factory.mktemp("recorded"), caches / "nojit")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(caches / "triton"))
        workshop.jit_launches = FakeTriton().install(patch).jit_launches
        workshop.merged = workshop.record(lambda: usual_traffic(on_gpu))
    workshop.build()
    return workshop


@pytest.fixture
def strict(gpu, recorded):
    with nojit.load(recorded.bundle).serve_triton(strict=True) as serving:
        yield serving
