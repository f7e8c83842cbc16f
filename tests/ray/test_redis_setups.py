"""The kinds of Redis that Ray's guides name."""

import shutil
import signal
import subprocess

import pytest
from bare import SERVER, launch
from harness import Redis, eventually, free_port, make_certificates
from mocks import Head


def ask(port, *command):
    return subprocess.run(["redis-cli", "-p", str(port), *map(str, command)], capture_output=True, text=True).stdout


def flags(port):
    return "--redis_address=127.0.0.1", f"--redis_port={port}"


def start_redis(home, *options):
    (directory := home.directory / f"redis-{free_port()}").mkdir()
    return Redis(home, "--dir", directory, "--repl-diskless-sync-delay", 0, *options, persistent=False)


def cluster_of(home, *slots):
    """A primary for each range of slots, and last a node that has none."""
    nodes = [start_redis(home, "--cluster-enabled", "yes") for _ in range(len(slots) + 1)]
    for node, (first, last) in zip(nodes, slots, strict=False):
        ask(node.port, "cluster", "addslotsrange", first, last)
        ask(node.port, "cluster", "meet", "127.0.0.1", nodes[-1].port)
    eventually(lambda: all("cluster_state:ok" in ask(node.port, "cluster", "info") for node in nodes))
    return nodes


def test_a_cluster_of_one_shard_is_reached_through_its_replica_and_filled_again(home):
    primary, replica = cluster_of(home, (0, 16383))
    ask(replica.port, "cluster", "replicate", ask(primary.port, "cluster", "myid").strip())
    head = Head(home, *flags(replica.port))
    home.muster("kv", "put", "key", "value")
    ask(primary.port, "flushall")
    eventually(lambda: ask(primary.port, "hget", "RAYdefault@KV", "key") == "value\n")
    head.restart()
    assert home.muster("kv", "get", "key") == "value"


def test_a_clusters_failover_is_followed_when_the_given_node_is_gone(home):
    primary, replica = cluster_of(home, (0, 16383))
    ask(replica.port, "cluster", "replicate", ask(primary.port, "cluster", "myid").strip())
    eventually(lambda: "state=online" in ask(primary.port, "info", "replication"))
    Head(home, *flags(primary.port))
    primary.daemon.kill()
    ask(replica.port, "cluster", "failover", "takeover")
    eventually(lambda: home.try_muster("kv", "put", "key", "value").returncode == 0)
    assert ask(replica.port, "hget", "RAYdefault@KV", "key") == "value\n"


def test_a_cluster_of_several_shards_is_refused(home):
    first, *_ = cluster_of(home, (0, 9999), (10000, 16383))
    assert launch(home, SERVER, *flags(first.port)).says("2 shards").wait() == 1


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_sentinels_failover_loses_no_write_though_the_replica_lagged(home, fault):
    primary = start_redis(home)
    replica = start_redis(home, "--replicaof", "127.0.0.1", primary.port)
    eventually(lambda: "state=online" in ask(primary.port, "info", "replication"))
    port, config = free_port(), home.directory / "sentinel.conf"
    watch = f"sentinel monitor main 127.0.0.1 {primary.port} 1\nsentinel down-after-milliseconds main 1500"
    config.write_text(f"bind 127.0.0.1\nport {port}\n{watch}\n")
    sentinel = home.spawn(shutil.which("redis-server"), config, "--sentinel").says("+slave")
    Head(home, *flags(port))

    ask(replica.port, "config", "set", "masterauth", "cuts it off")
    ask(primary.port, "client", "kill", "type", "replica")
    home.muster("kv", "put", "before", "acknowledged")
    assert ask(replica.port, "hexists", "RAYdefault@KV", "before") == "0\n"
    primary.daemon.signal(fault)
    sentinel.says("+switch-master")
    eventually(lambda: home.try_muster("kv", "put", "after", "").returncode == 0)
    assert ask(replica.port, "hget", "RAYdefault@KV", "before") == "acknowledged\n"


def test_a_redis_that_is_late_is_waited_for_as_long_as_ray_says(home):
    redis = start_redis(home)
    redis.daemon.kill()
    patient = launch(home, SERVER, *flags(redis.port)).says("waiting for Redis")
    assert launch(home, SERVER, *flags(redis.port), config={"redis_db_connect_retries": 1}).wait() == 1
    redis.start()
    patient.says("is serving")


def openssl(directory, command):
    subprocess.run(["openssl", *command.split()], cwd=directory, check=True, capture_output=True)


@pytest.mark.parametrize("protocol", ["TLSv1.2", "TLSv1.3"])
@pytest.mark.parametrize("certificate", ["node", "plain", "ca"])
def test_any_certificate_that_the_named_authority_vouches_for_is_taken_and_no_other(home, certificate, protocol):
    """One names another host, one has no extensions and so may be of version 1, and one is the authority's own."""
    files, port = make_certificates(home.directory / "tls", "DNS:elsewhere"), free_port()
    openssl(files, "req -newkey rsa:2048 -nodes -subj /CN=10.0.0.1 -keyout plain.key -out plain.csr")
    openssl(files, "x509 -req -in plain.csr -CA ca.crt -CAkey ca.key -set_serial 2 -days 2 -out plain.crt")
    chain, key = files / f"{certificate}.crt", files / f"{certificate}.key"
    tls = ["--tls-port", port, "--tls-cert-file", chain, "--tls-key-file", key, "--tls-ca-cert-file", files / "ca.crt"]
    start_redis(home, *tls, "--tls-protocols", protocol)
    (trusted := home.directory / "trusted").mkdir()
    shutil.copy(files / "ca.crt", trusted)
    openssl(trusted, "rehash .")

    def start(**env):
        env.update(RAY_REDIS_CLIENT_CERT=str(files / "plain.crt"), RAY_REDIS_CLIENT_KEY=str(files / "plain.key"))
        return launch(home, SERVER, *flags(port), "--redis_enable_ssl=true", env=env)

    other = make_certificates(home.directory / "other")
    assert start(RAY_REDIS_CA_CERT=str(other / "ca.crt")).says("certificate").wait() == 1
    start(RAY_REDIS_CA_PATH=str(trusted)).says("is serving")
    if certificate == "node":
        # With the system's authorities, anyone's certificate would pass unless its name were checked.
        system = {"SSL_CERT_FILE": str(files / "ca.crt")}
        assert start(**system).says("certificate").wait() == 1
        start(RAY_REDIS_SERVER_NAME="elsewhere", **system).says("is serving")
