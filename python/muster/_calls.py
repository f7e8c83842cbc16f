"""An Executor's calls: their outcomes, and the line in which they wait."""

from __future__ import annotations

import contextlib
import pickle
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from muster._errors import MusterError
from muster._serve_calls import RETURNED

_MAX_BATCH_BYTES = 256 << 10


class RemoteTraceback(Exception):
    """The cause of an exception that a call raised."""


@dataclass
class Call:
    pickled: bytes
    retries: int
    future: Future[Any] = field(default_factory=Future)

    def begin(self) -> bool:
        """False if it has been cancelled."""
        return self.future.running() or self.future.set_running_or_notify_cancel()

    def wait_again(self) -> None:
        """For one that its worker has passed over, so that it can be cancelled. A future has no public way back."""
        with self.future._condition:
            self.future._state = "PENDING"

    def settle(self, reply: bytes) -> None:
        try:
            value = pickle.loads(memoryview(reply)[1:])
        except Exception as error:
            return self.future.set_exception(error)
        if reply.startswith(RETURNED):
            return self.future.set_result(value)
        pickled, summary, traceback = value
        raised: BaseException = MusterError(f"the call raised what cannot be pickled: {summary}")
        with contextlib.suppress(Exception):
            raised = pickle.loads(pickled)
        # Its class may be frozen.
        BaseException.__setattr__(raised, "__cause__", RemoteTraceback(f"\n{traceback}"))
        self.future.set_exception(raised)


def take_batch(waiting: deque[Call], most: int) -> list[Call]:
    """From the front, without those that have been cancelled."""
    batch: list[Call] = []
    size = 0
    while waiting and len(batch) < most and size < _MAX_BATCH_BYTES:
        if (call := waiting.popleft()).begin():
            batch.append(call)
            size += len(call.pickled)
    return batch
