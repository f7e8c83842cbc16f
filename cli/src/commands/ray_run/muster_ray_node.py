"""One Ray node, with the resources of this command's lease, and ports and files that no other cluster has."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from muster_ray_scaler import RUN_LABEL
from ray._private import services
from ray.scripts import scripts

# Ray puts its own copy on the path.
import psutil  # isort: skip

# Ray would replace 127.0.0.1 with an address that other machines reach.
LOOPBACK = "127.0.0.2"
_ABANDONED_AFTER = 3600
_OBJECT_STORE_SHARE = 0.3


class Failure(Exception):
    """Its text is one line that names the cause."""


@dataclass
class Settings:
    """From `muster ray run`."""

    muster: str
    gcs: str
    directory: str
    most_nodes: int
    idle_seconds: float
    memory: int
    resources: dict[str, float]
    warning_signal: int
    warning_ms: int
    node_name: str
    greeting: str


class Node:
    def __init__(self, settings: Settings) -> None:
        self._settings, self.directory = settings, Path(settings.directory)
        # Nodes on one machine share the directory, and the last to leave deletes it.
        self.directory.mkdir(mode=0o700, exist_ok=True)
        self._lock = os.open(self.directory, os.O_DIRECTORY | os.O_NOFOLLOW)
        if os.fstat(self._lock).st_uid != os.geteuid():
            raise Failure(f"{self.directory} belongs to another account")
        fcntl.flock(self._lock, fcntl.LOCK_SH)
        self.name = f"{os.environ['MUSTER_RUN_ID']}-{os.environ['MUSTER_ATTEMPT']}-{os.environ['RANK']}"
        self._servers: list[Any] = []
        self._leaving, self._has_left = threading.Lock(), False

    def start_head(self, host: str, port: str) -> int:
        """Returns the dashboard's port."""
        # The GCS learns Ray's release from the package around it, so it gets one, and the caller's stays as it is.
        server = self.directory / self.name / "core/src/ray/gcs/gcs_server"
        server.parent.mkdir(parents=True)
        server.symlink_to(self._settings.gcs)
        shutil.copy(Path(ray.__file__).with_name("_version.py"), self.directory / self.name)
        services.GCS_SERVER_EXECUTABLE = str(server)
        (self.directory / "token").write_text(os.environ["RAY_AUTH_TOKEN"])
        # The GCS learns of waiting work only when it asks the raylets, which by default is once a second.
        os.environ.setdefault("RAY_gcs_pull_resource_loads_period_milliseconds", "250")
        dashboard = _free_port()
        self._start(
            *("--head", "--no-monitor", "--disable-usage-stats", f"--temp-dir={self.directory}"),
            *(f"--node-ip-address={host}", f"--port={port}", f"--ray-client-server-port={_free_port()}"),
            *(f"--dashboard-host={host}", f"--dashboard-port={dashboard}"),
        )
        return dashboard

    def join(self, address: str) -> None:
        own = [f"--node-ip-address={LOOPBACK}"] if address.startswith(f"{LOOPBACK}:") else []
        self._start(f"--address={address}", *own)

    def is_running(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return bool(self._servers) and all(it.status() != psutil.STATUS_ZOMBIE for it in self._servers)
        return False

    def stop(self, *, sparing: int | None = None) -> None:
        """Ends this node's processes, and no other's."""
        children = [child for child in psutil.Process().children() if child.pid != sparing]
        family = list(children)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                family += child.children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(children, timeout=1)

    def leave_directory(self) -> None:
        """Waits for any other thread that is deleting it, since the caller goes on to end the process."""
        with self._leaving:
            if self._has_left:
                return
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            _delete_if_unused(self.directory)
            self._has_left = True
        # A node that is killed outright leaves its own behind. A new one may not be locked yet.
        for other in self.directory.parent.glob("muster-ray-*"):
            with contextlib.suppress(OSError):
                status = other.lstat()
                if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _ABANDONED_AFTER:
                    _delete_if_unused(other)

    def _start(self, *flags: str) -> None:
        memory, gpus = self._settings.memory, os.environ["CUDA_VISIBLE_DEVICES"]
        objects = int(memory * _OBJECT_STORE_SHARE)
        arguments = [
            *flags,
            *([f"--memory={memory - objects}", f"--object-store-memory={objects}"] if memory else []),
            f"--num-cpus={int(float(os.environ['MUSTER_CPUS']))}",
            f"--num-gpus={len(gpus.split(',')) if gpus else 0}",
            f"--resources={json.dumps(self._settings.resources)}",
            f"--labels={RUN_LABEL}={os.environ['MUSTER_RUN_ID']}",
            f"--node-name={self.name}",
            *("--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={_free_port()}"),
        ]
        log = self.directory / f"{self.name}.log"
        try:
            with _printing_to(log), _environment_for_ray():
                sockets = tempfile.mkdtemp(dir=self.directory)
                os.environ.update(RAY_START_HOOK=f"{__name__}.name_sockets", MUSTER_RAY_SOCKETS=sockets)
                scripts.start.main(arguments, standalone_mode=False)
        except Exception as error:
            cause = (str(error).strip() or log.read_text().strip() or repr(error)).splitlines()[0]
            raise Failure(f"Ray did not start: {cause}") from None
        self._servers = [child for child in psutil.Process().children() if child.name() in ("raylet", "gcs_server")]


def _delete_if_unused(directory: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(directory, os.O_DIRECTORY | os.O_NOFOLLOW))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(directory, ignore_errors=True)


def name_sockets(parameters: Any, _is_head: bool) -> None:
    """Ray would take the first names that are free, as does another node that starts here at the same time."""
    del os.environ["RAY_START_HOOK"]
    directory = Path(os.environ.pop("MUSTER_RAY_SOCKETS"))
    parameters.raylet_socket_name = str(directory / "raylet")
    parameters.plasma_store_socket_name = str(directory / "plasma_store")


def without_the_gang(variables: dict[str, str]) -> dict[str, str]:
    """PyTorch would take Ray's nodes for its own ranks."""
    ranks = "RANK NODE_RANK GROUP_RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT"
    unwanted = [*ranks.split(), "MUSTER_START", "MUSTER_PROGRAM"]
    return {name: value for name, value in variables.items() if name not in unwanted}


@contextlib.contextmanager
def _environment_for_ray() -> Iterator[None]:
    """The cluster's own GCS would read Muster's variables as its settings, and Ray sets each task's threads itself."""
    before = dict(os.environ)
    kept = ("MUSTER_RUN_ID", "MUSTER_OWNER", "MUSTER_SHIM")
    for name in before.keys() - without_the_gang(before).keys() | {"RAY_ADDRESS"}:
        os.environ.pop(name, None)
    for name in [name for name in os.environ if name.startswith("MUSTER_") and name not in kept]:
        del os.environ[name]
    if before.get("OMP_NUM_THREADS") == before["MUSTER_CPUS"]:
        del os.environ["OMP_NUM_THREADS"]
    try:
        yield
    finally:
        os.environ.update(before)


@contextlib.contextmanager
def _printing_to(path: Path) -> Iterator[None]:
    """`ray start` prints advice that is wrong here, such as to call `ray stop`."""
    saved = [os.dup(1), os.dup(2)]
    with open(path, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, copy in enumerate(saved, 1):
            os.dup2(copy, descriptor)
            os.close(copy)


def _free_port() -> int:
    with socket.create_server(("", 0)) as listener:
        return int(listener.getsockname()[1])
