"""One run, or one array of tasks."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from muster import _caller
from muster._connection import Connection
from muster._errors import InvalidRequest, MusterError, OutputLost, RunFailed, state_word
from muster._release import require_0_3
from muster._spec import RunOptions, make_change, parse_signal
from muster.v1 import cluster_pb2, runs_pb2

if TYPE_CHECKING:
    from typing import Unpack

_UNFINISHED = (runs_pb2.RUN_STATE_PENDING, runs_pb2.RUN_STATE_RUNNING)
_TASKS_READ_AT_ONCE = 1000
# The exit codes of a time limit, of a command that could not start, and of signals.
_CUT_SHORT = range(124, 193)


class Run:
    """It goes on when this program ends. `info` is its record, as of the last call that fetched that."""

    def __init__(self, connection: Connection, info: runs_pb2.Run) -> None:
        self._connection, self.info = connection, info

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.state}>"

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def state(self) -> str:
        """pending, running, succeeded, failed, cancelled, expired or lost."""
        return state_word(self.info.state)

    @property
    def exit_code(self) -> int | None:
        return self.info.exit_code if self.info.HasField("exit_code") else None

    def refresh(self) -> Run:
        self.info = self._connection.call("Runs/GetRun", runs_pb2.RunRef(id=self.id), runs_pb2.Run)
        return self

    def wait(self, timeout: float | None = None, *, check: bool = True) -> Run:
        """Raises RunFailed unless it succeeds or `check` is false, and TimeoutError after `timeout` seconds."""
        self._follow_while(_UNFINISHED, timeout)
        if check and self.info.state != runs_pb2.RUN_STATE_SUCCEEDED:
            raise RunFailed(self.info)
        return self

    def cancel(self, *, task: int | None = None) -> Run:
        """Returns once its processes are gone. For one `task` of an array, it returns at once."""
        if task is not None:
            if not 0 <= task < 2**32:
                raise InvalidRequest(f"there is no task {task}")
            return self._change("Runs/CancelTask", runs_pb2.TaskRef(run=self._signed(), task=task))
        return self._change("Runs/CancelRun", self._signed()).wait(check=False)

    def update(self, **options: Unpack[RunOptions]) -> Run:
        """Changes what it asks for while it waits, or its time limit or priority while it runs."""
        if fixed := options.keys() & {"owner", "env_all", "clean_env"}:
            raise InvalidRequest(f"a run's {fixed.pop()} cannot be changed")
        return self._change(
            "Runs/UpdateRun", runs_pb2.UpdateRunRequest(run=self._signed(), change=make_change(options))
        )

    def hold(self) -> Run:
        """Keeps it, or the rest of an array, from starting until `release`."""
        return self._change("Runs/HoldRun", self._signed())

    def release(self) -> Run:
        request = runs_pb2.ReleaseRunsRequest(id=self.id, by=_caller.login_name())
        self._connection.call("Runs/ReleaseRuns", request, runs_pb2.ReleaseRunsReply)
        return self.refresh()

    def requeue(self) -> Run:
        """It is warned and stopped, and then waits again without using a retry."""
        request = runs_pb2.RequeueRunRequest(run=self._signed(), attempt=self.refresh().info.attempt)
        return self._change("Runs/RequeueRun", request)

    def signal(self, signal: int | str) -> int:
        """Returns how many commands got it."""
        request = runs_pb2.SignalRunRequest(id=self.id, signal=parse_signal(signal))
        return self._connection.call("Runs/SignalRun", request, runs_pb2.SignalRunReply).commands

    def rerun(self, *, failed: bool = False, **options: Unpack[RunOptions]) -> Run:
        """A new run from this one's record, with the `options` changed. With `failed`, only of the tasks that have."""
        change = make_change(options)
        require_0_3(self._connection, options)
        request = runs_pb2.RerunRequest(
            id=self.id,
            new_id=secrets.token_hex(8),
            failed_only=failed,
            env=change.values.env,
            after=change.values.after,
            after_any=change.values.after_any,
            on_behalf_of=options.get("owner"),
            change={"values": change.values, "fields": set(change.fields) - {"env", "after", "after_any"}},
        )
        return Run(self._connection, self._connection.call("Runs/Rerun", request, runs_pb2.Run))

    def why(self) -> str:
        """Why it is not running."""
        request = cluster_pb2.ExplainRequest(id=self.id)
        return self._connection.call("Cluster/Explain", request, cluster_pb2.Explanation).summary

    def tasks(self) -> Iterator[runs_pb2.Task]:
        """An array's, in order."""
        request = runs_pb2.ListTasksRequest(id=self.id, page_size=5000)
        while True:
            page = self._connection.call("Runs/ListTasks", request, runs_pb2.ListTasksReply)
            yield from page.tasks
            if not page.HasField("next"):
                return
            request.first = page.next

    def output(self, *, task: int | None = None, rank: int = 0, stderr: bool = False) -> bytes:
        """All that it has printed so far. Raises OutputLost if its node has kept only the end."""
        whole = bytearray()
        for chunk in self.chunks(task=task, rank=rank):
            if chunk.is_stderr == stderr:
                if chunk.offset != len(whole):
                    raise OutputLost("the node has kept only the end: read that with chunks(), or pass `output`")
                whole += chunk.data
        return bytes(whole)

    def outputs(self, *, check: bool = True, merged: bool = False) -> list[bytes]:
        """The stdout of each of an array's tasks, in order, once all have ended.

        With `check`, raises RunFailed if a task was killed or never ran, and so has printed only a part.
        With `merged`, a `rerun(failed=True)` has the earlier run's other tasks too, each in its place.
        """
        outputs: dict[int, bytes] = {}
        run = self
        while True:
            outputs.update(run._outputs_but(outputs.keys(), check))
            if not (merged and run.info.spec.completes):
                return [outputs[index] for index in sorted(outputs)]
            earlier = runs_pb2.RunRef(id=run.info.spec.completes)
            run = Run(self._connection, self._connection.call("Runs/GetRun", earlier, runs_pb2.Run))

    def _outputs_but(self, repeated: Container[int], check: bool) -> dict[int, bytes]:
        self._check_keeps_output()
        self._follow_while(_UNFINISHED)
        tasks = [task for task in self.tasks() if task.index not in repeated]
        if check and not all(task.HasField("exit_code") and task.exit_code not in _CUT_SHORT for task in tasks):
            raise RunFailed(self.info)
        printing = [task.index for task in tasks if task.has_output]
        whole: dict[int, bytes] = {}
        for start in range(0, len(printing), _TASKS_READ_AT_ONCE):
            some = printing[start : start + _TASKS_READ_AT_ONCE]
            # Whatever goes wrong here is met again below, where it is explained.
            with contextlib.suppress(MusterError):
                whole.update(self._whole_outputs(some))
            whole.update({index: self.output(task=index) for index in some if index not in whole})
        return {task.index: whole.get(task.index, b"") for task in tasks}

    def chunks(self, *, task: int | None = None, rank: int = 0, follow: bool = False) -> Iterator[runs_pb2.OutputChunk]:
        """Its stdout and stderr as they were printed, with `follow` from its start until its end."""
        self._check_keeps_output()
        if follow:
            self._follow_while((runs_pb2.RUN_STATE_PENDING,))
        request = runs_pb2.ReadOutputRequest(id=self.id, task=task, rank=rank, cursor={"follow": follow})
        if task is None:
            # So that reading never resumes in another attempt's output.
            request.attempt = (self.refresh() if self.info.state in _UNFINISHED else self).info.attempt
        for chunk in self._connection.stream("Runs/ReadOutput", lambda: request, runs_pb2.OutputChunk):
            field = "stderr_offset" if chunk.is_stderr else "stdout_offset"
            setattr(request.cursor, field, chunk.offset + len(chunk.data))
            yield chunk

    def _signed(self) -> runs_pb2.RunRef:
        return runs_pb2.RunRef(id=self.id, by=_caller.login_name())

    def _change(self, method: str, request: Message) -> Run:
        self.info = self._connection.call(method, request, runs_pb2.Run)
        return self

    def _whole_outputs(self, tasks: list[int]) -> Iterator[tuple[int, bytes]]:
        """Leaves out the tasks whose stdout the one call does not give whole."""
        request = runs_pb2.ReadTaskOutputsRequest(id=self.id, tasks=tasks)
        stdout, has_gap = bytearray(), False
        for reply in self._connection.stream_once("Runs/ReadTaskOutputs", request, runs_pb2.TaskOutputs):
            for piece in reply.pieces:
                if not piece.HasField("chunk"):
                    if piece.is_whole and not has_gap:
                        yield piece.task, bytes(stdout)
                    stdout, has_gap = bytearray(), False
                elif not piece.chunk.is_stderr:
                    has_gap |= piece.chunk.offset != len(stdout)
                    stdout += piece.chunk.data

    def _follow_while(self, states: tuple[int, ...], timeout: float | None = None) -> None:
        reference = runs_pb2.RunRef(id=self.id)
        while self.info.state in states:
            for info in self._connection.stream("Runs/FollowRun", lambda: reference, runs_pb2.Run, timeout):
                self.info = info
                if info.state not in states:
                    break

    def _check_keeps_output(self) -> None:
        if self.info.spec.output:
            raise InvalidRequest(f"the run writes its output to {self.info.spec.output} on its node")
