"""Lists the nodes, starts a run, watches the cluster until the run has ended, and prints its output.

It uses `muster.v1` directly, as a client in any language would. The wheel has these stubs; without it, run generate.sh.

MUSTER_TOKEN=$(cat ~/.muster/token) python client.py uname -a
"""

import os
import secrets
import sys

import grpc

from muster.v1 import cluster_pb2, cluster_pb2_grpc, runs_pb2, runs_pb2_grpc

UNFINISHED = (runs_pb2.RUN_STATE_PENDING, runs_pb2.RUN_STATE_RUNNING)


def connect(address: str) -> grpc.Channel:
    """Off loopback, name the GCS's ca.crt in MUSTER_TLS_CA."""
    if authority := os.environ.get("MUSTER_TLS_CA"):
        with open(authority, "rb") as file:
            return grpc.secure_channel(address, grpc.ssl_channel_credentials(file.read()))
    return grpc.insecure_channel(address)


def main(command: list[str]) -> int:
    channel = connect(os.environ.get("MUSTER_GCS", "127.0.0.1:7379"))
    cluster, runs = cluster_pb2_grpc.ClusterStub(channel), runs_pb2_grpc.RunsStub(channel)
    token = [("authorization", f"Bearer {os.environ['MUSTER_TOKEN']}")]

    listing = cluster.ListNodes(cluster_pb2.ListNodesRequest(), metadata=token)
    for node in listing.nodes:
        print(f"node {node.name}: {dict(node.available)}")

    spec = runs_pb2.RunSpec(command=command, resources={"CPU": 1})
    # With an id of its own, the request is safe to repeat.
    run = runs.SubmitRun(runs_pb2.SubmitRunRequest(spec=spec, id=secrets.token_hex(8)), metadata=token)
    # Watching from the listing's revision misses nothing, however quickly the run ends.
    for event in cluster.Watch(cluster_pb2.WatchRequest(after_revision=listing.revision), metadata=token):
        if event.HasField("node"):
            print(f"node {event.node.name} {cluster_pb2.NodeState.Name(event.node.state)}")
        elif event.run.id == run.id:
            run = event.run
            print(f"run {run.id} {runs_pb2.RunState.Name(run.state)}", flush=True)
            if run.state not in UNFINISHED:
                break

    if not run.HasField("exit_code"):
        sys.exit(f"the run did not finish: {run.message}")
    offsets = {False: 0, True: 0}
    for chunk in runs.ReadOutput(runs_pb2.ReadOutputRequest(id=run.id, cursor={"follow": True}), metadata=token):
        if missed := chunk.offset - offsets[chunk.is_stderr]:
            print(f"{missed} bytes are gone: a node keeps only the end of a long output", file=sys.stderr)
        offsets[chunk.is_stderr] = chunk.offset + len(chunk.data)
        (sys.stderr if chunk.is_stderr else sys.stdout).buffer.write(chunk.data)
    return int(run.exit_code)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["hostname"]))
