"""A real Dask scheduler and workers, on loopback."""

import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nojit_aot.errors import BuildError
from support.hangs import hang_in_64_rows, killed_while_hanging

distributed = pytest.importorskip("distributed", reason="Dask is an extra")

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


class Cluster:
    def __init__(self, client):
        self.client, self.address, self.workers = client, client.scheduler.address, []

    def add(self, environment, *flags):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", self.address, "--nthreads=1", *flags]
        command += ["--no-dashboard", *(f"--{name.replace('_', '-')}={value}" for name, value in LOOPBACK.items())]
        self.workers.append(subprocess.Popen(command, env=environment, start_new_session=True))
        self.client.wait_for_workers(len(self.workers), timeout=120)


@pytest.fixture
def cluster():
    options = {"n_workers": 0, "scheduler_port": 0, "scheduler_kwargs": {"dashboard": False}, **LOOPBACK}
    with distributed.LocalCluster(**options) as scheduler, distributed.Client(scheduler) as client:
        yield (cluster := Cluster(client))
        for worker in cluster.workers:
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()


def test_a_cluster_that_loses_a_worker_builds_the_same_bundle(built, cluster, command):
    built.declare("cuda:sm90 cpu", rows=(16, 64), scale='fault = "parent"')
    built.build(out=built.root / "local")
    (built.package / "fuse").touch()
    for _ in range(2):
        cluster.add(built.environment(), "--no-nanny")
    output = command("build", built.manifest, "--out", built.out, "--scheduler", cluster.address, "--no-cache")
    assert "Traced 4 buckets, compiled 4 artifacts" in output
    assert {worker.poll() for worker in cluster.workers} == {None, -signal.SIGKILL}
    command("diff", built.root / "local", built.out, "--exit-code")


def lose_the_only_worker(project, cluster):
    project.declare("tpu:v6e", rows=(64,), scale='fault = "parent"')
    (project.package / "fuse").touch()
    cluster.add(project.environment(), "--no-nanny")


def test_a_build_that_loses_all_workers_says_so_and_then_fails(project, cluster, monkeypatch, caplog):
    monkeypatch.setattr("nojit_aot.workers.cluster.NEW_WORKER_SECONDS", 1)
    lose_the_only_worker(project, cluster)
    with pytest.raises(BuildError, match=r"the Dask cluster at tcp://.*0/1 workers"):
        project.build(scheduler=cluster.address)
    assert "has lost all its workers; waiting 1 s" in caplog.text


def test_a_build_that_loses_all_workers_goes_on_with_a_new_one(project, cluster, monkeypatch):
    lose_the_only_worker(project, cluster)
    with ThreadPoolExecutor(1) as thread:

        def replace_the_worker(record):
            cluster.workers.pop().wait()
            thread.submit(cluster.add, project.environment(), "--no-nanny")

        monkeypatch.setattr(logging.getLogger("nojit_aot.workers.cluster"), "filters", [replace_the_worker])
        assert project.build(scheduler=cluster.address).traced == 1
    assert list(project.package.glob("blown-*"))


def test_a_killed_build_leaves_no_job_running_on_the_cluster(project, cluster):
    hang_in_64_rows(project.declare("tpu:v6e", rows=(64,)))
    cluster.add(project.environment(), "--no-nanny")
    command = project.start("build", "toy.toml", "--lower-only", "--scheduler", cluster.address)
    assert killed_while_hanging(command, project.root, signal.SIGTERM) == []


def test_a_worker_with_another_toolchain_is_refused(project, cluster):
    (project.root / "old/triton").mkdir(parents=True)
    (project.root / "old/triton/__init__.py").write_text("__version__ = '3.5.0'")
    cluster.add(project.environment(PYTHONPATH=os.pathsep.join([str(project.root / "old"), *sys.path])), "--no-nanny")
    with pytest.raises(BuildError, match=r"worker tcp://127.0.0.1:\d+: .* another toolchain: triton is .* there"):
        project.declare("cuda:sm90").build(scheduler=cluster.address)
    assert not project.out.exists()


def test_a_worker_with_other_op_code_is_refused_until_it_has_the_same(built_once, built, cluster, new_project):
    theirs = new_project(built.root / "theirs", built.name)
    theirs.edit("helpers.py", "x + 10", "x + 11")
    cluster.add(theirs.environment(), "--nanny")
    sys.path.remove(str(theirs.root))
    built.declare("cuda:sm90", rows=(32,))
    with pytest.raises(BuildError, match=rf"Dask worker tcp://.* has other code.*the source of {built.name} is"):
        built.build(scheduler=cluster.address)
    theirs.edit("helpers.py", "x + 11", "x + 10")
    again = built.build(scheduler=cluster.address)
    assert (again.traced, again.compiled) == (1, 0)


def test_a_cluster_with_no_workers_is_an_error_unless_there_is_nothing_to_do(built, cluster):
    import dask

    assert built.build(scheduler=cluster.address).digest == built.first.digest
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), pytest.raises(BuildError, match="0/1 workers"):
        built.build(scheduler=cluster.address, cache=None)
