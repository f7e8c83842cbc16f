"""One Python process on the cluster, reached through its run's input and output."""

from __future__ import annotations

import codecs
import contextlib
import os
import pickle
import queue
import secrets
import sys
import threading
import time

from muster import _serve_calls
from muster._connection import Connection
from muster._errors import InvalidRequest, MusterError, OutputLost, RunFailed
from muster._run import Run
from muster._serve_calls import LENGTH
from muster.v1 import cluster_pb2, runs_pb2

COMMAND = [sys.executable, os.path.abspath(_serve_calls.__file__)]

_MAX_INPUT_BYTES = 512 << 10
# A command whose input is not fed is stopped, which is how workers end if this program is killed.
_KEEP_ALIVE = 10
_ASK_AGAIN = 5
_PAUSE = 0.01


class Worker:
    """One thread uses it, and any may `cancel` it."""

    def __init__(self, connection: Connection, spec: runs_pb2.RunSpec, owner: str | None) -> None:
        request = runs_pb2.SubmitRunRequest(spec=spec, id=secrets.token_hex(8), on_behalf_of=owner)
        self.run = Run(connection, connection.call("Runs/SubmitRun", request, runs_pb2.Run))
        self._connection, self._written, self._fed_at = connection, 0, time.monotonic()
        # It holds the replies to one batch at most, and then why no more will come.
        self._frames: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

    def await_place(self) -> None:
        """Raises if no node could hold it: at once, or later if that lasts as long as a lost node is waited for."""
        spec, give_up_at = self.run.info.spec, time.monotonic()
        while self.run.info.state == runs_pb2.RUN_STATE_PENDING:
            request = cluster_pb2.ExplainRequest(id=self.run.id)
            why = self._connection.call("Cluster/Explain", request, cluster_pb2.Explanation)
            if why.verdict != cluster_pb2.VERDICT_NEVER or spec.HasField("deadline_ms"):
                give_up_at = time.monotonic() + spec.lost_after_ms / 1000
            elif time.monotonic() >= give_up_at:
                raise InvalidRequest(f"{why.summary}; to wait for a node to join, pass `deadline`")
            with contextlib.suppress(TimeoutError):
                self.run._follow_while((runs_pb2.RUN_STATE_PENDING,), _ASK_AGAIN)

    def start(self) -> None:
        """For one that has a place. Returns once Python is ready there."""
        threading.Thread(target=self._read, name="muster-output", daemon=True).start()
        self.send(pickle.dumps([os.path.abspath(entry) for entry in sys.path]))
        self.receive()

    def send(self, frame: bytes) -> None:
        """If the run has ended, the next `receive` says why."""
        data, start = memoryview(LENGTH.pack(len(frame)) + frame), self._written
        while (rest := data[self._written - start :]) and self._write(bytes(rest[:_MAX_INPUT_BYTES])):
            pass

    def receive(self) -> bytes:
        while True:
            if time.monotonic() - self._fed_at > _KEEP_ALIVE:
                self._write(b"")
            with contextlib.suppress(queue.Empty):
                if isinstance(frame := self._frames.get(timeout=_KEEP_ALIVE), Exception):
                    raise frame
                return frame

    def has_ended(self) -> bool:
        """For between batches."""
        return not self._frames.empty()

    def finish(self) -> None:
        """Lets an idle worker exit as a success, unless a thread of a call keeps it alive."""
        self._write(b"", ends=True)
        with contextlib.suppress(TimeoutError):
            self.run.wait(_KEEP_ALIVE, check=False)

    def cancel(self) -> None:
        self._connection.call("Runs/CancelRun", self.run._signed(), runs_pb2.Run)

    def _write(self, data: bytes, ends: bool = False) -> bool:
        """Returns whether the run takes more."""
        self._fed_at = time.monotonic()
        piece = runs_pb2.Input(offset=self._written, data=data, ends=ends)
        request = runs_pb2.WriteInputRequest(id=self.run.id, input=piece)
        try:
            reply = self._connection.call("Runs/WriteInput", request, runs_pb2.WriteInputReply)
        except InvalidRequest:
            # A run is said to have started a moment before its command has.
            time.sleep(_PAUSE)
            return self.run.refresh().state == "running"
        self._written = max(self._written, reply.taken)
        return not reply.closed

    def _read(self) -> None:
        try:
            self._read_frames()
            failure: Exception = RunFailed(self.run.wait(check=False).info)
        except Exception as error:
            failure = error
            # Output that breaks off is only a symptom, if the run has ended.
            with contextlib.suppress(MusterError, TimeoutError):
                failure = RunFailed(self.run.wait(_KEEP_ALIVE, check=False).info)
        self._frames.put(failure)

    def _read_frames(self) -> None:
        request = runs_pb2.ReadOutputRequest(id=self.run.id, cursor={"follow": True, "attach": True})
        held, text = bytearray(), codecs.getincrementaldecoder("utf-8")(errors="replace")
        for chunk in self._connection.stream("Runs/ReadOutput", lambda: request, runs_pb2.OutputChunk):
            if chunk.is_stderr:
                request.cursor.stderr_offset = chunk.offset + len(chunk.data)
                sys.stderr.write(text.decode(chunk.data))
                continue
            if chunk.offset != request.cursor.stdout_offset:
                raise OutputLost("the node has dropped a part of a result")
            request.cursor.stdout_offset += len(chunk.data)
            held += chunk.data
            while len(held) >= LENGTH.size and len(held) >= (end := LENGTH.size + LENGTH.unpack_from(held)[0]):
                self._frames.put(bytes(memoryview(held)[LENGTH.size : end]))
                del held[:end]
