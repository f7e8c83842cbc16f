"""Training that is interrupted ends with the weights of training that is not."""

import os
import re
import signal
import subprocess

from harness import ROOT, eventually

PYTHON = os.environ["TORCH_PYTHON"]
SAME_WEIGHTS = """
import sys, torch
first, second = (torch.load(path) for path in sys.argv[1:])
assert first["step"] == second["step"] == 3000
assert all(torch.equal(first["model"][name], weights) for name, weights in second["model"].items())
"""


def train(home, checkpoint, *flags):
    return home.muster(
        "run", "--detach", *flags, "--", PYTHON, ROOT / "examples/checkpoint/resumable.py", checkpoint
    ).strip()


def has_printed(home, run, text, attempt):
    return eventually(lambda: text in home.try_muster("logs", run, "--attempt", attempt).stdout.decode(), 200)


def ends_as_if_left_alone(home, run, *flags):
    eventually(lambda: home.run(run)["state"] not in ("pending", "running"), 300)
    assert home.run(run)["state"] == "succeeded"
    alone = train(home, "alone.pt", *flags)
    eventually(lambda: home.run(alone)["state"] == "succeeded", 300)
    subprocess.run([PYTHON, "-c", SAME_WEIGHTS, "alone.pt", "interrupted.pt"], cwd=home.directory, check=True)


def test_a_preempted_training_saves_waits_and_resumes(site):
    run = train(site, "interrupted.pt", "--preemptible", "--warn", "USR1@30s")
    has_printed(site, run, "saved step 500", 0)
    assert site.muster("run", "--priority", 1, "--", "echo", "urgent") == "urgent\n"
    saved = re.findall(r"saved step (\d+)", site.muster("logs", run, "--attempt", 0))[-1]
    has_printed(site, run, f"starts at step {saved}", 1)
    assert "stopped at a warning" in site.try_muster("logs", run, "--attempt", 0).stderr.decode()
    ends_as_if_left_alone(site, run)


def test_a_gang_loses_a_rank_and_then_a_node_and_finishes_by_itself(home):
    home.start_gcs("--node-timeout", "3s", "--lost-after", "3s")
    raylets = {name: home.add_node(name, "--data-dir", name) for name in "abc"}
    gang = "--replicas", 2, "--strategy", "strict-spread"
    run = train(home, "interrupted.pt", *gang, "--retries", 3, "--retry-on", "failure")

    def second_rank(attempt):
        has_printed(home, run, "saved step", attempt)
        return int(home.muster("logs", run, "--rank", 1).split()[1])

    os.kill(second_rank(0), signal.SIGKILL)
    pid = second_rank(1)
    raylets[home.run(run)["node_names"][1]].kill()
    os.kill(pid, signal.SIGKILL)
    ends_as_if_left_alone(home, run, *gang)
    assert [attempt["cause"] for attempt in home.run(run)["earlier_attempts"]] == ["failure", "lost"]
