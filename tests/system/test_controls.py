"""Limits, usage, and changing a run, through the command and through Python."""

import datetime
import json
import os
import signal

import pytest
from harness import eventually, one_line
from manual import blocks, follow

import muster


@pytest.fixture
def team(home):
    """Two users, whose commands share one account on a node with 4 CPUs and 4 GPUs."""
    home.start_gcs()
    home.add_node("a", "--gpus", 4, "--run-as", "root", cpus=4)
    tokens = {user: home.muster("token", "create", "--user", user).strip() for user in ("ann", "bob")}
    home.ann, home.bob = ({"MUSTER_TOKEN": token} for token in tokens.values())
    return home


def submit(team, user, *flags):
    return team.muster("run", "--detach", *flags, "--", "sleep", 600, env=user).strip()


def test_the_recipe_for_a_cap(team):
    assert "ann" in follow(team, blocks("sharing.md", "Set limits")[0])
    team.restart_gcs()
    first, second = (submit(team, team.bob, "--gpus", 2) for _ in range(2))
    assert team.reaches(first, "running")["spec"]["time_limit_ms"] == 4 * 3600_000
    assert "bob past their limit of 2 GPU" in team.muster("why", second)
    team.reaches(submit(team, team.ann, "--gpus", 1), "running")
    for flags, words in [(["--gpus", 3], "2 GPU"), (["--priority", 11], "is 10"), (["--time-limit", "4d"], "3days")]:
        one_line(team.try_muster("run", *flags, "--", "true", env=team.bob), words)
        one_line(team.try_muster("update", second, *flags, env=team.bob), words)
    one_line(team.try_muster("limit", "set", "bob", "--gpus", 9, env=team.bob), "role user")
    one_line(team.try_muster("limit", "set", "bob"), "no limit is given")
    one_line(team.try_muster("limit", "clear", "bob"), "no limit is set")

    team.muster("limit", "set", "bob", "--gpus", 0)
    team.muster("update", second, "--gpus", 1, "--preemptible", env=team.bob)
    assert [team.reaches(run, "running")["owner"] for run in (first, second)] == ["bob", "bob"]
    team.muster("run", "--gpus", 1, "--", "true", env=team.ann)
    assert team.run(second)["preemptions"] == 1


def test_the_recipe_for_a_monthly_report(team):
    burn = "i=0; while [ $i -lt 50000 ]; do i=$((i + 1)); done; sleep 0.5"
    team.muster("run", "--cpus", 2, "--", "sh", "-c", burn, env=team.ann)
    assert "sh -c" in follow(team, blocks("sharing.md", "See who has had what")[0])
    (ann,) = json.loads((team.directory / "usage.json").read_text())
    assert ann["owner"] == "ann" and 0 < ann["used_cpu_seconds"] < ann["cpu_seconds"] / 2
    assert team.json("usage", "--until", "2d") == team.json("ps", "--until", "1h") == []
    one_line(team.try_muster("usage", "--since", "last month"), "2027-01-31")
    one_line(team.try_muster("usage", "--since", "1d", "--until", "3d"), "before")


def test_a_waiting_run_is_changed_in_place_and_its_dependents_stay(team):
    large = team.muster("run", "--detach", "--cpus", 9, "--", "printenv", "MUSTER_CPUS", env=team.ann).strip()
    dependent = team.detach("true", "--after", large)
    team.muster("hold", large, env=team.ann)
    # A setting that is meant for new runs changes nothing here.
    team.muster("update", large, "--cpus", 3, env={**team.ann, "MUSTER_MEMORY": "1TB"})
    assert "ann held it" in team.muster("why", large) and " held " in team.muster("ps")
    for order in (["update", large, "--cpus", 1], ["release", large], ["requeue", large], ["signal", large, "INT"]):
        one_line(team.try_muster(*order, env=team.bob), "belongs to ann")
    team.muster("release", large, env=team.ann)
    team.muster("wait", dependent)
    assert (team.muster("logs", large), team.run(large)["changed_by"]) == ("3\n", "ann")
    one_line(team.try_muster("update", large, "--cpus", 1), "has ended")


def test_a_running_run_takes_only_some_changes_and_an_admins_hold_is_an_admins_to_release(team):
    running, waiting = submit(team, team.ann), submit(team, team.ann, "--cpus", 9)
    team.reaches(running, "running")
    one_line(team.try_muster("update", running, "--time-limit", "1h", "--cpus", 2), "has started")
    one_line(team.try_muster("update", running), "nothing is changed")
    one_line(team.try_muster("hold", running), "too late")
    one_line(team.try_muster("requeue", waiting), "in the queue already")
    one_line(team.try_muster("signal", running, "NOPE"), "no signal")
    assert team.run(running)["spec"].get("time_limit_ms") is None
    team.muster("hold", waiting)
    one_line(team.try_muster("release", waiting, env=team.ann), "only an admin")


def test_cancel_takes_an_owner_all_or_a_task(team):
    sweep = submit(team, team.ann, "--array", "1-9", "--max-parallel", 2)
    eventually(lambda: team.run(sweep)["tasks"]["running"] == 2)
    for task in (1, 7):
        team.muster("cancel", sweep, "--task", task, env=team.ann)
    states = ["cancelled", "running", "running", "pending", "pending", "pending", "cancelled", "pending", "pending"]
    eventually(lambda: [task["state"] for task in team.json("show", sweep, "--tasks")] == states)
    one_line(team.try_muster("cancel", sweep, "--task", 10), "no task 10")
    one_line(team.try_muster("cancel", "--owner", "ann", env=team.bob), "only an admin")

    bobs = [submit(team, team.bob) for _ in range(5)]
    team.reaches(bobs[1], "running")
    started = [team.run(run)["started_at_ms"] for run in bobs]
    assert team.muster("cancel", "--all", env=team.bob) == "Cancelled 5 runs of bob.\n"
    assert [team.reaches(run, "cancelled")["started_at_ms"] for run in bobs] == started
    team.muster("cancel", "--owner", "ann", env={"LOGNAME": "boss"})
    assert team.reaches(sweep, "cancelled")["cancelled_by"] == "boss"


def test_rerun_takes_the_flags_of_run_and_an_array_that_is_still_going(team):
    sweep = team.detach("[ $MUSTER_TASK = 3 ] && sleep 600; [ $MUSTER_CPUS = 2 ]", "--array", "1-3")
    eventually(lambda: team.run(sweep)["tasks"]["failed"] == 2)
    again = team.muster("rerun", sweep, "--failed", "--cpus", 2).strip()
    assert team.reaches(again, "succeeded")["spec"]["array"]["indexes"] == "1-2"


def test_a_rerun_keeps_its_owner_and_its_variables_and_a_new_directory_counts_from_here(team):
    for name in ("first", "second"):
        (team.directory / name).mkdir()
    (team.directory / ".muster/config.toml").write_text('env = ["RATE=0.1", "SEED=1"]')
    script = "echo $MUSTER_OWNER $RATE $SEED $MUSTER_TOKEN $(basename $PWD)"
    flags = "--name", "job", "--env", "RATE=0.5", "--cwd", "first"
    assert team.muster("run", *flags, "--", "sh", "-c", script, env=team.ann) == "ann 0.5 1 first\n"
    one_line(team.try_muster("rerun", "job"), "RATE", "SEED")
    from_second = ["env", "-C", team.directory / "second"]
    again = team.muster(
        "rerun", "job", "--cwd", ".", "--env", "RATE=0.5", "--env", "SEED=2", prefix=from_second
    ).strip()
    assert team.reaches(again, "succeeded")["spec"]["submitter"] == "user"
    assert team.muster("logs", again, env=team.ann) == "ann 0.5 2 second\n"

    as_admin = {"MUSTER_TOKEN": team.token}
    assert team.muster("run", "--owner", "bob", "--env-all", "--", "sh", "-c", script, env=as_admin).split()[:-1] == [
        "bob"
    ]


def test_what_a_revoked_admin_submitted_for_others_is_held(team):
    admin = {"MUSTER_TOKEN": team.muster("token", "create", "--user", "cy", "--role", "admin").strip()}
    run = submit(team, admin, "--owner", "bob", "--cpus", 9)
    team.muster("token", "revoke", "cy")
    assert team.run(run)["held"]


def test_a_venv_whose_interpreter_the_node_lacks_is_not_replaced_by_another(team):
    (team.directory / "venv/bin").mkdir(parents=True)
    (team.directory / "venv/bin/python").symlink_to("/nowhere/python")
    result = team.try_muster("run", "--", "true", env={"VIRTUAL_ENV": str(team.directory / "venv")})
    assert result.returncode == 126 and b"lacks your VIRTUAL_ENV" in result.stderr


def test_python_has_them_all(team, monkeypatch):
    monkeypatch.setattr(os, "environ", team.env)
    with muster.connect() as cluster:
        assert cluster.limits.set("ann", cpus=1, max_time=600).held == {"CPU": 1}
        script = "trap 'echo got' USR1; echo up; while :; do sleep 0.1; done"
        first = cluster.run(["sh", "-c", script], owner="ann", warn="HUP@1s", grace=1, retries=1, retry_on=["failure"])
        second = cluster.run(["false"], owner="ann").hold()
        eventually(lambda: first.refresh().state == "running" and first.output() == b"up\n")
        assert first.signal(signal.SIGUSR1) == 1
        eventually(lambda: first.output() == b"up\ngot\n")
        assert first.update(time_limit=300, priority=2).info.spec.time_limit_ms == 300_000
        first.requeue()
        eventually(lambda: (first.refresh().info.attempt, first.state) == (1, "running"))
        with pytest.raises(muster.InvalidRequest, match="cannot be changed"):
            second.update(env={"A": "1"})
        assert "limit of 1 CPU" in second.release().why()
        assert second.update(preemptible=True).wait(check=False).exit_code == 1
        assert second.rerun(name="again", cpus=0.5).wait(check=False).info.spec.name == "again"
        assert cluster.cancel_all("ann") == 1 and first.wait(check=False).state == "cancelled"

        yesterday = datetime.datetime.now() - datetime.timedelta(days=1)
        assert "ann" in [usage.owner for usage in cluster.usage(since=yesterday)]
        assert (len(list(cluster.runs(since=yesterday))), list(cluster.runs(until=yesterday))) == (3, [])
        cluster.limits.clear("ann")
        assert cluster.limits.list() == []
