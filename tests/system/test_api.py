"""`muster.v1`, as a client that is not ours sees it."""

import importlib
import random
import re
import subprocess
import sys

import grpc
from clients import connect, refusal
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from harness import ROOT, eventually, http_get, one_line
from mutation import fuzz


def services(api):
    files = sorted((ROOT / "proto/muster/v1").glob("*.proto"))
    modules = [importlib.import_module(f"{api.__name__}.{file.stem}_pb2") for file in files]
    return {name: service for module in modules for name, service in module.DESCRIPTOR.services_by_name.items()}


def test_grpcio_lists_the_nodes_and_finds_health_and_reflection(site, api):
    channel = connect(site.address, site.token)
    (node,) = api.cluster_pb2_grpc.ClusterStub(channel).ListNodes(api.cluster_pb2.ListNodesRequest()).nodes
    assert (node.name, node.state, node.total["CPU"]) == ("a", api.cluster_pb2.NODE_STATE_ALIVE, 1)
    check = health_pb2_grpc.HealthStub(channel).Check
    for service in ("", "muster.v1.Runs"):
        assert check(health_pb2.HealthCheckRequest(service=service)).status == health_pb2.HealthCheckResponse.SERVING
    assert refusal(check, health_pb2.HealthCheckRequest(service="muster.v1.None")).code() == grpc.StatusCode.NOT_FOUND
    reflection = ProtoReflectionDescriptorDatabase(channel)
    assert {"muster.v1.Cluster", "muster.v1.Runs", "muster.v1.Kv"} <= set(reflection.get_services())
    assert reflection.FindFileContainingSymbol("muster.v1.Run").name == "muster/v1/runs.proto"


def test_every_rpc_of_both_daemons_needs_the_token(site, api):
    paths = [f"/{service.full_name}/{method.name}" for service in services(api).values() for method in service.methods]
    paths += ["/grpc.health.v1.Health/Check", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"]
    # Its request carries a proof in place of the token, which test_tokens.py checks.
    paths.remove("/muster.v1.Membership/CheckRefusal")
    for address in (site.address, site.node("a")["address"]):
        for token in (None, site.token[:-1], site.token + "0"):
            channel = connect(address, token)
            assert {refusal(channel.unary_unary(path), b"").code() for path in paths} == {
                grpc.StatusCode.UNAUTHENTICATED
            }
            assert http_get(f"http://{address}/metrics", token)[0] == 401
        assert http_get(f"http://{address}/healthz") == (200, "ok\n")
    assert site.token not in site.gcs.output + site.a.output


def test_an_oversized_or_senseless_report_is_refused(site, api):
    register = api.node_pb2_grpc.MembershipStub(connect(site.address, site.token)).Register
    for report, words in [
        ({"version": 1, "labels": {"k": "v" * (2 << 20)}}, "too large"),
        ({"version": 1, "total": {"CPU": -1}}, "negative"),
        ({"version": 1, "total": {"CPU": 1}, "available": {"CPU": 2}}, "more is available"),
    ]:
        report = {**report, "protocol": 1}
        request = api.node_pb2.RegisterRequest(node_id=bytes(28), name="b", address="127.0.0.1:1", report=report)
        assert words in refusal(register, request).details()
    assert len(site.json("nodes")) == 1


def test_a_repeated_submission_starts_one_run(site, api):
    submit = api.runs_pb2_grpc.RunsStub(connect(site.address, site.token)).SubmitRun
    request = api.runs_pb2.SubmitRunRequest(id="ab" * 8, spec={"command": ["sh", "-c", "echo >> count"]})
    for _ in range(3):
        site.muster("wait", submit(request).id)
    assert (site.directory / "count").read_text() == "\n"


def test_a_stalled_watcher_costs_others_nothing_and_is_told_that_it_fell_behind(site, api):
    channel = connect(site.address, site.token)
    revision = api.cluster_pb2_grpc.ClusterStub(channel).ListNodes(api.cluster_pb2.ListNodesRequest()).revision
    watcher, put = site.spawn("muster", "watch", "--after", revision), api.kv_pb2_grpc.KvStub(channel).Put
    put(api.kv_pb2.PutRequest(key=b"first"))
    with watcher.says("first").paused():
        for _ in range(600):
            put(api.kv_pb2.PutRequest(key=b"k" * 60_000))
        assert site.metric('muster_table_bytes{table="watch_history"}') <= 16 << 20
    assert watcher.wait() == 1
    assert "too old" in watcher.output


def test_metrics_describe_the_poller_and_name_no_node(site):
    eventually(lambda: site.metric("muster_poll_duration_seconds_count") > 0)
    assert (site.metric("muster_poll_window"), site.metric("muster_poll_failures_total")) == (100, 0)
    assert site.metric("muster_report_age_seconds") < 3
    assert site.metric("muster_polls_in_flight") <= 1
    text = http_get(f"http://{site.address}/metrics", site.token)[1]
    assert set(re.findall(r'(\w+)="', text)) == {"le", "state", "table", "resource", "method", "code", "version"}


def test_requests_are_counted_and_timed_under_labels_that_no_caller_chooses(site):
    site.muster("kv", "put", "key", "value")
    site.try_muster("kv", "get", "missing")
    refusal(connect(site.address, site.token).unary_unary("/made.Up/Method"), b"")
    refusal(connect(site.address).unary_unary("/muster.v1.Kv/Put"), b"")
    for method, code in [("Put", "Ok"), ("Get", "NotFound"), ("Put", "Unauthenticated")]:
        assert site.metric(f'muster_requests_total{{method="muster.v1.Kv/{method}",code="{code}"}}') == 1
    assert site.metric('muster_request_duration_seconds_count{method="muster.v1.Kv/Put"}') == 2
    assert site.metric("muster_commit_duration_seconds_count") > 0
    assert site.metric(f'muster_build_info{{version="{site.json("status")["version"]}"}}') == 1
    assert "made.Up" not in http_get(f"http://{site.address}/metrics", site.token)[1]
    polls = 'muster_requests_total{method="muster.v1.Raylet/RequestResourceReport",code="Ok"}'
    eventually(lambda: polls in http_get(f"http://{site.node('a')['address']}/metrics", site.token)[1])


def test_every_declared_rpc_has_a_route(site, api):
    gcs, raylet = (connect(address, site.token) for address in (site.address, site.node("a")["address"]))
    for name, service in services(api).items():
        for method in service.methods:
            # A request that cannot be decoded changes nothing, and only a handler's route tries to decode it.
            call = (raylet if name == "Raylet" else gcs).unary_unary(f"/{service.full_name}/{method.name}")
            assert refusal(call, b"\xff").code() == grpc.StatusCode.INVALID_ARGUMENT, method.full_name


def test_a_namespace_cannot_reach_into_another(site):
    site.muster("kv", "put", "--namespace", "a", "b:c", "mine")
    for command in (["put", "c", "theirs"], ["get", "c"], ["del", "c"], ["ls"]):
        one_line(site.try_muster("kv", *command, "--namespace", "a:b"), "colon", 'namespace "a"', '"b:')
    assert site.muster("kv", "get", "--namespace", "a", "b:c") == "mine"


def test_kv_ls_lists_more_than_one_reply_holds(site, api):
    put = api.kv_pb2_grpc.KvStub(connect(site.address, site.token)).Put
    keys = [f"{number:03}".ljust(60_000, "k") for number in range(80)]
    for key in keys:
        put(api.kv_pb2.PutRequest(key=key.encode()))
    assert site.json("kv", "ls") == site.muster("kv", "ls").split() == keys
    assert site.metric('muster_requests_total{method="muster.v1.Kv/List",code="Ok"}') > 2


def test_mutated_requests_leave_both_daemons_up_and_whole(home, api):
    # With this set, the GCS recomputes every index after every turn, and aborts on a mismatch.
    home.start_gcs(env={"MUSTER_CHECK_INVARIANTS": "1"})
    # No run that is submitted here can fit it, so none of the commands that are made up is ever started.
    raylet = home.add_node("a", cpus=0)
    address, rng = home.node("a")["address"], random.Random(1)
    home.muster("drain", "a")
    methods = [method for name, service in services(api).items() if name != "Raylet" for method in service.methods]
    harmless = [method for method in methods if method.name not in ("UndrainNode", "RemoveNode")]
    channel, held_open = connect(home.address, home.token), {"Watch", "FollowRun", "ReadOutput", "AwaitLeader"}
    # About a third succeed. The exact number depends on how the calls that are in flight together interleave.
    assert fuzz(channel, harmless, rng, 6000, held_open) > 1500
    assert fuzz(connect(address, home.token), services(api)["Raylet"].methods, rng, 300) == 0
    assert raylet.process.poll() is None
    raylet.kill()
    fuzz(channel, methods, rng, 2000, held_open)
    assert home.gcs.process.poll() is None
    home.restart_gcs()
    assert home.json("status")["nodes"]


def test_the_python_example_watches_the_cluster_and_starts_a_run(site):
    subprocess.run(["sh", ROOT / "examples/python-client/generate.sh", site.directory], check=True)
    env = {"PYTHONPATH": str(site.directory), "MUSTER_TOKEN": site.token}
    result = site.execute(
        sys.executable, ROOT / "examples/python-client/client.py", "sh", "-c", "echo hello; exit 3", env=env
    )
    lines = result.stdout.decode().splitlines()
    assert result.returncode == 3 and lines[0].startswith("node a") and lines[-1] == "hello", result.stderr
    assert [line.split()[-1] for line in lines[1:-1]] == ["RUN_STATE_PENDING", "RUN_STATE_RUNNING", "RUN_STATE_FAILED"]
