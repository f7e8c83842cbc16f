"""`muster ray run` on several machines. It takes minutes, so it is run by name."""

import re
import subprocess
import time

import pytest
from harness import eventually
from test_ray_run import hears

pytestmark = pytest.mark.timeout(600)

TUNE = """
import os, time, ray
from ray import tune
def trial(config):
    while not os.path.exists(config["go"]):
        time.sleep(0.2)
    tune.report({"square": config["n"] ** 2})
space = {"n": tune.grid_search(list(range(6))), "go": os.path.abspath("go")}
settings = tune.RunConfig(storage_path=os.path.abspath("results"), failure_config=tune.FailureConfig(3), verbose=0)
results = tune.Tuner(trial, param_space=space, run_config=settings).fit()
print("squares", sorted(result.metrics["square"] for result in results), "errors", results.num_errors)
print("preempted", sum("preempted" in node["DeathReasonMessage"] for node in ray.nodes()))
"""
NEIGHBOUR = """
import os, time, ray
ray.init()
print("ready", flush=True)
while not os.path.exists("go"):
    assert ray.get(ray.remote(lambda: os.environ["MUSTER_OWNER"]).remote()) == "bob"
    time.sleep(2)
print("nodes", [node["Alive"] for node in ray.nodes()])
"""


@pytest.fixture
def machines(home, switch):
    """Three, of two CPUs each."""
    gcs = home.start_gcs("--listen", f"{switch.ip}:{home.port}").says("raylet --gcs")
    _, address, _, pin = re.search(r"raylet (--gcs .*)", gcs.output)[1].split()
    home.env.update(MUSTER_GCS=address, MUSTER_PIN=pin, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
    machines = [switch.add() for _ in range(3)]
    for name, machine in zip("abc", machines, strict=True):
        home.add_node(name, "--data-dir", name, cpus=2, prefix=machine.prefix)
    return machines


def test_tune_grows_loses_a_node_and_finishes_beside_another_cluster(home, machines):
    def ray_run(owner, program, *flags):
        return home.spawn("muster", "ray", "run", *flags, "python", "-uc", program, env={"LOGNAME": owner})

    bob = ray_run("bob", NEIGHBOUR, "--nodes", "2", "--strategy", "strict-spread")
    hears(bob, "^ready$")
    ann = ray_run("ann", TUNE, "--nodes", "1:4")
    eventually(lambda: len(list(home.directory.glob("results/*/trial_*/params.json"))) >= 4, 240)
    eventually(lambda: [run["state"] for run in home.json("ps", "--owner", "ann")] == ["running"] * 4, 120)
    _, address, file = hears(ann, r"(Ray is at) (\S+), .* in (\S+)").groups()
    status = ["nodes", "--json", "--plaintext", "--gcs", address, "--token-file", file]
    eventually(lambda: home.muster(*status, env={"MUSTER_PIN": ""}).count('"alive"') == 4, 120)
    assert len(home.muster("ps").splitlines()) == 3
    home.muster("run", "--priority", "1", "true")
    (home.directory / "go").touch()
    hears(ann, r"^squares \[0, 1, 4, 9, 16, 25\] errors 0\npreempted 1$")
    hears(bob, r"^nodes \[True, True\]$")
    assert (ann.wait(), bob.wait()) == (0, 0)
    eventually(lambda: home.json("ps") == [])


def test_print_how_soon_four_nodes_start(home):
    home.env.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1")
    home.start_gcs()
    home.add_node("a", cpus=4)
    start = "ray start --node-ip-address 127.0.0.2 --num-cpus 1 --min-worker-port 0 --max-worker-port 0"
    # Workers that start together in one directory can take the same names for their sockets.
    worker = f"{start} --address 127.0.0.2:6379 --dashboard-agent-listen-port 640@ --temp-dir $RAY_TMPDIR/@"
    by_hand = f"{start} --head --port 6379 >&2; seq 3 | xargs -P 3 -I @ {worker} >&2; date +%s.%N"
    env = {**home.env, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 32}
    for _ in range(3):
        began = time.time()
        ours = float(home.muster("ray", "run", "--nodes", "4", "date", "+%s.%N")) - began
        began = time.time()
        # Its processes end with their namespace.
        command = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", by_hand]
        theirs = float(subprocess.run(command, env=env, capture_output=True, check=True).stdout) - began
        print(f"muster ray run {ours:.1f} s, by hand {theirs:.1f} s")
