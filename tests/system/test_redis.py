"""A store in Redis: several GCSs on one, and a Redis that forgets, refuses, freezes or is full."""

import itertools
import re
import shutil
import signal
import subprocess
import time

import grpc
import pytest
from clients import connect, refusal
from harness import ROOT, Redis, eventually, free_port, http_get, one_line


def ask(redis, *words):
    argv = ["redis-cli", "-p", str(redis.port), *map(str, words)]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def redis(home):
    """It keeps nothing but what SAVE writes, and has a second user."""
    server = Redis(home, "--user", "muster", "on", ">pw", "~*", "&*", "+@all", persistent=False)
    server.as_user = server.url.replace("//", "//muster:pw@")
    return server


@pytest.mark.parametrize(
    ("table", "key", "value", "cause"),
    [
        ("MUSTER_META", "format", "999", "newer Muster"),
        ("MUSTER_RUN", "run", "not a record", "damaged"),
        ("MUSTER_META", "authority_key", "not a key", "damaged"),
    ],
)
def test_a_gcs_that_cannot_start_fences_nobody(home, redis, table, key, value, cause):
    healthy = home.start_gcs("--store", redis.url)
    ask(redis, "hset", f"RAYdefault@{table}", key, value)
    one_line(home.execute("gcs", "--listen", f"127.0.0.1:{free_port()}", "--store", redis.url), cause)
    home.muster("kv", "put", "key", "value")
    assert healthy.process.poll() is None


def test_a_gcs_that_is_cut_off_reads_nothing_once_its_successor_has_written(home, api, redis):
    first = home.start_gcs("--store", redis.as_user)
    home.muster("kv", "put", "key", "old")
    ask(redis, "acl", "setuser", "muster", "off")
    ask(redis, "client", "kill", "user", "muster")
    second = f"127.0.0.1:{free_port()}"
    home.start_gcs("--listen", second, "--store", redis.url)
    home.muster("kv", "put", "key", "new", "--gcs", second)

    get = api.kv_pb2_grpc.KvStub(connect(home.address, home.token)).Get
    assert refusal(get, api.kv_pb2.GetRequest(key=b"key")).code() == grpc.StatusCode.UNAVAILABLE
    one_line(home.try_muster("nodes"), "store is failing", "may have taken over")
    assert "FAILING" in home.muster("status")
    assert home.metric("muster_store_lease_held") == 0
    status, text = http_get(f"http://{home.address}/healthz")
    assert status == 200 and "store" in text

    ask(redis, "acl", "setuser", "muster", "on")
    first.says("standing by, and passing calls on")
    assert home.muster("kv", "get", "key") == "new"


def test_a_gcs_that_is_deposed_as_redis_goes_away_waits_and_stands_by(home, redis):
    first = home.start_gcs("--store", redis.url)
    with first.paused():
        home.start_gcs("--listen", f"127.0.0.1:{free_port()}", "--store", redis.url)
        # Connections that are open stay so, and through its own the first learns that it has been replaced.
        ask(redis, "config", "set", "bind", "127.0.0.2")
    first.says("waits for Redis")
    ask(redis, "-h", "127.0.0.2", "config", "set", "bind", "127.0.0.1")
    first.says("standing by")


def test_a_redis_that_returns_from_before_this_gcs_started_is_filled_again(home, redis):
    home.start_gcs("--store", redis.url)
    home.muster("kv", "put", "deleted", "old")
    ask(redis, "hset", "RAYdefault@other@KV", "key", "of another namespace")
    ask(redis, "save")
    home.restart_gcs()
    home.muster("kv", "del", "deleted")
    home.muster("kv", "put", "key", "acknowledged")
    redis.daemon.kill()
    redis.start()
    home.gcs.says("filled again")
    home.restart_gcs()
    assert (home.json("kv", "ls"), home.muster("kv", "get", "key")) == (["key"], "acknowledged")
    assert ask(redis, "hget", "RAYdefault@other@KV", "key") == "of another namespace"


def test_of_two_gcss_that_find_redis_empty_the_later_one_wins(home, redis):
    first = home.start_gcs("--store", redis.url)
    address = f"127.0.0.1:{free_port()}"
    with first.paused():
        second = home.start_gcs("--listen", address, "--store", redis.url)
        home.muster("kv", "put", "key", "acknowledged", "--gcs", address)
        second.signal(signal.SIGSTOP)
        ask(redis, "flushall")
    first.says("filled again")
    second.signal(signal.SIGCONT)
    first.says("taken over")
    assert eventually(lambda: ask(redis, "hget", "RAYdefault@KV", "key")) == "acknowledged"


def test_a_standby_takes_over_no_redis_that_has_forgotten_or_was_frozen(home, redis):
    leader = home.start_gcs("--store", redis.url)
    home.muster("kv", "put", "key", "acknowledged")
    standby = home.spawn("gcs", "--listen", f"127.0.0.1:{free_port()}", "--store", redis.url).says("standing by")
    with redis.daemon.paused():
        standby.says("does not answer")
    with leader.paused():
        ask(redis, "flushall")
        standby.says("has lost writes")
    leader.says("filled again")
    assert eventually(lambda: home.muster("kv", "get", "key")) == "acknowledged"
    assert "is serving" not in standby.output


def test_a_standby_does_not_read_tokens_that_have_not_changed(home, redis):
    home.start_gcs("--store", redis.url)
    home.muster("token", "create", "--user", "ann")
    home.spawn("gcs", "--listen", f"127.0.0.1:{free_port()}", "--store", redis.url).says("standing by")
    with subprocess.Popen(
        ["redis-cli", "-p", str(redis.port), "monitor"], stdout=subprocess.PIPE, text=True
    ) as monitor:
        reads = list(itertools.islice((line for line in monitor.stdout if "HSCAN" in line), 10))
        monitor.kill()
    assert len(reads) == 10 and all("MUSTER_META" in read for read in reads[2:])


def test_a_standby_leaves_the_lead_alone_after_a_refill_and_one_with_another_token_is_refused(home, redis):
    leader = home.start_gcs("--store", redis.url)
    stand_by = "gcs", "--store", redis.url, "--listen"
    one_line(
        home.execute(*stand_by, "127.0.0.1:0", env={"MUSTER_TOKEN": "other", "RUST_LOG": "error"}), "another token"
    )
    standby = home.spawn(*stand_by, f"127.0.0.1:{free_port()}").says("standing by")
    with leader.paused():
        ask(redis, "flushall")
        standby.says("has lost writes")
    leader.says("works again")
    assert home.json("status")["leader"] == home.address and "is serving" not in standby.output


@pytest.mark.parametrize(
    "damage", [["del", "RAYdefault@KV"], ["set", "RAYdefault@KV", "x"], ["del", "RAYdefault@MusterWriter"]]
)
def test_an_evicted_or_overwritten_key_is_mended_in_pieces(home, redis, damage):
    ask(redis, "eval", "for n = 1, 70000 do redis.call('HSET', 'RAYdefault@KV', n, n) end", 0)
    ask(redis, "config", "resetstat")
    home.start_gcs("--store", redis.url)
    calls = dict(line.split(",")[0].split(":calls=") for line in ask(redis, "info", "commandstats").splitlines()[1:])
    assert int(calls["cmdstat_hscan"]) < 200
    ask(redis, "config", "set", "client-query-buffer-limit", "1mb")
    ask(redis, *damage)
    home.gcs.says("filled again")
    assert ask(redis, "hlen", "RAYdefault@KV") == "70000"
    assert ask(redis, "keys", "*Draft*") == ""


def test_a_batch_with_a_command_that_redis_refuses_is_not_acknowledged(home, redis):
    home.start_gcs("--store", redis.as_user)
    home.muster("kv", "put", "key", "value")
    ask(redis, "acl", "setuser", "muster", "-hdel")
    deletion = home.spawn("muster", "kv", "del", "key")
    home.gcs.says("store is failing")
    assert deletion.process.poll() is None
    ask(redis, "acl", "setuser", "muster", "+hdel")
    assert deletion.wait() == 0
    assert ask(redis, "hexists", "RAYdefault@KV", "key") == "0"


def test_a_frozen_redis_shows_within_three_seconds(home, redis):
    home.start_gcs("--store", redis.url)
    with redis.daemon.paused():
        frozen_at = time.time()
        home.gcs.says("has not answered")
        assert home.gcs.log.stat().st_mtime - frozen_at < 3
        assert "not answer" in home.muster("status")
        assert home.metric("muster_store_up") == 0
    home.gcs.says("works again")
    home.muster("kv", "put", "key", "value")


def test_a_full_redis_takes_deletions_and_then_works_again(home, redis):
    home.start_gcs("--store", redis.url)
    home.muster("kv", "put", "large", stdin=bytes(12 << 20))
    ask(redis, "config", "set", "maxmemory", "8mb")
    home.gcs.says("it is full")
    waiting = home.spawn("muster", "kv", "put", "small", "value")
    eventually(lambda: home.metric('muster_table_entries{table="store_waiters"}') == 1)
    assert home.json("kv", "ls") == ["large"]
    assert home.muster("kv", "del", "large") == "1\n"
    assert waiting.wait() == 0


def test_a_sentinel_leads_to_a_numbered_database(home, redis):
    port, _ = start_sentinel(home, redis)
    home.start_gcs("--store", f"redis://127.0.0.1:{port}/3")
    home.muster("kv", "put", "key", "value")
    assert ask(redis, "-n", 3, "hget", "RAYdefault@KV", "key") == "value"


def test_the_acl_of_the_manual_is_enough(home, redis):
    (row,) = [line for line in (ROOT / "docs/storage.md").read_text().splitlines() if "For an ACL" in line]
    commands = ["+" + command.replace(" ", "|") for command in re.findall(r"`([A-Z ]+)`", row)]
    assert ask(redis, "acl", "setuser", "muster", "resetkeys", "~RAYdefault@*", "-@all", *commands) == "OK"
    leader, second = home.start_gcs("--store", redis.as_user), f"127.0.0.1:{free_port()}"
    standby = home.spawn("gcs", "--listen", second, "--store", redis.as_user).says("standing by")
    home.muster("token", "create", "--user", "ann")
    home.muster("kv", "put", "key", "value")
    ask(redis, "del", "RAYdefault@KV")
    leader.says("works again").process.terminate()
    standby.says("is serving")
    assert home.muster("kv", "del", "key", "--gcs", second) == "1\n"


def start_sentinel(home, primary, *settings):
    port = free_port()
    config = home.directory / f"sentinel-{port}.conf"
    settings = [f"monitor main 127.0.0.1 {primary.port} 1", *settings]
    config.write_text(f"bind 127.0.0.1\nport {port}\n" + "".join(f"sentinel {line}\n" for line in settings))
    return port, home.spawn(shutil.which("redis-server"), config, "--sentinel").says("+monitor")


def test_a_sentinel_needs_no_password_and_the_others_stand_in_for_it(home):
    redis = Redis(home, "--requirepass", "secret")
    (port, given), _ = (start_sentinel(home, redis, "auth-pass main secret") for _ in range(2))
    given.says("+sentinel")
    home.start_gcs("--store", f"redis://:secret@127.0.0.1:{port}")
    given.kill()
    redis.daemon.kill()
    redis.start()
    eventually(lambda: home.try_muster("kv", "put", "key", "value").returncode == 0)


def test_a_write_that_outlasts_the_leader_lease_deposes_nobody(home, switch):
    machine = switch.add()
    url = f"redis://:secret@{machine.ip}:6379"
    server = "--bind", machine.ip, "--save", "", "--requirepass", "secret"
    home.spawn(shutil.which("redis-server"), *server, prefix=machine.prefix).says("Ready to accept")
    home.start_gcs("--store", url)
    standby = home.spawn("gcs", "--listen", f"127.0.0.1:{free_port()}", "--store", url).says("standing by")
    machine.throttle(mbit=8)
    home.muster("kv", "put", "large", stdin=bytes(4 << 20))
    assert home.json("status")["leader"] == home.address and "is serving" not in standby.output


def test_a_gcs_that_is_stopped_releases_the_store_and_one_of_format_1_is_fenced(home, redis):
    ask(redis, "hset", "RAYdefault@MusterWriter", "id", "a GCS of format 1", "batch", 7)
    ask(redis, "hset", "RAYdefault@MUSTER_META", "format", 1)
    home.start_gcs("--store", redis.url)
    assert ask(redis, "hget", "RAYdefault@MusterWriter", "id") != "a GCS of format 1"
    assert ask(redis, "hget", "RAYdefault@MUSTER_META", "format") == "3"
    home.gcs.process.terminate()
    assert home.gcs.wait() == 0
    assert ask(redis, "hstrlen", "RAYdefault@MusterWriter", "owner") == "0"
