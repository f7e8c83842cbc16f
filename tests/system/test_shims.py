"""Pausing and killing through a cgroup, and shims that a raylet cannot hear or understand."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from harness import eventually, freezer_of, is_paused, is_running

# For each way of pausing: the hierarchies that the raylet is not shown.
HIDDEN = {"v1": [], "v2": ["freezer"], "signals": ["freezer", "unified"]}
# It has a child that has cleared its environment and left the session. Both write to the file `$0` until they end.
TICKER = """
tick='trap "" TERM; echo $$; until [ -e go ]; do echo >> "$0"; sleep 0.02; done'
(env -i setsid sh -c "$tick" "$0" &)
exec sh -c "$tick" "$0"
"""
# Like a shim of some later release, it lives and says something.
BABBLER = """
import os, socket
listener = socket.create_server("\\0" + os.environ["MUSTER_SHIM"], family=socket.AF_UNIX)
print("listening", flush=True)
raylet, _ = listener.accept()
raylet.sendall(b"\\0\\0\\0\\0\\2\\x08\\x63")
raylet.recv(1)
"""


def add_node_that_pauses_by(home, means):
    mounts = [path for name in HIDDEN[means] if (path := Path("/sys/fs/cgroup", name)).is_mount()]
    hide = "".join(f"umount {path} && " for path in mounts)
    raylet = home.add_node(
        "a", "--stop-grace", "100ms", cpus=2, prefix=["unshare", "--mount", "sh", "-c", hide + 'exec "$@"', "sh"]
    )
    run, pid = home.start_sleeper()
    found = {"freezer.state": "v1", "cgroup.freeze": "v2", None: "signals"}[(it := freezer_of(pid)) and it.name]
    home.muster("cancel", run)
    has_both = all(os.access(f"/sys/fs/cgroup/{name}/cgroup.procs", os.W_OK) for name in HIDDEN["signals"])
    if found != means and not has_both:
        pytest.skip(f"this machine pauses by {found}")
    assert found == means
    return raylet


def start_ticker(home, name, *flags):
    run = home.muster("run", "--detach", *flags, "--", "sh", "-c", TICKER, name).strip()
    eventually(lambda: len(home.muster("logs", run).split()) == 2 and (home.directory / name).exists())
    return run, [int(pid) for pid in home.muster("logs", run).split()]


def ticks(home, name):
    return (home.directory / name).stat().st_size


@pytest.mark.parametrize("means", ["v1", "v2"])
def test_a_paused_command_stays_paused_under_sigcont_and_goes_on_when_the_gcs_is_back(home, means):
    home.start_gcs("--node-timeout", "2s", "--lost-after", "2s")
    add_node_that_pauses_by(home, means)
    (retried, pids), _ = start_ticker(home, "retried", "--retries", 1), start_ticker(home, "clock")
    with home.gcs.paused():
        eventually(lambda: all(map(is_paused, pids)))
        paused_at, now = ticks(home, "retried"), ticks(home, "clock")
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        eventually(lambda: ticks(home, "clock") > now + 40)
        assert ticks(home, "retried") == paused_at
    eventually(lambda: ticks(home, "retried") > paused_at)
    (home.directory / "go").touch()
    home.muster("wait", retried)
    assert home.run(retried)["attempt"] == 0


@pytest.mark.parametrize("means", HIDDEN)
def test_a_shim_outlives_the_kill_of_its_command_and_holds_the_next_as_well(home, means):
    home.start_gcs()
    add_node_that_pauses_by(home, means)
    shims = []
    for name in ("first", "second"):
        run, pids = start_ticker(home, name)
        shims.append((psutil.Process(pids[0]).ppid(), freezer_of(pids[0])))
        home.muster("cancel", run)
        assert not any(map(is_running, pids))
    assert shims[0] == shims[1]


@pytest.mark.parametrize("means", HIDDEN)
def test_a_paused_command_ends_with_its_shim(home, means):
    home.start_gcs("--node-timeout", "2s", "--lost-after", "2s")
    add_node_that_pauses_by(home, means)
    run = home.detach("setsid sleep 600 & echo $! $$; wait", "--retries", 1)
    pids = [int(pid) for pid in eventually(lambda: home.muster("logs", run)).split()]
    freezer = freezer_of(pids[0])
    with home.gcs.paused():
        eventually(lambda: all(map(is_paused, pids)))
        psutil.Process(pids[1]).parent().kill()
        eventually(lambda: not any(map(psutil.pid_exists, pids)) and not (freezer and freezer.exists()))


def test_the_end_of_a_shim_spares_the_raylets_other_children(home):
    home.start_gcs()
    home.add_node("a", prefix=["sh", "-c", 'sleep 600 & echo $! > tunnel; exec "$@"', "sh"])
    tunnel = psutil.Process(int((home.directory / "tunnel").read_text()))
    run, pid = home.start_sleeper()
    psutil.Process(pid).parent().kill()
    assert home.try_muster("wait", run).returncode == 137
    assert (is_running(pid), is_running(tunnel.pid)) == (False, True)
    tunnel.kill()


@pytest.mark.parametrize("then", ["it answers", "it is cancelled"])
def test_a_command_whose_shim_is_silent_goes_on_and_keeps_its_resources(home, then):
    home.start_gcs()
    raylet = home.add_node("a", "--stop-grace", "100ms")
    run, pids = start_ticker(home, "ticks")
    shim = psutil.Process(pids[0]).parent()
    shim.suspend()
    raylet.signal(signal.SIGUSR2)
    eventually(lambda: raylet.output.count("joined the cluster") == 2)
    raylet.says("cannot take a command over")
    waiting = home.detach("true")
    assert "cannot take over" in home.muster("nodes") and all(map(is_running, pids))
    assert [home.run(it)["state"] for it in (run, waiting)] == ["running", "pending"]

    if then == "it answers":
        shim.resume()
        raylet.says("has answered")
        (home.directory / "go").touch()
        home.muster("wait", run)
    else:
        home.muster("cancel", run)
        assert not is_running(shim.pid) and not is_running(pids[0])
    home.muster("wait", waiting)


def test_a_node_takes_no_work_beside_a_shim_that_it_cannot_understand(home):
    home.start_gcs()
    (directory := home.directory / "data").mkdir()
    name = f"muster-{directory.stat().st_dev:x}-{directory.stat().st_ino:x}-later"
    shim = home.spawn(sys.executable, "-c", BABBLER, env={"MUSTER_SHIM": name}).says("listening")
    home.add_node("a", "--data-dir", directory).says("it speaks version 99").says("is left running")
    waiting = home.detach("true")
    assert "cannot take over" in home.muster("nodes")
    assert (shim.process.poll(), home.run(waiting)["state"]) == (None, "pending")
    shim.kill()
    home.muster("wait", waiting)
