"""A real raylet that watches eight GPUs through a stand-in for NVML."""

import psutil
import pytest
from harness import eventually, is_running, one_line
from manual import blocks, follow, write_script
from nvml import Driver

DEVICES = "--", "printenv", "CUDA_VISIBLE_DEVICES"


@pytest.fixture
def driver(home):
    driver = Driver(home)
    home.start_gcs()
    home.raylet = home.add_node("gpu-7", cpus=8, env=driver.env)
    return driver


def gpus(home):
    return home.json("nodes", "gpu-7")["gpus"]


def faulty(home):
    return {gpu["index"]: gpu["fault"] for gpu in gpus(home) if gpu["fault"]}


def test_a_device_shows_its_holder_and_its_use_and_a_run_records_them(home, driver):
    run, _ = home.start_sleeper("--gpus", 2, "--label", "gpu-model=A100", "--label", "gpu-memory=80GiB")
    assert [gpu["uuid"] for gpu in home.run(run)["gpu_devices"]] == ["GPU-0", "GPU-2"], "they are linked"
    driver.set("use-0", 80)
    driver.set("memory-0", 3 << 30)
    eventually(lambda: (gpus(home)[0]["utilization"], gpus(home)[0]["memory_used"]) == (0.8, 3 << 30))
    assert [gpu["holders"] for gpu in gpus(home)[:3]] == [[run], [], [run]]
    assert all(word in home.muster("nodes", "gpu-7") for word in ("A100", "GPU-7", "80%", run[:8]))
    assert home.metric("muster_gpus_granted_idle") == 1
    eventually(lambda: home.run(run).get("gpu_use", 0) > 0.2)
    home.muster("cancel", run)
    ended, (usage,) = home.run(run), home.json("usage")
    assert (
        0.2 < ended["gpu_use"] <= 0.4 and ended["peak_gpu_memory"] == 3 << 30 and "GPU use" in home.muster("show", run)
    )
    assert 0 < usage["used_gpu_seconds"] < usage["gpu_seconds"] / 2


@pytest.mark.parametrize("fault, number, words", [("lost", 1, "cannot read"), ("ecc", 2, "ECC"), ("xid", 79, "Xid 79")])
def test_a_faulty_device_loses_its_run_takes_no_work_and_returns(home, driver, fault, number, words):
    (victim, _), (_, neighbour) = (home.start_sleeper("--gpus", 1, "--retries", 1) for _ in range(2))
    driver.set(f"{fault}-0", number)
    eventually(lambda: home.run(victim)["attempt"] == 1 and home.run(victim)["gpu_devices"])
    (attempt,), (device,) = home.run(victim)["earlier_attempts"], home.run(victim)["gpu_devices"]
    assert attempt["cause"] == "lost" and "GPU-0" in attempt["message"] and words in attempt["message"]
    assert device["index"] != 0 and is_running(neighbour) and list(faulty(home)) == [0]
    assert home.metric("muster_gpus_unhealthy") == 1 and words in home.muster("nodes")

    waiting = home.detach("true", "--gpus", 6)
    # A reset takes the device away for a moment, and clears its counts.
    driver.set("lost-0", 1)
    eventually(lambda: "cannot read" in faulty(home)[0])
    assert home.run(waiting)["state"] == "pending"
    driver.set("ecc-0", 0)
    driver.set("lost-0", 0)
    home.reaches(waiting, "succeeded")


def test_a_command_that_fails_at_the_moment_of_a_fault_is_lost_and_a_programs_own_xid_sets_nothing_aside(home, driver):
    def ends_at(xid):
        run = home.detach(f"echo {xid} >{driver.directory}/xid-$CUDA_VISIBLE_DEVICES; exit 1", "--gpus", 1)
        home.try_muster("wait", run)
        return home.run(run)["state"]

    assert [ends_at(xid) for xid in (13, 31, 43, 45, 68, 109)] == ["failed"] * 6 and faulty(home) == {}
    assert ends_at(48) == "lost" and list(faulty(home)) == [0]


def test_a_driver_that_is_reloaded_with_other_indexes_gives_no_device_to_two_runs(home, driver):
    driver.set("unloaded", 1)
    eventually(lambda: len(faulty(home)) == 8)
    driver.set("reversed", 1)
    driver.set("unloaded", 0)
    runs = [home.detach("printenv CUDA_VISIBLE_DEVICES; sleep 600", "--gpus", 4) for _ in range(2)]
    given = [eventually(lambda run=run: home.try_muster("logs", run).stdout).decode().strip() for run in runs]
    assert sorted(",".join(given).split(",")) == [f"GPU-{card}" for card in range(8)]


def test_a_driver_that_hangs_stalls_nothing_and_stops_new_work(home, driver):
    _, pid = home.start_sleeper("--gpus", 1)
    driver.set("hung", 1)
    assert home.try_muster("run", "--gpus", 1, "--", "false").returncode == 1
    eventually(lambda: "has not answered" in home.json("nodes", "gpu-7")["fault"])
    waiting = home.detach("true")
    assert "has not answered" in home.muster("why", waiting) and is_running(pid)
    driver.set("hung", 0)
    home.reaches(waiting, "succeeded")


def test_the_recipe_for_taking_a_device_out_which_follows_it_through_a_reboot(home, driver):
    write_script(home, "burn-in.sh", "#!/bin/sh\necho tested $CUDA_VISIBLE_DEVICES")
    (recipe,) = blocks("gpus.md", "Take one out")
    assert "tested 3\n" in follow(home, recipe)
    follow(home, recipe.splitlines()[0])
    assert "3" not in home.muster("run", "--gpus", 7, *DEVICES) and "runs hot" in home.muster("nodes")
    one_line(home.try_muster("drain", "gpu-7", "--gpu", 8), "8 GPUs")

    home.raylet.kill()
    driver.set("reversed", 1)
    home.add_node("gpu-7", cpus=8, env=driver.env)
    assert [(gpu["index"], gpu["uuid"]) for gpu in gpus(home) if gpu.get("drained")] == [(4, "GPU-3")]


def test_a_health_check_that_fails_or_never_ends_keeps_work_away(home):
    home.start_gcs()
    check = "[ -e hang ] && sleep 600; [ -e mounted ] || { echo looked; echo /data is missing; exit 1; }"
    raylet = home.add_node("a", "--health-check", check, "--health-check-period", "1s")
    eventually(lambda: "/data is missing" in home.muster("nodes"))
    run = home.detach("true")
    assert "/data is missing" in home.muster("why", run)
    (home.directory / "mounted").touch()
    home.reaches(run, "succeeded")
    (home.directory / "hang").touch()
    eventually(lambda: "has not ended" in home.node("a")["fault"])
    (home.directory / "hang").unlink()
    eventually(lambda: not home.node("a")["fault"])
    eventually(lambda: all(is_running(child.pid) for child in psutil.Process(raylet.process.pid).children()))


def test_a_node_that_lacks_the_script_does_not_eat_the_sweep(home):
    home.start_gcs()
    home.add_node("good", "--data-dir", "good", cpus=8, env={"PATH": f"{home.directory}:{home.env['PATH']}"})
    home.add_node("bad", "--data-dir", "bad")
    write_script(home, "trial", "#!/bin/sh\nsleep 0.2")
    home.try_muster("run", "--name", "sweep", "--array", "1-200", "--", "trial")
    assert 0 < home.json("show", "sweep")["tasks"]["failed"] <= 5 and "node bad" in home.muster("show", "sweep")
    home.muster("run", "--node", "bad", "--", "true")
