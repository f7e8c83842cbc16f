"""What each owner may hold and ask for."""

from __future__ import annotations

from muster._connection import Connection
from muster._errors import InvalidRequest
from muster._units import parse_size, to_ms
from muster.v1 import runs_pb2


class Limits:
    """As `muster limit`. Without an `owner`, each method means the default. Times are in seconds."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def set(
        self,
        owner: str = "",
        *,
        cpus: float | None = None,
        memory: int | str | None = None,
        gpus: float | None = None,
        max_priority: int | None = None,
        max_time: float | None = None,
        default_time: float | None = None,
        default_memory: int | str | None = None,
    ) -> runs_pb2.Limit:
        """Leaves as it is what is not given."""
        try:
            held = {"CPU": cpus, "memory": None if memory is None else parse_size(memory), "GPU": gpus}
            limit = runs_pb2.Limit(
                owner=owner,
                held={name: most for name, most in held.items() if most is not None},
                max_priority=max_priority,
                max_time_ms=None if max_time is None else to_ms(max_time),
                default_time_ms=None if default_time is None else to_ms(default_time),
                default_memory=None if default_memory is None else parse_size(default_memory),
            )
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"bad value for a limit: {error}") from None
        return self._connection.call("Runs/SetLimit", limit, runs_pb2.Limit)

    def clear(self, owner: str = "") -> None:
        self._connection.call("Runs/ClearLimit", runs_pb2.ClearLimitRequest(owner=owner), runs_pb2.Limit)

    def list(self) -> list[runs_pb2.Limit]:
        return [
            *self._connection.call("Runs/ListLimits", runs_pb2.ListLimitsRequest(), runs_pb2.ListLimitsReply).limits
        ]
