"""The Dockerfile and the Compose file, on a real Docker engine. Their containers reach nothing but each other."""

import json
import os
import secrets
import subprocess

import pytest
from harness import ROOT, eventually
from test_deploy import DEPLOY, check

pytestmark = pytest.mark.timeout(3600)

MEMBERS = ["gcs", "gcs-2", "gcs-3"]
# It prints more if it reaches the node's token, other runs' output or its shim.
PRYING = """
exec 2>/dev/null; pwd; id -un
grep -ls muster_nod[e] /proc/*/environ; ls /root/.muster; kill -0 $PPID && echo shim; true
"""
RAY = """
import pathlib, subprocess
(pathlib.Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
import ray
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=10**8)
assert ray.get(ray.remote(lambda: 6 * 7).remote()) == 42
subprocess.run(["muster", "ray", "status"], check=True)
"""


def build(target, tag):
    check("docker", "build", "-f", DEPLOY / "Dockerfile", "--target", target, "-t", tag, ROOT)


class Compose:
    def __init__(self, directory):
        self.env = {**os.environ, "MUSTER_TOKEN": secrets.token_hex(32)}
        (directory / "internal.yaml").write_text("networks: {default: {internal: true}}")
        files = ["-f", DEPLOY / "compose.yaml", "-f", directory / "internal.yaml"]
        self._command = ["docker-compose", "-p", f"muster-test-{secrets.token_hex(4)}", *files]

    def __call__(self, *arguments):
        result = subprocess.run([*self._command, *arguments], env=self.env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def muster(self, *arguments, on="gcs"):
        return self("exec", "-T", on, "muster", *arguments)

    def status(self, on="gcs"):
        return json.loads(self.muster("status", "--json", on=on))


@pytest.fixture
def compose(tmp_path):
    build("muster", "muster:0.3.0")
    compose = Compose(tmp_path)
    yield compose
    print(compose("logs", "--no-color", "--tail=30"))
    compose("down", "--volumes")


def test_compose_outlives_its_leader_and_a_restart_of_everything(compose):
    compose("up", "-d", *MEMBERS)
    compose.env["MUSTER_PIN"] = eventually(compose.status)["pin"]
    compose.env["MUSTER_NODE_TOKEN"] = compose.muster("token", "create", "--user", "compose", "--role", "node")
    compose("up", "-d", "--scale", "raylet=3")
    hosts = compose.muster("run", "--replicas", "3", "--", "hostname").splitlines()
    assert len({line.split()[-1] for line in hosts}) == 3
    compose.muster("kv", "put", "kept", "yes")
    compose.muster("run", "-d", "--name", "sweep", "--array", "1-60", "--", "sleep", "0.3")

    leader = compose.status()["leader"].split(":")[0]
    survivor = next(member for member in MEMBERS if member != leader)
    compose("kill", leader)
    compose.muster("wait", "sweep", on=survivor)
    assert compose.status(survivor)["leader"] != f"{leader}:7379"

    compose("down")
    compose("up", "-d", "--scale", "raylet=3")
    assert eventually(compose.status)["pin"] == compose.env["MUSTER_PIN"]
    assert compose.muster("kv", "get", "kept") == "yes"
    assert json.loads(compose.muster("show", "sweep", "--json"))["tasks"]["succeeded"] == 60
    assert compose.muster("run", "--", "id", "-u") == "10001"

    ann = ["exec", "-T", "-e", "MUSTER_TOKEN=" + compose.muster("token", "create", "--user", "ann"), "gcs", "muster"]
    assert compose(*ann, "run", "--", "sh", "-c", PRYING).split() == ["/home/muster", "muster"]


def test_rays_image_runs_ray_on_musters_gcs():
    build("ray", "muster-ray:0.3.0")
    # The settings of tests/loopback-only.
    quiet = [
        "--network=none",
        "--hostname=localhost",
        "-eRAY_USAGE_STATS_ENABLED=0",
        "-eRAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",
    ]
    assert "Muster's GCS is running" in check("docker", "run", "--rm", *quiet, "muster-ray:0.3.0", "python", "-c", RAY)
