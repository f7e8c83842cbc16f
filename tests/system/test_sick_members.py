"""Members whose disk, link, clock or name is sick, and not dead."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest
from disks import SickDisk
from harness import eventually, http_get, one_line
from members import Group

INTRODUCTIONS = 'muster_request_duration_seconds_count{method="muster.store.Peer/Introduce"}'


@pytest.fixture
def group(home):
    """Each member has a `disk`."""
    group = Group(home)
    for number, member in enumerate(group.members):
        member.disk = SickDisk(home, f"disk-{number}")
        member.start(group.members, env=member.disk.env)
    return group.settled()


def note_on(home, member):
    return next(it["error"] for it in home.json("members") if it["address"] == member.address)


def can_write(home):
    return home.try_muster("kv", "put", "key", "value").returncode == 0


def test_a_leader_whose_disk_hangs_gives_way(home, group):
    old = group.leader
    old.disk.hang()
    home.spawn("muster", "kv", "put", "during", "")
    old.daemon.says("gives way to another member: its disk has not answered")
    eventually(lambda: can_write(home))
    assert group.leader is not old
    old.disk.mend()
    group.settled()


def test_a_follower_whose_disk_hangs_is_named_and_is_not_handed_the_lead(home, group):
    sick = group.followers[0]
    sick.disk.hang()
    assert can_write(home)
    eventually(lambda: "disk has not answered" in note_on(home, sick))
    assert home.metric("muster_member_sick", sick.address) == 1
    eventually(lambda: "cannot lead" in home.try_muster("members", "handover", sick.address).stderr.decode())
    one_line(home.try_muster("members", "remove", group.followers[1].address), "no majority", sick.address)
    assert f"member {sick.address} is sick: its disk has not answered" in home.muster("status")
    assert home.try_muster("members", "handover", sick.address).returncode != 0
    sick.disk.mend()
    eventually(lambda: note_on(home, sick) == "")
    sick.daemon.kill()
    assert f"member {sick.address} is unreachable" in home.muster("status")


def test_a_follower_whose_disk_hangs_does_not_make_the_leaders_log_grow(home, group):
    leader, sick = group.leader, group.followers[0]
    sick.disk.hang()
    # With a large write under way, a hung disk looks like a thin link, whose calls are given ever longer.
    home.muster("kv", "put", "large", stdin=bytes(8 << 20))
    eventually(lambda: "disk has not answered" in note_on(home, sick))
    for _ in range(2):
        for _ in range(9):
            home.muster("kv", "put", "large", stdin=bytes(8 << 20))
        eventually(lambda: home.metric("muster_raft_log_bytes", leader.address) <= 64 << 20)
    sick.disk.mend()
    sick.daemon.says("caught up from a snapshot")


@pytest.mark.parametrize("delays", [(600, 600), (0, 900)])
def test_members_with_slow_disks_elect_a_leader(home, group, delays):
    lost, survivors = group.leader, group.followers
    for member, ms in zip(survivors, delays, strict=True):
        member.disk.delay(ms)
    lost.daemon.kill()
    eventually(lambda: can_write(home))
    assert not any("members recover" in member.daemon.output for member in survivors)


def test_a_member_whose_syncs_fail_is_named_and_goes_on_afterwards(home, group):
    sick = group.followers[0]
    sick.disk.fail()
    assert can_write(home)
    eventually(lambda: "its disk is failing" in note_on(home, sick))
    sick.disk.mend()
    eventually(lambda: home.muster("members", "handover", sick.address) == "")
    assert home.muster("kv", "get", "key") == "value"


def test_members_whose_disks_fill_together_read_delete_and_resume(home, request):
    group = Group(home)
    for member in group.members:
        member.directory.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=160m", "tmpfs", member.directory], check=True)
        request.addfinalizer(lambda it=member: subprocess.run(["umount", "--lazy", it.directory], check=True))
    group.start()
    # Until the logs have given back all that they can, a write that waits still gets through.
    puts = (home.try_muster("kv", "put", f"large/{number}", stdin=bytes([1]) * 1_000_000) for number in range(200))
    one_line(next(put for put in puts if put.returncode != 0), "it is full")
    assert len(home.muster("kv", "get", "large/0")) == 1_000_000
    home.muster("kv", "del", "--prefix", "large/")
    eventually(lambda: can_write(home))
    assert [member.daemon.process.poll() for member in group.members] == [None] * 3


def test_a_leader_whose_disk_has_no_room_or_fails_waits_for_it_and_does_not_exit(home, disk):
    group = Group(home)
    sick, *others = group.members
    sick.directory, syncs = disk / "data", SickDisk(home)
    sick.start(group.members, env=syncs.env)
    for member in others:
        member.start(group.members)
    group.settled()
    eventually(lambda: home.muster("members", "handover", sick.address) == "")
    # The history, which a start must move from the store's log to its database.
    home.muster("cancel", home.detach("true"))
    eventually(lambda: b"MUSTER_HISTORY_RUN" in (sick.directory / "store.log").read_bytes())
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=4k"], capture_output=True)
    assert "damaged" not in sick.daemon.says("waits for its disk").says("No space left").output
    syncs.fail()
    (disk / "filler").unlink()
    sick.daemon.says("Input/output error")
    syncs.mend()
    group.settled()


def test_a_member_without_room_for_a_snapshot_says_so_and_takes_a_later_one(home, group, disk):
    small = group.followers[0]
    small.daemon.kill()
    for number in range(12):
        home.muster("kv", "put", f"large/{number}", stdin=bytes(1 << 20))
    small.directory = disk / "data"
    small.restart().says("cannot catch up")
    home.muster("kv", "del", "--prefix", "large/")
    small.daemon.says("caught up from a snapshot")


def test_a_member_whose_clock_is_fast_ends_no_deadline(home):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    clock = {"FAKETIME": "+8h", "FAKETIME_DONT_FAKE_MONOTONIC": "1", "FAKETIME_FORCE_MONOTONIC_FIX": "0"}
    group = Group(home)
    fast, *others = group.members
    fast.start(group.members, env={"LD_PRELOAD": str(library), **clock})
    for member in others:
        member.start(group.members)
    eventually(lambda: "clock differs" in note_on(home, fast) and group.leader is not fast)
    waiting = home.detach("true", "--deadline", "4h")
    eventually(lambda: one_line(home.try_muster("members", "handover", fast.address), "clock differs") is None)

    # Only the member with the fast clock has the last write, so only that one can win the election.
    leader, (behind,) = group.settled().leader, [it for it in group.followers if it is not fast]
    behind.daemon.kill()
    assert can_write(home)
    leader.daemon.kill()
    behind.restart()
    eventually(lambda: can_write(home))
    assert group.leader is behind and home.run(waiting)["state"] == "pending"


def test_a_member_that_is_put_back_from_an_old_copy_cannot_undo_a_write(home, group):
    leader, (restored, lagging) = group.leader, group.followers
    restored.daemon.kill()
    copy = shutil.copytree(restored.directory, home.directory / "copy")
    restored.restart()
    group.settled()
    home.muster("kv", "put", "key", "acknowledged")
    # What each has acknowledged goes round once a second.
    eventually(lambda: home.metric(f'muster_member_lag_entries{{member="{restored.address}"}}', leader.address) == 0)
    asked = home.metric(INTRODUCTIONS, lagging.address)
    eventually(lambda: home.metric(INTRODUCTIONS, lagging.address) >= asked + 9)
    leader.daemon.kill()
    restored.daemon.kill()
    shutil.rmtree(restored.directory)
    shutil.copytree(copy, restored.directory)
    restored.restart().says("is an old copy").says("1 of 3 members are here with their data")
    leader.restart()
    group.settled()
    assert home.muster("kv", "get", "key", "--gcs", restored.address) == "acknowledged"


def test_a_former_leader_that_returns_causes_no_election(home, group):
    for _ in range(4):
        old = group.leader
        old.daemon.kill()
        eventually(lambda old=old: group.leader is not old)
        new = group.leader
        term = home.metric("muster_raft_term", new.address)
        old.restart().says("standing by")
        assert [home.metric("muster_raft_term", it.address) for it in (old, new)] == [term, term]
        group.settled()


def test_a_leader_that_is_stepping_down_still_stops_on_sigterm(home, group):
    old = group.leader
    # An open stream keeps it from ending at once.
    watch = home.spawn("muster", "watch")
    eventually(lambda: can_write(home) and watch.output)
    home.spawn("muster", "members", "handover")
    old.daemon.says("handing over").process.terminate()
    assert old.daemon.wait() in (0, -15)


def test_members_whose_names_lag_behind_them_wait(home):
    hosts = home.directory / "hosts"

    def name(*numbers):
        hosts.write_text("".join(f"127.0.0.{number} m{index}\n" for index, number in enumerate(numbers)))

    own_hosts = ["unshare", "--mount", "sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "-"]
    listed = ",".join(f"m{index}:{home.port}" for index in range(3))

    def start(*numbers):
        flags = [("--listen", f"127.0.0.{n}:{home.port}", "--data-dir", f"m{index}") for index, n in enumerate(numbers)]
        return [home.spawn("gcs", *own, "--members", listed, prefix=own_hosts) for own in flags]

    home.env["MUSTER_GCS"] = f"127.0.0.13:{home.port}"
    name(11, 12, 13)
    members = start(11, 12, 13)
    eventually(lambda: home.try_muster("members").stdout.count(b"follower") == 2 and can_write(home))
    for member in members:
        member.kill()
    members = start(12, 11, 13)
    assert all("empty" not in member.says("leads to another GCS").output for member in members[:2])
    name(12, 11, 13)
    eventually(lambda: home.try_muster("members").stdout.count(b"follower") == 2)
    assert home.muster("kv", "get", "key") == "value"


def test_a_large_write_on_a_thin_link_does_not_stop_later_ones(home, switch):
    home.env |= {"MUSTER_TOKEN": "the cluster's", "MUSTER_PLAINTEXT": "1"}
    group = Group(home, [switch.add() for _ in range(3)]).start()
    for member in group.followers:
        member.machine.throttle(mbit=3)
    home.try_muster("kv", "put", "large", stdin=bytes(3 << 20))
    eventually(lambda: can_write(home))
    assert len(home.muster("kv", "get", "large")) == 3 << 20


def test_a_leader_that_is_cut_off_from_the_nodes_gives_way_only_to_a_member_that_is_not(home, switch):
    home.env["MUSTER_PLAINTEXT"] = "1"
    group, machine = Group(home, [switch.add() for _ in range(3)]).start("--node-timeout", "3s"), switch.add()
    home.add_node("a", prefix=machine.prefix)
    old = group.leader
    machine.unplug()
    compared = 'muster_request_duration_seconds_count{method="muster.store.Peer/Reach"}'
    asked = group.followers[0].address
    eventually(lambda: compared in http_get(f"http://{asked}/metrics", home.token)[1])
    eventually(lambda: home.metric(compared, asked) >= 3)
    machine.cut_off_from([old.machine])
    assert group.leader is old
    machine.plug_in()
    old.daemon.says("reaches nodes that it cannot")
    assert eventually(lambda: home.muster("run", "--", "echo", "ran")) == "ran\n" and group.leader is not old


def test_members_that_are_far_apart_ask_for_a_longer_lease_and_serve_with_it(home, switch):
    home.env["MUSTER_PLAINTEXT"] = "1"
    group = Group(home, [switch.add() for _ in range(3)])
    with contextlib.ExitStack() as distances:
        for member in group.members:
            distances.enter_context(member.machine.far_away(ms=125))
            member.start(group.members)
        eventually(lambda: any("give every member a --leader-lease" in it.daemon.output for it in group.members))
        for member in group.members:
            member.daemon.kill()
        group.start("--leader-lease", "2s")
        eventually(lambda: can_write(home))
        group.leader.daemon.kill()
        eventually(lambda: can_write(home))


def test_a_leader_counts_on_no_longer_a_lease_than_its_followers_give(home):
    group = Group(home).start("--leader-lease", "3s")
    leader = group.leader
    for member in group.followers:
        member.daemon.kill()
        member.start(group.members).says("waiting out this member's former leader lease of 3").says("standing by")
    assert group.leader is leader
    home.muster("kv", "put", "key", "old")
    followers = group.followers
    others = ",".join(member.address for member in followers)
    with leader.daemon.paused():
        eventually(lambda: home.try_muster("kv", "put", "key", "new", "--gcs", others).returncode == 0)
        # Or they would tell it at once.
        for member in followers:
            member.daemon.kill()
    assert home.try_muster("kv", "get", "key", "--gcs", leader.address).stdout != b"old"
    one_line(home.execute("gcs", "--leader-lease", "100ms"), "from 450")
