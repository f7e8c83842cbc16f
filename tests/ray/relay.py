"""Stands between real raylets and their GCS, and holds back the views that it is told to."""

import contextlib
import multiprocessing.managers
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.message_factory import GetMessageClass
from test_wire_format import syncer_messages
from testbed import MINOR

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.http2.max_ping_strikes", 0)]


class Relay(grpc.GenericRpcHandler):
    """Nodes are named by their ids in hex."""

    def __init__(self, gcs_address):
        self._types = {name: GetMessageClass(kind) for name, kind in syncer_messages().message_types_by_name.items()}
        self._gcs = grpc.insecure_channel(gcs_address, UNLIMITED)
        self._lock = threading.Lock()
        self._outboxes, self._held, self._passed = {}, {}, {}
        self._server = grpc.server(ThreadPoolExecutor(256), handlers=[self], options=UNLIMITED)
        self._port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()

    def address(self):
        return f"127.0.0.1:{self._port}"

    def hold(self, *receivers):
        """These get no more views."""
        with self._lock:
            self._held.update({receiver: [] for receiver in receivers})

    def release(self):
        with self._lock:
            while self._held:
                self._pass_on(*self._held.popitem())

    def free(self, receiver, origin):
        """What is available in the last view that was passed on, or None."""
        message = self._passed.get((receiver, origin))
        return message and dict(
            self._types["ResourceViewSyncMessage"].FromString(message.sync_message).resources_available
        )

    def service(self, details):
        metadata = [(key, value) for key, value in details.invocation_metadata if key != "user-agent"]

        def forward(requests, context):
            call = self._gcs.stream_stream(details.method)(until_broken(requests), metadata=metadata)
            context.add_callback(call.cancel)
            try:
                context.send_initial_metadata(call.initial_metadata() or ())
                is_sync = details.method.endswith("/StartSync")
                yield from self._filtered(dict(metadata)["node_id"], call) if is_sync else call
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)

    def _filtered(self, receiver, call):
        outbox = self._outboxes[receiver] = queue.Queue()

        def read():
            for received in until_broken(call):
                if MINOR > 52:
                    messages = self._types["RaySyncMessageBatch"].FromString(received).messages
                else:
                    messages = [self._types["RaySyncMessage"].FromString(received)]
                with self._lock:
                    if receiver in self._held:
                        self._held[receiver].extend(messages)
                    else:
                        self._pass_on(receiver, messages)
            outbox.put(None)

        threading.Thread(target=read, daemon=True).start()
        return iter(outbox.get, None)

    def _pass_on(self, receiver, messages):
        for message in messages:
            sent = self._types["RaySyncMessageBatch"](messages=[message]) if MINOR > 52 else message
            self._outboxes[receiver].put(sent.SerializeToString())
            if message.message_type == 0:
                self._passed[receiver, message.node_id.hex()] = message


def start_relay(gcs_address):
    """In a child process, since some of Ray's calls keep the interpreter's lock while they wait for the GCS."""
    manager = multiprocessing.managers.BaseManager(ctx=multiprocessing.get_context("spawn"))
    manager.register("Relay", Relay, exposed=["address", "hold", "release", "free"])
    manager.start()
    return manager.Relay(gcs_address)


def until_broken(stream):
    with contextlib.suppress(grpc.RpcError):
        yield from stream
