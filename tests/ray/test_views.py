"""Real raylets whose views of each other are missing or old.

Work is submitted from an actor on the node "a", so that its raylet is the one that decides. Views are thinned, as in
the largest fleet, and no driver is on that node.
"""

import re

import pytest
import ray
from clients import connect
from harness import http_get
from ray.core.generated.gcs_service_pb2 import GetAllResourceUsageReply
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from relay import start_relay
from testbed import Testbed, eventually, free, get, inside, is_pending
from workloads import Tally, locate


@pytest.fixture(scope="module")
def cluster():
    # A raylet's timer would undo its edits to its copy, and so hide the lack of a view.
    config = {"ray_syncer_message_refresh_interval_ms": 600_000}
    with Testbed(config=config, env={"MUSTER_ALWAYS_THIN_VIEWS": "1"}) as bed:
        bed.add_node("head", cpus=0)
        bed.relay = start_relay(bed.address)
        for name in "ab":
            bed.add_node(name, resources={"slot": 1}, gcs_address=bed.relay.address())
        yield bed


@pytest.fixture
def owner(bed):
    owner = Tally.options(resources={"a": 1}).remote()
    get(owner.pid.remote())
    yield owner
    bed.relay.release()


def start(owner, **options):
    """Returns an actor that `owner` owns."""
    return get(owner.call.remote(lambda: Tally.options(**options).remote()))


def submit(owner, **options):
    """Returns a task that `owner` has submitted."""
    return get(owner.call.remote(lambda: [locate.options(**options).remote()]))[0]


def fill(node):
    """Returns an actor that holds the node's one slot."""
    holder = Tally.options(resources={"slot": 1, node: 1}).remote()
    get(holder.pid.remote())
    return holder


def until_told(bed, receiver, origin, slots):
    eventually(lambda: bed.relay.free(bed.ids[receiver], bed.ids[origin]).get("slot", 0) == slots)


def demands(bed):
    with connect(bed.address, bed.token) as channel:
        reply = channel.unary_unary("/ray.rpc.NodeResourceInfoGcsService/GetAllResourceUsage")(b"")
    return GetAllResourceUsageReply.FromString(reply).resource_usage_data.resource_load_by_shape.resource_demands


def refusals(bed):
    metrics = http_get(f"http://{bed.address}/metrics", bed.token)[1]
    return int(re.search(r"^muster_ray_refused_leases_total (\d+)", metrics, re.M)[1])


def test_a_task_waits_beside_a_free_node_or_bundle_until_a_view_comes(bed, owner):
    _here, there = fill("a"), fill("b")
    until_told(bed, "a", "b", slots=0)
    bed.relay.hold(bed.ids["a"])
    ray.kill(there)
    group = placement_group([{"b": 1, "CPU": 1}])
    assert group.wait(60) and eventually(lambda: free("slot"))
    tasks = [submit(owner, resources={"slot": 1}), submit(owner, scheduling_strategy=inside(group, 0))]
    assert not ray.wait(tasks, timeout=1.5)[0]
    bed.relay.release()
    assert get(tasks) == [bed.ids["b"]] * 2


def test_full_nodes_that_believe_each_other_free_refuse_an_actor_ever_more_slowly_until_the_gcs_finds_room(bed, owner):
    until_told(bed, "a", "b", slots=1)
    until_told(bed, "b", "a", slots=1)
    bed.relay.hold(bed.ids["a"], bed.ids["b"])
    _holders, before = (fill("a"), fill("b")), refusals(bed)
    # It is so small that its owner's raylet can subtract it a hundred times.
    actor = start(owner, resources={"slot": 0.01})
    eventually(lambda: refusals(bed) > before + 6)
    settled = refusals(bed)
    assert is_pending(actor.node.remote(), 2) and refusals(bed) <= settled + 4
    roomy = bed.add_node("roomy", resources={"slot": 1})
    assert get(actor.node.remote()) == roomy and bed.relay.free(bed.ids["a"], roomy) is None


def test_a_pinned_actor_starts_on_a_node_of_which_there_is_no_view_while_a_task_is_reported_infeasible(bed, owner):
    bed.relay.hold(bed.ids["a"])
    new = bed.add_node("new", cpus=3)
    pins = [{"scheduling_strategy": NodeAffinitySchedulingStrategy(new, soft)} for soft in (False, True)]
    pins.append({"label_selector": {"ray.io/node-id": new}})
    actors = [start(owner, num_cpus=1, **pin) for pin in pins]
    assert get([actor.node.remote() for actor in actors]) == [new] * len(pins)
    assert bed.relay.free(bed.ids["a"], new) is None

    task = submit(owner, num_cpus=0, resources={"new": 1})
    eventually(lambda: [demand for demand in demands(bed) if demand.num_infeasible_requests_queued])
    bed.relay.release()
    assert get(task) == new


def test_an_actor_starts_in_a_bundle_of_which_its_owners_raylet_has_no_view(bed, owner):
    bed.relay.hold(bed.ids["a"])
    blocker = placement_group([{"b": 10}])
    assert blocker.wait(60)
    group = placement_group([{"b": 1, "CPU": 1}] * 2)
    early = start(owner, num_cpus=1, scheduling_strategy=inside(group, 0))
    assert not ray.wait([early.node.remote()], timeout=0.5)[0]
    remove_placement_group(blocker)
    assert get(early.node.remote()) == bed.ids["b"]
    in_any_bundle = start(owner, num_cpus=1, scheduling_strategy=inside(group))
    assert get(in_any_bundle.node.remote()) == bed.ids["b"]


def test_each_short_task_is_followed_by_a_view_that_undoes_its_subtraction(bed, owner):
    _here = fill("a")
    # Each is of another shape, and so needs a lease of its own.
    for number in range(1, 7):
        assert get(submit(owner, resources={"slot": 1}, memory=number)) == bed.ids["b"]
