"""Stores that earlier releases wrote: opening them, and moving them to the newest format."""

import json
import re
import shutil
import subprocess

import pytest
from harness import ROOT, Redis, eventually, one_line
from members import Group

NEWEST = 3
STORES = ROOT / "tests" / "stores"


def backup_of(daemon):
    """Waits until the GCS has moved its store, and returns the path that it names."""
    return re.search(r"backup=(\S+)", daemon.says(f"to format {NEWEST};").output)[1]


def format_of(home):
    return home.json("status")["store"]["format"]


def lines_of_sweep(home):
    return [task["line"] for task in home.json("show", "sweep", "--tasks")]


def unpack_members(home):
    """Returns the group, which has not started, and its tokens by user."""
    fixture = home.unpack_store("format-2-members", "directory")
    return Group(home, ports=[10001, 10002, 10003]), json.loads((fixture / "tokens.json").read_text())


def check_members_data(home, tokens):
    keys = [["model"], ["model", "--namespace", "team"], ["ann/note"], ["last"]]
    assert [home.muster("kv", "get", *key) for key in keys] == ["v1", "v2", "hers", "acknowledged"]
    runs = [(run["spec"]["name"], run["owner"], run["state"]) for run in home.json("ps", "--all")]
    assert runs == [("sweep", "ann", "succeeded"), ("failed", "admin", "failed"), ("waiting", "ann", "pending")]
    assert lines_of_sweep(home) == ["one", "two", "three"]
    roles = [(token["user"], token["role"]) for token in home.json("token", "list")]
    assert roles == [("ann", "user"), ("vic", "viewer"), ("rack", "node")]
    home.muster("kv", "put", "ann/new", "", env={"MUSTER_TOKEN": tokens["ann"]})
    one_line(home.try_muster("kv", "put", "vic/new", "", env={"MUSTER_TOKEN": tokens["vic"]}), "role viewer")
    one_line(home.try_muster("ps", env={"MUSTER_TOKEN": tokens["gone"]}), "revoked")


@pytest.mark.parametrize("form", ["directory", "backup"])
def test_a_store_of_format_1_opens_whole(home, form):
    fixture = home.unpack_store("format-1", form)
    home.start_gcs("--data-dir", "gcs")
    assert [home.muster("kv", "get", "model", *scope) for scope in ([], ["--namespace", "team"])] == ["v1", "v2"]
    runs = [(run["spec"]["name"], run["state"], run["exit_code"]) for run in home.json("ps", "--all")]
    assert runs == [("failed", "failed", 3), ("running", "running", None), ("pending", "pending", None)]
    assert [(node["name"], node["state"], node["labels"]) for node in home.json("nodes")] == [
        ("a", "draining", {"zone": "x"}),
        ("gone", "dead", {}),
    ]
    assert home.muster("reporting") == "push\n"
    assert home.json("status")["pin"] == (fixture / "pin").read_text().strip()


@pytest.mark.parametrize("form", ["directory", "backup"])
def test_a_store_of_format_2_opens_whole(home, form):
    home.unpack_store("format-2", form)
    home.start_gcs("--data-dir", "gcs")
    assert home.muster("kv", "get", "model") == "v1"
    tasks = [(task["line"], task["exit_code"]) for task in home.json("show", "sweep", "--tasks")]
    assert tasks == [("one", 0), ("two", 1), ("three", 0)]
    assert home.json("show", "half")["tasks"]["succeeded"] == 2 and home.json("show", "gang")["out_of_touch"]

    (home.directory / "go").touch()
    home.muster("remove", "a")
    home.add_node("b")
    home.muster("release", "--all")
    assert [home.try_muster("wait", run).returncode for run in ("gang", "half", "next")] == [125, 0, 0]
    assert home.muster("logs", "next") == "kept\n"


@pytest.mark.parametrize("old", [1, 2])
def test_an_upgrade_leaves_a_backup_of_the_old_format_and_happens_once(home, old):
    home.unpack_store(f"format-{old}", "directory")
    backup = home.directory / backup_of(home.start_gcs("--data-dir", "gcs"))
    assert b"format\x1a\x01%d" % old in backup.read_bytes() and backup.stat().st_mode & 0o777 == 0o600
    runs = [run["id"] for run in home.json("ps", "--all")]
    assert "has moved" not in home.restart_gcs().output and format_of(home) == NEWEST

    home.gcs.kill()
    home.muster("store", "import", backup, "--data-dir", "restored")
    home.start_gcs("--data-dir", "restored")
    assert [run["id"] for run in home.json("ps", "--all")] == runs and home.muster("kv", "get", "model") == "v1"
    assert old == 1 or lines_of_sweep(home) == ["one", "two", "three"]


def fill_with(home, disk, fixture):
    home.unpack_store(fixture, "directory")
    shutil.move(home.directory / "gcs", disk)
    subprocess.run(["dd", "if=/dev/zero", f"of={disk / 'filler'}"], capture_output=True)
    # Room for the store's own writes, and not for a backup beside them.
    subprocess.run(["truncate", "--size", "-512K", disk / "filler"], check=True)


def test_without_room_for_the_backup_the_gcs_serves_in_format_2(home, disk):
    fill_with(home, disk, "format-2")
    assert "too full" in home.start_gcs("--data-dir", disk / "gcs").output
    home.muster("kv", "put", "key", "value")
    assert format_of(home) == 2 and list(disk.glob("gcs/*backup*")) == []

    (disk / "filler").unlink()
    backup_of(home.restart_gcs())
    assert home.muster("kv", "get", "key") == "value" and lines_of_sweep(home) == ["one", "two", "three"]


def test_without_room_for_the_backup_format_1_is_left_as_it_is(home, disk):
    fill_with(home, disk, "format-1")
    one_line(home.execute("gcs", "--listen", home.address, "--data-dir", disk / "gcs"), "too full", "left as it is")
    (disk / "filler").unlink()
    assert "from format 1" in home.start_gcs("--data-dir", disk / "gcs").output
    assert home.muster("kv", "get", "model") == "v1"


def test_an_upgrade_on_redis_keeps_the_history(home):
    redis = Redis(home)
    home.muster("store", "import", STORES / "format-2" / "cluster.backup", "--store", redis.url)
    subprocess.run(["redis-cli", "-p", str(redis.port), "hset", "RAYdefault@MUSTER_META", "format", "2"], check=True)
    backup = home.directory / backup_of(home.start_gcs("--store", redis.url))
    assert b"MUSTER_HISTORY_TASK" in backup.read_bytes()
    home.restart_gcs()
    assert format_of(home) == NEWEST and lines_of_sweep(home) == ["one", "two", "three"]


def test_members_of_format_2_open_whole_and_move_only_once_all_are_there(home):
    group, tokens = unpack_members(home)
    late, *others = group.members
    for member in others:
        member.start(group.members)
    eventually(lambda: any(f"{late.address} does not answer" in it.daemon.output for it in others))
    check_members_data(home, tokens)
    assert [member["format"] for member in home.json("members")] == [None, 2, 2]

    late.start(group.members)
    eventually(lambda: [member["format"] for member in home.json("members")] == [NEWEST] * 3)
    assert len(list(home.directory.glob("member-*/format-2-*.backup"))) == 1
    for member in group.members:
        eventually(lambda member=member: home.muster("members", "handover", member.address) == "")
        check_members_data(home, tokens)
        assert format_of(home) == NEWEST
        group.settled()
    home.add_node("b", env={"MUSTER_TOKEN": tokens["rack"]})
    home.muster("wait", "waiting")
    assert home.muster("logs", "waiting") == "kept\n"


def test_one_member_of_format_2_is_recovered_whole(home):
    group, tokens = unpack_members(home)
    survivor = group.members[0].directory
    home.muster("members", "recover", "--data-dir", survivor)
    home.env["MUSTER_GCS"] = home.address
    backup_of(home.start_gcs("--data-dir", survivor))
    assert home.muster("token", "release", "--all").count("Released") == 2
    check_members_data(home, tokens)
