"""Python's own interface to a pool of workers."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import cloudpickle

from muster._calls import Call, take_batch
from muster._cluster import Cluster, connect
from muster._errors import InvalidRequest, MusterError, RunFailed
from muster._serve_calls import SKIPPED
from muster._spec import RunOptions, make_spec
from muster._worker import COMMAND, Worker
from muster.v1 import runs_pb2

if TYPE_CHECKING:
    from typing import Unpack

Result = TypeVar("Result")

_NOT_FOR_WORKERS = {"replicas", "strategy", "same", "max_parallel", "output", "preemptible", "retry_on"}
_LOST_AFTER = 30
_IDLE_SECONDS = 10
# Batches grow until one takes this long, so that short calls share a round trip and long ones do not wait.
_BATCH_SECONDS = 0.1
_MAX_BATCH = 1024


class Executor(concurrent.futures.Executor):
    """Runs calls in up to `max_workers` Python processes, each of which is a run with these options.

    `retries` is how often a call is started again after its worker has died or been lost.
    """

    def __init__(self, max_workers: int = 8, *, cluster: Cluster | None = None, **options: Unpack[RunOptions]) -> None:
        if max_workers < 1:
            raise InvalidRequest("max_workers must be at least 1")
        if unfit := options.keys() & _NOT_FOR_WORKERS:
            raise InvalidRequest(f"an Executor's workers cannot have the option {unfit.pop()}")
        self._spec = make_spec(COMMAND, {"name": "executor", "lost_after": _LOST_AFTER, **options})
        self._retries, self._owner = self._spec.retries, options.get("owner")
        self._spec.retries, self._spec.stdin, self._spec.attached = 0, True, True
        self._connection, self._owns_connection = (cluster or connect())._connection, cluster is None
        # Dask reads it under this name.
        self._max_workers = max_workers

        self._changed = threading.Condition()
        self._waiting: deque[Call] = deque()
        # A slot is a thread that starts one worker and feeds it. It is free unless it has a batch.
        self._slots = self._free_slots = 0
        self._starting: set[Worker] = set()
        self._ready: set[Worker] = set()
        self._is_shut_down = self._is_terminated = False
        atexit.register(self.shutdown)

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Result]:
        try:
            call = Call(cloudpickle.dumps((fn, args, kwargs)), self._retries)
        except Exception as error:
            raise InvalidRequest(f"the function or one of its arguments cannot be pickled: {error}") from None
        with self._changed:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._waiting.append(call)
            self._add_slots()
        return call.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._is_shut_down = True
            unwanted = list(self._waiting) if cancel_futures else []
        for call in unwanted:
            call.future.cancel()
        with self._changed:
            self._changed.notify_all()
        self._cancel_spare_workers()
        if wait:
            with self._changed:
                self._changed.wait_for(lambda: not self._slots)
            atexit.unregister(self.shutdown)
            if self._owns_connection:
                self._connection.close()

    def terminate_workers(self) -> None:
        """Shuts down, cancels the calls that wait, and stops those that run, which raise RunFailed."""
        with self._changed:
            self._is_terminated = self._is_shut_down = True
            workers = self._starting | self._ready
        self.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.cancel()
        self.shutdown()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        try:
            if kind is not KeyboardInterrupt:
                self.shutdown()
        finally:
            self.terminate_workers()
        return False

    def _add_slots(self) -> None:
        """Needs the lock."""
        while self._slots < self._max_workers and self._free_slots < len(self._waiting):
            threading.Thread(target=self._run_slot, name="muster-slot", daemon=True).start()
            self._slots += 1
            self._free_slots += 1
        self._changed.notify_all()

    def _run_slot(self) -> None:
        worker = None
        try:
            worker = Worker(self._connection, self._spec, self._owner)
            self._start(worker)
            self._feed(worker)
        except Exception as error:
            self._fail_waiting(worker, error)
        finally:
            if worker:
                with contextlib.suppress(MusterError):
                    worker.cancel()
            with self._changed:
                self._starting -= {worker}
                self._ready -= {worker}
                self._slots -= 1
                self._free_slots -= 1
                self._add_slots()

    def _start(self, worker: Worker) -> None:
        with self._changed:
            self._starting.add(worker)
        self._cancel_spare_workers()
        worker.await_place()
        worker.start()
        with self._changed:
            if worker not in self._starting:
                raise MusterError("the worker was cancelled as it started")
            self._starting.discard(worker)
            self._ready.add(worker)

    def _feed(self, worker: Worker) -> None:
        """Returns when the worker has died, or is no longer needed."""
        most = 1
        while batch := self._take(worker, most):
            began, unanswered, again = time.monotonic(), deque(batch), []
            try:
                worker.send(pickle.dumps([call.pickled for call in batch]))
                while unanswered:
                    reply, call = worker.receive(), unanswered.popleft()
                    if reply == SKIPPED:
                        call.wait_again()
                        again.append(call)
                    else:
                        call.settle(reply)
            except Exception as error:
                again += self._survivors(list(unanswered), error)
                return
            finally:
                with self._changed:
                    self._waiting.extendleft(reversed(again))
                    self._free_slots += 1
                    self._add_slots()
            most = min(2 * len(batch), _MAX_BATCH) if time.monotonic() - began < _BATCH_SECONDS else 1
        self._cancel_spare_workers()
        with contextlib.suppress(MusterError):
            worker.finish()

    def _take(self, worker: Worker, most: int) -> list[Call]:
        """Empty once the worker should go."""
        with self._changed:
            while self._changed.wait_for(lambda: self._waiting or self._is_shut_down, _IDLE_SECONDS):
                if not self._waiting or worker.has_ended():
                    break
                if batch := take_batch(self._waiting, min(most, max(1, len(self._waiting) // self._max_workers))):
                    self._free_slots -= 1
                    return batch
            return []

    def _survivors(self, unanswered: list[Call], error: Exception) -> list[Call]:
        """Fails the calls that a worker's end has cost their last try, and returns the others."""
        # Each result is written before the next call starts, but those of a lost node may never have arrived.
        has_crashed = isinstance(error, RunFailed) and error.info.state == runs_pb2.RUN_STATE_FAILED
        for call in unanswered[:1] if has_crashed else unanswered:
            call.retries -= 1
            if call.retries < 0 or self._is_terminated:
                call.future.set_exception(error)
        return [call for call in unanswered if not call.future.done()]

    def _fail_waiting(self, worker: Worker | None, error: Exception) -> None:
        """A worker could not start. Its slot stays taken while others work, or it would be tried without end."""
        with self._changed:
            if worker and worker not in self._starting and not self._is_terminated:
                return
            self._starting -= {worker}
            self._changed.wait_for(lambda: not self._ready)
            failed = list(self._waiting)
            self._waiting.clear()
        for call in failed:
            if call.begin():
                call.future.set_exception(error)
        self._cancel_spare_workers()

    def _cancel_spare_workers(self) -> None:
        """Those that have yet to start, when nothing waits for them."""
        with self._changed:
            while self._waiting and self._waiting[0].future.cancelled():
                self._waiting.popleft().begin()
            spare = set() if self._waiting and not self._is_terminated else self._starting
            self._starting = self._starting - spare
        for worker in spare:
            with contextlib.suppress(MusterError):
                worker.cancel()
