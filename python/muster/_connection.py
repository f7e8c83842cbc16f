"""Calls that outlast a restart of the GCS, or a change of its leader."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from muster._dial import dial
from muster._discovery import Target
from muster._errors import MusterError, Unavailable, from_rpc
from muster.v1 import failover_pb2, failover_pb2_grpc

Reply = TypeVar("Reply", bound=Message)

# Longer than the GCS waits for its store, so that its own explanation arrives.
_DEADLINE = 15.0
_SLOWEST_BYTES_A_SECOND = 32 << 10
_PAUSE = 0.1
# A proxy, or a connection that breaks, may give any of these.
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.UNKNOWN,
)


class Connection:
    """Threads may share it."""

    def __init__(self, target: Target, patience: float) -> None:
        self._target, self._patience = target, patience
        self._metadata = [("authorization", f"Bearer {target.token}")] if target.token else []
        self._lock = threading.Lock()
        self._is_closed = False
        self._channel: grpc.Channel | None = self._find_leader()

    def close(self) -> None:
        self._is_closed = True
        if self._channel:
            self._channel.close()

    def call(self, method: str, request: Message, reply: type[Reply]) -> Reply:
        """The API makes a call safe to repeat."""
        encoded = request.SerializeToString()
        upload_time = len(encoded) // _SLOWEST_BYTES_A_SECOND
        deadline, give_up_at = _DEADLINE + upload_time, time.monotonic() + self._patience + upload_time
        while True:
            channel = self._connect(give_up_at)
            try:
                rpc = channel.unary_unary(f"/muster.v1.{method}")
                return reply.FromString(rpc(encoded, timeout=deadline, metadata=self._metadata))
            except grpc.RpcError as error:
                self._ride_out(error, channel, give_up_at)
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    # A large reply may have been arriving, which grpcio does not show.
                    deadline *= 2

    def stream(
        self, method: str, resume: Callable[[], Message], reply: type[Reply], timeout: float | None = None
    ) -> Iterator[Reply]:
        """`resume` gives the request that goes on from the last reply. Raises TimeoutError after `timeout`."""
        ends_at = time.monotonic() + (float("inf") if timeout is None else timeout)
        give_up_at = time.monotonic() + self._patience
        while True:
            try:
                channel, began = self._connect(min(give_up_at, ends_at)), time.monotonic()
            except Unavailable as error:
                raise (TimeoutError(str(error)) if ends_at < give_up_at else error) from None
            time_left = None if timeout is None else ends_at - began
            rpc = channel.unary_stream(f"/muster.v1.{method}", response_deserializer=reply.FromString)
            replies = rpc(resume().SerializeToString(), timeout=time_left, metadata=self._metadata)
            has_served = False
            try:
                for each in replies:
                    has_served = True
                    yield each
                return
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and timeout is not None:
                    raise TimeoutError(f"it has not ended after {timeout} s") from None
                if has_served or time.monotonic() - began > _DEADLINE:
                    give_up_at = time.monotonic() + self._patience
                self._ride_out(error, channel, give_up_at)
            finally:
                replies.cancel()

    def stream_once(self, method: str, request: Message, reply: type[Reply]) -> Iterator[Reply]:
        """For a stream that cannot be resumed, and so fails where `stream` would wait."""
        channel = self._connect(time.monotonic() + self._patience)
        rpc = channel.unary_stream(f"/muster.v1.{method}", response_deserializer=reply.FromString)
        replies = rpc(request.SerializeToString(), metadata=self._metadata)
        try:
            yield from replies
        except grpc.RpcError as error:
            raise from_rpc(error) from None
        finally:
            replies.cancel()

    def _ride_out(self, error: grpc.RpcError, channel: grpc.Channel, give_up_at: float) -> None:
        if error.code() not in _PASSING or time.monotonic() > give_up_at:
            raise from_rpc(error) from None
        with self._lock:
            if self._channel is channel:
                self._channel = None
        time.sleep(_PAUSE)

    def _connect(self, give_up_at: float) -> grpc.Channel:
        while not self._is_closed:
            try:
                with self._lock:
                    self._channel = self._channel or self._find_leader()
                    return self._channel
            except Unavailable:
                if time.monotonic() > give_up_at:
                    raise
            time.sleep(_PAUSE)
        raise MusterError("the connection is closed")

    def _find_leader(self) -> grpc.Channel:
        """All are asked at once, so one that hangs costs nothing. A leader answers before its followers."""
        addresses = self._target.addresses
        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for address in addresses:
            threading.Thread(target=lambda it: answers.put(self._ask(it)), args=[address], daemon=True).start()
        failures = []
        for _ in addresses:
            if not isinstance(answer := answers.get(), Exception):
                return answer
            failures.append(answer)
        raise min(failures, key=lambda failure: isinstance(failure, Unavailable))

    def _ask(self, address: str) -> grpc.Channel | Exception:
        try:
            channel = dial(self._target, address)
            try:
                await_leader = failover_pb2_grpc.FailoverStub(channel).AwaitLeader
                await_leader(failover_pb2.AwaitLeaderRequest(), timeout=_DEADLINE / 2, metadata=self._metadata)
            except grpc.RpcError as error:
                raise (Unavailable(error.details()) if error.code() in _PASSING else from_rpc(error)) from None
            return channel
        except Unavailable as error:
            return Unavailable(f"cannot reach the GCS at {address}: {error}")
        except Exception as error:
            return error
