"""`muster run`, and the commands around it."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from harness import BIN, GANG, eventually, is_paused, is_running, one_line


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_output_comes_back_apart_and_byte_for_byte_with_the_exit_code(home, mode):
    home.start_gcs("--resource-reporting", mode)
    home.add_node("a")
    script = r"import sys; sys.stdout.buffer.write(bytes(range(256))); sys.stderr.write('\r\nno end'); sys.exit(42)"
    result = home.try_muster("run", "--", sys.executable, "-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (42, bytes(range(256)), b"\r\nno end")
    (run,) = home.json("ps", "--all")
    assert (run["state"], run["exit_code"], run["nodes"]) == ("failed", 42, [home.node("a")["id"]])
    assert home.json("ps") == []
    assert home.muster("reporting") == mode + "\n"


def test_no_shell_reads_the_arguments_and_the_token_is_not_in_the_environment(home):
    token = {"MUSTER_TOKEN": "a-token-of-some-length"}
    home.env.update(token)
    home.start_gcs()
    home.add_node("a", env={"HEADER": "Bearer a-token-of-some-length", "KEPT": "yes"})
    assert home.muster("run", "--", "echo", "$HOME; *", "--detach") == "$HOME; * --detach\n"
    environment = home.muster(
        "run", "--env", "A=b=c", "--cwd", "/usr", "--", "sh", "-c", "env; tr '\\0' '\\n' </proc/$PPID/environ"
    )
    assert "a-token-of-some-length" not in environment
    assert {"KEPT=yes", "A=b=c", "PWD=/usr", "CUDA_VISIBLE_DEVICES="} <= set(environment.splitlines())


def test_a_detached_run_is_followed_by_id_prefix_or_name(site):
    run = site.detach("echo one; until [ -e go ]; do sleep 0.05; done; echo two >&2; exit 3", "--name", "nightly")
    follower = site.spawn("muster", "logs", "--follow", run[:6]).says("one")
    assert "nightly" in site.muster("ps")
    assert site.node("a")["leases"] == [run]
    (site.directory / "go").touch()
    assert site.try_muster("wait", "nightly").returncode == 3
    logs = site.try_muster("logs", run)
    assert (logs.stdout, logs.stderr, follower.wait(), follower.output) == (b"one\n", b"two\n", 0, "one\ntwo\n")


def test_ctrl_c_cancels_the_run_and_its_last_words_arrive(site):
    client = site.spawn("muster", "run", "--", "sh", "-c", "trap 'echo saved; exit' TERM; echo ready; sleep 600 & wait")
    client.says("ready").signal(signal.SIGINT)
    assert client.wait() == 130
    assert "saved" in client.output
    assert [run["state"] for run in site.json("ps", "--all")] == ["cancelled"]


def test_a_reader_that_goes_away_cancels_the_run(site):
    result = subprocess.run(
        f"{BIN}/muster run -- yes | head -1", shell=True, env=site.env, capture_output=True, timeout=40
    )
    assert (result.stdout, result.stderr) == (b"y\n", b"")
    eventually(lambda: site.json("ps") == [])


def test_a_run_waits_for_room_says_why_and_expires_at_its_deadline(site):
    holder, _ = site.start_sleeper()
    late = site.try_muster("run", "--deadline", "1500ms", "--", "true")
    assert late.returncode == 124
    assert b"busy now" in late.stderr
    assert b"expired" in late.stderr
    waiting = site.spawn("muster", "run", "--", "echo", "my turn").says("is waiting")
    site.muster("cancel", holder)
    assert waiting.wait() == 0
    assert waiting.output.endswith("my turn\n")


def test_a_run_that_no_node_fits_says_so_at_once_and_starts_when_one_joins(site):
    submitted = site.try_muster("run", "--detach", "--label", "zone=in(b,c)", "--resource", "fpga=1", "--", "true")
    run = submitted.stdout.decode().strip()
    assert b"no node could ever fit" in submitted.stderr
    why = site.json("why", run)
    assert (why["verdict"], why["nodes_by_reason"], why["nearest_miss"]["node_name"]) == ("never", {"label": 1}, "a")
    site.muster("run", "--", "true")
    site.add_node("b", "--label", "zone=b", "--resource", "fpga=1")
    assert site.reaches(run, "succeeded")["node_names"] == ["b"]


def test_gpu_shares_are_kept_by_device(home):
    home.start_gcs()
    home.add_node("a", "--gpus", 2, cpus=4, env={"CUDA_VISIBLE_DEVICES": "5,7"})
    runs = [home.detach("echo $CUDA_VISIBLE_DEVICES; sleep 600", "--gpus", 0.6) for _ in range(2)]
    assert sorted(eventually(lambda run=run: home.muster("logs", run)) for run in runs) == ["5\n", "7\n"]
    large = home.detach("echo $CUDA_VISIBLE_DEVICES", "--gpus", 0.8)
    assert home.json("why", large)["nodes_by_reason"] == {"gpu_fragments": 1}
    home.muster("cancel", runs[1])
    home.muster("wait", large)
    assert home.muster("logs", large) == home.muster("logs", runs[1])


def test_a_time_limit_stops_even_a_command_that_ignores_sigterm(site):
    result = site.try_muster("run", "--time-limit", "200ms", "--", "sh", "-c", "trap '' TERM; sleep 600")
    assert result.returncode == 124
    assert b"time limit" in result.stderr


FAMILY = """
    (setsid sh -c 'trap "" TERM; echo $$; exec sleep 600' &)
    sleep 600 & echo $!
    echo $$; wait
"""


def start_family(site):
    run = site.detach(FAMILY)
    eventually(lambda: len(site.muster("logs", run).split()) == 3)
    return run, [int(pid) for pid in site.muster("logs", run).split()]


def test_cancelling_ends_every_descendant_before_the_resources_return(site):
    run, pids = start_family(site)
    successor = site.detach("; ".join(f"test ! -e /proc/{pid} || exit 1" for pid in pids))
    site.muster("cancel", run)
    assert not any(map(is_running, pids))
    site.muster("wait", successor)


def test_every_descendant_ends_by_itself_when_its_raylet_stays_away(site):
    run, pids = start_family(site)
    site.a.kill()
    eventually(lambda: not any(map(is_running, pids)) and not site.shims_and_commands())
    assert site.try_muster("wait", run).returncode == 125
    assert site.run(run)["state"] == "lost"


def test_no_descendant_outlives_its_shim_or_its_command(site):
    run, pids = start_family(site)
    (shim,) = [child for child in psutil.Process(site.a.process.pid).children() if child.children()]
    shim.kill()
    assert site.try_muster("wait", run).returncode == 137
    assert not any(map(is_running, pids))
    assert not is_running(int(site.muster("run", "--", "sh", "-c", "setsid sleep 600 & echo $!")))


def test_endless_output_fills_neither_memory_nor_disk_and_an_attached_reader_misses_nothing(home):
    home.start_gcs()
    raylet = home.add_node("a", "--max-run-output", "1MiB", "--max-output", "3MiB", "--data-dir", "data")
    data = home.directory / "random"
    data.write_bytes(os.urandom(64 << 20))
    assert (
        hashlib.md5(home.try_muster("run", "--", "cat", data).stdout).digest()
        == hashlib.md5(data.read_bytes()).digest()
    )

    for _ in range(5):
        run = home.detach(f"cat {data}")
        home.muster("wait", run)
    tail = home.try_muster("logs", run)
    assert len(tail.stdout) > 900_000
    assert data.read_bytes().endswith(tail.stdout)
    assert b"no longer kept" in tail.stderr
    assert sum(file.stat().st_size for file in (home.directory / "data" / "output").glob("*/*")) <= 3 << 20
    assert all(psutil.Process(daemon.process.pid).memory_info().rss < 60 << 20 for daemon in (home.gcs, raylet))


def test_on_a_full_disk_an_attached_reader_misses_nothing_and_others_get_the_end(home, disk):
    home.start_gcs()
    raylet = home.add_node("a", "--data-dir", disk, "--max-output", "1GiB")
    data = home.directory / "random"
    data.write_bytes(os.urandom(20 << 20))
    result = home.try_muster("run", "--", "cat", data)
    assert (result.returncode, result.stderr, result.stdout == data.read_bytes()) == (0, b"", True)
    assert raylet.output.count("No space left") == 1
    kept = home.try_muster("logs", home.json("ps", "--all")[0]["id"]).stdout
    assert len(kept) > 11 << 20
    assert data.read_bytes().endswith(kept)
    assert home.muster("run", "--", "echo", "after") == "after\n"

    for directory in (disk / "output").iterdir():
        shutil.rmtree(directory)
    subprocess.run(["dd", "if=/dev/zero", f"of={disk / 'filler'}"], capture_output=True)
    run = home.detach(f"cat {data}; until [ -e go ]; do sleep 0.05; done; seq 200000")
    eventually(lambda: home.try_muster("logs", run).stdout.endswith(data.read_bytes()[-256 << 10 :]))
    in_memory = home.try_muster("logs", run).stdout
    assert len(in_memory) <= 320 << 10
    subprocess.run(["mount", "-o", "remount,size=40m", disk], check=True)
    (home.directory / "go").touch()
    home.muster("wait", run)
    tail = home.try_muster("logs", run)
    assert tail.stdout == in_memory + subprocess.check_output(["seq", "200000"])
    assert tail.stderr.count(b"no longer kept") == 1
    assert home.metric("muster_raylet_output_bytes", home.node("a")["address"]) < 14 << 20


def test_on_a_full_disk_output_in_transit_outlasts_a_restart_of_the_gcs(home, disk):
    home.start_gcs()
    home.add_node("a", "--data-dir", disk, "--max-run-output", "1MiB")
    subprocess.run(["dd", "if=/dev/zero", f"of={disk / 'filler'}"], capture_output=True)
    data = home.directory / "random"
    data.write_bytes(os.urandom(20 << 20))
    with subprocess.Popen([BIN / "muster", "run", "--", "cat", data], env=home.env, stdout=subprocess.PIPE) as client:
        first = client.stdout.read(5 << 20)
        home.restart_gcs()
        assert hashlib.md5(first + client.stdout.read()).digest() == hashlib.md5(data.read_bytes()).digest()


def test_a_raylet_evicts_its_own_old_output_and_nothing_else(home):
    home.start_gcs()
    mine = [home.directory / "data" / name for name in ("output/train.stdout", "lock")]
    mine[0].parent.mkdir(parents=True)
    for file in mine:
        file.write_text("mine")
    first = home.add_node("a", "--data-dir", "data")
    home.muster("run", "--name", "old", "--", "seq", 100_000)
    first.signal(signal.SIGTERM)
    first.wait()
    home.add_node("a", "--data-dir", "data", "--max-output", "1MiB")
    assert home.muster("logs", "old", "--tail", 1) == "100000\n"
    home.muster("run", "--", "seq", 100_000)
    one_line(home.try_muster("logs", "old"), "newer output took its place")
    assert [file.read_text() for file in mine] == ["mine", "mine"]


def test_the_replicas_of_a_gang_reach_each_other_across_three_raylets(site):
    site.add_node("b")
    site.add_node("c")
    output = site.muster("run", "--replicas", 3, "--strategy", "strict-spread", "--", sys.executable, "-c", GANG)
    assert sorted(output.splitlines()) == ["[0] sum 3", "[1] sent", "[2] sent"]
    assert sorted(site.json("ps", "--all")[0]["node_names"]) == ["a", "b", "c"]


def test_a_gangs_progress_bars_show_as_they_move(site):
    script = r"printf 'dos\r\n\r1%%\r2%%'; sleep 600"
    client = site.spawn("muster", "run", "--replicas", 2, "--cpus", 0.5, "--", "sh", "-c", script)
    eventually(lambda: all(b"[%d] 1%%\r" % rank in client.log.read_bytes() for rank in (0, 1)))
    assert b"[1] dos\r\n" in client.log.read_bytes()


def test_one_replica_failing_ends_the_rest(site):
    site.add_node("b")
    result = site.try_muster("run", "--replicas", 2, "--", "sh", "-c", "[ $RANK = 0 ] && exec sleep 600; exit 7")
    assert result.returncode == 7
    assert b"rank 1" in result.stderr


def test_a_node_killed_under_a_gang_ends_it_and_a_retry_starts_it_whole_again(site):
    doomed = site.add_node("b")
    script = "echo attempt $MUSTER_ATTEMPT pid $$; [ $MUSTER_ATTEMPT = 1 ] || exec sleep 600"
    client = site.spawn("muster", "run", "--replicas", 2, "--retries", 1, "--", "sh", "-c", script)
    pids = [int(line.split()[-1]) for line in client.says("[0] attempt 0").says("[1] attempt 0").output.splitlines()]
    doomed.kill()
    client.says("starts again")
    assert all(not is_running(pid) or is_paused(pid) for pid in pids)
    site.add_node("c")
    assert client.wait() == 0
    assert client.output.count("attempt 1") == 2


def test_watch_streams_events_and_resumes_from_a_revision(site):
    watcher = site.spawn("muster", "watch", "--json")
    eventually(lambda: site.muster("kv", "put", "hello", "x") == "" and watcher.output)
    site.muster("run", "--", "true")
    events = [json.loads(line) for line in watcher.says('"succeeded"').output.splitlines()]
    assert [event["run"]["state"] for event in events if "run" in event] == ["pending", "running", "succeeded"]
    resumed = site.spawn("muster", "watch", "--after", events[-2]["revision"]).says("succeeded on a with exit code 0")
    assert resumed.output.count("\n") == 1
    site.restart_gcs()
    one_line(site.try_muster("watch", "--after", events[-1]["revision"]), "too old", "list again")
