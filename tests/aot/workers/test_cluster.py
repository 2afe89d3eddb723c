"""A real Dask scheduler and workers, on loopback."""

import os
import signal
import subprocess
import sys

import pytest

from nojit_aot.errors import BuildError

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
