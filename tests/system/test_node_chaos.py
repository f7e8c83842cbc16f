"""Raylets are killed, reloaded, cloned, cut off and given full disks at random, under sweeps and gangs with retries.

Each line of "What always holds" in docs/guarantees.md is then checked. CHAOS_SECONDS and CHAOS_SEED make a longer run.
"""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter, defaultdict

import pytest
from harness import eventually
from test_reload import reload

SECONDS = float(os.environ.get("CHAOS_SECONDS", 20))
SEED = int(os.environ.get("CHAOS_SEED", 1))
GPUS, LINES = 2, 300

# All commands append to one diary, which so has their acts in order. Each holds a lock on the GPU that it was granted.
COMMAND = f"""
note() {{ echo "$1 $MUSTER_RUN_ID ${{MUSTER_TASK:-rank$RANK}} $MUSTER_ATTEMPT" >> diary; }}
note start
exec 9> "gpu-$MACHINE-$CUDA_VISIBLE_DEVICES"
[ "$CUDA_VISIBLE_DEVICES" -lt {GPUS} ] && flock -n 9 || note overgranted
for tick in $(seq $1); do sleep 0.1; note tick; done
seq {LINES}
"""


class Node:
    def __init__(self, home, machine, name):
        self.home, self.machine, self.name, self.disk = home, machine, name, home.directory / name
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", self.disk], check=True)

    def start(self, *flags, prefix=()):
        flags = ["--data-dir", self.disk / "raylet", "--gpus", GPUS, "--stop-grace", "1s", *flags]
        options = {"cpus": 4, "env": {"MACHINE": self.name}, "prefix": [*self.machine.prefix, *prefix]}
        self.raylet = self.home.add_node(self.name, *flags, **options)


class Faults:
    """Each leaves the cluster sound again, except that a disk may stay full."""

    def __init__(self, home, spare, rng):
        self._home, self._spare, self._rng = home, spare, rng

    def kill(self, node):
        node.raylet.kill()
        time.sleep(self._rng.choice([0, 0, 1, 4]))
        node.start()

    def stop(self, node):
        node.raylet.signal(self._rng.choice([signal.SIGQUIT, signal.SIGTERM]))
        node.raylet.wait()
        node.start()

    def reload(self, node):
        reload(node.raylet)

    def clone(self, node):
        """The copy has processes of its own, as on another machine, and in the end loses its power."""
        shutil.rmtree(self._spare.disk / "raylet", ignore_errors=True)
        (self._spare.disk / "raylet").mkdir()
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(node.disk / "raylet/node.json", self._spare.disk / "raylet")
        self._spare.start("--no-cgroups", prefix=["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"])
        time.sleep(1)
        self._spare.raylet.kill()

    def cut_off(self, node):
        node.machine.unplug()
        time.sleep(self._rng.choice([1, 7]))
        node.machine.plug_in()
        eventually(lambda: (it := self._home.node(node.name))["state"] == "alive" and not it["failed_polls"])

    def fill_or_free_disk(self, node):
        if (filler := node.disk / "filler").exists():
            return filler.unlink()
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(9 << 20))

    def kill_gcs(self, _):
        self._home.restart_gcs()


class Work:
    def __init__(self, home, rng):
        self._home, self._rng = home, rng
        self.parts, self.cancelled = {}, set()

    def top_up(self):
        unfinished = [run["id"] for run in self._home.json("ps")]
        for _ in range(4 - len(unfinished)):
            shape, parts, ticks = self._rng.choice(
                [("--array=1-30", 30, 0), ("--array=1-6", 6, 5), ("--array=1-2", 2, 80), ("--replicas=2", 2, 20)]
            )
            submit = ["run", "-d", shape, "--gpus=1", "--retries=100", "--", "sh", "-c", COMMAND, "sh", ticks]
            self.parts[self._home.muster(*submit).strip()] = parts
        if unfinished and self._rng.random() < 0.2:
            run = self._rng.choice(unfinished)
            self._home.try_muster("cancel", run)
            if self._home.run(run)["state"] == "cancelled":
                self.cancelled.add(run)
                with open(self._home.directory / "diary", "a") as diary:
                    diary.write(f"cancelled {run} - -1\n")


def check_diary(entries):
    starts = Counter(tuple(entry[1:]) for entry in entries if entry[0] == "start")
    assert [attempt for attempt, count in starts.items() if count > 1] == [], "these started twice"
    latest, cancelled = defaultdict(int), set()
    for act, run, part, attempt in entries:
        assert act != "overgranted", f"{run} {part} was granted a GPU that is taken"
        if act == "cancelled":
            cancelled.add(run)
            continue
        assert act != "start" or run not in cancelled, f"{run} {part} started after its cancel"
        whole = run if part.startswith("rank") else (run, part)
        assert int(attempt) >= latest[whole], f"attempt {attempt} of {run} {part} ran beside its retry"
        latest[whole] = int(attempt)


@pytest.mark.parametrize(
    "diary",
    [
        "start r 1 0, start r 1 0",
        "start r 1 0, start r 1 1, tick r 1 0",
        "start r rank0 1, tick r rank1 0",
        "cancelled r - -1, start r 1 0",
        "overgranted r 1 0",
    ],
)
def test_the_check_finds_each_fault(diary):
    with pytest.raises(AssertionError):
        check_diary([entry.split() for entry in diary.split(",")])


@pytest.fixture
def nodes(home, switch):
    home.env.update(MUSTER_GCS=f"{switch.ip}:{home.port}", MUSTER_PLAINTEXT="true")
    home.start_gcs("--listen", home.env["MUSTER_GCS"], "--node-timeout", "2s", "--lost-after", "3s")
    nodes = [Node(home, switch.add(), name) for name in ("a", "b", "c", "spare")]
    yield nodes
    subprocess.run(["umount", "--lazy", *(node.disk for node in nodes)], check=True)


@pytest.mark.timeout(SECONDS * 2 + 240)
def test_what_always_holds(home, nodes):
    *nodes, spare = nodes
    rng, deadline = random.Random(SEED), time.monotonic() + SECONDS
    faults, work = Faults(home, spare, rng), Work(home, rng)
    for node in nodes:
        node.start()
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    while time.monotonic() < deadline:
        for kind in rng.sample(kinds, len(kinds)):
            work.top_up()
            time.sleep(rng.random() / 2)
            print(kind, (node := rng.choice(nodes)).name)
            getattr(faults, kind)(node)

    eventually(lambda: home.json("ps") == [], 120)
    entries = [line.split() for line in (home.directory / "diary").read_text().splitlines()]
    check_diary(entries)
    starts = defaultdict(set)
    for act, run, part, attempt in entries:
        if act == "start":
            starts[run].add((part, int(attempt)))

    runs, whole_outputs = {run["id"]: run for run in home.json("ps", "--all")}, 0
    assert set(runs) == set(work.parts)
    for run_id, parts in work.parts.items():
        run = runs[run_id]
        assert run["state"] == ("cancelled" if run_id in work.cancelled else "succeeded"), run
        if run_id in work.cancelled:
            continue
        is_gang = not run["spec"]["array"]
        assert len({part for part, attempt in starts[run_id] if not is_gang or attempt == run["attempt"]}) == parts
        logs = home.try_muster("logs", run_id)
        if logs.returncode == 0:
            numbers = Counter(line.split()[-1] for line in logs.stdout.decode().splitlines())
            assert numbers == {str(number): parts for number in range(1, LINES + 1)}, run
            whole_outputs += 1
    print(f"{len(runs)} runs, {sum(map(len, starts.values()))} starts, {whole_outputs} whole outputs")
    assert whole_outputs > 0

    def nothing_is_held():
        alive = [node for node in home.json("nodes") if node["state"] == "alive"]
        assert sorted(node["name"] for node in alive) == ["a", "b", "c"]
        assert all(node["available"] == node["total"] and not node["leases"] for node in alive)
        return all("MUSTER_RUN_ID" not in process.info["environ"] for process in home.shims_and_commands())

    eventually(nothing_is_held)
