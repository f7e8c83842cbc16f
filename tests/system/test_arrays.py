"""Arrays, pipelines, the history, and the commands for working with many runs."""

import os
import pty
import signal
import subprocess

import pytest
from clients import connect
from harness import BIN, Redis, eventually, one_line

SIGN = "echo $MUSTER_TASK.$MUSTER_ATTEMPT >> ran"


def ran(site):
    path = site.directory / "ran"
    return path.read_text().split() if path.exists() else []


def tasks(site, run):
    return site.json("show", run, "--tasks")


def test_each_task_has_its_own_exit_code_and_output_and_the_failed_can_be_rerun(site):
    script = 'echo out $MUSTER_TASK; [ -e mended -o $((MUSTER_TASK % 20)) != 0 ] || { echo "$WHY" >&2; exit 7; }'
    result = site.try_muster("run", "--name", "sweep", "--env", "WHY=bad", "--array", "1-300", "--", "sh", "-c", script)
    summary = result.stderr.decode()
    assert result.returncode == 7 and "15 of 300 tasks failed" in summary
    assert "task 20 exited with 7 on a" in summary and "and 5 more" in summary
    assert site.json("show", "sweep")["tasks"] == {
        "pending": 0,
        "running": 0,
        "succeeded": 285,
        "failed": 15,
        "lost": 0,
    }
    one = site.try_muster("logs", "sweep", "--task", 40)
    assert (one.stdout, one.stderr) == (b"out 40\n", b"bad\n")
    assert site.muster("logs", "sweep") == "".join(f"[{task}] out {task}\n" for task in range(1, 301))

    (site.directory / "mended").touch()
    one_line(site.try_muster("rerun", "sweep", "--failed"), "--env", "WHY")
    again = site.muster("rerun", "sweep", "--failed", "--env", "WHY=x").strip()
    site.muster("wait", again)
    assert [task["index"] for task in tasks(site, again)] == list(range(20, 301, 20))
    one_line(site.try_muster("rerun", again, "--failed"), "nothing", "failed")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\n\n \n"])
def test_each_line_takes_files_as_people_save_them(site, ending):
    lines = ["plain", " two  words ", "$(touch pwned); é"]
    (site.directory / "inputs").write_bytes(("\ufeff" + ending.join(lines)).encode())
    site.muster("run", "--name", "each", "--each-line", "inputs", "--", "printenv", "MUSTER_LINE")
    assert site.muster("logs", "each").splitlines() == [f"[{n}] {line}" for n, line in enumerate(lines, 1)]
    assert [task["line"] for task in tasks(site, "each")] == lines


def test_bad_input_gets_one_line_and_queues_nothing(site):
    (site.directory / "blank").write_text("\r\n \n")
    (site.directory / "wide").write_text("a\nb\n", encoding="utf-16")
    for flags, words in [
        (["--array", "9-1"], ["reversed"]),
        (["--array", "1-x"], ["`1-x`", "1-1000"]),
        (["--array", "1-100%5"], ["--max-parallel"]),
        (["--array", "1-99999999"], ["at most 20000000 tasks"]),
        (["--array", "1-2", "--replicas", 2], ["--replicas"]),
        (["--each-line", "blank"], ["no tasks"]),
        (["--each-line", "wide"], ["wide", "UTF-8"]),
        (["--each-line", "absent"], ["absent", "No such file"]),
        (["--after", "nobody"], ["no run nobody"]),
        (["--array", "1-2", "--max-parallel", 0], ["--max-parallel"]),
    ]:
        one_line(site.try_muster("run", *flags, "--", "true"), *words)
    assert site.json("ps", "--all") == []


def test_no_more_than_max_parallel_run_and_a_cancel_ends_the_rest(site):
    run = site.detach(f"{SIGN}; exec sleep 600", "--array", "1-1000000", "--max-parallel", 3, "--cpus", 0.1)
    eventually(lambda: len(ran(site)) == 3)
    assert "--max-parallel" in site.muster("why", run)
    assert [found["id"] for found in site.json("ps", "--node", "a")] == [run]
    one_line(site.try_muster("rerun", run, "--failed"), "nothing of run")
    first_rows = subprocess.run(
        f"{BIN}/muster show {run} --tasks | head -5", shell=True, env=site.env, capture_output=True
    )
    assert [row.split()[1] for row in first_rows.stdout.splitlines()] == [b"STATE", *[b"running"] * 3, b"pending"]
    site.muster("cancel", run)
    assert [len(site.json("ps", "--all", "--node", name)) for name in "ab"] == [1, 0]
    assert sorted(ran(site)) == ["1.0", "2.0", "3.0"]
    assert site.run(run)["tasks"]["cancelled"] == 1_000_000


@pytest.mark.parametrize("store", ["embedded", "redis"])
def test_every_task_runs_once_through_crashes_of_the_gcs(home, store):
    home.start_gcs("--store", Redis(home).url if store == "redis" else store)
    home.add_node("a", cpus=2)
    run = home.detach(SIGN, "--array", "1-3000")
    for progress in (10, 500, 1500):
        eventually(lambda progress=progress: len(ran(home)) >= progress)
        home.restart_gcs()
    home.muster("wait", run)
    assert sorted(ran(home)) == sorted(f"{task}.0" for task in range(1, 3001))


def test_a_node_that_leaves_costs_only_its_running_task_a_retry(site):
    run = site.detach(
        f"{SIGN}; [ $MUSTER_TASK.$MUSTER_ATTEMPT != 50.0 ] || sleep 600", "--array", "1-99", "--retries", 1
    )
    eventually(lambda: "50.0" in ran(site))
    site.a.signal(signal.SIGTERM)
    site.add_node("b")
    site.muster("wait", run)
    assert sorted(ran(site)) == sorted(["50.1", *(f"{task}.0" for task in range(1, 100))])


def test_a_terminal_shows_progress_and_quiet_shows_nothing(site):
    def on_a_terminal(*flags):
        ours, theirs = pty.openpty()
        argv = [BIN / "muster", "run", *flags, "--array", "1-4", "--", "sleep", "0.1"]
        subprocess.run(argv, env={**site.env, "TERM": "xterm"}, stderr=theirs, check=True, timeout=40)
        os.write(theirs, b"end")
        return os.read(ours, 1 << 16).decode()

    assert "1 running, 0 failed" in on_a_terminal()
    assert on_a_terminal("--quiet") == "end"


def test_a_pipeline_runs_in_order_and_stops_at_a_failure(site):
    first = site.detach("until [ -e go ]; do sleep 0.05; done; echo first >> ran", "--name", "first", "--cpus", 0)
    second = site.detach("echo second >> ran; exit 3", "--after", "first", "--array", "1-2")
    third = site.detach("echo third >> ran", "--after", first, "--after", second)
    assert f"comes after run {first[:8]}" in site.muster("why", second)
    site.restart_gcs()
    (site.directory / "go").touch()
    result = site.try_muster("wait", first, third, second)
    assert result.returncode == 130 and f"run {second[:8]} ended as failed" in result.stderr.decode()
    assert ran(site) == ["first", "second", "second"]
    one_line(site.try_muster("rerun", third), second[:8], "--after")


def test_ps_filters_and_limits_and_cancel_takes_several(site):
    waiting = [site.detach("true", "--cpus", 9, "--name", f"w{number}") for number in range(4)]
    site.try_muster("run", "--name", "bad", "--", "false")
    site.env.update(MUSTER_NAME="meant-for-the-raylet", MUSTER_TASK="5")

    def names(*flags):
        return [run["spec"]["name"] for run in site.json("ps", *flags)]

    assert (names("--state", "Failed"), names("--name", "w2"), names("-a", "--node", "a")) == (["bad"], ["w2"], ["bad"])
    assert (names("--limit", 2), names("--all", "--limit", 2)) == (["w0", "w1"], ["w3", "bad"])
    assert b"the oldest 2" in site.try_muster("ps", "--limit", 2).stderr
    one_line(site.try_muster("cancel", waiting[0], "nobody", *waiting[1:]), "no run nobody")
    assert names() == [] and site.muster("logs", "bad") == ""


def test_logs_gives_one_rank_and_a_tail(site):
    site.muster("run", "--name", "gang", "--replicas", 2, "--cpus", 0.5, "--", "sh", "-c", "seq $((50000 + RANK))")
    assert site.muster("logs", "gang", "--rank", 1, "--tail", 2) == "50000\n50001\n"
    assert site.muster("logs", "gang", "--tail", 1) == "[0] 50000\n[1] 50001\n"
    one_line(site.try_muster("logs", "gang", "--rank", 2), "highest rank")


def test_results_outlast_what_memory_holds_and_a_restart(site, api):
    runs = api.runs_pb2_grpc.RunsStub(connect(site.address, site.token))
    first = site.detach(SIGN, "--name", "first", "--array", "1-2")
    site.muster("wait", first)
    expiring = api.runs_pb2.SubmitRunRequest(spec={"command": ["true"], "resources": {"CPU": 9}, "deadline_ms": 0})
    for _ in range(21):
        for call in [runs.SubmitRun.future(expiring) for _ in range(500)]:
            call.result()
    eventually(lambda: site.json("status")["runs"]["succeeded"] == 0)
    site.restart_gcs()

    for reference in (first, first[:8], "first"):
        site.muster("wait", reference)
    assert [task["state"] for task in tasks(site, "first")] == ["succeeded"] * 2
    assert len(site.json("ps", "--all")) == 10_501 and len(site.json("ps", "--state", "succeeded")) == 1
    runs = api.runs_pb2_grpc.RunsStub(connect(site.address, site.token))
    repeat = runs.SubmitRun(api.runs_pb2.SubmitRunRequest(id=first, spec={"command": ["true"]}), wait_for_ready=True)
    assert repeat.spec.name == "first" and len(ran(site)) == 2

    site.gcs.kill()
    site.start_gcs("--keep-results-for", "1ms")
    eventually(lambda: site.try_muster("show", first).returncode == 1)
    eventually(lambda: len(site.json("ps", "--all")) == 10_000)
