"""Three GCSs on one replicated store: losing them, changing them, and setting them up wrongly."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from clients import connect, refusal
from harness import BIN, eventually, http_get, one_line
from members import Group, Member


@pytest.fixture
def group(home):
    return Group(home).start("--node-timeout", "3s")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_work_output_and_a_watch_go_on_with_no_gap_or_repeat_under_a_new_leader(home, group, fault):
    home.add_node("a")
    old, (follower, _) = group.leader, group.followers
    watchers = [home.spawn("muster", "watch", "--json", *flags) for flags in ([], ["--gcs", follower.address])]
    eventually(lambda: home.muster("kv", "put", "first", "") == "" and all(it.output for it in watchers))
    script = "seq 1000; until [ -e go ]; do sleep 0.02; done; seq 1001 2000; exit 7"
    attached = home.spawn("muster", "run", "--quiet", "--name", "long", "--", "sh", "-c", script).says("1000\n")
    following = home.spawn("muster", "logs", "--follow", "long").says("1000\n")

    # The watchers hear of none of these from the leader that stored them.
    with watchers[0].paused(), watchers[1].paused():
        for number in range(20):
            home.muster("kv", "put", f"key-{number}", "acknowledged")
        old.daemon.signal(fault)
        home.muster("kv", "put", "after", "")
    (home.directory / "go").touch()

    assert (attached.wait(), following.wait()) == (7, 0)
    for reader in (attached, following):
        assert [line for line in reader.output.splitlines() if line.isdigit()] == [str(n) for n in range(1, 2001)]
    for watcher in watchers:
        events = [json.loads(line) for line in watcher.says('"failed"').output.splitlines()]
        assert [it["revision"] - events[0]["revision"] for it in events] == list(range(len(events)))
        keys = [it["key"]["key"] for it in events if "key" in it and it["key"]["key"] != "first"]
        assert keys == [f"key-{number}" for number in range(20)] + ["after"]
    assert group.leader is not old and [node["state"] for node in home.json("nodes")] == ["alive"]

    old.daemon.signal(signal.SIGCONT) if fault == signal.SIGSTOP else old.restart()
    group.settled()
    assert home.muster("kv", "get", "key-19", "--gcs", old.address) == "acknowledged"


def test_any_member_serves_any_client_and_says_who_is_ready(home, group, api):
    leader, (follower, other) = group.leader, group.followers
    home.add_node("a", "--gcs", follower.address)
    kv = api.kv_pb2_grpc.KvStub(connect(follower.address, home.token))
    kv.Put(api.kv_pb2.PutRequest(key=b"large", value=bytes(range(256)) * 60_000))
    assert kv.Get(api.kv_pb2.GetRequest(key=b"large")).value == bytes(range(256)) * 60_000
    assert refusal(kv.Get, api.kv_pb2.GetRequest(key=b"none")).code() == grpc.StatusCode.NOT_FOUND
    stranger = api.kv_pb2_grpc.KvStub(connect(follower.address, "wrong"))
    assert refusal(stranger.Get, api.kv_pb2.GetRequest(key=b"large")).code() == grpc.StatusCode.UNAUTHENTICATED
    assert home.muster("run", "--gcs", other.address, "--", "echo", "hello") == "hello\n"
    assert (
        json.loads(http_get(f"http://{follower.address}/api/overview", home.token)[1])["status"]["nodes"]["alive"] == 1
    )

    def ready(member):
        return [http_get(f"http://{member.address}/readyz{only}")[0] for only in ("", "/leader")]

    assert (ready(leader), ready(follower)) == ([200, 200], [200, 503])
    assert [home.metric("muster_is_leader", it.address) for it in (leader, follower)] == [1, 0]
    assert home.metric("muster_members_in_touch", leader.address) == 3

    with follower.daemon.paused(), other.daemon.paused():
        eventually(lambda: ready(leader) == [503, 503])
        one_line(home.try_muster("kv", "get", "large", "--gcs", leader.address), "serves nothing")
        assert home.metric("muster_has_leader", leader.address) == 0
        assert sorted(group.roles().values()) == ["follower", "unreachable", "unreachable"]
    assert home.muster("run", "--", "echo", "back") == "back\n"


def test_a_rolling_restart_and_a_handover_fail_no_call(home, group):
    home.add_node("a")
    is_done = False

    def keep_calling(*command):
        results = []
        while not is_done:
            results.append(home.try_muster(*command))
        return results

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling, *it) for it in (["kv", "put", "k", "v"], ["run", "--", "echo", "ran"])]
        try:
            for member in [group.leader, *group.members]:
                member.daemon.process.terminate()
                assert member.daemon.wait() == 0
                member.restart()
                group.settled()
            chosen = group.followers[0]
            home.muster("members", "handover", chosen.address)
            assert group.settled().leader is chosen
        finally:
            is_done = True
    puts, runs = (caller.result() for caller in callers)
    assert [it.stderr for it in puts + runs if it.returncode != 0] == []
    assert {it.stdout for it in runs} == {b"ran\n"} and home.json("status")["runs"]["succeeded"] == len(runs)


def test_a_leader_that_steps_down_starts_the_same_program_again_under_the_same_name(home):
    group, installed = Group(home), shutil.copy(BIN / "gcs", home.directory / "gcs_installed")
    for member in group.members:
        member.start(group.members, program=installed)
    installed.unlink()
    for _ in range(2):
        old = group.settled().leader
        home.muster("members", "handover")
        old.daemon.says("starts again")
        assert group.settled().leader is not old and psutil.Process(old.daemon.process.pid).name() == "gcs_installed"
        installed.write_text("#!/bin/sh\nexit 9\n")
        installed.chmod(0o755)


def test_a_lone_gcs_grows_into_three_and_an_empty_disk_catches_up(home):
    group = Group(home)
    first = group.members[1]
    lone = home.start_gcs("--listen", first.address, "--data-dir", first.directory)
    home.add_node("a")
    finished = home.detach("echo old")
    home.reaches(finished, "succeeded")
    running, pid = home.start_sleeper("--env", "KEY=a secret of the run's")
    home.muster("kv", "put", "large", stdin=bytes(5 << 20))
    before = home.json("status")
    lone.process.terminate()
    lone.wait()

    group.start()
    for member in group.members:
        member.daemon.kill()
        shutil.rmtree(member.directory)
        member.restart().says("caught up from a snapshot")
        group.settled()
    assert [home.json("status")[field] for field in ("cluster_id", "pin")] == [before["cluster_id"], before["pin"]]
    assert (home.muster("logs", finished), home.muster("logs", running)) == ("old\n", f"{pid}\n")
    assert home.run(running)["state"] == "running" and len(home.muster("kv", "get", "large")) == 5 << 20
    home.detach("true", "--env", "KEY=a secret of the run's")
    files = [file for member in group.members for file in member.directory.rglob("*") if file.is_file()]
    assert [file for file in files if b"a secret" in file.read_bytes()] == []


def test_members_are_added_and_removed_the_leader_too(home, group):
    home.muster("kv", "put", "key", "value")
    old, new = group.leader, Member(home)
    one_line(home.try_muster("members", "add", new.address), "start it first")
    new.start([*group.members, new]).says("muster members add")
    home.muster("members", "add", new.address)
    home.muster("members", "remove", old.address)
    old.daemon.says("not a member")
    group.members = [new, *(member for member in group.members if member is not old)]
    home.env["MUSTER_GCS"] = ",".join(member.address for member in group.members)
    one_line(home.try_muster("members", "remove", old.address), "not a member")

    lost, left = group.settled().followers
    lost.daemon.kill()
    eventually(lambda: home.metric("muster_members_in_touch", group.leader.address) == 2)
    one_line(home.try_muster("members", "remove", left.address), "no majority")
    one_line(home.try_muster("members", "handover", lost.address), "out of touch")
    assert home.muster("kv", "get", "key") == "value"


def test_a_member_that_is_away_makes_no_log_grow_and_catches_up(home, group):
    leader, (away, _) = group.leader, group.followers
    away.daemon.kill()
    for number in range(10):
        home.muster("kv", "put", "key", stdin=bytes([number]) * (12 << 20))
    eventually(lambda: home.metric("muster_raft_log_bytes", leader.address) <= 64 << 20)
    away.restart().says("caught up from a snapshot")
    eventually(lambda: home.muster("members", "handover", away.address) == "")
    assert home.muster("kv", "get", "key") == "\x09" * (12 << 20)


def test_one_survivor_is_recovered_only_on_purpose_and_the_lost_cannot_come_back(home, group):
    home.muster("kv", "put", "key", "value")
    waiting = home.detach("true")
    watch = home.spawn("muster", "watch", "--json")
    eventually(lambda: home.muster("kv", "put", "watched", "") == "" and watch.output)
    watch.kill()
    seen = json.loads(watch.output.splitlines()[0])["revision"]
    survivor, (lost, stale) = group.leader, group.followers
    for member in group.members:
        member.daemon.kill()
    shutil.rmtree(lost.directory)
    survivor.restart()
    lost.restart().says("1 of 3 members are here with their data")
    one_line(home.try_muster("status"), "no GCS leads")
    one_line(home.try_muster("members", "recover", "--data-dir", survivor.directory), "in use")
    survivor.daemon.kill()
    one_line(home.execute("gcs", "--listen", survivor.address, "--data-dir", survivor.directory), "members recover")

    home.muster("members", "recover", "--data-dir", survivor.directory)
    kept = shutil.move(stale.directory, home.directory / "kept")
    lost.daemon.kill()
    group.start()
    assert home.muster("kv", "get", "key") == "value" and "muster release" in home.run(waiting)["message"]
    # The survivor might have lacked events that the watcher has seen.
    one_line(home.try_muster("watch", "--after", seen), "too old")

    stale.daemon.kill()
    shutil.rmtree(stale.directory)
    shutil.move(kept, stale.directory)
    assert stale.restart().says("of another cluster").wait() == 1
    assert home.muster("kv", "get", "key") == "value"


def test_a_copied_data_directory_is_refused(home, group):
    original, other = group.followers
    for member in (original, other):
        member.daemon.kill()
    shutil.rmtree(other.directory)
    shutil.copytree(original.directory, other.directory)
    other.restart().says(f"belongs to the member at {original.address}")
    assert "empty" not in other.daemon.output, "it may be the original, whose name has yet to follow it"
    original.restart()
    assert other.daemon.says("A copy cannot be a member").wait() == 1


def test_a_damaged_member_is_told_to_catch_up_and_not_to_restore_a_backup(home, group):
    member = group.followers[0]
    member.daemon.kill()
    (member.directory / "store.redb").write_bytes(b"")
    daemon = member.restart().says("catches up from them")
    assert daemon.wait() == 1 and "backup" not in daemon.output


def test_members_that_disagree_make_no_cluster(home):
    group = Group(home)
    a, b, odd = group.members
    a.start(group.members), b.start(group.members)
    assert odd.start([a, b, odd, Member(home)]).says("give each the same list")
    a.daemon.says("--members is")
    odd.daemon.kill()
    assert odd.start(group.members, env={"MUSTER_TOKEN": "another"}).says("hold another token").wait() == 1
    assert not any("founded" in member.daemon.output for member in group.members)

    for member in (b, odd):
        member.daemon.kill()
        home.start_gcs("--data-dir", member.directory).kill()
    started = [member.start(group.members) for member in (b, odd)]
    refused = eventually(lambda: next((it for it in started if it.process.poll() == 1), None))
    assert "both hold a cluster's data" in refused.output and "founded" not in a.daemon.output


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--members", "{own},127.0.0.1:9"], "3 or more"),
        (["--members", "{own},{own},127.0.0.1:9"], "listed twice"),
        (["--members", "127.0.0.1:7,127.0.0.1:8,127.0.0.1:9"], "--listen"),
        (["--members", "{own},127.0.0.1:8,127.0.0.1:9", "--store", "redis://127.0.0.1:9"], "second GCS"),
    ],
)
def test_a_list_that_cannot_work_is_refused(home, flags, cause):
    result = home.execute("gcs", "--listen", home.address, *(flag.format(own=home.address) for flag in flags))
    assert result.returncode != 0 and cause in result.stderr.decode().splitlines()[-1]


def test_members_on_other_machines_need_only_the_token_and_a_forwarder_follows_the_leader(home, switch, api):
    home.env["MUSTER_TOKEN"] = "the cluster's"
    group = Group(home, [switch.add() for _ in range(3)])
    daemons = [member.start(group.members) for member in group.members]
    printed = eventually(lambda: [it.output for it in daemons if "raylet --gcs" in it.output])[0]
    _, listed, _, home.env["MUSTER_PIN"] = printed.split("run: raylet ")[1].split()[:4]
    assert listed == home.env["MUSTER_GCS"]
    home.add_node("a")
    home.spawn("muster", "forward", "--listen", home.address, env={"MUSTER_PIN": ""}).says("found the leader")
    assert home.muster("run", "--gcs", group.settled().followers[0].address, "--", "echo", "hi") == "hi\n"
    attached = home.spawn(
        "muster", "run", "--gcs", home.address, "--", "sh", "-c", "echo on; until [ -e go ]; do sleep 0.02; done"
    )
    attached.says("on")

    old = group.leader
    old.machine.unplug()
    (home.directory / "go").touch()
    assert attached.wait() == 0 and home.json("status", "--gcs", home.address)["leader"] != old.address
    old.machine.plug_in()
    old.daemon.says("standing by, and passing calls on")
    group.settled()


def test_a_raylet_refuses_a_gcs_that_another_has_replaced(site, api):
    node = site.node("a")
    raylet = api.node_pb2_grpc.RayletStub(connect(node["address"], site.token))
    identity = {"node_id": bytes.fromhex(node["id"])}
    for call, request in [
        (raylet.RequestResourceReport, api.node_pb2.ResourceReportRequest(epoch=1, **identity)),
        (raylet.SetLeases, api.node_pb2.SetLeasesRequest(sequence={"epoch": 1, "number": 1}, **identity)),
    ]:
        assert eventually(lambda c=call, r=request: refusal(c, r)).code() == grpc.StatusCode.ABORTED
