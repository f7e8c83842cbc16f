"""Warnings, retries and preemption, on real processes."""

import sys
import time

import pytest
from harness import eventually, is_running, one_line
from manual import blocks, follow, write_script

# It needs its worker and its `tee` in order to save.
SAVER = """
import signal, subprocess, sys, time
worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
def save(number, _):
    time.sleep(float(sys.argv[2]))
    print(worker.communicate("saved at " + signal.Signals(number).name)[0], flush=True)
    sys.exit(3)
signal.signal(getattr(signal, sys.argv[1]), save)
print("ready", flush=True)
time.sleep(600)
"""


def start_saver(site, signal, seconds, *flags):
    write_script(site, "saver.py", SAVER)
    run = site.detach(f"{sys.executable} saver.py {signal} {seconds} | tee -a log", *flags)
    eventually(lambda: "ready" in site.try_muster("logs", run).stdout.decode())
    return run


def test_the_recipe_for_a_checkpoint(site):
    script, command = blocks("running.md", "Save before the end")
    write_script(site, "train.sh", script)
    assert follow(site, command) == "finished after 30 steps\n"
    (run,) = site.json("ps", "--all")
    assert run["attempt"] >= 2 and site.muster("show", run["id"]).count(" time-limit ") == run["attempt"]


def test_the_recipe_for_an_urgent_job(site):
    site.add_node("gpus", "--gpus", 4, "--data-dir", "gpus", cpus=4)
    write_script(site, "trial.sh", "#!/bin/sh\necho >>started; until [ -e go ]; do sleep 0.1; done")
    write_script(site, "urgent.sh", "#!/bin/sh\necho urgent")
    sweep, urgent = blocks("sharing.md", "Lend idle machines")[0].splitlines()
    follow(site, sweep)
    eventually(lambda: site.json("show", "sweep")["tasks"]["running"] == 4)
    assert follow(site, urgent) == "urgent\n"
    (site.directory / "go").touch()
    site.muster("wait", "sweep")
    assert site.json("show", "sweep")["preemptions"] == 2
    assert sum(task["attempt"] for task in site.json("show", "sweep", "--tasks")) == 2


@pytest.mark.parametrize("cause", ["time limit", "preemption", "drain", "requeue"])
def test_a_warning_reaches_the_program_behind_a_pipe_and_kills_nothing(site, cause):
    run = start_saver(site, "SIGUSR1", 0.2, "--warn", "usr1@10m", "--time-limit", "1h", "--preemptible")
    order = {
        "time limit": ["update", run, "--time-limit", "601s"],
        "preemption": ["run", "--priority", 1, "--", "true"],
        "drain": ["drain", "a", "--deadline", "10m"],
        "requeue": ["requeue", run],
    }
    site.muster(*order[cause])
    eventually(lambda: "saved at SIGUSR1" in (site.directory / "log").read_text())
    if cause != "time limit":
        eventually(lambda: site.run(run)["attempt"] == 1)


def test_a_warning_that_nothing_handles_is_not_waited_out(site):
    site.start_sleeper("--preemptible", "--warn", "USR1@1h")
    site.muster("run", "--priority", 1, "--", "true")


def test_why_a_run_with_a_warning_waits_names_only_what_it_asked_for(site):
    assert "it needs 9 CPU;" in site.muster("why", site.detach("true", "--cpus", 9, "--warn", "USR1@1m"))


def test_a_run_has_its_own_grace_and_keeps_its_helpers_while_it_saves(site):
    run = start_saver(site, "SIGTERM", 2, "--grace", "30s")
    site.muster("cancel", run)
    assert (site.directory / "log").read_text() == "ready\nsaved at SIGTERM\n"


def test_a_command_is_told_its_end_and_a_new_limit_moves_it(site):
    end = int(site.muster("run", "--time-limit", "1h", "--", "printenv", "MUSTER_END_TIME"))
    assert abs(end - time.time() - 3600) < 60
    run, pid = site.start_sleeper("--time-limit", "1h")
    site.restart_gcs()
    site.muster("update", run, "--time-limit", "1s")
    assert site.try_muster("wait", run).returncode == 124 and not is_running(pid)


def test_each_cause_is_retried_only_if_it_is_named(site):
    script = "echo $MUSTER_ATTEMPT; [ $MUSTER_ATTEMPT = 0 ] && exit 7; [ $MUSTER_ATTEMPT = 2 ] || sleep 60"
    ends = {}
    for causes in ("lost", "failure", "Failure,time-limit"):
        run = site.detach(script, "--time-limit", "1s", "--retries", 5, "--retry-on", causes)
        cleanup = site.detach("true", "--after-any", run)
        site.muster("wait", cleanup)
        ended = site.run(run)
        ends[causes] = ended["exit_code"], [attempt["cause"] for attempt in ended["earlier_attempts"]]
    assert ends == {
        "lost": (7, []),
        "failure": (124, ["failure"]),
        "Failure,time-limit": (0, ["failure", "time-limit"]),
    }
    assert site.muster("logs", run, "--attempt", 1) == "1\n"


def test_bad_input_gets_one_line(site):
    for flags, words in [
        (["--warn", "NOPE@1m"], ["no signal NOPE"]),
        (["--warn", "USR1"], ["USR1@2m"]),
        (["--warn", "KILL@1m"], ["no program can handle"]),
        (["--warn", "USR1@2m", "--time-limit", "1m"], ["does not fit"]),
        (["--grace", "2h"], ["at most 1h"]),
        (["--retry-on", "failure"], ["--retries"]),
        (["--retries", "1", "--retry-on", "sometimes"], ["time-limit"]),
        (["--preemptible", "--stdin"], ["read twice"]),
    ]:
        one_line(site.try_muster("run", *flags, "--", "true"), *words)
    assert site.json("ps", "--all") == []
