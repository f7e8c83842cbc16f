"""`muster ray restart`, under a cluster that was started as an operator starts one. It passes on every release."""

import shutil
import sys
from pathlib import Path

import psutil
import pytest
from bare import SERVER
from harness import BIN, Redis, eventually, free_port, one_line
from testbed import MINOR, OBJECT_STORE_BYTES

PYTHON = ["--python", sys.executable]
CALL = """
import ray, sys
from workloads import Tally
ray.init(sys.argv[1], namespace="main")
actor = Tally.options(name="kept", lifetime="detached", get_if_exists=True, resources={"worker": 1}).remote()
group = ray.util.placement_group([{"worker": 9}])
ray.get(group.ready(), timeout=60)
print("count", ray.get(actor.add.remote()))
"""


@pytest.fixture
def site(home):
    """Ray's own GCS is installed, until the test's end."""
    del home.env["MUSTER_GCS"]
    (home.directory / "ray_bootstrap_config.yaml").write_text("{}")
    home.env.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", PYTHONUNBUFFERED="1")
    home.env.update(PYTHONPATH=str(Path(__file__).parent), PYTHONDONTWRITEBYTECODE="1")
    if MINOR >= 61:
        (home.directory / ".ray").mkdir()
        (home.directory / ".ray/auth_token").write_text("Ray-asks-for-one-by-default")
    home.muster("ray", "uninstall", *PYTHON)
    yield home
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("HOME") == str(home.directory):
            process.kill()
    home.muster("ray", "install", *PYTHON)


def ray_start(site, ip, *flags, env=None):
    flags = [f"--node-ip-address={ip}", f"--object-store-memory={OBJECT_STORE_BYTES}", *flags]
    flags += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
    return site.spawn(sys.executable, "-m", "ray.scripts.scripts", "start", *flags, env=env).says("Ray runtime started")


def start_head(site, *flags, **env):
    port, directory = free_port(), f"--temp-dir={site.directory.parents[1]}/ray"
    flags = *flags, "--head", f"--port={port}", "--include-dashboard=false", "--num-cpus=0", directory
    return ray_start(site, "127.0.0.2", *flags, env=env), f"127.0.0.2:{port}"


@pytest.mark.timeout(300)
def test_a_live_cluster_goes_from_stock_to_muster_and_back_and_survives_a_gcs_that_cannot_start(site):
    # Only the head's own environment says where the cluster is.
    store = {"RAY_REDIS_ADDRESS": f"127.0.0.1:{Redis(site).port}", "RAY_external_storage_namespace": "its-own"}
    _, address = start_head(site, **store)
    join = "--block", f"--address={address}"
    workers = [ray_start(site, "127.0.0.3", *join, '--resources={"worker": 10}', "--num-cpus=1")]

    def count():
        driver = site.spawn(sys.executable, "-c", CALL, address)
        assert driver.wait() == 0, driver.output
        return int(driver.output.split("count ")[1].split()[0])

    assert count() == 1
    assert "`muster ray restart` switches" in site.muster("ray", "install", *PYTHON)
    assert site.muster("ray", "restart").startswith("Muster's GCS now serves")
    assert count() == 2
    workers.append(ray_start(site, "127.0.0.4", *join, "--num-cpus=0"))
    eventually(lambda: site.json("status")["nodes"]["alive"] == 3)
    assert "Muster's GCS is running" in (status := site.muster("ray", "status", *PYTHON)) and "Redis" in status

    SERVER.unlink()
    shutil.copy(shutil.which("false"), SERVER)
    failed = site.try_muster("ray", "restart")
    SERVER.unlink()
    shutil.copy(BIN / "gcs", SERVER)
    one_line(failed, "the old one runs again")

    site.muster("ray", "uninstall", *PYTHON)
    restarted = site.muster("ray", "restart")
    assert restarted.startswith("Ray's own gcs_server now serves") and "3 nodes and 1 actor" in restarted
    assert count() == 3
    assert [worker.process.poll() for worker in workers] == [None] * 2
    assert [path.name for path in SERVER.parent.iterdir()] == ["gcs_server"]


def test_a_restart_that_would_lose_the_cluster_is_refused(site):
    one_line(site.try_muster("ray", "restart"), "no GCS of Ray's is running")
    start_head(site)
    before = site.muster("ray", "status", *PYTHON)
    one_line(site.try_muster("ray", "restart"), "only in memory")
    one_line(site.try_muster("status"), "runs Ray's own GCS")
    assert site.muster("ray", "status", *PYTHON) == before


def test_a_restart_that_would_stop_the_head_is_refused(site):
    head, _ = start_head(site, "--block", RAY_REDIS_ADDRESS=f"127.0.0.1:{Redis(site).port}")
    site.muster("ray", "install", *PYTHON)
    one_line(site.try_muster("ray", "restart"), "`ray start --block`", "restart the head")
    assert head.process.poll() is None
