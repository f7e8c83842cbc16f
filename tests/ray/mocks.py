"""A head without Ray around it, and stand-ins for Ray's raylets that can be made to misbehave."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from bare import SERVER, TOKEN, Client, launch
from google.protobuf.message_factory import GetMessageClass
from ray.core.generated import node_manager_pb2
from test_wire_format import syncer_messages

JOB = b"\x01\0\0\0"
# Field 1 set to 1, which is SERVING, success and is_accepted alike.
YES = b"\x08\x01"


class Head:
    """A GCS with a store. `home.muster` talks to it."""

    def __init__(self, home, *flags, config=None, env=None):
        embedded = {} if flags else {"gcs_storage": "rocksdb", "gcs_storage_path": str(home.directory / "store")}
        self.home, self._flags, self._config = home, flags, {**embedded, **(config or {})}
        self.start(env)

    def start(self, env=None):
        self.daemon = launch(self.home, SERVER, *self._flags, config=self._config, env=env)
        self.call = Client(self.daemon)
        self.home.env.update(MUSTER_GCS=self.call.address, MUSTER_TOKEN=TOKEN)

    def restart(self):
        self.daemon.kill()
        self.start()

    def group(self, number, *bundles, strategy="PACK"):
        """Creates the group `g<number>`, and returns its id."""
        group = bytes([number]) * 14 + JOB
        spec = {"name": f"g{number}", "creator_job_id": JOB, "is_detached": True, "strategy": strategy}
        bundles = [{"unit_resources": needs} for needs in bundles]
        self.call(
            "CreatePlacementGroup", placement_group_spec={**spec, "placement_group_id": group, "bundles": bundles}
        )
        return group

    def is_ready(self, group):
        record = self.call("GetPlacementGroup", placement_group_id=group).placement_group_table_data
        return record.state == record.CREATED


class MockRaylet(grpc.GenericRpcHandler):
    """The node `m<number>`, with one unit of one resource. It is healthy, holds bundles, and streams its view."""

    def __init__(self, head, number, resource):
        self.id, self.resource, self.groups, self.asked = bytes([number]) * 28, resource, set(), []
        self._hung, self._changed, self.lacks = set(), threading.Condition(), set()
        self._version = 0
        self._types = {name: GetMessageClass(kind) for name, kind in syncer_messages().message_types_by_name.items()}
        self._server = grpc.server(ThreadPoolExecutor(16), handlers=[self])
        address = {
            "node_manager_address": "127.0.0.1",
            "node_manager_port": self._server.add_insecure_port("127.0.0.1:0"),
        }
        self._server.start()
        info = {"node_id": self.id, "node_name": f"m{number}", "resources_total": {resource: 1}, **address}
        head.call("RegisterNode", node_info=info)
        self.stream_to(head)

    def stream_to(self, head):
        self._views = queue.Queue()
        sync = head.call.channel.stream_stream("/ray.rpc.syncer.RaySyncer/StartSync")
        self._stream = sync(iter(self._views.get, None), metadata=[("node_id", self.id.hex())])
        self._send_view()

    def hang_on(self, *methods):
        """Calls to these wait until they are no longer named."""
        with self._changed:
            self._hung = set(methods)
            self._changed.notify_all()

    def crash(self):
        self._server.stop(0)
        self._stream.cancel()
        self._views.put(None)
        self.hang_on()

    def service(self, details):
        if (method := details.method.split("/")[-1]) in self.lacks:
            return self.asked.append(method)
        return grpc.unary_unary_rpc_method_handler(lambda body, _: self._answer(method, body))

    def _answer(self, method, body):
        with self._changed:
            self.asked.append(method)
            self._changed.wait_for(lambda: method not in self._hung)
            if method not in ("PrepareBundleResources", "RemovePlacementGroupBundles"):
                return YES if method in ("Check", "DrainRaylet") else b""
            request = getattr(node_manager_pb2, method + "Request").FromString(body)
            groups = {bundle.bundle_id.placement_group_id for bundle in request.bundle_specs}
            is_granted = method == "PrepareBundleResources" and self.groups <= groups
            self.groups = groups if is_granted else self.groups - groups
            self._send_view()
            return YES if is_granted else b""

    def _send_view(self):
        one = {self.resource: 1}
        view = self._types["ResourceViewSyncMessage"](
            resources_total=one, resources_available={} if self.groups else one
        )
        self._version += 1
        message = {"version": self._version, "node_id": self.id, "sync_message": view.SerializeToString()}
        self._views.put(self._types["RaySyncMessageBatch"](messages=[message]).SerializeToString())
