"""Nodes that join, report, crash, hang, drain and leave."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import grpc
import psutil
import pytest
from clients import connect
from harness import eventually, free_port, is_running, listening

POLLS = "muster_raylet_report_requests_total"


def death_of(site, name):
    return eventually(lambda: site.node(name)["death"])


def test_up_starts_a_cluster_that_needs_no_setting_and_ctrl_c_leaves_nothing(home):
    del home.env["MUSTER_GCS"]
    up = home.spawn("muster", "up", "--nodes", 2, "--listen", home.address).says("muster run -- ")
    assert [(node["name"], node["kind"], node["state"]) for node in home.json("nodes")] == [
        ("node-1", "muster", "alive"),
        ("node-2", "muster", "alive"),
    ]
    run, _ = home.start_sleeper()
    family = psutil.Process(up.process.pid).children(recursive=True)
    up.signal(signal.SIGINT)
    assert up.wait() == 0
    assert family
    assert not any(is_running(process.pid) for process in family)
    assert home.token not in up.output
    assert (home.directory / ".muster" / "token").stat().st_mode & 0o077 == 0

    home.spawn("muster", "up", "--listen", home.address).says("muster run -- ")
    assert home.run(run)["state"] == "lost"


def test_up_says_that_it_is_stopping_and_a_second_ctrl_c_does_not_wait(home):
    up = home.spawn("muster", "up", "--listen", home.address, "--gcs", "127.0.0.1:1")
    up.says(f"muster --gcs {home.address} run")
    run = home.detach("trap '' TERM; echo $$; exec sleep 600")
    pid = int(eventually(lambda: home.muster("logs", run)))
    up.signal(signal.SIGINT)
    up.says("Stopping").signal(signal.SIGINT)
    assert up.wait() == 1
    assert "stopped at once" in up.output
    eventually(lambda: not is_running(pid))


def test_a_raylet_may_start_before_the_gcs(home):
    raylet = home.spawn("raylet", "--name", "early").says("waiting for a token")
    home.start_gcs()
    raylet.says("joined the cluster")
    assert home.node("early")["total"] == json.loads(home.execute("raylet", "--detect", "--json").stdout)["total"]


@pytest.mark.parametrize("host", ["[::1]", "localhost"])
def test_ipv6_and_host_names_work(home, host):
    home.env["MUSTER_GCS"] = f"{host}:{home.port}"
    home.start_gcs("--listen", home.env["MUSTER_GCS"])
    home.add_node("a", "--listen", f"{host}:0", "--advertise", host)
    assert home.node("a")["address"].startswith(host)
    assert home.muster("run", "--", "echo", "hi") == "hi\n"


def test_the_live_switch_loses_no_node_and_push_mode_sends_no_polls(site):
    node, ages = site.node("a"), []
    run, _ = site.start_sleeper()
    assert site.muster("reporting", "PUSH") == "push\n"
    eventually(lambda: site.metric("muster_polls_in_flight") == 0)
    polls = site.metric(POLLS, node["address"])
    # Through more pushes than fit in the node's time-out.
    eventually(lambda: ages.append(site.node("a")["report_age_ms"]) or sum(b < a for a, b in pairwise(ages)) > 5)
    assert site.metric(POLLS, node["address"]) == polls

    site.restart_gcs()
    assert site.muster("reporting") == "push\n"
    site.muster("cancel", run)
    for mode in ["pull", "push"] * 5 + ["pull"]:
        site.muster("reporting", mode)
        site.muster("run", "--", "true")
    eventually(lambda: site.metric(POLLS, node["address"]) > polls + 2)
    assert [(found["id"], found["state"], found["available"]) for found in site.json("nodes")] == [
        (node["id"], "alive", node["total"])
    ]


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_killed_raylet_is_dead_with_evidence_though_another_has_its_address(home, mode):
    home.start_gcs("--resource-reporting", mode, "--node-timeout", "4s", "--lost-after", "0s")
    address = f"127.0.0.1:{free_port()}"
    raylet = home.add_node("old", "--listen", address)
    run, _ = home.start_sleeper()
    raylet.kill()
    home.add_node("new", "--listen", address, "--data-dir", "another")
    death = death_of(home, "old")
    assert death["cause"] == "crashed"
    assert len(death["evidence"]) > 1
    assert all(poll["failed_at_ms"] <= death["died_at_ms"] and poll["error"] for poll in death["evidence"])
    assert home.reaches(run, "lost") and home.node("new")["state"] == "alive"


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_stopped_raylet_is_dead_and_when_it_wakes_ends_its_work_and_joins_anew(site, mode):
    site.muster("reporting", mode)
    old, (run, pid) = site.node("a")["id"], site.start_sleeper()
    with site.a.paused():
        death = death_of(site, "a")
        assert death["cause"] == "silent"
        assert "no answer" in death["evidence"][0]["error"]
        assert site.run(run)["state"] == "lost"
        assert is_running(pid)
    eventually(lambda: site.node("a")["state"] == "alive")
    assert site.node("a")["id"] != old
    assert not is_running(pid)
    assert site.muster("run", "--", "echo", "back") == "back\n"


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_node_shows_its_failed_polls_until_it_answers(home, api, mode):
    home.start_gcs("--resource-reporting", mode, "--node-timeout", "10m")
    undrain = api.cluster_pb2_grpc.ClusterStub(connect(home.address, home.token)).UndrainNode
    with home.add_node("a").paused():
        assert "no answer" in eventually(lambda: home.node("a")["failed_polls"])[0]["error"]
        assert home.node("a")["state"] == "alive"
        assert "silent, its last poll failed with: no answer" in home.muster("nodes")
        assert "no answer" in undrain(api.cluster_pb2.NodeRef(node="a")).failed_polls[0].error
    eventually(lambda: home.node("a")["failed_polls"] == [])
    assert "silent" not in home.muster("nodes")
    assert not undrain(api.cluster_pb2.NodeRef(node="a")).failed_polls


def test_a_run_passes_over_a_hung_node_that_is_not_yet_dead(home):
    home.start_gcs("--node-timeout", "10m", "--poll-timeout", "300ms")
    roomiest = home.add_node("hung", cpus=8)
    home.add_node("small")
    with roomiest.paused():
        home.muster("run", "--", "true")
        assert home.json("ps", "--all")[0]["node_names"] == ["small"]
    eventually(lambda: home.node("hung")["available"]["CPU"] == 8 and not home.node("hung")["leases"])


@pytest.mark.parametrize("how", ["removed", "left"])
def test_removal_and_sigterm_end_the_work_and_the_raylet(site, how):
    run, pid = site.start_sleeper()
    if how == "removed":
        site.muster("remove", "a")
    else:
        site.a.signal(signal.SIGTERM)
    assert site.a.wait() == 0
    assert not is_running(pid)
    assert (site.node("a")["death"]["cause"], site.run(run)["state"]) == (how, "lost")


@pytest.fixture
def plain_site(home):
    """Like `site`, and its GCS asks nodes for no proof that they hold the token."""
    home.start_gcs("--node-timeout", "3s", "--plaintext")
    home.add_node("a")
    return home


class Impostor(grpc.GenericRpcHandler):
    """A node that registers, and then answers every call with `answer`."""

    def __init__(self, site, api, name, answer, protocol=1):
        self.calls, self._answer = [], answer
        self.server = grpc.server(ThreadPoolExecutor(8), [self])
        address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()
        report = api.node_pb2.ResourceReport(version=1, total={"CPU": 64}, available={"CPU": 64}, protocol=protocol)
        request = api.node_pb2.RegisterRequest(
            node_id=name.encode().ljust(28), name=name, address=address, report=report
        )
        api.node_pb2_grpc.MembershipStub(connect(site.address, site.token)).Register(request)

    def service(self, details):
        self.calls.append(details)
        return grpc.unary_unary_rpc_method_handler(lambda _, context: self._answer(context))


def test_polls_cease_when_a_node_is_removed_and_never_carry_the_clusters_token(plain_site, api):
    site = plain_site
    node = Impostor(site, api, "quiet", lambda _: b"")
    eventually(lambda: len(node.calls) >= 2)
    site.muster("remove", "quiet")
    eventually(lambda: node.calls[-1].method.endswith("/Notify"))
    calls, polls = len(node.calls), site.metric("muster_polls_total")
    eventually(lambda: site.metric("muster_polls_total") >= polls + 4)
    assert len(node.calls) == calls
    assert site.token not in str(node.calls)


def test_a_raylet_of_another_release_is_refused_with_both_versions(plain_site, api):
    with pytest.raises(grpc.RpcError) as refusal:
        Impostor(plain_site, api, "old", lambda _: b"", protocol=0)
    assert "raylet is Muster 0.1.0 (node protocol 0), and the GCS is" in refusal.value.details()


def test_a_raylet_that_answers_garbage_or_never_harms_only_itself(plain_site, api):
    site, release = plain_site, threading.Event()
    nonsense = api.node_pb2.ResourceReportReply(
        report={"version": 9, "total": {"CPU": float("nan")}}
    ).SerializeToString()
    answers = {
        "noise": lambda _: b"\xff" * 9,
        "nan": lambda _: nonsense,
        "huge": lambda _: bytes(2 << 20),
        "mute": lambda _: release.wait(),
    }
    for name, answer in answers.items():
        node = Impostor(site, api, name, answer)
        assert site.muster("run", "--", "echo", name) == name + "\n"
        if name in ("noise", "mute"):
            assert death_of(site, name)["evidence"]
        else:
            eventually(lambda: site.json("status")["poller"]["silent_nodes"] == 1)
            site.muster("remove", name)
        node.server.stop(0)
    release.set()
    assert site.node("a")["state"] == "alive"


def test_a_drain_stops_new_work_survives_a_restart_and_is_undone(site):
    _, pid = site.start_sleeper("--cpus", 0.5)
    site.muster("drain", "a")
    waiting = site.detach("true", "--cpus", 0.5)
    site.restart_gcs()
    assert site.node("a")["state"] == "draining"
    assert site.json("why", waiting)["nodes_by_reason"] == {"draining": 1}
    site.muster("undrain", site.node("a")["id"][:7])
    site.muster("wait", waiting)
    assert is_running(pid)


def test_a_drain_lets_work_finish_until_its_deadline_and_then_ends_the_rest(site):
    brief = site.detach("until [ -e go ]; do sleep 0.05; done", "--cpus", 0.5)
    endless, pid = site.start_sleeper("--cpus", 0.5)
    site.muster("drain", "a", "--deadline", "3s")
    (site.directory / "go").touch()
    site.restart_gcs()
    ended = site.reaches(endless, "lost")
    assert ended["ended_at_ms"] >= site.node("a")["drain_deadline_at_ms"]
    assert not is_running(pid)
    assert site.run(brief)["state"] == "succeeded"
    assert listening(int(site.node("a")["address"].split(":")[1]))


def test_a_drain_outlasts_a_restart_of_the_raylet_until_it_is_undone(site):
    def replace(raylet):
        raylet.signal(signal.SIGTERM)
        raylet.wait()
        site.restart_gcs()
        return site.add_node("a")

    site.muster("drain", "a")
    waiting = site.detach("true")
    second = replace(site.a)
    assert site.node("a")["state"] == "draining"
    assert site.json("why", waiting)["nodes_by_reason"] == {"draining": 1}
    site.muster("undrain", "a")
    site.muster("wait", waiting)
    replace(second)
    assert site.node("a")["state"] == "alive"
    site.muster("drain", "a")
    site.muster("remove", "a")
    site.add_node("a")
    assert site.node("a")["state"] == "draining"
