"""The Python package."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from harness import ROOT, eventually
from members import Group

import muster


@pytest.fixture(autouse=True)
def as_its_user(home, monkeypatch):
    monkeypatch.setattr(os, "environ", home.env)


def test_runs_succeed_fail_wait_and_are_cancelled(site):
    site.env["LOGNAME"] = "ann"
    with muster.connect() as cluster:
        run = cluster.run(["sh", "-c", "echo $A; echo e >&2"], env={"A": "é"}, memory="0.5 GiB", name="first").wait()
        assert (run.output(), run.output(stderr=True), run.exit_code) == ("é\n".encode(), b"e\n", 0)
        assert (run.info.owner, run.info.spec.resources["memory"], cluster.get("first").id) == ("ann", 2**29, run.id)
        with pytest.raises(muster.RunFailed, match="failed: exit code 127.*not found"):
            cluster.run(["missing"], after=[run]).wait()

        large = cluster.run(["true"], cpus=9)
        with pytest.raises(TimeoutError):
            large.wait(0.05)
        assert "could ever fit" in large.why() and [it.id for it in cluster.runs()] == [large.id]
        assert large.cancel().state == "cancelled" and len(list(cluster.runs(finished=True, owner="ann"))) == 3
        assert [node.name for node in cluster.nodes()] == ["a"]


def test_output_is_waited_for_and_never_taken_for_empty(site):
    with muster.connect() as cluster:
        first = cluster.run(["sleep", "0.3"], name="first")
        sweep = cluster.map(["printenv", "MUSTER_LINE"], ["a\r\n", b"b"], after=first)
        assert [chunk.data for chunk in cluster.run(["echo"], after="first").chunks(follow=True)] == [b"\n"]
        assert sweep.outputs() == [b"a\n", b"b\n"]
        with pytest.raises(muster.InvalidRequest, match="writes its output to"):
            cluster.run(["echo"], output=site.directory / "out").wait().output()
        waiting = cluster.run(["true"], cpus=9)
        site.gcs.kill()
        with pytest.raises(TimeoutError):
            waiting.wait(0.2)


def test_map_keeps_each_input_with_its_result(site):
    inputs = [" padded ", "ü", 3, "fails", *range(40)]
    with muster.connect() as cluster:
        sweep = cluster.map(["sh", "-c", 'printf %s "$MUSTER_LINE"; [ "$MUSTER_LINE" != fails ]'], inputs)
        assert sweep.wait(check=False).outputs() == [str(it).encode() for it in inputs]
        assert [task.line for task in sweep.tasks() if task.exit_code] == ["fails"]


def test_a_killed_tasks_output_is_not_taken_for_its_result(site):
    with muster.connect() as cluster:
        sweep = cluster.map(["sh", "-c", "printf 12; sleep $MUSTER_LINE; printf 34"], [0, 600], time_limit=1)
        with pytest.raises(muster.RunFailed, match="1 of 2 tasks failed"):
            sweep.outputs()
        assert sweep.outputs(check=False) == [b"1234", b"12"]


def test_the_kv_is_a_dict_whose_changes_can_be_watched(site):
    with muster.connect() as cluster:
        events, kv = cluster.watch(), cluster.kv
        kv.update({"a/1": b"\xff", "a/2": "text", "b": b""})
        del kv["a/2"]
        assert dict(kv) == {"a/1": b"\xff", "b": b""} and list(kv.with_prefix("a/")) == ["a/1"]
        assert kv.get("a/2") is None and not kv.put("b", "other", if_absent=True)
        assert [next(events).key.key for _ in range(4)] == [b"a/1", b"a/2", b"b", b"a/2"]
        with pytest.raises(muster.EventsMissed):
            next(cluster.watch(after_revision=1))


def test_errors_name_their_cause(site):
    cluster = muster.connect()
    viewer = muster.connect(token=site.muster("token", "create", "--user", "vi", "--role", "viewer"))
    for error, cause, call in [
        (muster.Unavailable, "cannot reach the GCS at 127.0.0.1:1", lambda: muster.connect("127.0.0.1:1")),
        (muster.InvalidRequest, "needs TLS", lambda: muster.connect("192.0.2.1")),
        (muster.AuthenticationError, "token is wrong", lambda: muster.connect(token="other")),
        (muster.AuthenticationError, "not the one in the pin", lambda: muster.connect(pin="sha256:" + "0" * 64)),
        (muster.PermissionDenied, "role viewer", lambda: viewer.run(["true"])),
        (muster.NotFound, "no run", lambda: cluster.get("nothing")),
        (muster.InvalidRequest, "list of words", lambda: cluster.run("echo hi")),
        (muster.InvalidRequest, "no option cpu;", lambda: cluster.run(["true"], cpu=1)),
        (muster.InvalidRequest, "expected a size", lambda: cluster.run(["true"], memory="512")),
        (muster.InvalidRequest, "with a unit", lambda: cluster.run(["true"], memory=4096)),
        (muster.InvalidRequest, "time_limit.*too short", lambda: cluster.run(["true"], time_limit=0)),
        (muster.InvalidRequest, "bad value for env", lambda: cluster.run(["true"], env={"A": 1})),
        (muster.InvalidRequest, "input 2 is blank", lambda: cluster.map(["true"], ["a", " "])),
        (
            muster.InvalidRequest,
            "input 1 holds an object of type ndarray",
            lambda: cluster.map(["true"], [numpy.arange(2000)]),
        ),
        (
            muster.InvalidRequest,
            "input 2 holds an object of type object",
            lambda: cluster.map(["true"], [1, {"a": [object()]}]),
        ),
        (muster.InvalidRequest, "priority", lambda: cluster.run(["true"], priority=10**7)),
    ]:
        with pytest.raises(error, match=cause):
            call()
    assert list(cluster.runs(finished=True)) == []


def test_with_a_pin_from_the_config_file_it_goes_on_through_a_failover(home):
    group = Group(home).start()
    home.add_node("a")
    addresses = home.env.pop("MUSTER_GCS")
    pin = home.json("status", "--gcs", addresses)["pin"]
    (home.directory / ".muster/config.toml").write_text(f'GCS = "{addresses}"\r\npin = "{pin.upper()}"\r\n')
    with muster.connect() as cluster, ThreadPoolExecutor() as pool:
        run = cluster.run(["sh", "-c", "echo one; until [ -e go ]; do sleep 0.02; done; echo two"], cwd=home.directory)
        eventually(lambda: run.refresh().state == "running")
        events, chunks, waiting = cluster.watch(), run.chunks(follow=True), pool.submit(run.wait)
        assert next(chunks).data == b"one\n"
        group.leader.daemon.kill()
        cluster.kv["after"] = "1"
        (home.directory / "go").touch()
        assert [chunk.data for chunk in chunks] == [b"two\n"] and waiting.result().state == "succeeded"
        assert next(event for event in events if event.HasField("key")).key.key == b"after"


def test_the_sweep_finds_a_running_muster_up(home):
    del home.env["MUSTER_GCS"]
    home.spawn("muster", "up", "--listen", home.address).says("Ctrl-C")
    result = home.execute(sys.executable, ROOT / "examples/sweep/sweep.py", env={"PYTHONPATH": str(ROOT / "python")})
    assert re.match(rb"the best of 12 trials is \{'rate': 0.5.*loss of 0.0", result.stdout), result


def test_a_rerun_of_failed_tasks_reads_as_one_array_with_the_first(site):
    # Task N succeeds at its Nth try.
    script = "echo >> tries-$MUSTER_TASK; n=$(wc -l < tries-$MUSTER_TASK); echo try $n; test $n -ge $MUSTER_LINE"
    with muster.connect() as cluster:
        first = cluster.map(["sh", "-c", script], [1, 3, 1, 2], cwd=site.directory).wait(check=False)
        last = first.rerun(failed=True).wait(check=False).rerun(failed=True).wait()
        assert last.outputs() == [b"try 3\n"]
        assert last.outputs(merged=True) == [b"try 1\n", b"try 3\n", b"try 1\n", b"try 2\n"]
    merged = site.muster("logs", last.id, "--merged")
    assert re.findall(r"(\d)\D+try (\d)", merged) == [("1", "1"), ("2", "3"), ("3", "1"), ("4", "2")]


def test_the_config_file_says_the_same_of_a_run_as_it_does_to_the_command(site):
    site.env["KEY"] = "passed on"
    (site.directory / ".muster/config.toml").write_text(
        'memory = "64MiB"\nTIME-LIMIT = "1h 30m"\ncpus = 0.5\npriority = -1\nenv = ["A=1", "B=2", "KEY"]\n'
        "[label]\nzone = '!3.10'\n"
    )
    command = ["printenv", "A", "B", "KEY"]
    with muster.connect() as cluster:
        run = cluster.run(command, env={"B": "3"}).wait()
        typed = cluster.get(site.muster("run", "--detach", "--env", "B=3", "--", *command).strip()).wait()
        assert run.output() == typed.output() == b"1\n3\npassed on\n"
        for field in "resources", "labels", "priority", "time_limit_ms":
            assert getattr(run.info.spec, field) == getattr(typed.info.spec, field)
        assert run.info.spec.time_limit_ms == 5_400_000
        other = cluster.run(["true"], time_limit=5, clean_env=True).info
        assert (other.spec.time_limit_ms, other.variables) == (5000, [])
        site.env["MUSTER_TIME_LIMIT"] = "soon"
        with pytest.raises(muster.InvalidRequest, match="MUSTER_TIME_LIMIT"):
            cluster.run(["true"])
