"""Crashes and pauses of the GCS, and failures of its store."""

import itertools
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

import grpc
import pytest
from clients import connect
from disks import SickDisk
from harness import BIN, Redis, eventually, free_port, is_running, make_certificates, one_line


@pytest.fixture(params=["embedded", "redis"])
def store(request, home):
    return ["--store", Redis(home).url if request.param == "redis" else "embedded"]


def test_every_acknowledged_write_survives_repeated_kills_under_load(home, api, store):
    home.start_gcs(*store)
    acknowledged, stop = [], threading.Event()

    def write(writer):
        channel = connect(home.address, home.token)
        put, submit = api.kv_pb2_grpc.KvStub(channel).Put, api.runs_pb2_grpc.RunsStub(channel).SubmitRun
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            key, options = f"{writer}-{number}", {"timeout": 5, "wait_for_ready": True}
            try:
                if writer:
                    put(api.kv_pb2.PutRequest(key=key.encode(), value=b"x" * 200), **options)
                else:
                    submit(api.runs_pb2.SubmitRunRequest(spec={"command": ["true"], "name": key}), **options)
                acknowledged.append(key)
            except grpc.RpcError:
                pass

    writers = [threading.Thread(target=write, args=[writer]) for writer in range(6)]
    for writer in writers:
        writer.start()
    try:
        for _ in range(8):
            goal = len(acknowledged) + 200
            eventually(lambda goal=goal: len(acknowledged) > goal)
            home.restart_gcs()
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    assert set(acknowledged) <= {*home.json("kv", "ls"), *(run["spec"]["name"] for run in home.json("ps"))}


def test_work_goes_on_through_a_restart_and_an_exit_during_the_outage_arrives(home, store):
    home.start_gcs(*store)
    home.add_node("a", cpus=2)
    node, wait = home.node("a")["id"], "until [ -e {} ]; do sleep 0.05; done"
    client = home.spawn("muster", "run", "--", "sh", "-c", f"echo before; {wait.format('later')}; echo after").says(
        "before"
    )
    brief = home.detach(f"echo $$ >> pid; {wait.format('go')}; exit 9")
    pid = int(eventually(lambda: (home.directory / "pid").exists() and (home.directory / "pid").read_text()))
    queued = home.detach("true")

    home.gcs.kill()
    (home.directory / "go").touch()
    eventually(lambda: not is_running(pid))
    home.restart_gcs()
    assert [home.try_muster("wait", run).returncode for run in (brief, queued)] == [9, 0]
    (home.directory / "later").touch()
    assert client.wait() == 0
    assert [line for line in client.output.splitlines() if "muster:" not in line] == [
        "before",
        "after",
    ]
    assert (home.directory / "pid").read_text() == f"{pid}\n"
    assert [found["id"] for found in home.json("nodes")] == [node]


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_pausing_the_gcs_for_several_time_outs_kills_no_node(home, mode):
    home.start_gcs("--node-timeout", "1500ms", "--resource-reporting", mode)
    home.add_node("a")
    run, pid = home.start_sleeper()
    with home.gcs.paused():
        time.sleep(5)  # The length of the fault, not a wait for its effect.
    home.muster("run", "--cpus", 0, "--", "sleep", 2)
    assert [node["state"] for node in home.json("nodes")] == ["alive"]
    assert home.run(run)["state"] == "running"
    assert is_running(pid)


@pytest.mark.parametrize("persistent", [True, False])
def test_through_a_redis_outage_polls_go_on_and_writes_wait_and_no_read_is_new(home, persistent):
    redis = Redis(home, persistent=persistent)
    home.start_gcs("--store", redis.url)
    home.add_node("a")
    home.muster("kv", "put", "key", "old")
    redis.daemon.kill()
    eventually(lambda: "FAILING" in home.muster("status"))
    writer, polls = home.spawn("muster", "kv", "put", "key", "new"), home.metric("muster_polls_total")
    eventually(lambda: home.metric("muster_polls_total") > polls + 1)
    assert (home.metric("muster_store_up"), writer.process.poll()) == (0, None)
    assert home.try_muster("kv", "get", "key").stdout != b"new"

    redis.start()
    assert writer.wait() == 0
    home.restart_gcs()
    assert home.muster("kv", "get", "key") == "new"
    assert home.muster("run", "--", "echo", "hi") == "hi\n"
    assert len(home.json("nodes")) == 1


def test_on_a_full_disk_writes_fail_clearly_and_resume_when_there_is_room(home, disk):
    home.start_gcs("--data-dir", disk / "gcs")
    home.muster("kv", "put", "small", "kept")
    subprocess.run(["dd", "if=/dev/zero", f"of={disk / 'filler'}"], capture_output=True)
    one_line(home.try_muster("kv", "put", "large", stdin=bytes(1 << 20)), "store is failing", "No space")
    assert home.json("kv", "ls") == ["small"]
    (disk / "filler").unlink()
    home.muster("kv", "put", "after", "room")
    home.restart_gcs()
    assert [home.muster("kv", "get", key) for key in ("small", "after")] == ["kept", "room"]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("file", "size"), [("store.log", 10), ("store.redb", 2 << 20)])
def test_nothing_is_built_on_a_file_whose_sync_has_failed(home, file, size, restarts):
    disk, path = SickDisk(home), home.directory / "gcs" / file
    home.start_gcs("--data-dir", "gcs", env=disk.env)
    home.muster("kv", "put", "before", "kept")
    # It is held open, so that no later file gets its number.
    with open(path) as failed:
        inode = os.fstat(failed.fileno()).st_ino
        disk.fail()
        home.spawn(shutil.which("sh"), "-c", f"head -c {size} /dev/zero | {BIN}/muster kv put during")
        home.gcs.says("store is failing")
        assert inode in disk.failed_inodes()
        if restarts:
            home.gcs.kill()
            one_line(
                home.execute("gcs", "--listen", home.address, "--data-dir", "gcs", env=disk.env), "a sync has failed"
            )
        disk.mend()
        if restarts:
            home.restart_gcs()
        home.muster("kv", "put", "after", "kept")
        assert path.stat().st_ino != inode
    home.restart_gcs()
    assert [home.muster("kv", "get", key) for key in ("before", "after")] == ["kept", "kept"]


def test_the_room_of_deleted_keys_is_given_back_at_the_next_start(home):
    home.start_gcs("--data-dir", "gcs")
    for number in range(4):
        home.muster("kv", "put", f"large/{number}", stdin=bytes([1]) * (7 << 20))
    home.muster("kv", "put", "small", "kept")
    home.muster("kv", "del", "--prefix", "large/")
    home.restart_gcs()
    assert (home.directory / "gcs" / "store.redb").stat().st_blocks * 512 < 4 << 20
    assert home.json("kv", "ls") == ["small"]


def test_a_second_gcs_on_the_same_redis_stands_by_and_takes_over_when_the_first_hangs(home):
    url, second = Redis(home).url, f"127.0.0.1:{free_port()}"
    first = home.start_gcs("--store", url)
    standby = home.spawn("gcs", "--listen", second, "--store", url).says("standing by, and passing calls on")
    home.muster("kv", "put", "key", "first", "--gcs", second)
    assert [(it["address"], it["role"]) for it in home.json("members", "--gcs", second)] == [
        (home.address, "leader"),
        (second, "standby"),
    ]
    watch = home.spawn("muster", "watch", "--gcs", f"{home.address},{second}")
    eventually(lambda: home.muster("kv", "put", "other", "") == "" and watch.output)
    with first.paused():
        home.muster("kv", "put", "key", "second", "--gcs", f"{home.address},{second}")
    assert "is serving" in standby.output
    watch.says("key key was put")

    first.says("taken over").says("standing by, and passing calls on")
    assert (home.muster("kv", "get", "key"), home.json("status")["leader"]) == ("second", second)
    standby.process.terminate()
    eventually(lambda: home.json("status")["leader"] == home.address)


def test_redis_with_a_password_and_tls(home):
    tls, port = make_certificates(home.directory / "redis"), free_port()
    flags = [
        "--tls-port",
        port,
        "--tls-cert-file",
        tls / "node.crt",
        "--tls-key-file",
        tls / "node.key",
        "--tls-auth-clients",
        "no",
    ]
    Redis(home, "--requirepass", "s3cret", *flags)
    wrong = home.execute(
        "gcs", "--listen", home.address, "--store", f"rediss://:guess@127.0.0.1:{port}", "--store-ca", tls / "ca.crt"
    )
    one_line(wrong, "cannot open the store", "refused the user name or the password")
    home.start_gcs("--store", f"rediss://:s3cret@127.0.0.1:{port}", "--store-ca", tls / "ca.crt")
    home.muster("kv", "put", "key", "value")
    assert "s3cret" not in home.restart_gcs().output + home.muster("status")
    assert home.muster("kv", "get", "key") == "value"


def test_a_live_backup_restores_into_either_store(site, store):
    site.muster("kv", "put", "key", "value")
    run, pid = site.start_sleeper()
    site.muster("store", "export", "backup")
    target = [*store, "--data-dir", "restored"]
    site.muster("store", "import", "backup", *target)
    one_line(site.try_muster("store", "import", "backup", *target), "already holds data")
    one_line(
        site.try_muster("store", "import", "--data-dir", "other", stdin=(site.directory / "backup").read_bytes()[:-1]),
        "cut short",
    )

    site.gcs.kill()
    site.start_gcs(*target)
    assert site.muster("kv", "get", "key") == "value"
    assert is_running(pid)
    site.muster("cancel", run)
    assert not is_running(pid)


def test_a_store_that_cannot_be_read_is_refused_and_left_alone(home):
    home.start_gcs("--data-dir", "good")
    home.muster("kv", "put", "key", "the last acknowledged value")
    home.gcs.kill()
    good = home.directory / "good"
    for name, damage in {
        "flipped": lambda data: data.replace(b"last acknowledged", b"lost acknowledged"),
        "halved": lambda data: data[: len(data) // 2],
        "emptied": lambda data: b"",
        "noise": lambda data: data[:512] + b"\xa5" * (len(data) - 512),
    }.items():
        copy = shutil.copytree(good, home.directory / name)
        for file in copy.glob("store.*"):
            file.write_bytes(damage(file.read_bytes()))
        one_line(home.execute("gcs", "--listen", home.address, "--data-dir", copy), "damaged", "muster store import")

    (home.directory / "rocks" / "kv").mkdir(parents=True)
    (home.directory / "rocks" / "kv" / "CURRENT").touch()
    one_line(home.execute("gcs", "--listen", home.address, "--data-dir", "rocks"), "RocksDB")
    redis = Redis(home)
    subprocess.run(["redis-cli", "-p", str(redis.port), "hset", "RAYdefault@MUSTER_META", "format", "4"], check=True)
    one_line(home.execute("gcs", "--listen", home.address, "--store", redis.url), "format", "newer Muster")


def test_an_export_does_not_copy_the_store(home):
    gcs = Path(f"/proc/{home.start_gcs().process.pid}")
    for number in range(96):
        home.muster("kv", "put", f"large/{number}", stdin=os.urandom(1_000_000))

    def mib(figure):
        return int((gcs / "status").read_text().partition(f"{figure}:")[2].split()[0]) >> 10

    (gcs / "clear_refs").write_text("5")  # resets the peak
    before = mib("VmRSS")
    home.muster("store", "export", "backup")
    assert mib("VmHWM") - before < 48 and (home.directory / "backup").stat().st_size > 96_000_000
