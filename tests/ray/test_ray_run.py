"""`muster ray run`. long_ray_run.py has the long story, on several machines."""

import json
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from harness import ROOT, eventually, http_get, one_line
from ray.core.generated import autoscaler_pb2

START = 90  # seconds; only a failing test waits this long

DRIVER = """
import json, os, sys, time, ray
ray.init()
def alive():
    return [node for node in ray.nodes() if node["Alive"]]
def until(condition):
    while not condition():
        time.sleep(0.1)
def say(*words):
    print(*words, flush=True)
@ray.remote(num_cpus=1)
class Holder:
    def raylet(self):
        return os.getppid()
"""


@pytest.fixture
def pool(home):
    home.env.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
    home.start_gcs()
    home.add_node("a", "--memory", "8GiB", "--gpus", "1", cpus=2)
    yield home
    eventually(lambda: home.json("ps") == [])
    assert [it.info for it in psutil.process_iter(["name"]) if it.info["name"] in ("gcs_server", "ray::IDLE")] == []
    said = "".join(log.read_text() for log in home.directory.glob("muster-*.log"))
    assert [path for path in re.findall(r"/tmp/muster-ray-\w+", said) if os.path.exists(path)] == []


def start(pool, program, *flags):
    (pool.directory / "driver.py").write_text(DRIVER + program)
    return pool.spawn("muster", "ray", "run", *flags, "--", "python", "driver.py")


def hears(client, pattern):
    def check():
        found = re.search(pattern, client.output, re.MULTILINE)
        if not found and client.process.poll() is not None:
            pytest.fail(client.output)
        return found

    return eventually(check, START)


def test_nodes_have_their_leases_and_the_run_has_the_commands_code(pool):
    program = """
say("has", json.dumps([node["Resources"] for node in alive()]), os.environ.get("RANK"))
holders = [Holder.remote() for _ in range(2)]
raylets = ray.get([it.raylet.remote() for it in holders])
head = next(node["NodeID"] for node in alive() if "node:__internal_head__" in node["Resources"])
worker = next(pid for pid in raylets if head not in open(f"/proc/{pid}/cmdline").read())
os.kill(worker, 9)
until(lambda: len(ray.nodes()) == 3)
say("replaced")
until(lambda: os.path.exists("go"))
sys.exit(7)
"""
    client = start(pool, program, "--nodes", "2", "--memory", "3GiB", "--name", "two")
    for has in json.loads(hears(client, "^has (.*) None$")[1]):
        assert (has["CPU"], has["memory"] + has["object_store_memory"], "GPU" in has) == (1, 3 << 30, False)
    address, dashboard, file = re.search(r"ray +(\S+), .* at (\S+) .* in (\S+)", pool.muster("show", "two")).groups()
    token = Path(file).read_text()
    assert [http_get(f"{dashboard}/api/jobs/", it)[0] for it in (None, token)] == [401, 200]
    # Only Muster's GCS answers this.
    assert pool.muster("nodes", "--gcs", address, "--plaintext", env={"MUSTER_TOKEN": token})
    hears(client, "^replaced$")
    (pool.directory / "go").touch()
    assert client.wait() == 7


def test_a_cluster_grows_is_preempted_shrinks_and_ends_with_its_client(pool):
    program = f"""
never = Holder.options(num_cpus=2).remote()
first = Holder.remote()
ray.get(first.raylet.remote())
began = time.time()
second = Holder.remote()
ray.get(second.raylet.remote())
say("grown after", began)
try:
    while True:
        ray.get(second.raylet.remote())
        time.sleep(0.1)
except ray.exceptions.ActorDiedError as error:
    say("died", error.preempted, "Muster has preempted" in str(error))
ray.kill(first)
ray.shutdown()
exec(open({str(ROOT / "examples/ray-cluster/grow.py")!r}).read())
ray.util.remove_placement_group(group)
until(lambda: len(alive()) == 1)
say("shrunk", [node["DeathReasonMessage"] for node in ray.nodes()])
holders = [Holder.remote() for _ in range(3)]
time.sleep(600)
"""
    client = start(pool, program, "--nodes", "1:3", "--idle-after", "3s", "--name", "elastic")
    began = float(hears(client, "^grown after (.*)")[1])
    (row,) = pool.muster("ps").splitlines()[1:]
    assert " a,a " in row and "ray run -- python driver.py" in row
    (added,) = [run for run in pool.json("ps") if run["spec"]["preemptible"]]
    print(f"The node was launched {added['started_at_ms'] / 1000 - began:.2f} s after the demand.")
    pool.muster("run", "--priority", "1", "true")
    hears(client, "^died True True$")
    hears(client, "^2 nodes$")
    hears(client, "^shrunk .*it was idle")
    eventually(lambda: "one that waits" in pool.muster("show", "elastic"))
    client.kill()
    eventually(lambda: pool.json("show", "elastic")["state"] == "cancelled")


def test_demand_asks_for_the_nodes_that_would_serve_it():
    demand = runpy.run_path(ROOT / "cli/src/commands/ray_run/muster_ray_demand.py")
    room = demand["Room"]

    def nodes_for(**waiting):
        state = autoscaler_pb2.ClusterResourceState(**waiting)
        new = room({"CPU": 4}, {"zone": "a"})
        added = demand["for_waiting_work"](state, [room({"CPU": 1}, {})], new, 5)
        return added or demand["for_requested_resources"](state, new, 5)

    def tasks(count, cpus, **more):
        return [{"count": count, "request": {"resources_bundle": {"CPU": cpus}, **more}}]

    def group(count, cpus, *constraints):
        return [{"requests": [{"resources_bundle": {"CPU": cpus}, "placement_constraints": constraints}] * count}]

    def zone(name):
        return [{"label_constraints": [{"label_key": "zone", "operator": 1, "label_values": [name]}]}]

    waiting = [tasks(10, 0.1), tasks(6, 1), tasks(10**6, 1), tasks(1, 5)]
    waiting += [tasks(1, 1, label_selectors=zone(name)) for name in "ab"]
    assert [nodes_for(pending_resource_requests=it) for it in waiting] == [0, 2, 5, 0, 1, 0]
    apart, together = {"anti_affinity": {}}, {"affinity": {}}
    groups = [group(3, 1), group(3, 1, apart), group(7, 1, apart), group(2, 2, together), group(3, 2, together)]
    assert [nodes_for(pending_gang_resource_requests=it) for it in groups] == [1, 2, 0, 1, 0]
    assert nodes_for(cluster_resource_constraints=[{"resource_requests": tasks(9, 1)}]) == 3


def test_what_cannot_work_is_refused_in_one_line(pool):
    def ray_run(*flags, **options):
        return pool.try_muster("ray", "run", *flags, "--", "true", **options)

    one_line(ray_run("--nodes", "3:4"), "could ever fit")
    one_line(ray_run("--nodes", "4:2"), "2:16")
    one_line(ray_run("--cpus", "0.5"), "whole --cpus")
    one_line(ray_run("--replicas", "2"), "--nodes")
    one_line(ray_run("--python", os.path.realpath(sys.executable)), "has no Ray")
    old = pool.directory / "old/ray"
    (old / "core/src/ray/gcs").mkdir(parents=True)
    for name in ("__init__.py", "core/src/ray/gcs/gcs_server"):
        (old / name).touch()
    (old / "_version.py").write_text('version = "2.9.0"\n')
    one_line(ray_run(env={"PYTHONPATH": str(old.parent)}), "2.9.0")
    one_line(ray_run("--env", "RAY_OVERRIDE_RESOURCES={"), "Ray did not start")
    one_line(ray_run("--nodes", "1:2", "--env", "MUSTER_TOKEN=another"), "needs your token")


def test_the_directory_of_a_cluster_that_was_killed_goes_with_a_later_one(pool):
    os.utime(abandoned := tempfile.mkdtemp(prefix="muster-ray-", dir="/tmp"), (0, 0))
    pool.muster("ray", "run", "true")
    assert not os.path.exists(abandoned)
