"""Real raylets whose views of each other are missing or old.

Work is submitted from an actor on the node "a", so that its raylet is the one that decides.
"""

import pytest
import ray
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from relay import start_relay
from testbed import Testbed, get, inside
from workloads import Tally


@pytest.fixture(scope="module")
def cluster():
    with Testbed() as bed:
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


def test_a_pinned_actor_starts_on_a_node_of_which_its_owners_raylet_has_no_view(bed, owner):
    bed.relay.hold(bed.ids["a"])
    new = bed.add_node("new", cpus=3)
    pins = [{"scheduling_strategy": NodeAffinitySchedulingStrategy(new, soft)} for soft in (False, True)]
    pins.append({"label_selector": {"ray.io/node-id": new}})
    actors = [start(owner, num_cpus=1, **pin) for pin in pins]
    assert get([actor.node.remote() for actor in actors]) == [new] * len(pins)
    assert bed.relay.free(bed.ids["a"], new) is None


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
