"""`nojit verify` keeps within a container's memory limit."""

import psutil
import pytest

from nojit_aot import verify
from nojit_aot.verify import memory
from support.xla_ops import TABLES, specs_of, write_bundle

V1 = "5:cpu,cpuacct:/other\n4:memory:/pod/box\n0::/\n"


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, text in {"cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}")
        monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)

    return enter


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/\n", {"memory.max": "1000\n"}, 1000),
        ("0::/pod/box\n", {"pod/box/memory.max": "max\n", "pod/memory.max": 2000, "other/memory.max": 1}, 2000),
        (V1, {"memory/pod/box/memory.limit_in_bytes": 3000, "memory/other/memory.limit_in_bytes": 1}, 3000),
        (V1, {"memory/memory.limit_in_bytes": 4000}, 4000),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("0::/\n", {}, None),
    ],
)
def test_the_limit_is_the_least_that_applies(container, membership, files, limit):
    container(membership, files)
    assert memory.memory_limit() == (limit or psutil.virtual_memory().total)


@pytest.mark.parametrize(("limit", "processes"), [(1 << 29, 1), (1 << 30, 2)])
def test_the_limit_decides_how_many_buckets_run_at_once(container, tmp_path, monkeypatch, limit, processes):
    container("0::/\n", {"memory.max": limit})
    monkeypatch.setattr(verify, "HOST_COPIES", 1)
    monkeypatch.setattr(verify, "_check_target", lambda pool, *_: [pool.size])
    folder = write_bundle(tmp_path, specs_of(tmp_path, {"halve": TABLES["halve"]}))
    assert list(verify.verify(folder, jobs=8))[1:] == [processes]
