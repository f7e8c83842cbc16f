"""`muster doctor` finds each fault of a set-up, and says how to mend it."""

import json
from pathlib import Path

from accounts import Accounts, needs_accounts
from harness import eventually


def examine(cluster, *arguments, **options):
    """Its exit code, and the details of all that is not well by their check and place."""
    result = cluster.try_muster("doctor", "--json", *arguments, **options)
    findings = json.loads(result.stdout)
    assert all(it["advice"] for it in findings if it["result"] != "ok" and it["check"] != "access")
    return result.returncode, {(it["check"], it["place"]): it["detail"] for it in findings if it["result"] == "failed"}


def test_a_sound_cluster_passes_though_its_node_is_full_and_nothing_is_left(site):
    site.start_sleeper()
    findings = site.json("doctor")
    assert {it["check"] for it in findings if it["place"] == "a"} >= {
        "ports",
        "versions",
        "cgroups",
        "accounts",
        "clocks",
        "directory",
    }
    assert [it for it in findings if it["result"] == "failed"] == []
    assert list(site.directory.glob(".muster-doctor*")) == [] and len(site.json("ps")) == 1


def test_the_way_to_the_gcs(home):
    assert examine(home, env={"MUSTER_GCS": ""}) == (0, {})
    code, faults = examine(home)
    assert code == 1 and "refused" in faults["ports", "this machine"]
    home.start_gcs()
    assert examine(home)[1] == {("nodes", "the GCS"): "no node has joined"}
    assert "refused the token" in examine(home, env={"MUSTER_TOKEN": "wrong"})[1]["access", "this machine"]


def test_a_port_a_clock_and_a_directory_that_are_wrong(site):
    work = site.directory / "work"
    work.mkdir()
    site.add_node("walled", "--advertise", "127.0.0.1:1")
    hide = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
    site.add_node("apart", "--no-cgroups", prefix=["unshare", "--mount", "sh", "-c", hide, work])
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    late = {"LD_PRELOAD": str(library), "FAKETIME": "-10m", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    site.add_node("late", env=late)

    def check():
        code, faults = examine(site, prefix=["env", "-C", work])
        assert (code, set(faults)) == (1, {("ports", "walled"), ("directory", "apart"), ("clocks", "late")})
        return faults

    faults = eventually(check)
    assert "127.0.0.1:1" in faults["ports", "walled"] and "is not the one" in faults["directory", "apart"]
    assert "--no-cgroups is set" in site.muster("doctor", "apart")
    assert set(examine(site, "a", env=late)[1]) == {("clocks", "this machine")}


@needs_accounts
def test_an_owner_without_an_account(home, request):
    accounts = Accounts(home)
    request.addfinalizer(accounts.close)
    home.start_gcs()
    home.add_node("a")
    assert examine(home, **accounts.of("ann")) == (0, {})
    assert "no account carol" in examine(home, **accounts.of("carol"))[1]["accounts", "a"]
    assert "no command can run" in home.muster("doctor", **accounts.of("eve", "viewer"))
