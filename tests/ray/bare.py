"""A GCS started as Ray starts it, with no Ray around it, and clients made from the installed Ray's descriptors."""

import base64
import json
from pathlib import Path

import ray
from clients import connect
from google.protobuf import message_factory
from harness import eventually
from ray.core.generated import autoscaler_pb2, gcs_service_pb2

SERVER = Path(ray.__file__).parent / "core/src/ray/gcs/gcs_server"
STOCK = SERVER.with_suffix(".stock")
TOKEN = "a-token"
SERVICES = {
    name: service
    for module in (gcs_service_pb2, autoscaler_pb2)
    for name, service in module.DESCRIPTOR.services_by_name.items()
}


def launch(home, program=SERVER, *flags, config=None, env=None):
    """Returns the process, which may fail to start."""
    directory = home.directory / f"session-{len(list(home.directory.iterdir()))}"
    directory.mkdir()
    daemon = home.spawn(
        program,
        f"--log_dir={directory}",
        "--config_list=" + base64.b64encode(json.dumps(config or {}).encode()).decode(),
        "--gcs_server_port=0",
        "--metrics-agent-port=0",
        "--node-ip-address=127.0.0.1",
        "--session-name=bare",
        f"--ray-commit={ray.__commit__}",
        f"--session-dir={directory}",
        f"--node-id={'ab' * 28}",
        *flags,
        env={"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN, **(env or {})},
    )
    daemon.port_file = directory / f"gcs_server_port_{'ab' * 28}"
    return daemon


class Client:
    def __init__(self, daemon, token=TOKEN):
        eventually(lambda: daemon.port_file.exists() and daemon.port_file.read_text())
        self.address = f"127.0.0.1:{daemon.port_file.read_text()}"
        self.channel = connect(self.address, token)

    def start(self, name, /, metadata=None, **fields):
        """`name` is a method's, after the start of its service's if two have it."""
        start, _, short = name.rpartition(".")
        (method,) = [
            m for key, service in SERVICES.items() for m in service.methods if m.name == short and key.startswith(start)
        ]
        request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        call = self.channel.unary_unary(
            f"/{method.containing_service.full_name}/{short}", request.SerializeToString, reply.FromString
        )
        return call.future(request(**fields), timeout=30, metadata=metadata)

    def __call__(self, name, /, **fields):
        return self.start(name, **fields).result()


def node(number, **fields):
    """A node that nothing answers for."""
    address = {"node_manager_address": "127.0.0.1", "node_manager_port": 9}
    return {"node_id": number.to_bytes(28, "big"), "resources_total": {"CPU": 2}, **address, **fields}
