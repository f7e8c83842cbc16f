"""What can go wrong."""

import grpc

from muster.v1 import runs_pb2


class MusterError(Exception):
    """The base of the others. Its text names the cause."""


class Unavailable(MusterError):
    """No GCS served the call in time. A write may or may not have been made."""


class AuthenticationError(MusterError):
    """The token is missing, wrong or revoked, or the GCS is not the one that the pin names."""


class PermissionDenied(MusterError):
    """The token's role does not allow this."""


class InvalidRequest(MusterError, ValueError):
    """The request cannot be met as it stands. Nothing has changed."""


class NotFound(MusterError, LookupError):
    """There is no such run or node."""


class OutputLost(MusterError):
    """The node no longer has all of the output."""


class EventsMissed(MusterError):
    """A watch cannot go on without a gap. List again, and start another."""


class RunFailed(MusterError):
    """A run ended, and did not succeed. `info` is its record."""

    def __init__(self, info: runs_pb2.Run) -> None:
        super().__init__(info)
        self.info = info

    def __str__(self) -> str:
        code = f"exit code {self.info.exit_code}" if self.info.HasField("exit_code") else ""
        ending = f"run {self.info.spec.name or self.info.id[:8]} ended as {state_word(self.info.state)}"
        return ": ".join(filter(None, [ending, code, self.info.message]))


def state_word(state: runs_pb2.RunState) -> str:
    return runs_pb2.RunState.Name(state).removeprefix("RUN_STATE_").lower()


_BY_CODE = {
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: Unavailable,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDenied,
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.FAILED_PRECONDITION: InvalidRequest,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.DATA_LOSS: OutputLost,
}


def from_rpc(error: grpc.RpcError) -> MusterError:
    if error.code() == grpc.StatusCode.OUT_OF_RANGE and "too large" not in error.details():
        return EventsMissed(error.details())
    return _BY_CODE.get(error.code(), MusterError)(error.details())
