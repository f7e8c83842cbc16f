"""`muster.Executor`. tools/test_dask.py has Dask on it."""

import asyncio
import dataclasses
import os
import signal
import sys
import threading
import time
import traceback

import pytest
from harness import ROOT, TIMEOUT, eventually, is_running

import muster


@pytest.fixture(autouse=True)
def as_its_user(home, monkeypatch):
    monkeypatch.setattr(os, "environ", home.env)


def hold(path):
    """A call that says where it runs, and then waits unless it has done so before."""

    def call():
        if not path.exists():
            path.write_text(str(os.getpid()))
            time.sleep(600)
        return "again"

    return call


def holder(path):
    return int(eventually(lambda: path.exists() and path.read_text()))


def test_calls_share_a_worker_and_leave_nothing(site, capfd):
    with muster.Executor(3, cpus=0.5) as pool:
        results = list(pool.map(lambda n: (n * n, os.getpid(), os.environ["MUSTER_CPUS"]), range(3000)))
        assert [square for square, *_ in results] == [n * n for n in range(3000)]
        assert len({pid for _, pid, _ in results}) <= 2 and results[0][2] == "0.5"
        large = os.urandom(20 << 20)
        assert pool.submit(lambda data, end: data[::-1] + end, large, end=b"!").result() == large[::-1] + b"!"
        assert pool.submit(lambda: os.system("echo printed; cat")).result() == 0

        async def from_asyncio():
            return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 10)

        assert asyncio.run(from_asyncio()) == 1024
    assert "printed\n" in capfd.readouterr().err
    eventually(lambda: site.json("ps") == [])
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(print)


def test_what_goes_wrong_in_a_call_is_raised_and_costs_no_other(site):
    def divide(n):
        return 1 / n

    def raise_a_lock():
        raise ValueError(threading.Lock())

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def raise_frozen():
        raise Frozen

    with muster.Executor(1) as pool:
        assert isinstance(pool.submit(raise_frozen).exception(TIMEOUT), Frozen)
        error = pool.submit(divide, 0).exception()
        assert isinstance(error, ZeroDivisionError) and "in divide" in "".join(traceback.format_exception(error))
        assert "cannot pickle" in str(pool.submit(lambda: threading.Lock()).exception())
        assert "ValueError: <unlocked" in str(pool.submit(raise_a_lock).exception())
        with pytest.raises(muster.InvalidRequest, match="cannot be pickled"):
            pool.submit(print, threading.Lock())
        futures = [pool.submit(lambda n: os._exit(7) if n == 150 else n, n) for n in range(300)]
        assert "exit code 7" in str(futures.pop(150).exception(TIMEOUT))
        assert [future.result() for future in futures] == [n for n in range(300) if n != 150]


@pytest.mark.parametrize("retries", [0, 1])
def test_a_lost_node_is_raised_or_retried(site, retries):
    with muster.Executor(1, retries=retries, lost_after=0) as pool:
        future = pool.submit(hold(site.directory / "pid"))
        holder(site.directory / "pid")
        site.a.kill()
        site.add_node("b", "--data-dir", "b")
        assert future.result(TIMEOUT) == "again" if retries else "lost" in str(future.exception(TIMEOUT))


def test_input_that_comes_before_its_command_is_sent_again(site, monkeypatch):
    with muster.connect() as cluster:
        call, refusals = cluster._connection.call, [muster.InvalidRequest("the command is not running")]

        def refuse_once(method, *rest):
            if method == "Runs/WriteInput" and refusals:
                raise refusals.pop()
            return call(method, *rest)

        monkeypatch.setattr(cluster._connection, "call", refuse_once)
        with muster.Executor(1, cluster=cluster) as pool:
            assert pool.submit(abs, -1).result(TIMEOUT) == 1 and not refusals


def test_calls_outlast_a_restart_of_the_gcs(site):
    with muster.Executor(1) as pool:
        futures = [pool.submit(lambda n: time.sleep(0.01) or n, n) for n in range(100)]
        futures[5].result()
        site.restart_gcs()
        assert [future.result(TIMEOUT) for future in futures] == list(range(100))


def test_waiting_calls_are_cancelled_and_running_ones_terminated(site):
    pool = muster.Executor(2)
    running, *waiting = [pool.submit(hold(site.directory / "pid")) for _ in range(3)]
    pid = holder(site.directory / "pid")
    assert waiting[0].cancel() and not running.cancel()
    pool.terminate_workers()
    assert waiting[1].cancelled() and "cancelled" in str(running.exception(0)) and not is_running(pid)
    eventually(lambda: site.json("ps") == [])


def test_calls_that_a_worker_has_passed_over_can_be_cancelled(site):
    with muster.Executor(1) as pool:
        list(pool.map(abs, range(3000)))
        # No batch is taken until all are queued, so the last ones share a batch with the first slow call.
        with pool._changed:
            calls = [(abs, 0)] * 300 + [(time.sleep, 0.3), (hold(site.directory / "pid"),)] + [(abs, 0)] * 100
            futures = [pool.submit(*call) for call in calls]
        holder(site.directory / "pid")
        cancelled = [future.cancel() for future in futures[-100:]]
        pool.terminate_workers()
    assert all(cancelled)


def test_a_call_that_waits_for_the_last_node_fails_when_that_is_lost(site):
    site.start_sleeper()
    with muster.Executor(1, lost_after=0) as pool:
        future = pool.submit(abs, -1)
        eventually(lambda: len(site.json("ps")) == 2)
        site.a.kill()
        assert "to wait for a node to join" in str(future.exception(TIMEOUT))


@pytest.mark.parametrize("options, cause", [({"gpus": 1}, "could ever fit"), ({"cwd": "/missing"}, "/missing")])
def test_workers_that_cannot_start_fail_the_calls(site, options, cause):
    with muster.Executor(2, **options) as pool:
        assert all(cause in str(future.exception(TIMEOUT)) for future in [pool.submit(print) for _ in range(3)])
    eventually(lambda: site.json("ps") == [])


def test_the_example_and_ctrl_c(site):
    env = {"PYTHONPATH": str(ROOT / "python")}
    assert site.execute(sys.executable, ROOT / "examples/executor/primes.py", env=env).stdout.startswith(b"9592 primes")
    program = "import muster, os, signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program += "with muster.Executor() as pool: pool.submit(os.system, 'echo $$ >pid; sleep 600')"
    client = site.spawn(sys.executable, "-c", program, env=env)
    pid = holder(site.directory / "pid")
    client.signal(signal.SIGINT)
    assert client.wait() != 0 and not is_running(pid) and site.json("ps") == []
