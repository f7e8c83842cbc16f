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


def test_on_a_nodes_machine_its_token_and_the_pin_are_judged(site):
    of_node = {"MUSTER_TOKEN": site.muster("token", "create", "--user", "a", "--role", "node").strip()}
    assert examine(site, env=of_node) == (0, {})
    assert "--pin" in examine(site, "--pin", f"sha256:{'0' * 64}", env=of_node)[1]["access", "this machine"]
    site.muster("token", "revoke", "a")
    assert "revoked" in examine(site, env=of_node)[1]["access", "this machine"]


def test_limits_on_memory_hinder_no_check_and_a_node_that_cannot_be_checked_is_named_with_the_cause(site):
    def findings(check):
        return [(it["result"], it["detail"]) for it in site.json("doctor", "b") if (it["check"], it["place"]) == check]

    raylet = site.add_node("b", "--memory", "1GiB")
    for limit in ("--memory", "--default-memory"):
        site.muster("limit", "set", "--default", limit, "2GiB")
        assert [result for result, _ in findings(("clocks", "b"))] == ["ok"]

    sleeper = site.detach("sleep 600", "--node", "b", "--memory", "1GiB")
    site.reaches(sleeper, "running")
    ((result, detail),) = findings(("nodes", "b"))
    assert result == "warning" and "found no room" in detail
    site.muster("cancel", sleeper)

    site.muster("drain", "b")
    ((result, detail),) = findings(("nodes", "b"))
    assert result == "warning" and "it is draining" in detail

    raylet.process.terminate()
    eventually(lambda: site.node("b")["state"] == "dead")
    assert "it has left" in examine(site, "b")[1]["nodes", "b"]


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
