"""A GCS that Ray started, when its Redis is away or wanted by another."""

import signal
import subprocess

import grpc
import pytest
from bare import SERVER, Client, launch
from clients import connect, refusal
from harness import Redis
from ray.experimental import internal_kv as kv
from testbed import Testbed, eventually, get
from workloads import Tally


def test_a_gcs_that_cannot_restore_rays_tables_fences_nobody(home):
    redis = Redis(home)
    flags = "--redis_address=127.0.0.1", f"--redis_port={redis.port}"
    healthy = Client(launch(home, SERVER, *flags))
    subprocess.run(["redis-cli", "-p", str(redis.port), "hset", "RAYdefault@ACTOR", "id", "no record"], check=True)
    assert launch(home, SERVER, *flags).says("ACTOR").wait() == 1
    assert healthy("InternalKVPut", key=b"key", value=b"value").added


@pytest.fixture(scope="module")
def cluster():
    with Testbed(storage="redis") as bed:
        bed.add_node("head")
        yield bed


def test_ray_rides_out_a_frozen_redis_for_which_its_calls_are_refused(bed):
    actor = Tally.remote()
    assert get(actor.add.remote()) == 1
    kv._internal_kv_put(b"key", b"value")
    call = connect(f"127.0.0.1:{bed.port}", bed.token).unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
    redis = bed._services[0].process
    redis.send_signal(signal.SIGSTOP)
    try:
        assert eventually(lambda: refusal(call, b"")).code() == grpc.StatusCode.UNAVAILABLE
        waiting = Tally.remote()
        assert get(actor.add.remote()) == 2
    finally:
        redis.send_signal(signal.SIGCONT)
    assert get(waiting.add.remote()) == 1
    assert (get(actor.add.remote()), kv._internal_kv_get(b"key")) == (3, b"value")
