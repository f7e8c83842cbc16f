"""The way in."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from muster import _caller, _discovery
from muster._connection import Connection
from muster._errors import InvalidRequest
from muster._kv import Kv
from muster._limits import Limits
from muster._release import NEW_OPTIONS, require_0_3
from muster._run import Run
from muster._spec import RunOptions, join_lines, make_spec
from muster.v1 import cluster_pb2, runs_pb2

if TYPE_CHECKING:
    from typing import Unpack

_PAGE_SIZE = 5000


def connect(
    gcs: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    pin: str | None = None,
    tls_ca: str | Path | None = None,
    plaintext: bool = False,
    patience: float = 300,
) -> Cluster:
    """What is not given is found as the `muster` command finds it.

    It fails at once if there is no GCS. Later calls wait `patience` seconds for one that has gone away.
    """
    return Cluster(Connection(_discovery.find(gcs, token, pin, tls_ca, plaintext), patience))


class Cluster:
    """Made by `connect`. Threads may share it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.kv = Kv(connection)
        self.limits = Limits(connection)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def run(self, command: Sequence[str | os.PathLike[str]], **options: Unpack[RunOptions]) -> Run:
        """Returns once the run is stored."""
        return self._submit(make_spec(command, options), options)

    def map(
        self,
        command: Sequence[str | os.PathLike[str]],
        inputs: Iterable[object],
        **options: Unpack[RunOptions],
    ) -> Run:
        """Runs a task for each input, which it finds as text in MUSTER_LINE. Tasks count from 1."""
        spec = make_spec(command, options)
        spec.array.lines = join_lines(inputs)
        return self._submit(spec, options)

    def get(self, reference: str) -> Run:
        """By its id, the start of that, or its name."""
        return Run(self._connection, self._connection.call("Runs/GetRun", runs_pb2.RunRef(id=reference), runs_pb2.Run))

    def runs(
        self,
        *,
        finished: bool = False,
        name: str = "",
        owner: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[Run]:
        """Those that wait or run, and the `finished` too if asked or with a period, newest first."""
        require_0_3(self._connection, {"since": since, "until": until})
        request = runs_pb2.ListRunsRequest(
            include_finished=bool(finished or since or until),
            since_at_ms=_unix_ms(since),
            until_at_ms=_unix_ms(until),
            name=name,
            owner=owner,
            newest_first=True,
            page_size=_PAGE_SIZE,
        )
        while True:
            page = self._connection.call("Runs/ListRuns", request, runs_pb2.ListRunsReply)
            yield from (Run(self._connection, info) for info in page.runs)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def cancel_all(self, owner: str = "") -> int:
        """Cancels every unfinished run of the caller's, or of `owner`. Returns how many, without waiting."""
        request = runs_pb2.CancelRunsRequest(owner=owner, by=_caller.login_name())
        return self._connection.call("Runs/CancelRuns", request, runs_pb2.CancelRunsReply).cancelled

    def usage(self, *, since: datetime | None = None, until: datetime | None = None) -> list[runs_pb2.OwnerUsage]:
        """A period counts in whole days, in UTC."""
        require_0_3(self._connection, {"since": since, "until": until})
        request = runs_pb2.GetUsageRequest(since_at_ms=_unix_ms(since), until_at_ms=_unix_ms(until))
        return list(self._connection.call("Runs/GetUsage", request, runs_pb2.GetUsageReply).owners)

    def nodes(self) -> list[cluster_pb2.Node]:
        return list(self._list_nodes(page_size=0).nodes)

    def watch(self, after_revision: int | None = None) -> Iterator[cluster_pb2.Event]:
        """Each change to a node, a run or a key from now on, with no gap or repeat. May raise EventsMissed."""
        start = self._list_nodes(page_size=1).revision if after_revision is None else after_revision
        return self._events(cluster_pb2.WatchRequest(after_revision=start))

    def _events(self, request: cluster_pb2.WatchRequest) -> Iterator[cluster_pb2.Event]:
        for event in self._connection.stream("Cluster/Watch", lambda: request, cluster_pb2.Event):
            request.after_revision = event.revision
            yield event

    def _list_nodes(self, page_size: int) -> cluster_pb2.ListNodesReply:
        request = cluster_pb2.ListNodesRequest(page_size=page_size)
        return self._connection.call("Cluster/ListNodes", request, cluster_pb2.ListNodesReply)

    def _submit(self, spec: runs_pb2.RunSpec, options: RunOptions) -> Run:
        require_0_3(self._connection, {name: options.get(name) for name in NEW_OPTIONS})
        # With an id of its own, the request is safe to repeat.
        request = runs_pb2.SubmitRunRequest(spec=spec, id=secrets.token_hex(8), on_behalf_of=options.get("owner"))
        return Run(self._connection, self._connection.call("Runs/SubmitRun", request, runs_pb2.Run))


def _unix_ms(time: datetime | None) -> int:
    if not isinstance(time, (datetime, type(None))):
        raise InvalidRequest(f"a period is given in datetimes, not as {time!r}")
    return 0 if time is None else max(1, round(time.timestamp() * 1000))
