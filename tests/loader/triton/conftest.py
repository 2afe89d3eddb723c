import pytest
import triton

from nojit.triton.recorder import Recorder
from nojit_aot import recording
from nojit_aot.build import build
from nojit_aot.manifest import read_manifests
from nojit_aot.manifest.recordings import journal_path
from support import recorded_kernels as kernels
from support.fake_gpu import on_gpu
from support.fake_triton import FakeTriton


def forget():
    """Empty Triton's caches in memory, as a new process has them."""
    for value in vars(kernels).values():
        while isinstance(value, triton.runtime.KernelInterface):
            getattr(value, "device_caches", getattr(value, "cache", {})).clear()
            value = value.fn


class Workshop:
    """Records functions in this process, and builds the recording."""

    def __init__(self, folder, cache):
        self.file, self.bundle, self._cache = folder / "server.toml", folder / "bundle", cache

    def record(self, program):
        forget()
        recorder = Recorder(journal_path(self.file))
        try:
            program()
        finally:
            recorder.stop()
            forget()
        return recording.merge(self.file)

    def build(self):
        self.built = build(read_manifests([self.file]), self.bundle, jobs=2, cache=self._cache)
        return self.bundle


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


def usual_traffic(make):
    for case in kernels.CASES:
        for count in (256, 2048):
            case(make, count)
    kernels.scale(make, 256, bias=True)
    for case in (kernels.total, kernels.fill, kernels.copy):
        case(make, 40)
    kernels.mixed(make, 7, function=kernels.helpers.square, sign=kernels.Sign.KEEP)


@pytest.fixture(scope="session")
def recorded(tmp_path_factory, caches):
    """The usual traffic, recorded over the fake driver and built. It has the JIT's own launches too."""
    workshop = Workshop(tmp_path_factory.mktemp("recorded"), caches / "nojit")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(caches / "triton"))
        workshop.jit_launches = FakeTriton().install(patch).jit_launches
        workshop.merged = workshop.record(lambda: usual_traffic(on_gpu))
    workshop.build()
    workshop.traffic = usual_traffic
    return workshop
