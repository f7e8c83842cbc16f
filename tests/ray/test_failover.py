"""Real Ray on several machines, of which the active head's is lost without a reset."""

import contextlib
import json
import shutil
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from harness import Redis, eventually
from testbed import OBJECT_STORE_BYTES, http

TOKEN = "the-cluster-token"
FORWARDER = "127.0.0.2:6379"

WORKLOAD = """
from ray import serve

@ray.remote(num_cpus=0, resources={"worker": 1})
class Counter:
    count = 0
    def add(self):
        self.count += 1
        return self.count, os.getpid()

@serve.deployment(ray_actor_options={"num_cpus": 0, "resources": {"worker": 1}})
def hello():
    return "hello"

counter = Counter.options(name="kept", lifetime="detached").remote()
serve.start(http_options={"host": "0.0.0.0"}, proxy_location="EveryNode")
serve.run(hello.bind())
_, pid = ray.get(counter.add.remote())
print("ready", flush=True)

while not os.path.exists("lost"):
    time.sleep(0.01)
ray.get(ray.util.placement_group([{"worker": 1}]).ready(), timeout=60)
print(f"placed after {time.time() - os.path.getmtime('lost'):.2f} s", flush=True)
assert ray.get(ray.get_actor("kept").add.remote()) == (2, pid)
assert ray.get(Counter.remote().add.remote())[0] == 1
"""


class Site:
    def __init__(self, home, switch):
        self.home, self.switch = home, switch
        home.env.update(
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=TOKEN,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_enable_metrics_collection="0",
            RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S="60",
            PYTHONUNBUFFERED="1",
        )
        (home.directory / "ray_bootstrap_config.yaml").write_text("{}")
        self._nodes = []

    def start(self, machine, *flags, env=None):
        """Each machine has a /tmp of its own for Ray, which the test's directory must outlive."""
        own = self.home.directory / machine.ip
        own.mkdir()
        flags = ["--block", f"--node-ip-address={machine.ip}", f"--object-store-memory={OBJECT_STORE_BYTES}", *flags]
        machine.env = {"RAY_TMPDIR": "/mnt", **(env or {})}
        mount = ["unshare", "--mount", "sh", "-c", f'mount --bind {own} /mnt && exec "$@"', "-"]
        machine.shell = [*machine.prefix, *mount]
        machine.ray = self.home.spawn(shutil.which("ray"), "start", *flags, env=machine.env, prefix=machine.shell)
        self._nodes.append(machine.ray)

    def start_head(self, machine, **env):
        env = {"RAY_ENABLE_GCS_LEADER_ELECTION": "1", **env}
        self.start(machine, "--head", "--port=6379", "--num-cpus=0", "--dashboard-host=0.0.0.0", env=env)

    def driver(self, machine, source):
        connect = f"ray.init({FORWARDER!r}, namespace='main', _node_ip_address={machine.ip!r})"
        source = f"import os, time, ray\n{connect}\n{textwrap.dedent(source)}"
        return self.home.spawn(sys.executable, "-c", source, env=machine.env, prefix=machine.shell)

    def end(self, node):
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(node.process.pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self):
        for log in sorted(Path(self.home.directory).glob("*/ray/session_2*/logs/gcs_server.out")):
            print(f"--- {log}\n{log.read_text()[-3000:]}")
        for node in self._nodes:
            self.end(node)


@pytest.fixture
def site(home, switch):
    site = Site(home, switch)
    yield site
    site.close()


def ask(url, body=None):
    with contextlib.suppress(OSError):
        status, text = http(url, body, {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"})
        assert status == 200, text
        return text


def pair_on_redis(site, heads):
    redis = Redis(site.home, "--bind", site.switch.ip, "--protected-mode", "no")
    for head in heads:
        site.start_head(head, RAY_REDIS_ADDRESS=f"{site.switch.ip}:{redis.port}")
        head.ray.says("Ray runtime started")
    return [f"{head.ip}:6379" for head in heads]


def three_members(site, heads):
    """The third has no head, and only votes."""
    third = site.switch.add()
    members = [f"{machine.ip}:6379" for machine in (*heads, third)]
    flags = ["--listen", members[2], "--members", ",".join(members), "--data-dir", "third"]
    site.home.spawn("gcs", *flags, env={"MUSTER_TOKEN": TOKEN}, prefix=third.prefix)
    for head in heads:
        site.start_head(head, MUSTER_MEMBERS=",".join(members), MUSTER_DATA_DIR="/mnt/gcs")
    for head in heads:
        head.ray.says("Ray runtime started")
    return members


@pytest.mark.timeout(300)
@pytest.mark.parametrize("form", [pair_on_redis, three_members])
def test_the_other_head_takes_over_with_actors_serve_the_dashboard_and_jobs(home, switch, site, form):
    heads, worker = [switch.add(), switch.add()], switch.add()
    home.env["MUSTER_GCS"] = ",".join(form(site, heads))
    home.spawn("muster", "forward", "--listen", FORWARDER, prefix=worker.prefix).says("found the leader")
    site.start(worker, f"--address={FORWARDER}", "--num-cpus=1", "--resources", json.dumps({"worker": 10}))
    worker.ray.says("Ray runtime started")
    driver = site.driver(worker, WORKLOAD)
    eventually(lambda: "ready" in driver.output or driver.process.poll() is not None, 120)
    eventually(lambda: ask(f"http://{worker.ip}:8000/") == "hello")

    home.env.update(MUSTER_TOKEN=TOKEN, MUSTER_PLAINTEXT="1")
    leader = home.json("status")["leader"]
    active, standby = sorted(heads, key=lambda head: leader != f"{head.ip}:6379")
    active.unplug()
    (home.directory / "lost").touch()
    site.end(active.ray)
    while driver.process.poll() is None:
        assert ask(f"http://{worker.ip}:8000/") == "hello"
        with contextlib.suppress(Exception):
            driver.process.wait(0.2)
    assert driver.wait() == 0, driver.output
    print(*(line for line in driver.output.splitlines() if "placed after" in line))

    dashboard = f"http://{standby.ip}:8265"

    def states():
        return {
            it["ip"]: it["raylet"]["state"]
            for it in json.loads(ask(f"{dashboard}/nodes?view=summary"))["data"]["summary"]
            if "ip" in it
        }

    eventually(lambda: {standby.ip: "ALIVE", worker.ip: "ALIVE"}.items() <= states().items())
    job = json.loads(eventually(lambda: ask(f"{dashboard}/api/jobs/", {"entrypoint": "echo done"})))["submission_id"]
    eventually(lambda: json.loads(ask(f"{dashboard}/api/jobs/{job}"))["status"] == "SUCCEEDED")
    eventually(lambda: ask(f"http://{standby.ip}:8000/") == "hello")
    assert sorted(node["state"] for node in home.json("nodes")) == ["alive", "alive", "dead"]
