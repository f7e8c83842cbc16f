"""Tokens with a name and a role, and the owners of runs."""

import hashlib
import json
import time

import grpc
import pytest
from clients import connect, refusal
from harness import Redis, eventually, free_port, http_get, is_running, one_line
from members import Group
from test_api import services

# Beside an admin, who may call each RPC of the GCS.
ALSO_ALLOWED = {
    "viewer user node": "Failover.AwaitLeader Membership.CheckRefusal",
    "viewer user": """Cluster.GetStatus Cluster.ListProblems Cluster.ListNodes Cluster.ListRayWork Cluster.Explain
        Cluster.Watch Runs.GetRun
        Runs.ListRuns Runs.ListTasks Runs.FollowRun Runs.ReadOutput Runs.ReadTaskOutputs Runs.GetUsage Kv.Get
        Kv.List Failover.ListMembers Runs.ListLimits Tokens.CreatePageKey""",
    "user": """Runs.SubmitRun Runs.Rerun Runs.CancelRun Runs.ReleaseRuns Runs.WriteInput Kv.Put Kv.Delete Runs.UpdateRun
        Runs.HoldRun Runs.RequeueRun Runs.SignalRun Runs.CancelRuns Runs.CancelTask""",
    "node": """Membership.Enroll Membership.IssueCertificate Membership.Register Membership.CheckIn
        Membership.PushResourceReport Membership.Leave""",
    "": """Cluster.DrainNode Cluster.UndrainNode Cluster.RemoveNode Cluster.SwitchReporting Cluster.ExportStore
        Failover.AddMember Failover.RemoveMember Failover.HandOver Tokens.CreateToken Tokens.ListTokens
        Tokens.RevokeToken Raylet.RequestResourceReport Raylet.AwaitNews Raylet.Notify Raylet.SetLeases
        Raylet.ReadLeaseOutput Raylet.ReadLeaseOutputs Raylet.WriteLeaseInput Raylet.SignalLeases Runs.SetLimit
        Runs.ClearLimit Tokens.ReleaseTokens""",
}
REFUSED = {grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED}


@pytest.fixture
def shared(home):
    """As `site`, for users who have no account."""
    home.start_gcs()
    home.add_node("a", "--stop-grace", "1s", "--run-as", "root")
    return home


def make(cluster, user, role="user"):
    return cluster.muster("token", "create", "--user", user, "--role", role).strip()


def holding(token):
    return {"env": {"MUSTER_TOKEN": token}}


def is_let_in(address, token, rpc):
    """The request cannot be decoded, so only a caller who is let in hears that, and nothing changes."""
    with connect(address, token) as channel:
        return refusal(channel.unary_unary("/muster.v1." + rpc.replace(".", "/")), b"\xff").code() not in REFUSED


def test_every_rpc_of_both_daemons_with_every_role(site, api):
    table = {rpc: {"admin", *roles.split()} for roles, rpcs in ALSO_ALLOWED.items() for rpc in rpcs.split()}
    assert set(table) == {f"{name}.{rpc.name}" for name, service in services(api).items() for rpc in service.methods}
    tokens = {role: make(site, role, role) for role in ("admin", "user", "viewer", "node")}
    site.add_node("b", **holding(tokens["node"]))
    raylets = [site.node(name)["address"] for name in "ab"]
    for rpc, allowed in table.items():
        assert {role for role, token in tokens.items() if is_let_in(site.address, token, rpc)} == allowed, rpc
        assert is_let_in(site.address, site.token, rpc)
        assert not any(is_let_in(raylet, token, rpc) for raylet in raylets for token in tokens.values()), rpc
    for path in ("metrics", "api/overview"):
        statuses = {role: http_get(f"http://{site.address}/{path}", token)[0] for role, token in tokens.items()}
        assert statuses == {"admin": 200, "user": 200, "viewer": 200, "node": 403}


def test_a_user_changes_only_their_own(shared):
    ann, bob = holding(make(shared, "ann")), holding(make(shared, "bob"))
    hers = shared.muster("run", "-d", "--name", "job", "--env", "KEY=secret", "--", "sleep", "600", **ann).strip()
    assert shared.reaches(hers, "running")["owner"] == "ann"
    for command in ("cancel", "rerun"):
        one_line(shared.try_muster(command, hers, **bob), "belongs to ann")
    one_line(shared.try_muster("release", "--all", **bob), "only an admin")
    one_line(shared.try_muster("drain", "a", **bob), "role user", "DrainNode")
    one_line(shared.try_muster("kv", "put", "ann/x", "1", **bob), "start with bob/")
    shared.muster("kv", "put", "bob/x", "1", **bob)
    assert [run["state"] for run in shared.json("ps", "--all", "--owner", "ann")] == ["running"]
    assert "ann" in shared.muster("ps", **bob)
    his = shared.muster("run", "-d", "--name", "job", "--", "true", **bob).strip()
    assert his[:8] in shared.muster("cancel", "job", **bob)
    assert hers[:8] in shared.muster("cancel", "job", **ann)

    shared.muster("run", "--", "true", env={"LOGNAME": "cy"})
    shared.gcs.says('owner="cy"')
    shared.restart_gcs()
    usage = {row["owner"]: row for row in json.loads(shared.muster("usage", "--json", **bob))}
    assert set(usage) == {"ann", "cy"} and usage["ann"]["cpu_seconds"] > 0 == usage["ann"]["gpu_seconds"]


def test_a_token_is_stored_hashed_and_its_revocation_ends_open_streams(site):
    token = make(site, "ann", "Viewer")
    watch = site.spawn("muster", "watch", **holding(token))

    def is_watching():
        site.muster("kv", "put", "ping", "1")
        return "ping" in watch.output

    eventually(is_watching)
    site.muster("store", "export", "backup")
    assert token[-64:].encode() not in (site.directory / "backup").read_bytes() + site.gcs.log.read_bytes()

    (listed,) = site.json("token", "list")
    assert (listed["user"], listed["role"]) == ("ann", "viewer")
    site.muster("token", "revoke", listed["id"])
    assert watch.wait() == 1 and "revoked" in watch.output
    site.restart_gcs()
    one_line(site.try_muster("ps", **holding(token)), "revoked")
    one_line(site.try_muster("token", "revoke", "ann"), "no token")
    one_line(site.try_muster("token", "create", "--user", "x", "--role", "root"), "root", "viewer")
    assert site.json("token", "list") == []


@pytest.mark.parametrize("store", ["members", "redis"])
def test_a_gcs_that_follows_learns_of_each_token_and_each_revocation(home, store, api):
    if store == "members":
        follower = Group(home).start().followers[0].address
    else:
        follower, url = f"127.0.0.1:{free_port()}", Redis(home).url
        home.start_gcs("--store", url)
        home.spawn("gcs", "--listen", follower, "--store", url).says("standing by")

    # A follower answers this call itself.
    def is_known(token):
        return is_let_in(follower, token, "Failover.ListMembers")

    # Each is used the moment that it is made: by a header alone, and by `muster`, which first asks for a proof.
    create = api.tokens_pb2_grpc.TokensStub(connect(home.json("status")["leader"], home.token)).CreateToken
    for _ in range(10):
        ann = create(api.tokens_pb2.CreateTokenRequest(user="ann")).token
        assert is_known(ann)
        bob = create(api.tokens_pb2.CreateTokenRequest(user="bob")).token
        home.muster("members", "--gcs", follower, **holding(bob))
    home.muster("token", "revoke", "ann")
    eventually(lambda: not is_known(ann))
    assert is_known(bob)


def test_bad_tokens_at_a_follower_share_one_question_to_the_leader(home):
    group = Group(home).start()
    leader, follower = group.leader.address, group.followers[0].address

    def questions():
        lines = http_get(f"http://{leader}/metrics", home.token)[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if "Introduce" in line and "_count{" in line)

    before, began = questions(), time.monotonic()
    with connect(follower, "muster_user_" + "0" * 64) as channel:
        calls = [channel.unary_unary("/muster.v1.Failover/ListMembers").future(b"") for _ in range(200)]
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAUTHENTICATED}
    assert 0 < questions() - before <= 2 + 40 * (time.monotonic() - began)


@pytest.mark.parametrize("reporting", ["pull", "push"])
def test_a_node_works_with_its_own_token_until_that_is_revoked(home, reporting):
    home.start_gcs("--resource-reporting", reporting)
    own = holding(make(home, "rack-1", "node"))
    raylet = home.add_node("b", "--stop-grace", "1s", **own)
    run, pid = home.start_sleeper()
    raylet.kill()
    raylet = home.add_node("b", "--stop-grace", "1s", **own)
    home.restart_gcs()
    assert home.muster("run", "--cpus", "0", "--", "echo", "hi") == "hi\n" and home.run(run)["state"] == "running"

    home.muster("token", "revoke", "rack-1")
    assert home.node("b")["death"]["message"] == "its token was revoked"
    assert raylet.wait() == 0 and not is_running(pid)


def test_a_node_cannot_speak_for_another(site, api):
    token = make(site, "rack-1", "node")
    site.add_node("b", **holding(token))
    stub, pb = api.node_pb2_grpc.MembershipStub(connect(site.address, token)), api.node_pb2
    other, secret = bytes.fromhex(site.node("b")["id"]), b"its own secret"
    own = hashlib.sha256(secret).digest()[:28]
    joining = {"address": "127.0.0.1:1", "report": {"version": 1, "protocol": 1}, "secrets": [secret]}
    for call, request in [
        (stub.Enroll, pb.NodeIdentity(node_id=other, secret=secret)),
        (stub.IssueCertificate, pb.IssueCertificateRequest(node=pb.NodeIdentity(node_id=other, secret=secret))),
        (stub.CheckIn, pb.NodeIdentity(node_id=other, secret=secret)),
        (stub.Leave, pb.PushResourceReportRequest(node_id=other, secret=secret)),
        (stub.PushResourceReport, pb.PushResourceReportRequest(node_id=other, secret=secret)),
        (stub.Register, pb.RegisterRequest(node_id=other, name="c", **joining)),
        (stub.Register, pb.RegisterRequest(node_id=own, name="c", predecessors=[other], **joining)),
        (stub.Register, pb.RegisterRequest(node_id=own, name="a", **joining)),
    ]:
        assert refusal(call, request).code() == grpc.StatusCode.PERMISSION_DENIED, request
    assert [(node["name"], node["state"]) for node in site.json("nodes")] == [("a", "alive"), ("b", "alive")]


def test_a_node_whose_token_was_revoked_while_it_was_away_ends_its_work(home):
    home.start_gcs("--node-timeout", "2s")
    raylet = home.add_node("a", "--stop-grace", "1s", **holding(make(home, "rack-1", "node")))
    _, pid = home.start_sleeper()
    with raylet.paused():
        eventually(lambda: home.node("a")["state"] == "dead")
        home.muster("token", "revoke", "rack-1")
    assert raylet.wait() == 0 and not is_running(pid) and "has been revoked" in raylet.output


def test_a_gcs_on_the_wrong_store_dismisses_no_node_until_a_backup_lacks_its_token(home, api):
    home.start_gcs()
    home.muster("store", "export", "backup")
    raylet = home.add_node("a", "--stop-grace", "1s", **holding(make(home, "rack-1", "node")))
    _, pid = home.start_sleeper()
    question = {"cluster_id": home.json("status")["cluster_id"], "node_id": bytes.fromhex(home.node("a")["id"])}
    ask = api.node_pb2_grpc.MembershipStub(connect(home.address)).CheckRefusal
    assert ask(api.node_pb2.CheckRefusalRequest(**question)).proof_of_dismissal == b""
    assert refusal(ask, api.node_pb2.CheckRefusalRequest(cluster_id="x" * 999)).code() == grpc.StatusCode.OUT_OF_RANGE

    home.gcs.kill()
    home.start_gcs("--data-dir", "wrong")
    eventually(lambda: "CheckRefusal" in http_get(f"http://{home.address}/metrics", home.token)[1])
    home.gcs.kill()
    assert raylet.process.poll() is None and is_running(pid)
    home.muster("store", "import", "backup", "--data-dir", "restored")
    home.start_gcs("--data-dir", "restored")
    assert raylet.wait() == 0 and not is_running(pid)


def test_the_waiting_runs_of_a_user_who_has_no_token_left_are_held(home):
    home.start_gcs()
    first, _ = make(home, "ann"), make(home, "ann")
    run = home.muster("run", "-d", "--", "touch", "ran", **holding(first)).strip()
    home.muster("token", "revoke", home.json("token", "list")[0]["id"])
    assert not home.run(run)["held"]
    make(home, "ann", "viewer")
    home.muster("token", "revoke", home.json("token", "list")[0]["id"])
    home.add_node("a", "--run-as", "root")
    home.muster("run", "--", "true")
    assert home.run(run)["held"] and not (home.directory / "ran").exists()
    home.muster("release", run)
    home.muster("wait", run)


def test_a_link_ends_with_its_time_or_with_its_makers_token(site):
    def key(*flags, **options):
        return site.muster("ui", *flags, **options).strip().split("#key=")[1]

    def opens(key):
        return http_get(f"http://{site.address}/api/nodes", key)[0] == 200

    brief, lasting, hers = key("--valid-for", "1s"), key(), key(**holding(make(site, "ann")))
    site.restart_gcs()
    eventually(lambda: not opens(brief))
    assert opens(lasting) and opens(hers)
    assert not opens("cluster." + hers.split(".", 1)[1])
    assert not any(is_let_in(site.address, it, "Tokens.CreatePageKey") for it in (lasting, hers))
    site.muster("token", "revoke", "ann")
    assert not opens(hers)
    one_line(site.try_muster("ui", "--valid-for", "31d"), "30 days")


def test_a_colleague_sets_the_address_once(shared):
    home = shared.directory / "ann"
    (home / ".muster").mkdir(parents=True)
    (home / ".muster/token").write_text(make(shared, "ann") + "\r\n")
    (home / ".muster/config.toml").write_text(f'gcs = "{shared.address}"\r\n')
    env = {"HOME": str(home), "MUSTER_GCS": ""}
    assert shared.muster("run", "--", "echo", "hi", env=env) == "hi\n"
    key = shared.muster("ui", env=env).strip().split("#key=")[1]
    assert [http_get(f"http://{shared.address}/{path}", key)[0] for path in ("api/overview", "metrics")] == [200, 401]
