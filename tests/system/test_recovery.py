"""What was acknowledged stays true: across restarts, restores, a wrong store and a corrected clock."""

import subprocess
from pathlib import Path

import grpc
import pytest
from clients import connect
from harness import Redis, eventually, is_running, one_line


def test_the_largest_run_that_is_accepted_is_restored(site, api):
    runs = api.runs_pb2_grpc.RunsStub(connect(site.address, site.token))
    for length in range(256 << 10, 0, -1):
        try:
            run = runs.SubmitRun(api.runs_pb2.SubmitRunRequest(spec={"command": ["x" * length]}))
            break
        except grpc.RpcError as refusal:
            assert "256 KiB" in refusal.details()
    site.restart_gcs()
    assert site.run(run.id)["spec"]["command"] == ["x" * length]


def test_nothing_is_shown_before_it_is_stored(home, disk):
    home.start_gcs("--lost-after", "0s", "--data-dir", disk / "gcs", "--node-timeout", "1s")
    doomed = home.add_node("doomed")
    lost, _ = home.start_sleeper()
    home.add_node("a")
    brief = home.detach("until [ -e go ]; do sleep 0.05; done")
    home.reaches(brief, "running")
    subprocess.run(["dd", "if=/dev/zero", f"of={disk / 'filler'}"], capture_output=True)
    (home.directory / "large").write_bytes(bytes(2 << 20))
    home.spawn("muster", "kv", "put", "large", prefix=["sh", "-c", 'exec "$@" < large', "-"])
    eventually(lambda: home.json("status")["store"]["error"])

    def unstored():
        return next(table["entries"] for table in home.json("status")["tables"] if table["name"] == "store_queue")

    before = unstored()
    (home.directory / "go").touch()
    eventually(lambda: unstored() > before)
    doomed.kill()
    eventually(lambda: home.metric("muster_silent_nodes") == 1)
    eventually(lambda: home.metric("muster_silent_nodes") == 0)
    assert [run["state"] for run in home.json("ps", "--all")] == ["running", "running"]
    assert [node["state"] for node in home.json("nodes")] == ["alive", "alive"]
    assert (home.json("status")["runs"]["running"], home.json("why", brief)["summary"]) == (2, "it is running")

    (disk / "filler").unlink()
    home.reaches(brief, "succeeded")
    home.reaches(lost, "lost")


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_gcs_on_the_wrong_store_costs_no_work_and_idle_raylets_follow_it(home, mode):
    flags = ["--node-timeout", "2s", "--resource-reporting", mode]
    home.start_gcs(*flags)
    busy = home.add_node("busy")
    run, pid = home.start_sleeper()
    home.add_node("idle")
    ours = home.json("status")["cluster_id"]

    home.gcs.kill()
    home.start_gcs(*flags, "--data-dir", "mistyped")
    busy.says("another cluster")
    eventually(lambda: [node["name"] for node in home.json("nodes")] == ["idle"])
    assert home.json("status")["cluster_id"] != ours

    home.gcs.kill()
    home.start_gcs(*flags)
    assert home.muster("run", "--", "echo", "back") == "back\n"
    assert (home.json("status")["cluster_id"], home.run(run)["state"], is_running(pid)) == (ours, "running", True)


@pytest.mark.parametrize("store", ["embedded", "redis"])
def test_a_restored_run_waits_to_be_released(home, store):
    home.start_gcs()
    done, other = (home.detach(f"echo {name} >> starts") for name in ("done", "other"))
    home.muster("store", "export", "backup")
    home.add_node("a")
    home.muster("wait", other)
    home.gcs.kill()

    target = ["--data-dir", "restored", "--store", Redis(home).url if store == "redis" else store]
    home.muster("store", "import", "backup", *target)
    home.start_gcs(*target)
    home.restart_gcs()
    home.muster("run", "--", "sh", "-c", "echo new >> starts")
    assert "muster release" in home.muster("why", done)
    home.muster("cancel", done)
    one_line(home.try_muster("release", done), "not held")
    assert home.muster("release", "--all") == "Released 1 run.\n"
    home.muster("wait", other)
    assert (home.directory / "starts").read_text().split() == ["done", "other", "new", "other"]


def test_deadlines_outlast_a_corrected_clock_and_a_restart(home):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    offset = home.directory / "offset"
    offset.write_text("-3d\n")
    faked = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
    }
    home.start_gcs(env=faked)
    home.add_node("a")
    busy, _ = home.start_sleeper()
    early = home.detach("true", "--deadline", "1h")
    home.muster("drain", "a", "--deadline", "1h")
    slow_deadline = home.node("a")["drain_deadline_at_ms"]

    offset.write_text("+0\n")
    home.gcs.says("the clock was set")
    late = home.detach("true", "--deadline", "1h")
    home.gcs.kill()
    home.start_gcs()
    assert home.try_muster("run", "--deadline", "200ms", "--", "true").returncode == 124
    assert [home.run(run)["state"] for run in (busy, early, late)] == ["running", "pending", "pending"]
    assert home.node("a")["drain_deadline_at_ms"] - slow_deadline == pytest.approx(3 * 86_400_000, abs=5000)
