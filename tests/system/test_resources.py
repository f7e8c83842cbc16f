"""What a command may use, what it did use, and output that goes to a file of the user's."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from harness import eventually, is_running, one_line

# It takes as many MiB as it is told, and no more, shares them with some children, spins for a moment, and waits.
HOLD = """
import os, sys, time
held = bytearray(b"x") * (int(sys.argv[1]) << 20)
for _ in range(3): os.fork() or (time.sleep(2), os._exit(0))
while time.process_time() < 0.3: pass
while not os.path.exists("go"): time.sleep(0.05)
"""


@pytest.fixture
def limited(site):
    if why := site.node("a")["why_no_cgroups"]:
        pytest.skip(why)
    return site


def test_a_hog_dies_with_its_request_and_its_peak_beside_a_neighbour_that_lives(limited):
    neighbour, pid = limited.start_sleeper("--cpus", 0.5, "--memory", "50MiB")
    hog = f'{sys.executable} -c "$0" 400; sleep 600'
    result = limited.try_muster("run", "--cpus", 0.5, "--memory", "100MiB", "--", "sh", "-c", hog, HOLD)
    assert result.returncode == 137 and b"it asked for 100.0 MiB, and its peak was" in result.stderr
    assert 80 << 20 < limited.json("ps", "--state", "failed")[0]["peak_memory"] < 130 << 20
    assert int(Path(f"/proc/{pid}/oom_score_adj").read_text()) > int(Path("/proc/self/oom_score_adj").read_text())
    assert is_running(pid) and limited.run(neighbour)["state"] == "running"
    (limited.directory / "go").touch()
    limited.muster("run", "--cpus", 0.5, "--", sys.executable, "-c", HOLD, 200)


def test_each_command_has_a_cgroup_below_the_raylets_that_weighs_its_cpus_and_goes_with_it(limited):
    def cgroup(pid, controller):
        rows = [line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
        v1 = [Path(f"/sys/fs/cgroup/{controller}{path}") for _, names, path in rows if controller in names.split(",")]
        return v1[0] if v1 else Path("/sys/fs/cgroup" + rows[-1][2])

    pids = [limited.start_sleeper("--cpus", cpus)[1] for cpus in (0.25, 0.75)]
    groups = [cgroup(pid, "cpu") for pid in pids]
    own = cgroup(limited.a.process.pid, "cpu")
    assert all(group.parent in (own, own.parent) for group in groups)
    light, heavy = (int(next(filter(Path.exists, [it / "cpu.shares", it / "cpu.weight"])).read_text()) for it in groups)
    assert heavy == 3 * light
    limited.muster("remove", "a")
    eventually(lambda: not any(group.exists() for group in groups))


@pytest.mark.parametrize("flags", [[], ["--no-cgroups"]])
def test_peak_memory_and_cpu_time_are_shown_live_and_kept(home, flags):
    home.start_gcs()
    home.add_node("a", *flags)
    both = f'{sys.executable} -c "$0" 60 & {sys.executable} -c "$0" 60; wait'
    run = home.muster("run", "--detach", "--", "sh", "-c", both, HOLD).strip()
    eventually(lambda: home.json("show", run)["peak_memory"] > 120 << 20 and home.run(run)["cpu_seconds"] > 0.5)
    (home.directory / "go").touch()
    home.muster("wait", run)
    home.restart_gcs()
    ended = home.run(run)
    assert 120 << 20 < ended["peak_memory"] < 180 << 20 and 0.6 <= ended["cpu_seconds"] < 3
    assert "peak memory" in home.muster("show", run)


def test_a_node_without_cgroups_says_so_and_sets_no_limit(home):
    home.start_gcs()
    home.add_node("a", "--no-cgroups")
    assert "no cgroups: --no-cgroups is set" in home.muster("nodes")
    assert json.loads(home.execute("raylet", "--detect", "--json", "--no-cgroups").stdout)["why_no_cgroups"]
    (home.directory / "go").touch()
    home.muster("run", "--memory", "20MiB", "--", sys.executable, "-c", HOLD, 60)


def test_output_goes_to_the_users_file_with_no_limit(home, disk):
    home.start_gcs()
    home.add_node("a", "--max-output", "1MiB")
    script = "seq 500000; echo task $MUSTER_TASK > /dev/stderr"
    run = home.detach(script, "--array", "3-4", "--output", "logs/{run}-{task}.txt")
    home.muster("wait", run)
    lines = (home.directory / "logs" / f"{run}-4.txt").read_text().splitlines()
    assert (len(lines), lines[-1]) == (500_001, "task 4")
    assert b"logs/{run}-{task}.txt" in home.try_muster("logs", run).stderr

    one_line(home.try_muster("run", "--output", disk / "large", "--", "head", "-c20M", "/dev/zero"), "No space")
    one_line(home.try_muster("run", "--output", "/dev/null/log", "--", "true"), "cannot open /dev/null/log")
    os.mkfifo(home.directory / "unread")
    one_line(home.try_muster("run", "--output", "unread", "--", "true"), "cannot open unread")
    one_line(home.try_muster("run", "--output", "slurm-%j.out", "--", "true"), "{run}")


def test_commands_that_share_a_file_keep_their_lines_whole(home):
    home.start_gcs()
    home.add_node("a", cpus=3)
    script = "yes $(printf %0999d 0 | tr 0 $MUSTER_TASK) | head -n 20000"
    home.muster("wait", home.detach(script, "--array", "1-3", "--output", "all.log"))
    assert Counter((home.directory / "all.log").read_text().splitlines()) == {task * 999: 20000 for task in "123"}


def test_the_file_shows_the_start_of_a_line_and_says_why_its_command_was_ended(site):
    log = site.directory / "log"
    run = site.detach("printf working; sleep 600", "--output", log)
    eventually(lambda: log.exists() and log.read_text() == "working")
    site.muster("cancel", run)
    site.try_muster("run", "--output", log, "--time-limit", "50ms", "--", "sleep", 600)
    assert log.read_text().splitlines() == [
        "working",
        "muster: the command was stopped",
        "muster: the command failed: it reached its time limit of 50ms",
    ]


def test_a_task_does_not_pay_for_the_files_that_earlier_ones_left_in_memory(limited):
    (scratch := limited.directory / "scratch").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", scratch], check=True)
    try:
        sweep = limited.detach("head -c 3M /dev/zero > scratch/$MUSTER_TASK", "--array", "1-60", "--memory", "9MiB")
        limited.muster("wait", sweep)
    finally:
        subprocess.run(["umount", "--lazy", scratch], check=True)


@pytest.mark.parametrize("flags", [[], ["--no-cgroups"]])
def test_a_mapped_file_is_no_part_of_the_peak(home, flags):
    home.start_gcs()
    home.add_node("a", *flags)
    (home.directory / "data").write_bytes(bytes(100 << 20))
    program = "import mmap, os; data = mmap.mmap(os.open('data', 0), 0, mmap.MAP_PRIVATE); data[::4096]" + HOLD
    run = home.muster("run", "--detach", "--", sys.executable, "-c", program, 20).strip()
    eventually(lambda: home.run(run)["cpu_seconds"] >= 0.3)
    (home.directory / "go").touch()
    home.muster("wait", run)
    assert 20 << 20 < home.run(run)["peak_memory"] < 60 << 20


def test_numerical_libraries_are_told_how_many_threads_to_start(home):
    home.env.pop("OMP_NUM_THREADS", None)
    home.start_gcs()
    home.add_node("a", cpus=4)
    for flags, threads in [(["--cpus", 0.5], "1"), (["--cpus", 3.5], "3"), (["--env", "OMP_NUM_THREADS=9"], "9")]:
        assert home.muster("run", *flags, "--", "printenv", "OMP_NUM_THREADS").strip() == threads
