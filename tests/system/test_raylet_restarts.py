"""Commands and their output, through the death, the restart and the upgrade of their raylet."""

import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from clients import connect
from harness import BIN, TIMEOUT, eventually, is_paused, is_running, one_line

UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def patient(home):
    """A GCS on its defaults."""
    home.start_gcs()
    return home


def test_kill_9_of_a_raylet_costs_no_run_no_byte_no_gpu_and_no_exit_code(patient):
    flags, options = ["--gpus", 2], {"cpus": 4, "env": {"CUDA_VISIBLE_DEVICES": "5,7"}}
    raylet = patient.add_node("a", *flags, **options)
    script = "for i in $(seq 100); do seq 20000; sleep 0.03; done; " + UNTIL_GO
    client = patient.spawn("muster", "run", "--quiet", "--gpus", 1, "--", "sh", "-c", script).says("20000")
    brief = patient.detach("echo $$; until [ -e brief ]; do sleep 0.05; done; echo meanwhile; exit 9")
    pid = int(eventually(lambda: patient.muster("logs", brief)))
    for _ in range(5):
        raylet.kill()
        (patient.directory / "brief").touch()
        eventually(lambda: not is_running(pid))
        raylet = patient.add_node("a", *flags, **options)

    assert patient.try_muster("wait", brief).returncode == 9
    assert patient.muster("logs", brief) == f"{pid}\nmeanwhile\n"
    assert patient.muster("run", "--gpus", 1, "--", "printenv", "CUDA_VISIBLE_DEVICES") == "7\n"
    (patient.directory / "go").touch()
    assert client.wait() == 0
    assert client.output == "".join(f"{number}\n" for number in range(1, 20001)) * 100
    assert len(patient.muster("nodes").splitlines()) == 2


def test_a_sweep_runs_every_task_once_through_kills_of_its_raylet(patient):
    raylet, ran = patient.add_node("a", cpus=2), patient.directory / "ran"
    run = patient.detach("echo $MUSTER_TASK | tee -a ran", "--array", "1-600")
    for progress in range(10, 500, 60):
        eventually(lambda progress=progress: ran.exists() and len(ran.read_text().split()) >= progress)
        raylet.kill()
        raylet = patient.add_node("a", cpus=2)
    patient.muster("wait", run)
    assert sorted(map(int, ran.read_text().split())) == list(range(1, 601))
    assert patient.muster("logs", run) == "".join(f"[{task}] {task}\n" for task in range(1, 601))


def test_short_runs_start_once_each_whenever_their_raylet_is_killed(patient, api):
    submit = api.runs_pb2_grpc.RunsStub(connect(patient.address, patient.token)).SubmitRun
    spec = {"command": ["sh", "-c", "echo $MUSTER_RUN_ID >> ran"], "cwd": str(patient.directory)}
    runs = [submit(api.runs_pb2.SubmitRunRequest(spec=spec)).id for _ in range(1500)]
    ran = patient.directory / "ran"
    ran.touch()
    for _ in range(20):
        goal = min(len(ran.read_text().split()) + 5, len(runs))
        raylet = patient.add_node("a", cpus=4)
        eventually(lambda goal=goal: len(ran.read_text().split()) >= goal)
        raylet.kill()
    patient.add_node("a", cpus=4)
    patient.muster("wait", *runs)
    assert sorted(ran.read_text().split()) == sorted(runs)


def test_an_upgrade_in_place_keeps_the_work_and_a_broken_one_is_not_taken(patient):
    installed = patient.directory / "raylet"
    shutil.copy(BIN / "raylet", installed)
    raylet = patient.spawn(installed, "--name", "a", "--cpus", 2).says("joined the cluster")
    client = patient.spawn("muster", "run", "--", "sh", "-c", f"echo before; {UNTIL_GO}; echo after; exit 3")
    client.says("before")

    installed.unlink()
    raylet.signal(signal.SIGUSR2)
    raylet.says("cannot reload")
    shutil.copy(BIN / "raylet", installed)
    raylet.signal(signal.SIGUSR2)
    eventually(lambda: raylet.output.count("joined the cluster") == 2)
    assert psutil.Process(raylet.process.pid).exe() == str(installed)
    assert [node["death"]["cause"] for node in patient.json("nodes") if node["death"]] == ["left"]
    (patient.directory / "go").touch()
    assert (client.wait(), client.output) == (3, "before\nafter\n")

    _, pid = patient.start_sleeper()
    raylet.signal(signal.SIGTERM)
    assert (raylet.wait(), is_running(pid)) == (0, False)
    eventually(lambda: not patient.shims_and_commands())
    assert "dead (left)" in patient.muster("nodes")


@pytest.mark.parametrize("flags", [[], ["--no-cgroups"]])
def test_a_command_whose_shim_was_killed_too_is_ended_and_lost_at_once(patient, flags):
    raylet = patient.add_node("a", *flags)
    run, pid = patient.start_sleeper()
    raylet.kill()
    psutil.Process(pid).parent().kill()
    assert is_running(pid)
    patient.add_node("a", *flags)
    assert not is_running(pid)
    assert patient.try_muster("wait", run).returncode == 125
    logs = patient.try_muster("logs", run)
    assert (logs.returncode, logs.stdout) == (1, b"%d\n" % pid) and b"missed its last output" in logs.stderr


def test_remove_ends_the_wait_for_a_dead_node(patient):
    raylet = patient.add_node("a")
    run, _ = patient.start_sleeper()
    raylet.kill()
    assert "5m" in eventually(lambda: patient.run(run)["out_of_touch"])
    assert "dead (crashed)" in patient.muster("nodes")
    patient.muster("remove", "a")
    assert (patient.run(run)["state"], patient.node("a")["death"]["cause"]) == ("lost", "removed")
    one_line(patient.try_muster("remove", "a"), "already dead")


def test_an_outage_of_the_gcs_pauses_what_may_be_retried_and_costs_nothing(home):
    home.start_gcs("--node-timeout", "2s", "--lost-after", "2s")
    home.add_node("a", cpus=2)
    runs = [home.detach(f"echo $$; {UNTIL_GO}", *flags) for flags in (["--retries", 1], [])]
    retried, single = (int(eventually(lambda run=run: home.muster("logs", run))) for run in runs)
    home.gcs.kill()
    eventually(lambda: is_paused(retried))
    assert not is_paused(single)
    home.restart_gcs()
    (home.directory / "go").touch()
    home.muster("wait", *runs)
    assert [home.run(run)["attempt"] for run in runs] == [0, 0]


def test_results_wait_for_the_next_raylet_when_one_is_stopped_while_the_gcs_is_away(patient):
    raylet = patient.add_node("a", cpus=2)
    ended = patient.detach(f"echo $$; {UNTIL_GO}; exit 4", "--retries", 1)
    (stopped, _), pid = patient.start_sleeper(), int(eventually(lambda: patient.muster("logs", ended)))
    patient.gcs.kill()
    (patient.directory / "go").touch()
    eventually(lambda: not psutil.pid_exists(pid))
    raylet.signal(signal.SIGTERM)
    raylet.wait()
    patient.restart_gcs()
    patient.add_node("a", cpus=2)
    assert [patient.try_muster("wait", run).returncode for run in (ended, stopped)] == [4, 125]
    assert patient.run(ended)["attempt"] == 0


def test_a_backup_from_before_a_reload_still_finds_the_work(patient):
    raylet = patient.add_node("a")
    run, pid = patient.start_sleeper()
    patient.muster("store", "export", "backup")
    raylet.signal(signal.SIGUSR2)
    eventually(lambda: raylet.output.count("joined the cluster") == 2)
    patient.gcs.kill()
    patient.muster("store", "import", "backup", "--data-dir", "restored")
    patient.start_gcs("--data-dir", "restored")
    eventually(lambda: raylet.output.count("joined the cluster") == 3)
    assert patient.muster("logs", run) == f"{pid}\n" and is_running(pid) and not patient.run(run)["out_of_touch"]


def test_a_slow_reader_waits_for_output_whose_raylet_died_after_the_command_ended(patient):
    raylet = patient.add_node("a")
    argv = [BIN / "muster", "run", "--", "seq", "3000000"]
    with subprocess.Popen(argv, env=patient.env, stdout=subprocess.PIPE) as client:
        eventually(lambda: patient.json("ps", "--state", "succeeded"))
        raylet.kill()
        reading = ThreadPoolExecutor().submit(client.stdout.read)
        eventually(lambda: patient.node("a")["death"])
        patient.add_node("a")
        assert (reading.result(TIMEOUT).count(b"\n"), client.wait()) == (3_000_000, 0)


def test_output_outlasts_a_restart_of_muster_up(home):
    up = home.spawn("muster", "up", "--listen", home.address).says("is up")
    home.muster("run", "--name", "once", "--array", "1-2", "--", "printenv", "MUSTER_TASK")
    up.signal(signal.SIGINT)
    up.wait()
    home.spawn("muster", "up", "--listen", home.address).says("is up")
    assert home.muster("logs", "once") == "[1] 1\n[2] 2\n"


def test_drain_says_what_still_runs_and_can_wait_for_it(site):
    run = site.detach(UNTIL_GO, "--name", "straggler")
    site.reaches(run, "running")
    drain = site.spawn("muster", "drain", "a", "--wait").says("straggler")
    assert drain.process.poll() is None
    (site.directory / "go").touch()
    assert drain.wait() == 0 and site.run(run)["state"] == "succeeded"
