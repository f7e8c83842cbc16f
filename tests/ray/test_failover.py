"""Real Ray on several machines, with two heads."""

import contextlib
import json
import re
import shlex
import shutil
import signal
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from harness import ROOT, Redis, eventually, is_running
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

@ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})
class OnTheHead:
    def pid(self):
        return os.getpid()

counter = Counter.options(name="kept", lifetime="detached").remote()
on_the_head = OnTheHead.remote()
serve.start(http_options={"host": "0.0.0.0"}, proxy_location="EveryNode")
serve.run(hello.bind())
_, pid = ray.get(counter.add.remote())
pid_on_the_head = ray.get(on_the_head.pid.remote())
print("ready", pid_on_the_head, flush=True)

while not os.path.exists("lost"):
    if os.path.exists("check"):
        assert ray.get(on_the_head.pid.remote()) == pid_on_the_head
        assert ray.get(Counter.remote().add.remote())[0] == 1
        os.remove("check")
    time.sleep(0.01)
ray.get(ray.util.placement_group([{"worker": 1}]).ready(), timeout=60)
print(f"placed after {time.time() - os.path.getmtime('lost'):.2f} s", flush=True)
assert ray.get(ray.get_actor("kept").add.remote()) == (2, pid)
assert ray.get(Counter.remote().add.remote())[0] == 1
"""


def from_the_manual(start, **words):
    """The arguments of the manual's one command that starts so, with `words` in place of the reader's own."""
    (command,) = re.findall(rf"^{start} .*", (ROOT / "docs/high-availability.md").read_text(), re.MULTILINE)
    for theirs, ours in words.items():
        command = command.replace(theirs, ours)
    return shlex.split(command)[1:]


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
        self._machines = []

    def start(self, machine, *arguments, env=None):
        """Each machine has a /tmp of its own for Ray, which the test's directory must outlive."""
        own = self.home.directory / machine.ip
        own.mkdir()
        arguments = [*arguments, "--block", f"--object-store-memory={OBJECT_STORE_BYTES}"]
        machine.env = {"RAY_TMPDIR": "/mnt", **(env or {})}
        mount = ["unshare", "--mount", "sh", "-c", f'mount --bind {own} /mnt && exec "$@"', "-"]
        machine.shell = [*machine.prefix, *mount]
        machine.ray = self.home.spawn(shutil.which("ray"), *arguments, env=machine.env, prefix=machine.shell)
        self._machines.append(machine)

    def start_head(self, machine, **env):
        env = {"RAY_ENABLE_GCS_LEADER_ELECTION": "1", **env}
        flags = f"--node-ip-address={machine.ip}", "--port=6379", "--num-cpus=0", "--dashboard-host=0.0.0.0"
        self.start(machine, "start", "--head", *flags, env=env)

    def driver(self, machine, source):
        connect = f"ray.init({FORWARDER!r}, namespace='main', _node_ip_address={machine.ip!r})"
        source = f"import os, time, ray\n{connect}\n{textwrap.dedent(source)}"
        return self.home.spawn(sys.executable, "-c", source, env=machine.env, prefix=machine.shell)

    def processes_on(self, machine):
        def network_of(pid):
            with contextlib.suppress(OSError):
                return Path(f"/proc/{pid}/ns/net").readlink()

        others = (it for it in psutil.process_iter(["name"]) if it.pid != machine.pid)
        return [it for it in others if network_of(it.pid) == network_of(machine.pid)]

    def gcs_on(self, machine):
        (gcs,) = [it for it in self.processes_on(machine) if it.info["name"] == "gcs_server"]
        return gcs

    def signal_all_on(self, machine, number):
        for process in self.processes_on(machine):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def muster_on(self, machine, other, *arguments):
        """As on a machine that cannot see the `other` one's GCS among its processes, and has none of our settings."""
        hide = f'mount -t tmpfs none /proc/{self.gcs_on(other).pid} && exec env -u MUSTER_GCS -u MUSTER_TOKEN "$@"'
        return self.home.muster(*arguments, prefix=[*machine.shell, "sh", "-c", hide, "-"])

    def close(self):
        for log in sorted(Path(self.home.directory).glob("*/ray/session_2*/logs/gcs_server.out")):
            print(f"--- {log}\n{log.read_text()[-3000:]}")
        for machine in self._machines:
            self.signal_all_on(machine, signal.SIGKILL)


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


def join(site, machine, heads):
    forward = from_the_manual("muster forward", **{"head-1": heads[0].ip, "head-2": heads[1].ip})
    site.home.spawn("muster", *forward, prefix=machine.prefix).says("found the leader")
    start = from_the_manual("ray start --address", **{"$NODE_IP": machine.ip})
    site.start(machine, *start, "--num-cpus=1", "--resources", json.dumps({"worker": 10}))
    machine.ray.says("Ray runtime started")


def disturb_the_lead(site, form, active, standby):
    """Yields after each way in which another GCS comes to lead."""
    home = site.home

    def lead_from(head):
        if form is three_members:
            home.muster("members", "handover", f"{head.ip}:6379")
        elif home.json("status")["leader"] != f"{head.ip}:6379":
            other = standby if head is active else active
            site.muster_on(other, head, "ray", "restart")
        eventually(lambda: home.json("status")["leader"] == f"{head.ip}:6379")

    lead_from(active)
    site.signal_all_on(active, signal.SIGSTOP)
    time.sleep(5)  # The length of the fault, not a wait for its effect.
    site.signal_all_on(active, signal.SIGCONT)
    eventually(lambda: home.json("status")["leader"] == f"{standby.ip}:6379")
    yield
    lead_from(active)
    yield
    if form is three_members:
        for head, other in [(standby, active), (active, standby)]:
            assert "now serves the cluster" in site.muster_on(head, other, "ray", "restart")
            eventually(lambda: sorted(it["role"] for it in home.json("members")) == ["follower", "follower", "leader"])
        yield


@pytest.mark.timeout(400)
@pytest.mark.parametrize("form", [pair_on_redis, three_members])
def test_a_head_is_active_while_its_node_lives_and_then_the_other_takes_over(home, switch, site, form):
    heads, worker = [switch.add(), switch.add()], switch.add()
    home.env["MUSTER_GCS"] = ",".join(form(site, heads))
    join(site, worker, heads)
    driver = site.driver(worker, WORKLOAD)
    eventually(lambda: "ready" in driver.output or driver.process.poll() is not None, 120)
    eventually(lambda: ask(f"http://{worker.ip}:8000/") == "hello")

    home.env.update(MUSTER_TOKEN=TOKEN, MUSTER_PLAINTEXT="1")
    active, standby = sorted(heads, key=lambda head: head.ip != home.json("status")["ray"]["heads"]["active"])
    both = f"{active.ip} is active, and {standby.ip}:6379 stands by"
    eventually(lambda: both in site.muster_on(standby, active, "members"))
    jobs = f"http://{active.ip}:8265/api/jobs/"
    job = jobs + json.loads(eventually(lambda: ask(jobs, {"entrypoint": "sleep 600"})))["submission_id"]
    eventually(lambda: json.loads(ask(job))["status"] == "RUNNING")
    for _ in disturb_the_lead(site, form, active, standby):
        (home.directory / "check").touch()
        eventually(lambda: not (home.directory / "check").exists() or driver.process.poll() is not None)
        assert driver.process.poll() is None, driver.output
        eventually(lambda: both in home.muster("status"))
        assert json.loads(eventually(lambda: ask(job)))["status"] == "RUNNING"
        assert [node["state"] for node in home.json("nodes")] == ["alive", "alive"]

    active.unplug()
    (home.directory / "lost").touch()
    while driver.process.poll() is None:
        assert ask(f"http://{worker.ip}:8000/") == "hello"
        with contextlib.suppress(Exception):
            driver.process.wait(0.2)
    assert driver.wait() == 0, driver.output
    print(*(line for line in driver.output.splitlines() if "placed after" in line))

    eventually(lambda: f"{standby.ip} is active, and NO HEAD STANDS BY" in home.muster("status"))
    (pid_on_the_head,) = re.findall(r"ready (\d+)", driver.output)
    assert is_running(int(pid_on_the_head))
    active.plug_in()
    eventually(lambda: not is_running(int(pid_on_the_head)))
    assert "NO HEAD STANDS BY" in home.muster("members")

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
    # Serve's controller, which was on the lost head, can take 40 s to start again.
    eventually(lambda: ask(f"http://{standby.ip}:8000/") == "hello", 120)
    assert sorted(node["state"] for node in home.json("nodes")) == ["alive", "alive", "dead"]


def test_a_node_that_gives_a_loopback_address_from_another_machine_is_told_why_it_cannot_join(home, switch, site):
    head, worker = switch.add(), switch.add()
    site.start(head, "start", "--head", f"--node-ip-address={head.ip}", "--port=6379", "--include-dashboard=false")
    head.ray.says("Ray runtime started")
    home.spawn("muster", "forward", "--listen", FORWARDER, "--gcs", f"{head.ip}:6379", prefix=worker.prefix)
    site.start(worker, "start", "--address", FORWARDER)
    logs = home.directory / worker.ip
    eventually(lambda: any("with --node-ip-address" in log.read_text() for log in logs.glob("**/raylet.*")))
