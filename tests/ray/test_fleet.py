"""Ray's nodes when they misbehave, and what the GCS shows and says meanwhile."""

import re
import time
from pathlib import Path

import pytest
from bare import TOKEN, node
from harness import Redis, eventually, http_get
from mocks import JOB, Head, MockRaylet
from test_protocol import ACTOR, GROUP, OWNER, PATIENT, actor, group


@pytest.fixture
def raylets():
    """Starts one mock for each resource that it is given, and stops them after the test."""
    started = []

    def start(head, *resources):
        started.extend(MockRaylet(head, number, resource) for number, resource in enumerate(resources, 1))
        return started

    yield start
    for raylet in started:
        raylet.crash()


def redis_flags(redis):
    return "--redis_address=127.0.0.1", f"--redis_port={redis.port}"


def test_groups_that_each_hold_what_the_other_lacks_are_named(home, raylets):
    head = Head(home)
    fleet = raylets(head, "L1", "L1", "L2", "L2")
    first, second = groups = [head.group(number, {"L1": 1}, {"L2": 1}) for number in (1, 2)]
    eventually(lambda: all(map(head.is_ready, groups)))
    for raylet in fleet:
        if (raylet.resource, raylet.groups) in (("L1", {first}), ("L2", {second})):
            raylet.crash()
    eventually(lambda: re.search("deadlock.*g2", home.muster("why", "g1")))
    assert re.search("deadlock.*g1", home.muster("why", "g2"))
    head.call("RemovePlacementGroup", placement_group_id=second)
    eventually(lambda: head.is_ready(first))


def test_a_call_that_a_raylet_lacks_is_made_once_and_its_work_goes_elsewhere(home, raylets):
    head = Head(home)
    (odd,) = raylets(head, "CPU")
    odd.lacks = {"PrepareBundleResources", "RemovePlacementGroupBundles"}
    wanted = head.group(1, {"CPU": 1})
    eventually(lambda: "its release of Ray lacks" in home.muster("why", "g1"))
    sound = MockRaylet(head, 2, "CPU")
    eventually(lambda: head.is_ready(wanted))
    sound.crash()
    # Bundles are freed when the round is given up, and again when its call has ended.
    assert odd.asked.count("PrepareBundleResources") == 1 and odd.asked.count("RemovePlacementGroupBundles") <= 2


@pytest.mark.parametrize("deadline", [2**63 - 2, 2**53 + 1, 1])
def test_a_drains_deadline_reads_back_as_it_was_set(home, raylets, deadline):
    head = Head(home)
    (raylet,) = raylets(head, "CPU")
    request = {"node_id": raylet.id, "reason": "DRAIN_NODE_REASON_PREEMPTION", "deadline_timestamp_ms": deadline}
    head.call("Autoscaler.DrainNode", **request)
    head.restart()
    assert [it.draining_deadline_timestamp_ms for it in head.call("GetDrainingNodes").draining_nodes] == [deadline]


def test_a_node_that_answers_no_prepare_takes_no_work_until_it_does(home, raylets):
    head = Head(home)
    sound, stuck = raylets(head, "CPU", "CPU")
    stuck.hang_on("PrepareBundleResources")
    removed = head.group(1, {"CPU": 1}, {"CPU": 1}, strategy="STRICT_SPREAD")
    eventually(lambda: sound.groups and "PrepareBundleResources" in stuck.asked)
    head.call("RemovePlacementGroup", placement_group_id=removed)
    eventually(lambda: not sound.groups and "RemovePlacementGroupBundles" in stuck.asked)

    groups = [head.group(number, {"CPU": 1}) for number in (2, 3)]
    eventually(lambda: any(map(head.is_ready, groups)))
    (waiting,) = [each for each in groups if not head.is_ready(each)]
    eventually(lambda: "m2 has not answered a request to prepare" in home.muster("why", waiting.hex()))
    stuck.hang_on()
    eventually(lambda: head.is_ready(waiting))
    assert stuck.groups == {waiting}


def test_a_node_that_answers_only_health_checks_takes_no_work_until_it_recovers(home, raylets):
    head = Head(home)
    (stuck,) = raylets(head, "CPU")
    stuck.hang_on("GetResourceLoad")
    head.daemon.says("node is unresponsive")
    waiting = head.group(1, {"CPU": 1})
    assert "m1 has not answered a request for its load" in home.muster("why", "g1")
    assert "PrepareBundleResources" not in stuck.asked
    stuck.hang_on()
    eventually(lambda: head.is_ready(waiting))


def test_after_a_restart_a_node_that_streams_no_view_takes_no_work_until_it_does(home, raylets):
    head = Head(home)
    (mute,) = raylets(head, "CPU")
    head.restart()
    head.daemon.says("node is unresponsive")
    waiting = head.group(1, {"CPU": 1})
    assert "m1 has not answered with a stream of its views" in home.muster("why", "g1")
    assert "PrepareBundleResources" not in mute.asked
    mute.stream_to(head)
    eventually(lambda: head.is_ready(waiting))


def test_a_dead_node_keeps_its_cause_and_evidence_through_a_restart(home, raylets):
    head = Head(home)
    crashed, _ = raylets(head, "CPU", "CPU")
    crashed.crash()
    home.muster("remove", "m2")
    eventually(lambda: home.node("m1")["death"])
    deaths = [home.node(name)["death"] for name in ("m1", "m2")]
    assert [death["cause"] for death in deaths] == ["crashed", "removed"] and deaths[0]["evidence"]
    head.restart()
    assert [home.node(name)["death"] for name in ("m1", "m2")] == deaths


def test_rays_own_agents_are_not_shown_as_jobs(home):
    head = Head(home)
    for number, namespace in enumerate(["_ray_internal_dashboard", "mine"], 1):
        head.call("AddJob", data={"job_id": bytes([number, 0, 0, 0]), "config": {"ray_namespace": namespace}})
    assert [job["id"] for job in home.json("ps", "--ray")] == ["02000000"]
    assert home.json("status")["ray"]["jobs"] == {"RUNNING": 1, "FINISHED": 0}


def test_after_a_restart_a_waiting_actor_neither_goes_to_the_first_raylet_to_answer_nor_dies_with_one(home, raylets):
    head = Head(home)
    owners, idle = raylets(head, "CPU", "CPU")
    for raylet in (owners, idle):
        raylet.hang_on("RequestWorkerLease")
    task = actor()
    task["task_spec"]["caller_address"] = {**OWNER, "node_id": owners.id}
    task["task_spec"]["actor_creation_task_spec"]["max_actor_restarts"] = 0
    head.call("RegisterActor", **task)
    creation = head.call.start("CreateActor", **task)
    eventually(lambda: "RequestWorkerLease" in owners.asked)

    owners.hang_on("RequestWorkerLease", "ReleaseUnusedBundles")
    head.restart()
    assert creation.exception()
    # Once the idle node has a group, it is ready for work.
    placed = head.group(1, {"CPU": 1})
    eventually(lambda: head.is_ready(placed))
    owners.hang_on("RequestWorkerLease")
    eventually(lambda: owners.asked.count("RequestWorkerLease") == 2)
    assert "RequestWorkerLease" not in idle.asked

    head.call("UnregisterNode", node_id=owners.id)
    eventually(lambda: "RequestWorkerLease" in idle.asked)
    record = head.call("GetActorInfo", actor_id=ACTOR).actor_table_data
    assert (record.state, record.num_restarts) == (record.PENDING_CREATION, 0)


def test_nothing_is_listed_before_it_is_stored(home):
    redis = Redis(home)
    head = Head(home, *redis_flags(redis), config=PATIENT)
    for number in (1, 2):
        head.call("RegisterNode", node_info=node(number))

    def listings():
        return {
            "nodes": sorted(each.state for each in head.call("GetAllNodeInfo").node_info_list),
            "briefs": sorted(each.state for each in head.call("GetAllNodeAddressAndLiveness").node_info_list),
            "resources": sorted(each.node_id[-1] for each in head.call("GetAllTotalResources").resources_list),
            "autoscaler": len(head.call("GetClusterResourceState").cluster_resource_state.node_states),
            "jobs": len(head.call("GetAllJobInfo", skip_is_running_tasks_field=True).job_info_list),
            "workers": head.call("GetAllWorkerInfo").total,
            "actors": head.call("GetAllActorInfo").total,
            "actor": head.call("GetActorInfo", actor_id=ACTOR).HasField("actor_table_data"),
            "names": len(head.call("ListNamedActors", all_namespaces=True).named_actors_list),
            "groups": head.call("GetAllPlacementGroup").total,
            "group": head.call("GetPlacementGroup", placement_group_id=GROUP).HasField("placement_group_table_data"),
        }

    def unstored():
        (table,) = [table for table in home.json("status")["tables"] if table["name"] == "store_queue"]
        return table["entries"]

    before = listings()
    with redis.daemon.paused():
        changes = [
            head.call.start("UnregisterNode", node_id=node(2)["node_id"]),
            head.call.start("RegisterNode", node_info=node(3)),
            head.call.start("AddJob", data={"job_id": JOB, "driver_address": OWNER}),
            head.call.start("AddWorkerInfo", worker_data={"worker_address": OWNER, "is_alive": True}),
            head.call.start("RegisterActor", **actor()),
            head.call.start("CreatePlacementGroup", **group()),
        ]
        eventually(lambda: unstored() >= len(changes))
        assert listings() == before
    assert [change.result().status.code for change in changes] == [0] * len(changes)
    assert [name for name, value in listings().items() if value == before[name]] == []


def test_a_listing_too_long_for_a_serving_thread_is_whole_and_counts_as_a_short_one_does(home):
    head = Head(home, config=PATIENT)
    for call in [head.call.start("RegisterNode", node_info=node(number)) for number in range(1, 301)]:
        call.result()
    head.call("UnregisterNode", node_id=node(7)["node_id"])
    assert len({each.node_id for each in head.call("GetAllNodeInfo").node_info_list}) == 300
    dead = head.call("GetAllNodeInfo", state_filter="DEAD")
    assert ([each.node_id[-1] for each in dead.node_info_list], dead.total, dead.num_filtered) == ([7], 300, 299)


def test_deadlines_outlast_a_corrected_clock_and_a_restart(home, raylets):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    offset = home.directory / "offset"
    offset.write_text("-3d\n")
    faked = {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1", "FAKETIME_FORCE_MONOTONIC_FIX": "0"}
    head = Head(home, env={"LD_PRELOAD": str(library), "FAKETIME_TIMESTAMP_FILE": str(offset), **faked})
    (raylet,) = raylets(head, "CPU")

    def pin(name, seconds):
        head.call("InternalKVPut", key=name.encode(), value=b"package")
        head.call("PinRuntimeEnvURI", uri=name, expiration_s=seconds)

    def is_due_in_an_hour():
        (drain,) = head.call("GetDrainingNodes").draining_nodes
        return abs(drain.draining_deadline_timestamp_ms / 1000 - time.time() - 3600) < 300

    pin("gcs://kept", 3600)
    home.muster("drain", "m1", "--deadline", "1h")
    assert not is_due_in_an_hour()
    offset.write_text("+0\n")
    eventually(is_due_in_an_hour)
    # Deadlines are met in order, so once this pin has expired the GCS has seen to all that were due before.
    for restarts in (False, True):
        if restarts:
            head.restart()
        pin("gcs://brief", 1)
        eventually(lambda: not head.call("InternalKVExists", key=b"gcs://brief").exists)
    assert head.call("InternalKVExists", key=b"gcs://kept").exists
    assert is_due_in_an_hour()
    assert "ShutdownRaylet" not in raylet.asked


def test_the_log_names_the_namespace_whether_it_was_empty_and_callers_of_another_cluster(home):
    flags = redis_flags(Redis(home))
    head = Head(home, *flags, config={"external_storage_namespace": "main"})
    cluster = head.call("GetClusterId").cluster_id.hex()
    assert re.search("it was empty.*namespace.*main", head.daemon.output)
    head.restart()
    assert re.search(f"it holds a cluster.*namespace.*main.*{cluster}", head.daemon.output)

    mistyped = Head(home, *flags, config={"external_storage_namespace": "mian"})
    assert re.search("it was empty.*namespace.*mian", mistyped.daemon.output)
    for _ in range(300):
        assert mistyped.call.start("CheckAlive", metadata=[("ray_cluster_id", cluster)]).exception()
    refusals = eventually(lambda: re.findall(f"of another cluster.*CheckAlive.*{cluster}", mistyped.daemon.output))
    assert len(refusals) < 200


def test_each_transition_of_a_job_a_group_and_an_actor_is_logged_with_its_cause_and_counted(home, raylets):
    head = Head(home)
    raylets(head, "CPU")

    def count(metric, state):
        text = http_get(f"http://{head.call.address}/metrics", TOKEN)[1]
        return float(re.search(rf'{metric}{{state="{state}"}} (\S+)', text)[1])

    head.call("AddJob", data={"job_id": JOB})
    head.call("RegisterActor", **actor())
    placed = head.group(1, {"CPU": 1})
    eventually(lambda: head.is_ready(placed))
    assert (count("muster_ray_jobs", "RUNNING"), count("muster_ray_placement_groups", "CREATED")) == (1, 1)
    head.call("KillActorViaGcs", actor_id=ACTOR, no_restart=True)
    head.call("RemovePlacementGroup", placement_group_id=placed)
    head.call("MarkJobFinished", job_id=JOB)
    assert [count("muster_ray_jobs", "RUNNING"), count("muster_ray_jobs", "FINISHED")] == [0, 1]
    assert [count("muster_ray_actors", "DEPENDENCIES_UNREADY"), count("muster_ray_actors", "DEAD")] == [0, 1]
    assert "ray.kill" in home.muster("why", "a")

    output = head.daemon.says("job is FINISHED").output
    assert re.findall(r"\b(job|group|actor) is ([A-Z_]+)", output) == [
        ("job", "RUNNING"),
        ("actor", "DEPENDENCIES_UNREADY"),
        *[("group", state) for state in ("PENDING", "PREPARED", "CREATED")],
        ("actor", "DEAD"),
        ("group", "REMOVED"),
        ("job", "FINISHED"),
    ]
    assert re.search(f"actor is DEAD.*{ACTOR.hex()}.*ray.kill", output)
