"""Calling the daemons with Python's grpcio, which shares no code with them."""

import grpc


class _Token(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor, grpc.StreamStreamClientInterceptor):
    def __init__(self, token):
        self._metadata = [("authorization", f"Bearer {token}")]

    def _intercept(self, call, details, request):
        return call(details._replace(metadata=[*(details.metadata or []), *self._metadata]), request)

    intercept_unary_unary = intercept_unary_stream = intercept_stream_stream = _intercept


def connect(address, token=None):
    options = [
        ("grpc.max_receive_message_length", -1),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_reconnect_backoff_ms", 100),
    ]
    channel = grpc.insecure_channel(address, options)
    return grpc.intercept_channel(channel, _Token(token)) if token else channel


def refusal(call, request):
    """The error that the call must fail with."""
    try:
        reply = call(request, timeout=30)
        if isinstance(reply, grpc.Call):
            next(reply)
    except grpc.RpcError as error:
        return error
    raise AssertionError("the call succeeded")
