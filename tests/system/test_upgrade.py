"""Upgrades from the last release, which tests/build-released builds, with work running throughout."""

import itertools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import BIN, ROOT, eventually, is_paused, one_line
from members import Group

RELEASED = Path(os.environ.get("MUSTER_TEST_RELEASED_BIN") or ROOT / "target/released/debug")
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"
# It prints the numbers from 1 for as long as it is let, and then how many there were.
COUNTER = 'n=0; until [ -e go ]; do seq $((n + 1)) $((n += 500)); sleep 0.02; done; echo "$n in all"'


@pytest.fixture
def old(home):
    """A home in which the last release is installed."""
    assert (RELEASED / "gcs").exists(), "run tests/build-released first"
    home.bin = home.directory / "bin"
    home.bin.mkdir()
    for program in ("gcs", "raylet", "muster"):
        (home.bin / program).symlink_to(RELEASED / program)
    return home


def install(home, program):
    draft = home.bin / f"{program}.new"
    draft.symlink_to(BIN / program)
    draft.replace(home.bin / program)


def version_in(home, folder):
    return home.execute(folder / "gcs", "--version").stdout.decode().split()[-1]


def reload(raylet):
    joins = raylet.output.count("joined the cluster")
    raylet.signal(signal.SIGUSR2)
    eventually(lambda: raylet.output.count("joined the cluster") > joins)


def formats(home):
    """Of the members' stores, where a member of today's release knows them."""
    listed = json.loads(home.execute(BIN / "muster", "members", "--json").stdout)
    return {member["format"] for member in listed} - {None}


def is_upgraded(daemon):
    return Path(f"/proc/{daemon.process.pid}/exe").resolve().parent == BIN.resolve()


def start_counter(home, *flags):
    to_file = ["sh", "-c", 'exec "$@" > counted', "sh"]
    client = home.spawn("muster", "run", "--name", "long", *flags, "--", "sh", "-c", COUNTER, prefix=to_file)
    eventually(lambda: (home.directory / "counted").exists() and (home.directory / "counted").stat().st_size)
    return client


def assert_counter_is_whole(home):
    """Both as its client got it, and as its node has kept it."""
    counted = (home.directory / "counted").read_text()
    *numbers, total = counted.splitlines()
    assert numbers == [str(number) for number in range(1, int(total.removesuffix(" in all")) + 1)]
    assert home.muster("logs", "long") == counted


@contextmanager
def calling(home):
    """Writes and reads the KV until the block ends, and fails if any call did."""
    is_done = threading.Event()

    def call():
        for count in itertools.count(1):
            home.muster("kv", "put", "count", count)
            assert home.muster("kv", "get", "count").strip() == str(count)
            if is_done.is_set():
                return

    with ThreadPoolExecutor() as pool:
        calls = pool.submit(call)
        try:
            yield
        finally:
            is_done.set()
        calls.result()


def test_three_members_and_a_raylet_are_upgraded_one_by_one_and_nothing_is_lost(old):
    before, after = version_in(old, RELEASED), version_in(old, BIN)
    assert before != after
    # As on machines of their own, a member's program stays as it is until that member's turn.
    installed, old.bin = old.bin, RELEASED
    group = Group(old).start()
    old.bin = installed
    node_token = old.muster("token", "create", "--user", "nodes", "--role", "node").strip()
    as_ann = {"MUSTER_TOKEN": old.muster("token", "create", "--user", "ann", "--role", "user").strip()}
    raylet = old.add_node("a", cpus=4, env={"MUSTER_TOKEN": node_token})
    old.muster("run", "--name", "finished", "--array", "1-2", "--", "printenv", "MUSTER_TASK", env=as_ann)
    history = old.json("show", "finished")
    del history["run_time_ms"]  # 0.2.0 showed none for an array.

    long = start_counter(old, "--retries", 1)
    task = "echo $MUSTER_TASK | tee -a ran; [ -e go ] || sleep 0.5"
    sweep, ran = old.detach(task, "--array", "1-600"), old.directory / "ran"

    def await_more_tasks():
        so_far = ran.stat().st_size
        eventually(lambda: ran.stat().st_size > so_far)

    eventually(ran.exists)
    with calling(old):
        install(old, "gcs")
        # The leader goes first, so that each release leads the other.
        for upgraded, member in enumerate([group.leader, *group.followers], 1):
            member.daemon.signal(signal.SIGTERM)
            assert member.daemon.wait() == 0
            member.restart()
            group.settled()
            versions = sorted([after] * upgraded + [before] * (3 - upgraded))
            assert sorted(it["version"] for it in old.json("members")) == versions
            await_more_tasks()
            if upgraded == 1:
                old.muster("members", "handover", member.address)
                await_more_tasks()
            if upgraded < 3:
                assert formats(old) == {2} and not list(old.directory.glob("member-*/*.backup"))
        eventually(lambda: formats(old) == {3})
        assert len(list(old.directory.glob("member-*/format-2-*.backup"))) == 1
        install(old, "raylet")
        reload(raylet)
        await_more_tasks()
        install(old, "muster")
        assert is_upgraded(raylet) and old.run(sweep)["state"] == "running"

    (old.directory / "go").touch()
    assert long.wait() == 0 and old.json("show", "long")["attempt"] == 0
    assert_counter_is_whole(old)
    old.muster("wait", sweep)
    assert sorted(map(int, ran.read_text().split())) == list(range(1, 601))
    assert old.muster("logs", sweep) == "".join(f"[{task}] {task}\n" for task in range(1, 601))
    kept = old.json("show", "finished")
    kept["spec"] = {field: kept["spec"][field] for field in history["spec"]}
    assert {field: kept[field] for field in history} == history
    assert old.muster("logs", "finished", env=as_ann) == "[1] 1\n[2] 2\n"


@pytest.mark.parametrize("how", ["reload", "crash"])
def test_a_new_raylet_takes_over_the_old_ones_commands_under_the_old_gcs(old, how):
    old.start_gcs("--node-timeout", "3s", "--lost-after", "5s")
    flags, options = ["--gpus", 2], {"cpus": 5, "env": {"CUDA_VISIBLE_DEVICES": "5,7"}}
    raylet = old.add_node("a", *flags, **options)
    long = start_counter(old, "--gpus", 1)
    failing = old.detach(f"echo $$; {UNTIL_GO}; exit 9", "--retries", 1)
    retried = int(eventually(lambda: old.muster("logs", failing)))
    cancelled = old.detach("trap 'echo saved; exit' TERM; echo ready; sleep 600 & wait")
    eventually(lambda: old.muster("logs", cancelled))

    install(old, "raylet")
    if how == "reload":
        reload(raylet)
    else:
        raylet.kill()
        raylet = old.add_node("a", *flags, **options)
    assert is_upgraded(raylet) and "commands=3" in raylet.output
    assert old.muster("run", "--gpus", 1, "--", "printenv", "CUDA_VISIBLE_DEVICES") == "7\n"
    old.muster("cancel", cancelled)
    assert old.muster("logs", cancelled) == "ready\nsaved\n"

    # Only a renewal that its shim understands resumes it.
    with old.gcs.paused():
        eventually(lambda: is_paused(retried))
    (old.directory / "go").touch()
    assert (old.try_muster("wait", failing).returncode, old.run(failing)["attempt"], long.wait()) == (9, 0, 0)
    assert_counter_is_whole(old)
    raylet.signal(signal.SIGTERM)
    eventually(lambda: not old.shims_and_commands())


def test_what_an_old_gcs_or_raylet_would_ignore_is_refused_or_goes_elsewhere(old):
    old.start_gcs()
    old.add_node("a", "--gpus", 1)
    earlier = old.detach("true")
    for order in (
        ["drain", "a", "--gpu", 0],
        ["run", "--after-any", earlier, "--", "true"],
        ["rerun", earlier, "--cpus", 0.5],
        ["usage", "--since", "1d"],
    ):
        one_line(old.execute(BIN / "muster", *order), "needs release 0.3.0", "has 0.2.0")
    assert (old.node("a")["state"], len(old.json("ps", "--all"))) == ("alive", 1)

    install(old, "gcs")
    install(old, "muster")
    old.restart_gcs()
    old.muster("run", "--", "true")
    graceful = eventually(lambda: old.detach("true", "--grace", "1m"))
    assert "raylet-release=!0.2.0" in old.muster("why", graceful)
