"""The head's loop, which adds nodes as runs of their own and gives them back."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

from muster_ray_demand import Room, for_requested_resources, for_waiting_work
from ray.core.generated import autoscaler_pb2

# The label of a Ray node that names its run, and the variable in which an added node finds its head.
RUN_LABEL = "muster/run"
HEAD_VARIABLE = "MUSTER_RAY_HEAD"

_TAKES_WORK = (autoscaler_pb2.NodeStatus.RUNNING, autoscaler_pb2.NodeStatus.IDLE)
_PAUSE_AFTER_FAILURE = 5
_ADDED_AT_ONCE = 16


class Refused(Exception):
    """What the `muster` command said."""


@dataclass
class Added:
    # `muster wait`, which ends when the node's run does.
    waiter: subprocess.Popen[bytes]
    needed_at: float


def live_nodes(state: Any) -> list[Any]:
    return [node for node in state.node_states if node.status in _TAKES_WORK]


class Scaler:
    def __init__(self, muster: str, name: str, address: str, least: int, most: int, idle_seconds: float) -> None:
        self._muster, self._address, self._idle_seconds = muster, address, idle_seconds
        self._id, self._least, self._most = os.environ["MUSTER_RUN_ID"], least, most
        self._name = name + self._id
        self._added: dict[str, Added] = {}
        self._resumes_at = 0.0

    def cancel_added_nodes(self) -> None:
        """Those of an earlier attempt too."""
        if self._most > self._least:
            runs = json.loads(self._call("ps", "--json", "--name", self._name, "--owner", os.environ["MUSTER_OWNER"]))
            if runs:
                self._call("cancel", *(run["id"] for run in runs))

    def step(self, state: Any, gcs: Any) -> None:
        try:
            self._forget_ended()
            self._resize(state, gcs)
        except Refused as refusal:
            self._pause(f"the cluster cannot change its size now: {refusal}")

    def _forget_ended(self) -> None:
        for run, added in list(self._added.items()):
            if (code := added.waiter.poll()) is not None:
                # The waiter may have failed alone.
                self._call("cancel", run)
                del self._added[run]
                if code:
                    self._pause(f"one of the cluster's nodes has ended: see `muster show {run[:8]}`")

    def _resize(self, state: Any, gcs: Any) -> None:
        nodes, now = live_nodes(state), time.monotonic()
        if not nodes:
            return
        joined = {node.labels.get(RUN_LABEL): node for node in nodes}
        coming = [run for run in self._added if run not in joined]
        new = _empty_room(nodes[0])
        rooms = [Room(dict(node.available_resources), dict(node.labels)) for node in nodes]
        requested = for_requested_resources(state, new, self._most)
        wanted = max(for_waiting_work(state, rooms, new, self._most - len(nodes)), requested - len(nodes))

        for run in [*coming[: max(0, wanted)], *(self._added.keys() & joined.keys())]:
            self._added[run].needed_at = now
        for run in coming:
            if now - self._added[run].needed_at > self._idle_seconds:
                self._call("cancel", run)
                self._added.pop(run).waiter.wait()
        if now >= self._resumes_at:
            for _ in range(min(wanted - len(coming), self._most - self._least - len(self._added), _ADDED_AT_ONCE)):
                self._add_node()
        added = (node for run, node in joined.items() if run in self._added)
        idle = [node for node in added if node.idle_duration_ms / 1000 > self._idle_seconds]
        for node in idle[: max(0, len(nodes) - requested) if wanted <= 0 else 0]:
            # The raylet refuses if it has an object or a lease. Otherwise it exits, and so its run ends.
            reason = autoscaler_pb2.DrainNodeReason.DRAIN_NODE_REASON_IDLE_TERMINATION
            gcs.drain_node(node.node_id.hex(), reason, "it was idle, and Muster took it back", 0)

    def _add_node(self) -> None:
        changes = ["--replicas=1", "--preemptible", "--lost-after=0s", f"--env={HEAD_VARIABLE}={self._address}"]
        run = self._call("rerun", self._id, "--name", self._name, *changes).strip()
        self._added[run] = Added(self._start("wait", run), time.monotonic())

    def _pause(self, why: str) -> None:
        if time.monotonic() >= self._resumes_at:
            print(f"muster: {why}", file=sys.stderr, flush=True)
            self._resumes_at = time.monotonic() + _PAUSE_AFTER_FAILURE

    def _start(self, *arguments: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen([self._muster, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _call(self, *arguments: str) -> str:
        result = subprocess.run([self._muster, *arguments], capture_output=True, text=True)
        if result.returncode:
            raise Refused(result.stderr.strip().removeprefix("muster: "))
        return result.stdout


def _empty_room(node: Any) -> Room:
    """Of a node like this one, without what only this one has."""
    free = {name: it for name, it in node.total_resources.items() if "_group_" not in name and name[:5] != "node:"}
    return Room(free, {key: value for key, value in node.labels.items() if key not in ("ray.io/node-id", RUN_LABEL)})
