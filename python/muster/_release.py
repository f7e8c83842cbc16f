"""What a GCS of release 0.2.0 would pass over without a word."""

from collections.abc import Mapping

from muster._connection import Connection
from muster._errors import InvalidRequest
from muster.v1 import cluster_pb2

NEW_OPTIONS = ("warn", "grace", "retry_on", "preemptible", "after_any", "same", "on_drained", "owner")


def require_0_3(connection: Connection, new_arguments: Mapping[str, object]) -> None:
    """Does nothing unless one of them is given."""
    if given := [name for name, value in new_arguments.items() if value is not None]:
        version = connection.call("Cluster/GetStatus", cluster_pb2.GetStatusRequest(), cluster_pb2.Status).version
        if version.startswith(("0.1.", "0.2.")):
            raise InvalidRequest(f"{given[0]} needs release 0.3.0, and the GCS that leads has {version}")
