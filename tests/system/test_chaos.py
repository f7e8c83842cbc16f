"""GCSs, their disks and their links fail at random, under traffic.

Each fault comes once. With CHAOS_SECONDS, more follow for that long, in an order that CHAOS_SEED picks.
"""

import collections
import contextlib
import itertools
import os
import random
import shutil
import subprocess
import time

import pytest
from disks import SickDisk
from harness import eventually
from members import Group, Member
from traffic import NEVER, Traffic, keys_with_no_legal_order

SECONDS = float(os.environ.get("CHAOS_SECONDS", 0))
SEED = int(os.environ.get("CHAOS_SEED", 1))
# With one of these, no write can succeed. With any other, writes must resume while it lasts.
OUTAGES = {"kill all", "kill Redis", "pause Redis"}
# A leader goes on for a while without its disk, so a short hang would prove nothing.
LEAST_SECONDS = {"hung disk": 5}

pytestmark = pytest.mark.timeout(SECONDS + 280)


def test_the_checker_finds_a_stale_read_and_a_lost_write():
    puts = [("put", 1, 0, 1), ("put", 2, 2, 3)]
    histories = {
        "stale": [*puts, ("get", 1, 4, 5)],
        "lost": [*puts, ("get", 0, 4, 5)],
        "late": [("put", 1, 0, NEVER), ("put", 2, 2, 3), ("get", 2, 4, 5), ("get", 1, 6, 7)],
    }
    history = [(key, *call) for key, calls in histories.items() for call in calls]
    assert keys_with_no_legal_order(history) == ["lost", "stale"]


@contextlib.contextmanager
def between(begin, end):
    begin()
    yield
    end()


def faults_of_any_gcs(everyone):
    """Each takes its victim, and lasts for a `with`."""
    return {
        "kill": lambda it: between(it.daemon.kill, it.restart),
        "pause": lambda it: it.daemon.paused(),
        "unplug": lambda it: between(it.machine.unplug, it.machine.plug_in),
        "thin link": lambda it: between(lambda: it.machine.throttle(mbit=8), it.machine.unthrottle),
        "lossy link": lambda it: it.machine.far_away(ms=30, loss=0.01),
        "kill all": lambda _: between(
            lambda: [it.daemon.kill() for it in everyone], lambda: [it.restart() for it in everyone]
        ),
    }


def run_chaos(home, api, group, faults, addresses, puts_a_second):
    for name in "ab":
        home.add_node(name)
    traffic, rng, leaders, waits = Traffic(home, api, SEED), random.Random(SEED), set(), collections.defaultdict(list)
    began = time.monotonic()
    more = itertools.takewhile(lambda _: time.monotonic() < began + SECONDS, iter(lambda: rng.choice([*faults]), None))
    with traffic.flowing(addresses):
        for fault in itertools.chain(faults, more):
            victim = group.leader if rng.random() < 0.7 else rng.choice(group.members)
            leaders.add(eventually(lambda: home.json("status"))["started_at_ms"])
            print(time.strftime("%T"), fault, victim.address, flush=True)
            with faults[fault](victim):
                time.sleep(LEAST_SECONDS.get(fault, 0.5) + rng.uniform(0, 8 if SECONDS else 1))
                asked = time.monotonic()
                eventually(lambda it=fault: it in OUTAGES or home.try_muster("kv", "put", "key", "").returncode == 0)
                waits[fault].append(time.monotonic() - asked)
            time.sleep(rng.uniform(0, 1 if SECONDS else 0.2))
    seconds = time.monotonic() - began

    puts = traffic.check(group.leader.address)
    print(f"{seconds:.0f} s, {sum(map(len, waits.values()))} faults, {len(leaders)} leaders,", end=" ")
    print(f"{len(traffic.history)} calls, {puts} puts, {traffic.large_puts} large, {len(traffic.accepted)} arrays")
    print("the longest wait for a write:", {it: round(max(waits[it]), 1) for it in waits if it not in OUTAGES})
    assert (
        len(leaders) > 2
        and puts > puts_a_second * seconds
        and len(traffic.accepted) > seconds / 2
        and traffic.large_puts
    )
    assert [node["state"] for node in home.json("nodes") if not node["superseded"]] == ["alive"] * 2


def test_members_lose_no_write_start_no_task_twice_and_serve_while_one_is_sick(home, switch, api, request):
    home.env["MUSTER_PLAINTEXT"] = "1"
    group = Group(home, [switch.add() for _ in range(4)])
    everyone = list(group.members)
    for member in everyone:
        member.volume, member.disk = member.directory, SickDisk(home, member.machine.cable)
        member.directory = member.volume / "data"
        member.volume.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", member.volume], check=True)
        request.addfinalizer(lambda it=member: subprocess.run(["umount", "--lazy", it.volume], check=True))
    group.members.pop()
    for member in group.members:
        member.start(group.members, env=member.disk.env)
    group.settled()

    def others(victim):
        return [member.machine for member in group.members if member is not victim]

    def fill(victim):
        subprocess.run(["dd", "if=/dev/zero", f"of={victim.volume}/filler", "bs=1M"], capture_output=True)

    def lose_disk(victim):
        victim.daemon.kill()
        shutil.rmtree(victim.directory)

    def catch_up_from_a_snapshot(victim):
        victim.restart().says("caught up from a snapshot")
        group.settled()

    def replace(victim):
        (spare,) = [member for member in everyone if member not in group.members]
        spare.start(everyone, env=spare.disk.env)
        eventually(lambda: home.muster("members", "add", spare.address) == "")
        eventually(lambda: home.try_muster("members", "remove", victim.address) and victim.address not in group.roles())
        lose_disk(victim)
        group.members[group.members.index(victim)] = spare

    faults = {
        "partition": lambda it: between(lambda: it.machine.cut_off_from(others(it)), it.machine.mend),
        "half a partition": lambda it: between(lambda: it.machine.cut_off_from(others(it)[:1]), it.machine.mend),
        "slow disk": lambda it: between(lambda: it.disk.delay(400), it.disk.mend),
        "hung disk": lambda it: between(it.disk.hang, it.disk.mend),
        "failing disk": lambda it: between(it.disk.fail, it.disk.mend),
        "full disk": lambda it: between(lambda: fill(it), (it.volume / "filler").unlink),
        "lost disk": lambda it: between(lambda: lose_disk(it), lambda: catch_up_from_a_snapshot(it)),
        "another member": lambda it: between(lambda: replace(it), group.settled),
        **faults_of_any_gcs(group.members),
    }
    run_chaos(home, api, group, faults, [member.address for member in everyone], puts_a_second=10)
    group.settled()


class OnRedis(Member):
    def restart(self):
        """A GCS that cannot reach Redis at its first start exits, so the next fault must wait for that."""
        self.daemon = self.home.spawn("gcs", "--listen", self.address, prefix=self.machine.prefix)
        return self.daemon.says("is listening")


def test_gcss_on_redis_lose_no_write_start_no_task_twice_and_serve_while_one_is_sick(home, switch, api):
    machine = switch.add()
    home.env |= {"MUSTER_PLAINTEXT": "1", "MUSTER_STORE": f"redis://:secret@{machine.ip}:6379"}
    flags = "--bind", machine.ip, "--requirepass", "secret", "--appendonly", "yes", "--appendfsync", "always"
    servers = []

    def start_redis():
        servers.append(home.spawn(shutil.which("redis-server"), *flags, prefix=machine.prefix).says("Ready to accept"))

    start_redis()
    group = Group(home, [switch.add() for _ in range(2)], kind=OnRedis)
    for gcs, role in zip(group.members, ["is serving", "standing by"], strict=True):
        gcs.restart().says(role)
    faults = {
        "kill Redis": lambda _: between(servers[-1].kill, start_redis),
        "pause Redis": lambda _: servers[-1].paused(),
        **faults_of_any_gcs(group.members),
    }
    run_chaos(home, api, group, faults, [gcs.address for gcs in group.members], puts_a_second=2)
