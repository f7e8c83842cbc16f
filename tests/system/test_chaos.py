"""Members are killed, paused and cut off at random, under traffic. CHAOS_SECONDS and CHAOS_SEED make a longer run."""

import itertools
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from clients import connect
from harness import ROOT, eventually
from members import Group

SECONDS = float(os.environ.get("CHAOS_SECONDS", 25))
SEED = int(os.environ.get("CHAOS_SEED", 1))
CHECKER = ROOT / "target/debug/examples/linearizable"
NEVER = 2**63
KEY_SECONDS = 3  # then the callers move to new keys, which keeps each key's history short enough to check


def keys_with_no_legal_order(history):
    """A put whose outcome is unknown may take effect at any later time, or never. One that nobody read is left out."""
    read = {(key, value) for key, kind, value, *_ in history if kind == "get"}
    calls = [call for call in history if call[4] != NEVER or (call[0], call[2]) in read]
    lines = "".join(" ".join(map(str, call)) + "\n" for call in calls)
    return subprocess.run([CHECKER], input=lines, capture_output=True, text=True, check=True).stdout.split()


def test_the_checker_finds_a_stale_read_and_a_lost_write():
    puts = [("put", 1, 0, 1), ("put", 2, 2, 3)]
    histories = {
        "stale": [*puts, ("get", 1, 4, 5)],
        "lost": [*puts, ("get", 0, 4, 5)],
        "late": [("put", 1, 0, NEVER), ("put", 2, 2, 3), ("get", 2, 4, 5), ("get", 1, 6, 7)],
    }
    history = [(key, *call) for key, calls in histories.items() for call in calls]
    assert keys_with_no_legal_order(history) == ["lost", "stale"]


class Traffic:
    def __init__(self, home, api):
        self.home, self.api = home, api
        self.stop, self.history, self.accepted = threading.Event(), [], []
        self._values = itertools.count(1)

    def stub(self, address):
        return self.api.kv_pb2_grpc.KvStub(connect(address, self.home.token))

    def get(self, kv, key, timeout):
        called = time.monotonic_ns()
        try:
            value = int(kv.Get(self.api.kv_pb2.GetRequest(key=key.encode()), timeout=timeout).value)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                return False
            value = 0
        self.history.append((key, "get", value, called, time.monotonic_ns()))
        return True

    def put(self, kv, key):
        value, called, returned = next(self._values), time.monotonic_ns(), NEVER
        try:
            kv.Put(self.api.kv_pb2.PutRequest(key=key.encode(), value=b"%d" % value), timeout=0.5)
            returned = time.monotonic_ns()
        except grpc.RpcError:
            pass
        self.history.append((key, "put", value, called, returned))

    def call_one_member(self, address, writes):
        """It stays with that member, so that one that is deposed and does not know it is still asked."""
        kv, rng = self.stub(address), random.Random(f"{SEED} {address} {writes}")
        while not self.stop.wait(0.02):
            key = f"{int(time.monotonic() / KEY_SECONDS)}-{rng.randrange(2)}"
            self.put(kv, key) if writes else self.get(kv, key, 0.5)

    def submit_runs(self):
        script = 'echo "$0-$MUSTER_TASK" >> starts; sleep 0.1'
        for number in itertools.count():
            if self.stop.wait(0.2):
                return
            flags = ["--detach", "--cpus", "0.1", "--retries", "1", "--array", "1-3"]
            result = self.home.try_muster("run", *flags, "--", "sh", "-c", script, number)
            if result.returncode == 0:
                self.accepted.append((number, result.stdout.decode().strip()))


def inflict(fault, victim, group, seconds):
    others = [member.machine for member in group.members if member is not victim]
    begin, end = {
        "kill": (victim.daemon.kill, victim.restart),
        "pause": (lambda: victim.daemon.signal(signal.SIGSTOP), lambda: victim.daemon.signal(signal.SIGCONT)),
        "unplug": (victim.machine.unplug, victim.machine.plug_in),
        "partition": (lambda: victim.machine.cut_off_from(others), victim.machine.mend),
        "half a partition": (lambda: victim.machine.cut_off_from(others[:1]), victim.machine.mend),
        "kill all": (
            lambda: [it.daemon.kill() for it in group.members],
            lambda: [it.restart() for it in group.members],
        ),
    }[fault]
    begin()
    time.sleep(seconds)
    end()


@pytest.mark.timeout(SECONDS + 180)
def test_no_acknowledged_write_is_lost_no_read_is_stale_and_no_task_starts_twice(home, switch, api):
    home.env["MUSTER_PLAINTEXT"] = "1"
    group = Group(home, [switch.add() for _ in range(3)]).start()
    for name in "ab":
        home.add_node(name)
    traffic, rng = Traffic(home, api), random.Random(SEED)
    faults = ["partition", "kill", "pause", "unplug", "half a partition", "kill all"]
    deadline, leaders = time.monotonic() + SECONDS, set()
    with ThreadPoolExecutor(7) as pool:
        callers = [
            pool.submit(traffic.call_one_member, it.address, writes) for it in group.members for writes in (0, 1)
        ]
        callers.append(pool.submit(traffic.submit_runs))
        try:
            for fault in itertools.chain(faults, iter(lambda: rng.choice(faults), None)):
                victim = group.leader if rng.random() < 0.8 or not leaders else rng.choice(group.members)
                leaders.add(home.json("status")["started_at_ms"])
                inflict(fault, victim, group, rng.uniform(1.5, 2.5))
                if time.monotonic() > deadline:
                    break
                time.sleep(rng.uniform(0, 1))
        finally:
            traffic.stop.set()
    for caller in callers:
        caller.result()

    kv = traffic.stub(group.settled().leader.address)
    assert all(traffic.get(kv, key, 10) for key in {key for key, *_ in traffic.history})
    acknowledged = sum(kind == "put" and returned != NEVER for _, kind, _, _, returned in traffic.history)
    print(f"{len(leaders)} leaders, {len(traffic.history)} calls, {acknowledged} puts, {len(traffic.accepted)} arrays")
    assert keys_with_no_legal_order(traffic.history) == []
    assert len(leaders) > 3 and acknowledged > 10 * SECONDS and len(traffic.accepted) > SECONDS / 2

    eventually(lambda: home.json("ps") == [])
    starts = (home.directory / "starts").read_text().split()
    assert len(starts) == len(set(starts))
    assert {f"{number}-{task}" for number, _ in traffic.accepted for task in (1, 2, 3)} <= set(starts)
    assert [node["state"] for node in home.json("nodes")] == ["alive"] * 2
