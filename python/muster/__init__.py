"""A client for Muster. docs/python.md is the guide.

import muster

with muster.connect() as cluster:
    print(cluster.run(["hostname"]).wait().output())
"""

from muster._cluster import Cluster, connect
from muster._errors import (
    AuthenticationError,
    EventsMissed,
    InvalidRequest,
    MusterError,
    NotFound,
    OutputLost,
    PermissionDenied,
    RunFailed,
    Unavailable,
)
from muster._executor import Executor
from muster._kv import Kv
from muster._limits import Limits
from muster._run import Run
from muster._spec import RunOptions

__all__ = [
    "AuthenticationError",
    "Cluster",
    "EventsMissed",
    "Executor",
    "InvalidRequest",
    "Kv",
    "Limits",
    "MusterError",
    "NotFound",
    "OutputLost",
    "PermissionDenied",
    "Run",
    "RunFailed",
    "RunOptions",
    "Unavailable",
    "connect",
]
