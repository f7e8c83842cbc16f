"""What the command line says of runs and nodes is what happened."""

import signal

from clients import connect
from harness import eventually
from members import Group


def test_a_change_of_a_key_that_is_repeated_after_a_failover_takes_effect_once(home, api):
    group = Group(home).start()

    def kv():
        return api.kv_pb2_grpc.KvStub(connect(group.leader.address, home.token))

    def put(caller, value, **options):
        return api.kv_pb2.PutRequest(key=b"k", value=value, call={"caller": caller * 16, "number": 1}, **options)

    claim, plain = put(b"a", b"claimed", if_absent=True), put(b"b", b"plain")
    deletion = api.kv_pb2.DeleteRequest(key=b"k", call={"caller": b"c" * 16, "number": 1})
    assert kv().Put(claim).added and not kv().Put(plain).added and kv().Delete(deletion).deleted == 1
    home.muster("kv", "put", "k", "later")
    lost = group.leader
    lost.daemon.kill()
    eventually(lambda: group.leader is not lost)
    assert kv().Put(claim).added and not kv().Put(plain).added and kv().Delete(deletion).deleted == 1
    assert home.muster("kv", "get", "k") == "later"


def test_the_output_of_a_sweep_comes_in_order_from_all_nodes_and_goes_on_past_one_that_is_away(site):
    other = site.add_node("b")
    script = "echo out $MUSTER_TASK; [ $MUSTER_TASK != 7 ] || seq 300000; printf 'err' >&2"
    run = site.detach(script, "--array", "1-1100")
    site.muster("wait", run)
    printed = {task: [f"out {task}"] for task in range(1, 1101)}
    printed[7] += map(str, range(1, 300001))
    logs = site.try_muster("logs", run)
    assert logs.stdout.decode().splitlines() == [f"[{task}] {line}" for task in printed for line in printed[task]]
    assert (logs.returncode, logs.stderr.decode().splitlines()) == (0, [f"[{task}] err" for task in printed])

    other.kill()
    eventually(lambda: site.node("b")["state"] == "dead")
    on_a = [task["index"] for task in site.json("show", run, "--tasks") if task["node_name"] == "a"]
    logs = site.try_muster("logs", run)
    assert 0 < len(on_a) < 1100 and logs.returncode == 1 and b"output may be missing" in logs.stderr
    assert logs.stdout.decode().splitlines() == [f"[{task}] {line}" for task in on_a for line in printed[task]]


def test_one_cancel_of_a_whole_queue_starts_none_of_it(site):
    runs = [site.detach("echo x >> starts; exec sleep 600") for _ in range(80)]
    starts = site.directory / "starts"
    eventually(lambda: starts.exists() and starts.read_text())
    site.muster("cancel", *runs)
    assert [run["started_at_ms"] > 0 for run in site.json("ps", "--all")] == [True] + [False] * 79


def test_an_array_has_a_run_time(site):
    site.muster("run", "--array", "1-2", "--", "sleep", "0.2")
    (run,) = site.json("ps", "--all")
    assert run["run_time_ms"] == run["ended_at_ms"] - run["started_at_ms"] >= 400


def test_a_node_that_has_been_reloaded_is_not_counted_as_dead(site):
    old = site.node("a")["id"]
    site.a.signal(signal.SIGUSR2)
    eventually(lambda: site.node("a")["id"] != old)
    assert site.json("status")["nodes"] == {"alive": 1, "draining": 0, "dead": 0}
    assert [(node["state"], node["superseded"]) for node in site.json("nodes")] == [("alive", False), ("dead", True)]


def test_a_drain_does_not_wait_for_an_array_or_a_gang_that_goes_on_elsewhere(site):
    site.add_node("b")
    gang = site.detach("[ $RANK = 0 ] || exec sleep 600", "--replicas", 2, "--cpus", 0, "--strategy", "strict-spread")
    emptied = site.reaches(gang, "running")["node_names"][0]
    array = site.detach("sleep 0.05", "--array", "1-100000")
    eventually(lambda: site.json("ps", "--node", emptied)[-1]["id"] == array)
    assert site.muster("drain", emptied, "--wait").endswith("Nothing runs there.\n")
    assert [run["state"] for run in site.json("ps")] == ["running", "running"]


def test_a_number_in_a_config_file_stays_as_it_was_typed(site):
    (site.directory / "b.toml").write_text("[label]\npython = 3.10\nracks = 1_000\n")
    site.add_node("b", "--config", "b.toml")
    assert {"python": "3.10", "racks": "1000"}.items() <= site.node("b")["labels"].items()


def test_replicas_get_different_gpus_and_a_local_rank_only_with_one(site):
    site.add_node("b", "--gpus", 4, cpus=4)
    show = "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES ${LOCAL_RANK-none}"
    assert sorted(site.muster("run", "--replicas", 2, "--gpus", 0.5, *show).splitlines()) == ["[0] 0 0", "[1] 1 0"]
    assert site.muster("run", "--replicas", 1, "--gpus", 2, *show) == "0,1 none\n"
