"""Callers that write down what they saw, and the checks of it."""

import contextlib
import itertools
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from clients import connect
from harness import BIN, eventually

NEVER = 2**63
KEY_SECONDS = 3  # then the callers move to new keys, which keeps each key's history short enough to check


def keys_with_no_legal_order(history):
    """A put whose outcome is unknown may take effect at any later time, or never. One that nobody read is left out."""
    read = {(key, value) for key, kind, value, *_ in history if kind == "get"}
    calls = [call for call in history if call[4] != NEVER or (call[0], call[2]) in read]
    lines = "".join(" ".join(map(str, call)) + "\n" for call in calls)
    checker = BIN / "examples/linearizable"
    return subprocess.run([checker], input=lines, capture_output=True, text=True, check=True).stdout.split()


def large_value(number):
    rng = random.Random(number)
    return rng.randbytes(rng.randrange(300_000, 2_000_000))


class Traffic:
    def __init__(self, home, api, seed):
        self.home, self.api, self.seed = home, api, seed
        self.stop, self.history, self.accepted, self.large_puts = threading.Event(), [], [], 0
        self._values = itertools.count(1)

    @contextlib.contextmanager
    def flowing(self, addresses):
        with ThreadPoolExecutor(2 * len(addresses) + 2) as pool:
            callers = [pool.submit(self.call_one_gcs, address, writes) for address in addresses for writes in (0, 1)]
            callers += [pool.submit(self.submit_runs), pool.submit(self.write_large_values)]
            try:
                yield
            finally:
                self.stop.set()
        for caller in callers:
            caller.result()

    def check(self, leader):
        """For when all is well again. Returns how many small puts were acknowledged."""
        kv = self.stub(leader)
        assert all(self.get(kv, key, 10) for key in {key for key, *_ in self.history})
        assert keys_with_no_legal_order(self.history) == []

        eventually(lambda: self.home.json("ps") == [])
        starts = (self.home.directory / "starts").read_text().split()
        assert len(starts) == len(set(starts))
        assert {f"{number}-{task}" for number in self.accepted for task in (1, 2, 3)} <= set(starts)
        return sum(kind == "put" and returned != NEVER for _, kind, _, _, returned in self.history)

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

    def call_one_gcs(self, address, writes):
        """It stays with that GCS, so that one that is deposed and does not know it is still asked."""
        kv, rng = self.stub(address), random.Random(f"{self.seed} {address} {writes}")
        while not self.stop.wait(0.02):
            key = f"{int(time.monotonic() / KEY_SECONDS)}-{rng.randrange(2)}"
            self.put(kv, key) if writes else self.get(kv, key, 0.5)

    def write_large_values(self):
        """Each is several entries of a member's log. A read must give one whole, and not one that is outdated."""
        acknowledged, in_doubt = [], []
        for number in itertools.count():
            if self.stop.wait(1):
                return
            value = large_value(number)
            if self.home.try_muster("kv", "put", "large", stdin=value).returncode == 0:
                acknowledged = [hash(value)]
                self.large_puts += 1
            else:
                in_doubt.append(hash(value))
            read = self.home.try_muster("kv", "get", "large")
            assert read.returncode != 0 or hash(read.stdout) in acknowledged + in_doubt

    def submit_runs(self):
        script = 'echo "$0-$MUSTER_TASK" >> starts; sleep 0.1'
        for number in itertools.count():
            if self.stop.wait(0.2):
                return
            flags = ["--detach", "--cpus", "0.1", "--retries", "1", "--array", "1-3"]
            if self.home.try_muster("run", *flags, "--", "sh", "-c", script, number).returncode == 0:
                self.accepted.append(number)
