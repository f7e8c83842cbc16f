"""What stock gets wrong across a restart, and switching a live cluster between stock's GCS and ours."""

import os
import signal

import pytest
import ray
from bare import SERVER, STOCK
from ray.experimental import internal_kv as kv
from ray.util import placement_group, remove_placement_group
from testbed import Testbed, eventually, free, get, group_state, is_pending, listening, running, settles
from workloads import PATIENCE, SlowStarter, Tally


@pytest.fixture(scope="module")
def cluster():
    with Testbed(storage="redis") as bed:
        bed.add_node("head")
        bed.add_node("east")
        yield bed


def switch_to(bed, program):
    bed.kill_gcs()
    bed._gcs_launch[0][0] = str(program)
    bed.start_gcs()
    assert bed.gcs().exe() == str(program.resolve())
    assert listening(bed.port)


def test_an_actor_that_is_in_its_constructor_during_a_restart_can_be_killed(bed, tmp_path):
    actor = SlowStarter.options(resources={"east": 10}).remote(tmp_path)
    (entered,) = eventually(lambda: list(tmp_path.glob("entered-*")))
    bed.restart_gcs()
    ray.kill(actor)
    eventually(lambda: not running(int(entered.name.split("-")[1])))
    assert get(Tally.options(resources={"east": 10}).remote().add.remote()) == 1
    assert list(tmp_path.iterdir()) == [entered]


def test_a_lease_that_the_previous_gcs_queued_takes_nothing(bed):
    holder = Tally.options(resources={"east": 10}).remote()
    get(holder.pid.remote())
    waiter = Tally.options(resources={"east": 4}).remote()
    assert is_pending(answer := waiter.add.remote())
    bed.restart_gcs()
    ray.kill(holder)
    assert get(answer) == 1
    assert get(Tally.options(resources={"east": 6}).remote().add.remote()) == 1


def test_an_actor_that_waits_across_a_restart_outlives_an_idle_node_and_starts_when_its_own_comes(bed):
    bed.add_node("idle", cpus=0)
    actor = Tally.options(resources={"late": 1}).remote()
    assert is_pending(answer := actor.add.remote())
    bed.restart_gcs()
    assert get(Tally.options(resources={"idle": 1}).remote().add.remote()) == 1
    bed.remove_node("idle")
    bed.add_node("late", cpus=0)
    assert get(answer) == 1


def test_a_connected_driver_goes_on_getting_worker_logs(bed):
    driver = bed.driver("""
        speaker = Tally.options(name="speaker", resources={"east": 1}).remote()
        report(ray.get(speaker.pid.remote()))
        time.sleep(600)
    """)
    driver.first_report()
    speaker = ray.get_actor("speaker")
    bed.restart_gcs()
    eventually(
        lambda: get(speaker.call.remote(lambda: print("said after the restart"))) or "said after" in driver.output
    )


def test_a_live_cluster_switches_to_stock_and_back(bed):
    actors, groups, job = [], [], ray.get_runtime_context().get_job_id()
    for turn, program in enumerate([STOCK, SERVER]):
        actors.append(
            Tally.options(name=f"kept-{turn}", max_restarts=1, max_task_retries=-1, resources={"east": 1}).remote()
        )
        groups.append(placement_group([{"east": 1}, {"head": 1}], name=f"kept-{turn}"))
        pids = get([actor.pid.remote() for actor in actors])
        assert groups[-1].wait(PATIENCE)
        kv._internal_kv_put(f"key-{turn}", b"value", namespace="app")

        switch_to(bed, program)
        seen = (
            bed.driver(f"""
            pids = ray.get([ray.get_actor(f"kept-{{turn}}").pid.remote() for turn in range({turn + 1})])
            report([pids, ray.get_runtime_context().get_job_id()])
        """)
            .succeeds()
            .first_report()
        )
        assert seen[0] == pids
        assert seen[1] > job
        job = seen[1]
        assert {group_state(group) for group in groups} == {"CREATED"}
        assert len(kv._internal_kv_list("key-", namespace="app")) == turn + 1
        # The new GCS manages what the old one made.
        os.kill(pids[-1], signal.SIGKILL)
        eventually(lambda: get(actors[-1].restarted.remote()))
    for actor, group in zip(actors, groups, strict=True):
        ray.kill(actor)
        remove_placement_group(group)
    settles(lambda: (free("east"), free("head")), (10, 10))
