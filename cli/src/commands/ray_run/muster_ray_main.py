"""What each node of `muster ray run` does. Whatever it leaves running, Muster ends with the run."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from muster_ray_node import LOOPBACK, Failure, Node, Settings, without_the_gang
from muster_ray_scaler import HEAD_VARIABLE, Refused, Scaler, live_nodes
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated import autoscaler_pb2
from ray.exceptions import RayError

_TICK = 0.1
# A raylet gives a preemption as its cause of death only if SIGTERM comes after the deadline.
_EARLY_MS = 1500
_JOINED_VARIABLE = "MUSTER_RAY_JOINED"
_LONGEST_START = 300
_OUR_FAULT, _CANNOT_START, _NOT_FOUND = 125, 126, 127


def main(settings: Settings, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, _on_stop)
    node = Node(settings)
    try:
        if HEAD_VARIABLE in os.environ or os.environ["RANK"] != "0":
            code = _work(node, settings)
        else:
            code = _lead(node, settings, command)
    except (Failure, OSError) as failure:
        print(f"muster: {failure}", file=sys.stderr)
        code = _OUR_FAULT
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        node.stop()
        node.leave_directory()
    sys.exit(code)


def _on_stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + signal.SIGTERM)


def _lead(node: Node, settings: Settings, command: list[str]) -> int:
    host, port, least = _head_host(), os.environ["MASTER_PORT"], int(os.environ["WORLD_SIZE"])
    address = _address(host, port)
    if not os.path.exists(settings.gcs):
        raise Failure(f"the head's node lacks {settings.gcs}: install Muster at the same path there")
    scaler = Scaler(settings.muster, settings.node_name, address, least, settings.most_nodes, settings.idle_seconds)
    try:
        scaler.cancel_added_nodes()
    except Refused as refusal:
        raise Failure(f"the head needs your token to add nodes, as from --env MUSTER_TOKEN: {refusal}") from None
    dashboard = _address(host, node.start_head(host, port))
    place = f"{address}, with its dashboard at http://{dashboard} and its token in {node.directory}/token there"
    print(settings.greeting + place, file=sys.stderr, flush=True)
    gcs = GcsClient(address=address)
    give_up_at = time.monotonic() + _LONGEST_START
    while len(live_nodes(_state(node, gcs))) < least:
        if time.monotonic() > give_up_at:
            raise Failure("not all of Ray's nodes have joined: see `muster logs`")
        time.sleep(_TICK / 4)
    try:
        program = subprocess.Popen(command, env={**without_the_gang(dict(os.environ)), "RAY_ADDRESS": address})
    except OSError as error:
        print(f"muster: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_START
    try:
        while program.poll() is None:
            # A call that Ray fails is made again at the next tick.
            with contextlib.suppress(RayError):
                scaler.step(_state(node, gcs), gcs)
            time.sleep(_TICK)
        return program.returncode if program.returncode >= 0 else 128 - program.returncode
    except SystemExit:
        # The command may use the rest of the grace, after which nothing could be cleared away any more.
        program.terminate()
        _clear_away(node, scaler, program)
        program.wait()
        raise
    finally:
        _clear_away(node, scaler, program)


def _clear_away(node: Node, scaler: Scaler, program: subprocess.Popen[bytes]) -> None:
    node.stop(sparing=program.pid)
    node.leave_directory()
    # A node that is not cancelled ends as soon as it finds the head gone.
    with contextlib.suppress(Refused):
        scaler.cancel_added_nodes()


def _state(node: Node, gcs: Any) -> Any:
    if not node.is_running():
        raise Failure("the raylet or the GCS of Ray's head has died")
    return get_cluster_resource_state(gcs)


def _work(node: Node, settings: Settings) -> int:
    """Returns once the head has gone, or Ray has drained an added node."""
    is_added = HEAD_VARIABLE in os.environ
    address = os.environ.get(HEAD_VARIABLE) or _address(_head_host(), os.environ["MASTER_PORT"])
    warned_at: list[float] = []
    signal.signal(settings.warning_signal, lambda *_: warned_at.append(time.time()))
    # Only at a gang's start can the head be yet to come. If it then fails, Muster ends the whole gang.
    while not is_added and _JOINED_VARIABLE not in os.environ and _is_closed(address):
        time.sleep(_TICK / 4)
    os.environ[_JOINED_VARIABLE] = "1"
    variables = dict(os.environ)
    threading.Thread(target=_end_with_the_head, args=(node, address), daemon=True).start()
    try:
        node.join(address)
    except Failure:
        if not _is_closed(address):
            raise
    is_draining = False
    while node.is_running():
        if warned_at and not is_draining:
            is_draining = True
            with contextlib.suppress(RayError):
                _announce_preemption(node, address, int(warned_at[0] * 1000) + settings.warning_ms - _EARLY_MS)
        time.sleep(_TICK)
    if is_added or is_draining or _is_closed(address):
        return 0
    node.stop()
    # Ray keeps the state of a node that it has started in this process, so another starts it again.
    os.execve(sys.executable, Path("/proc/self/cmdline").read_bytes().split(b"\0")[:-1], variables)


def _end_with_the_head(node: Node, address: str) -> None:
    """In a thread, since a short command can end while this node is still inside `ray start`."""
    while not _is_closed(address):
        time.sleep(2 * _TICK)
    node.stop()
    node.leave_directory()
    os._exit(0)


def _announce_preemption(node: Node, address: str, deadline_ms: int) -> None:
    gcs = GcsClient(address=address)
    reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION
    for info in gcs.get_all_node_info().values():
        if info.node_name == node.name:
            gcs.drain_node(info.node_id.hex(), reason, "Muster has preempted or drained the node", deadline_ms)


def _is_closed(address: str) -> bool:
    """A head that is only silent is left to the raylet, which gives up on it in time."""
    host, port = address.rsplit(":", 1)
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _head_host() -> str:
    return LOOPBACK if (host := os.environ["MASTER_ADDR"]) in ("127.0.0.1", "::1", "localhost") else host


def _address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
