"""The protocol, below Ray's clients: the same questions to stock and to us, and what only we promise."""

import queue
import random

import grpc
import pytest
from bare import SERVER, SERVICES, STOCK, TOKEN, Client, launch, node
from google.protobuf import json_format, message_factory
from harness import ROOT, Redis, eventually
from mutation import fuzz
from ray.core.generated import common_pb2
from test_wire_format import compile_ours, syncer_messages

JOB, WORKER, SUBSCRIBER = b"\x01\0\0\0", b"w" * 28, b"s" * 28
ACTOR, GROUP, TASK = b"a" * 12 + JOB, b"g" * 14 + JOB, b"t" * 20 + JOB
OWNER = {"node_id": node(1)["node_id"], "worker_id": WORKER, "ip_address": "127.0.0.1", "port": 9}
PATIENT = {"health_check_initial_delay_ms": 600_000}
# Times, random ids, and free text.
INCIDENTAL = {
    "timestamp",
    "start_time",
    "end_time",
    "end_time_ms",
    "message",
    "stats",
    "placement_group_creation_timestamp_ms",
    "publisher_id",
    "sequence_id",
}


def subscribe(channel, key=b""):
    return {
        "subscriber_id": SUBSCRIBER,
        "commands": [{"channel_type": channel, "key_id": key, "subscribe_message": {}}],
    }


def group(number=GROUP, **fields):
    bundle = {"bundle_id": {"placement_group_id": number}, "unit_resources": {"CPU": 99}}
    return {
        "placement_group_spec": {
            "placement_group_id": number,
            "name": "g",
            "bundles": [bundle],
            "creator_job_id": JOB,
            **fields,
        }
    }


def actor(number=ACTOR):
    creation = {"actor_id": number, "name": "a", "ray_namespace": "n", "is_detached": True, "max_actor_restarts": 2}
    function = {"python_function_descriptor": {"class_name": "C", "function_name": "__init__"}}
    spec = {"type": "ACTOR_CREATION_TASK", "job_id": JOB, "task_id": b"\xff" * 8 + number, "caller_address": OWNER}
    return {
        "task_spec": {
            **spec,
            "function_descriptor": function,
            "actor_creation_task_spec": creation,
            "required_resources": {"CPU": 1},
        }
    }


def task_event(**fields):
    return {"data": {"job_id": JOB, "events_by_task": [{"task_id": TASK, "job_id": JOB, **fields}]}}


CONVERSATION = [
    ("GetNextJobID", {}),
    ("GetInternalConfig", {}),
    ("InternalKVGet", {"key": b"missing"}),
    ("InternalKVPut", {"key": b"@namespace_x", "value": b"v"}),
    *[
        ("InternalKVPut", {"namespace": b"n", "key": b"k1", "value": value, "overwrite": overwrite})
        for value, overwrite in [(b"1", False), (b"2", False), (b"3", True)]
    ],
    ("InternalKVMultiGet", {"namespace": b"n", "keys": [b"k1", b"k2"]}),
    ("InternalKVKeys", {"namespace": b"n", "prefix": b"k"}),
    ("InternalKVDel", {"namespace": b"n", "key": b"k", "del_by_prefix": True}),
    ("InternalKVExists", {"namespace": b"n", "key": b"k1"}),
    ("Control.GcsSubscriberCommandBatch", subscribe(7)),
    ("Control.GcsSubscriberCommandBatch", subscribe(9)),
    ("RegisterNode", {"node_info": node(1, node_name="one", is_head_node=True)}),
    ("Control.GcsSubscriberPoll", {"subscriber_id": SUBSCRIBER}),
    ("RegisterNode", {"node_info": node(2)}),
    ("UnregisterNode", {"node_id": node(2)["node_id"], "node_death_info": {"reason": 1, "reason_message": "bye"}}),
    ("CheckAlive", {"node_ids": [node(number)["node_id"] for number in (1, 2, 3)]}),
    ("GetAllNodeInfo", {"node_selectors": [{"node_name": "one"}]}),
    ("GetAllNodeInfo", {"state_filter": "DEAD"}),
    ("GetAllNodeAddressAndLiveness", {"node_ids": [node(2)["node_id"]]}),
    ("GetAllAvailableResources", {}),
    ("GetAllTotalResources", {}),
    ("GetDrainingNodes", {}),
    ("AddJob", {"data": {"job_id": JOB, "driver_address": OWNER, "config": {"ray_namespace": "n"}}}),
    ("MarkJobFinished", {"job_id": b"\x09\0\0\0"}),
    ("GetAllJobInfo", {"limit": -1}),
    ("GetAllJobInfo", {"skip_is_running_tasks_field": True}),
    ("GetWorkerInfo", {"worker_id": WORKER}),
    ("UpdateWorkerDebuggerPort", {"worker_id": WORKER, "debugger_port": 5}),
    ("AddWorkerInfo", {"worker_data": {"worker_address": OWNER, "is_alive": True, "pid": 7}}),
    ("UpdateWorkerNumPausedThreads", {"worker_id": WORKER, "num_paused_threads_delta": 2}),
    ("GetAllWorkerInfo", {"filters": {"exist_paused_threads": True}}),
    ("GetActorInfo", {"actor_id": ACTOR}),
    ("CreateActor", actor()),
    ("KillActorViaGcs", {"actor_id": ACTOR, "no_restart": True}),
    ("RestartActorForLineageReconstruction", {"actor_id": ACTOR}),
    ("ReportActorOutOfScope", {"actor_id": ACTOR}),
    ("GetNamedActorInfo", {"name": "a", "ray_namespace": "n"}),
    *[("RegisterActor", actor(number)) for number in (ACTOR, ACTOR, b"b" * 12 + JOB)],
    ("GetNamedActorInfo", {"name": "a", "ray_namespace": "n"}),
    ("ListNamedActors", {"all_namespaces": True}),
    ("KillActorViaGcs", {"actor_id": ACTOR, "no_restart": True}),
    ("GetAllActorInfo", {"filters": {"state": "DEAD"}}),
    ("GetPlacementGroup", {"placement_group_id": GROUP}),
    ("RemovePlacementGroup", {"placement_group_id": GROUP}),
    *[("CreatePlacementGroup", group(number, strategy="STRICT_SPREAD")) for number in (GROUP, GROUP, b"h" * 14 + JOB)],
    ("GetNamedPlacementGroup", {"name": "g", "ray_namespace": "n"}),
    ("RemovePlacementGroup", {"placement_group_id": GROUP}),
    ("WaitPlacementGroupUntilReady", {"placement_group_id": GROUP}),
    ("GetAllPlacementGroup", {}),
    ("AddTaskEventData", task_event(state_updates={"state_ts_ns": {8: 20}, "worker_pid": 7})),
    ("AddTaskEventData", task_event(task_info={"name": "Work", "job_id": JOB}, state_updates={"state_ts_ns": {1: 10}})),
    (
        "GetTaskEvents",
        {"filters": {"state_filters": [{"state": "running"}], "task_name_filters": [{"task_name": "WORK"}]}},
    ),
    ("GetTaskEvents", {"limit": 0}),
    ("ReportWorkerFailure", {"worker_failure": {"worker_address": OWNER, "exit_type": 3, "exit_detail": "done"}}),
    ("GetWorkerInfo", {"worker_id": WORKER}),
    ("Autoscaler.DrainNode", {"node_id": node(3)["node_id"]}),
    ("Autoscaler.DrainNode", {"node_id": node(1)["node_id"], "deadline_timestamp_ms": -1}),
    ("ResizeRayletResourceInstances", {"node_id": node(3)["node_id"]}),
    ("ReportClusterConfig", {"cluster_config": {"max_resources": {"CPU": 8}}}),
    ("InternalKVGet", {"namespace": b"__autoscaler", "key": b"__autoscaler_cluster_config"}),
    ("PinRuntimeEnvURI", {"uri": "gcs://package", "expiration_s": 5}),
    ("NodeInfo.DrainNode", {"drain_node_data": [{"node_id": node(2)["node_id"]}]}),
]


def essence(value):
    if isinstance(value, dict):
        kept = {key: essence(item) for key, item in value.items() if key not in INCIDENTAL}
        return {key: item for key, item in kept.items() if item != {}}
    return [essence(item) for item in value] if isinstance(value, list) else value


def test_stock_and_ours_give_the_same_answers(home):
    def answer(client, name, fields):
        call = client.start(name, **fields)
        if call.exception():
            return call.code(), call.details()
        return essence(json_format.MessageToDict(call.result(), preserving_proto_field_name=True))

    clients = [Client(launch(home, program, config=PATIENT)) for program in (SERVER, STOCK)]
    ours, stocks = ([(name, answer(client, name, fields)) for name, fields in CONVERSATION] for client in clients)
    assert [pair for pair in zip(ours, stocks, strict=True) if pair[0] != pair[1]] == []


def test_every_declared_rpc_of_the_gcs_has_a_route(home, tmp_path):
    served_by_others = {"NodeManagerService", "CoreWorkerService", "MetricsService", "EventAggregatorService"}
    of_older_releases = "InternalPubSubGcsService/", "JobInfoGcsService/ReportJobError"
    _, files = compile_ours(ROOT / "proto", tmp_path / "descriptors")
    services = [each for file in files for name, each in file.services_by_name.items() if name not in served_by_others]
    paths = [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
    paths = [path for path in paths if not any(old in path for old in of_older_releases)]
    planted = f"/{services[0].full_name}/Undeclared"
    channel = Client(launch(home)).channel
    # No message starts so, and a method that has a route says that it cannot read it.
    codes = {path: channel.unary_unary(path).future(b"\xff", timeout=30).code() for path in [*paths, planted]}
    assert len(paths) > 60
    assert [path for path, code in codes.items() if code == grpc.StatusCode.UNIMPLEMENTED] == [planted]


def test_the_cluster_id_is_checked_as_stock_checks_it(home):
    client = Client(launch(home))
    own, nil, other = client("GetClusterId").cluster_id.hex(), "f" * 56, "1" * 56
    for name, accepted in [("GetClusterId", nil), ("CheckAlive", own)]:
        assert [
            each
            for each in (own, nil, other)
            if not client.start(name, metadata=[("ray_cluster_id", each)]).exception()
        ] == [accepted]


def test_a_creation_task_is_handed_back_with_the_fields_that_we_do_not_know(home):
    client, unknown = Client(launch(home)), b"\xf8\x7f\x2a"
    spec = common_pb2.TaskSpec.FromString(common_pb2.TaskSpec(**actor()["task_spec"]).SerializeToString() + unknown)
    client("RegisterActor", task_spec=spec)
    assert client("GetNamedActorInfo", name="a", ray_namespace="n").task_spec.SerializeToString().endswith(unknown)


def test_constant_reads_do_not_wait_behind_registrations(home):
    """The store is stopped, so the registrations wait for as long as the test likes."""
    redis = Redis(home)
    client = Client(launch(home, SERVER, "--redis_address=127.0.0.1", f"--redis_port={redis.port}", config=PATIENT))
    with redis.daemon.paused():
        burst = [client.start("RegisterNode", node_info=node(number)) for number in range(1, 1001)]
        assert client("GetClusterId").cluster_id
        assert client("GetInternalConfig").config
        assert not any(call.done() for call in burst)
    assert [call.result().status.code for call in burst] == [0] * 1000


def test_messages_are_sent_until_acknowledged_and_a_second_poll_releases_the_first(home):
    client = Client(launch(home))

    def publish(*keys):
        client(
            "Observability.GcsPublish",
            pub_messages=[{"channel_type": 7, "key_id": key, "log_batch_message": {}} for key in keys],
        )

    def poll(**fields):
        return client.start("Observability.GcsSubscriberPoll", subscriber_id=SUBSCRIBER, **fields)

    client("Observability.GcsSubscriberCommandBatch", **subscribe(7, b"mine"))
    publish(b"mine", b"theirs", b"mine")
    first = poll().result()
    assert len(first.pub_messages) == 2
    assert poll(max_processed_sequence_id=99, publisher_id=bytes(28)).result() == first
    seen = {"publisher_id": first.publisher_id, "max_processed_sequence_id": first.pub_messages[-1].sequence_id}
    held = [poll(**seen), poll(**seen)]
    (released,) = eventually(lambda: [call for call in held if call.done()])
    assert (released.result().publisher_id, list(released.result().pub_messages)) == (first.publisher_id, [])
    publish(b"mine")
    assert sum(len(call.result().pub_messages) for call in held) == 1


def test_a_stalled_reader_of_logs_is_bounded_and_costs_another_nothing(home):
    client = Client(launch(home))
    home.env.update(MUSTER_GCS=client.address, MUSTER_TOKEN=TOKEN)
    client("Observability.GcsSubscriberCommandBatch", **subscribe(7))
    client("Observability.GcsSubscriberCommandBatch", **{**subscribe(7), "subscriber_id": WORKER})
    seen = {}
    for number in range(80):
        client(
            "Observability.GcsPublish",
            pub_messages=[{"channel_type": 7, "log_batch_message": {"lines": [str(number), "x" * 2**20]}}],
        )
        reply = client("Observability.GcsSubscriberPoll", subscriber_id=WORKER, **seen)
        assert [message.log_batch_message.lines[0] for message in reply.pub_messages] == [str(number)]
        seen = {"publisher_id": reply.publisher_id, "max_processed_sequence_id": reply.pub_messages[0].sequence_id}
    (backlog,) = [table for table in home.json("status")["tables"] if table["name"] == "ray_log_backlog"]
    assert 30 << 20 < backlog["bytes"] < 35 << 20


def test_task_events_beyond_the_limit_evict_the_finished_first(home):
    client = Client(launch(home, config={"task_events_max_num_task_in_gcs": 2}))
    for name, state in [("old", 8), ("end", 11), ("new", 8), ("end", 11)]:
        task = name.encode().ljust(20) + JOB
        event = {"task_id": task, "job_id": JOB, "task_name": name}
        change = {"task_id": task, "job_id": JOB, "state_transitions": [{"state": state, "timestamp": {"seconds": 1}}]}
        client(
            "AddEvents", events_data={"events": [{"task_lifecycle_event": change}, {"task_definition_event": event}]}
        )
    reply = client("GetTaskEvents")
    assert ([task.task_info.name for task in reply.events_by_task], reply.num_status_task_events_dropped) == (
        ["new", "old"],
        1,
    )


@pytest.mark.parametrize("program", [STOCK, SERVER])
def test_a_task_that_comes_through_the_aggregator_is_named_as_stock_names_it(home, program):
    client = Client(launch(home, program))
    functions = [
        ("PYTHON", "", "outer.<locals>.inner"),
        ("PYTHON", "outer.<locals>.Class", "Base.method"),
        ("JAVA", "io.ray.Class", "method"),
    ]
    for number, (language, class_name, function_name) in enumerate(functions):
        event = {
            "task_id": bytes([number]) * 20 + JOB,
            "job_id": JOB,
            "language": language,
            "task_func": {
                f"{language.lower()}_function_descriptor": {"class_name": class_name, "function_name": function_name}
            },
        }
        events = [{"event_type": "TASK_DEFINITION_EVENT", "task_definition_event": event}]
        client("AddEvents", events_data={"events": events})
    names = {task.task_info.func_or_class_name for task in client("GetTaskEvents").events_by_task}
    assert names == {"inner", "Class.method", "io.ray.Class.method"}


def test_whoever_asks_for_a_node_that_is_starting_is_answered_when_it_has_registered(home):
    client = Client(launch(home, config=PATIENT))

    def ask(number):
        return client.start(
            "GetAllNodeInfo", state_filter="ALIVE", node_selectors=[{"node_id": node(number)["node_id"]}]
        )

    starting, unknown = ask(1), ask(2)
    assert not client("GetAllNodeInfo").node_info_list and not starting.done()
    client("RegisterNode", node_info=node(1))
    assert [len(call.result().node_info_list) for call in (starting, unknown)] == [1, 0]


class Stream:
    """One raylet's end of the syncer."""

    def __init__(self, client, number):
        types = {
            name: message_factory.GetMessageClass(kind)
            for name, kind in syncer_messages().message_types_by_name.items()
        }
        self.id, self._batch, self._view = (
            node(number)["node_id"],
            types["RaySyncMessageBatch"],
            types["ResourceViewSyncMessage"],
        )
        client("RegisterNode", node_info=node(number))
        self._outbox = queue.Queue()
        call = client.channel.stream_stream(
            "/ray.rpc.syncer.RaySyncer/StartSync", self._batch.SerializeToString, self._batch.FromString
        )
        self.call = call(iter(self._outbox.get, None), metadata=[("node_id", self.id.hex())], timeout=60)
        assert dict(self.call.initial_metadata())["node_id"] == "0" * 56

    def send(self, version, cpus, origin=None, padding=0):
        view = self._view(resources_total={"CPU": 2}, resources_available={"CPU": cpus}, node_activity=["x" * padding])
        self._outbox.put(
            self._batch(
                messages=[{"version": version, "node_id": origin or self.id, "sync_message": view.SerializeToString()}]
            )
        )

    def receive(self):
        return [(message.node_id[-1], message.version) for message in next(self.call).messages]


def test_the_syncer_relays_the_newest_view_to_everyone_but_its_origin(home):
    client = Client(launch(home, config=PATIENT))
    one, two = Stream(client, 1), Stream(client, 2)
    one.send(0, 2)
    assert two.receive() == [(1, 0)]
    client("RegisterNode", node_info=node(9))
    client("UnregisterNode", node_id=node(9)["node_id"])
    for version, origin in [(0, one.id), (3, node(9)["node_id"]), (5, two.id)]:
        two.send(version, -1, origin)
    assert one.receive() == [(2, 5)]
    assert Stream(client, 3).receive() == [(1, 0), (2, 5)]
    available = {
        entry.node_id[-1]: dict(entry.resources_available)
        for entry in client("GetAllAvailableResources").resources_list
    }
    assert available == {1: {"CPU": 2}, 2: {}, 3: {"CPU": 2}}

    # While nobody reads, more is sent than any buffer on the way could hold.
    for version in range(1, 201):
        one.send(version, 1 if version < 200 else 0.5, padding=2**20)
    eventually(
        lambda: (
            {"CPU": 0.5} in [entry.resources_available for entry in client("GetAllAvailableResources").resources_list]
        )
    )
    received = []
    while (1, 200) not in received:
        received += two.receive()
    assert received == sorted(received)
    assert len(received) < 100

    Stream(client, 1)
    assert list(one.call) == []
    assert one.call.code() == grpc.StatusCode.OK


@pytest.mark.parametrize("seed", [1, 2])
def test_mutated_requests_leave_the_gcs_up_and_whole_and_its_store_readable(home, seed):
    env = {
        "MUSTER_CHECK_INVARIANTS": "1",
        "RAY_gcs_storage": "rocksdb",
        "RAY_gcs_storage_path": str(home.directory / "store"),
    }
    methods, rng = [method for service in SERVICES.values() for method in service.methods], random.Random(seed)
    held_open = {
        "GcsSubscriberPoll",
        "WaitPlacementGroupUntilReady",
        "CreateActor",
        "RestartActorForLineageReconstruction",
    }
    for _ in range(2):
        gcs = launch(
            home,
            env=env,
            config={"maximum_gcs_dead_node_cached_count": 1, "maximum_gcs_destroyed_actor_cached_count": 1},
        )
        client = Client(gcs)
        assert fuzz(client.channel, methods, rng, 4000, held_open) > 3000
        assert gcs.process.poll() is None, gcs.output
        gcs.kill()
    assert Client(launch(home, env=env))("GetAllActorInfo").total > 0
