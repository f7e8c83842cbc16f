"""Listings in pages and with filters, and what the GCS says of its work in its log and its metrics."""

import json

import grpc
from clients import connect, refusal
from harness import http_get


def pages(call, request):
    while True:
        reply = call(request)
        yield reply
        if not reply.next_page_token:
            return
        request.page_token = reply.next_page_token


def test_pages_of_runs_fit_a_default_client_and_filters_apply_in_the_gcs(site, api):
    runs, listing = api.runs_pb2_grpc.RunsStub(connect(site.address, site.token)), api.runs_pb2.ListRunsRequest
    site.try_muster("run", "--name", "first", "--", "false")
    spec = {"command": ["x" * 100_000], "resources": {"fpga": 1}}
    waiting = [runs.SubmitRun(api.runs_pb2.SubmitRunRequest(spec=spec)).id for _ in range(60)]

    replies = list(pages(runs.ListRuns, listing(page_size=1000)))
    assert max(reply.ByteSize() for reply in replies) < 4 << 20 < runs.ListRuns(listing()).ByteSize()
    assert [run.id for reply in replies for run in reply.runs] == waiting == [run["id"] for run in site.json("ps")]
    backwards = [
        [run.id for run in page.runs] for page in pages(runs.ListRuns, listing(page_size=7, newest_first=True))
    ]
    assert (sum(backwards, []), len(backwards)) == (waiting[::-1], 9)
    for wanted in [
        {"states": ["RUN_STATE_FAILED"]},
        *({"include_finished": True, **by} for by in ({"name": "first"}, {"node": "a"})),
    ]:
        assert [run.spec.name for run in runs.ListRuns(listing(**wanted)).runs] == ["first"]
    assert refusal(runs.ListRuns, listing(page_token="?")).code() == grpc.StatusCode.INVALID_ARGUMENT


def test_pages_of_nodes_keep_the_order_of_the_whole(site, api):
    cluster, listing = (
        api.cluster_pb2_grpc.ClusterStub(connect(site.address, site.token)),
        api.cluster_pb2.ListNodesRequest,
    )
    for name in ("c d", "b", "c d"):
        site.add_node(name)
    site.muster("remove", "a")
    paged = [node for reply in pages(cluster.ListNodes, listing(page_size=1)) for node in reply.nodes]
    assert [node.name for node in paged] == ["b", "c d", "c d", "a"]
    assert [node.id for node in paged] == [node.id for node in cluster.ListNodes(listing()).nodes]
    assert len(cluster.ListNodes(listing(states=["NODE_STATE_ALIVE"], name="c d")).nodes) == 2


def test_each_transition_is_one_line_with_its_cause(home):
    home.start_gcs("--log-format", "json", "--node-timeout", "1s", "--lost-after", "0s")
    raylet = home.add_node("a")
    home.try_muster("run", "--name", "brief", "--", "sh", "-c", "exit 3")
    run, _ = home.start_sleeper("--name", "long")
    raylet.kill()
    home.gcs.says("run is lost")
    home.gcs.says("node is dead")
    lines = [line for line in map(json.loads, home.gcs.output.splitlines()) if "kind" in line]
    states = {name: [line["state"] for line in lines if line["name"] == name] for name in ("a", "brief", "long")}
    assert states == {
        "a": ["alive", "dead"],
        "brief": ["pending", "running", "failed"],
        "long": ["pending", "running", "out of touch", "lost"],
    }
    causes = {line["state"]: line["cause"] for line in lines}
    assert (causes["failed"], causes["running"]) == ("it exited with 3", "it was placed on a")
    assert "node a is dead" in causes["lost"]

    metrics = http_get(f"http://{home.address}/metrics", home.token)[1]
    assert "muster_run_queue_seconds_count 2\n" in metrics
    assert home.metric("muster_turn_duration_seconds_count") > 5
