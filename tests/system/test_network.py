"""TLS and partitions, with a second host in a network namespace of its own."""

import contextlib
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time

import pytest
from harness import GANG, eventually, http_get, is_running, make_certificates, one_line

HERE, THERE = "198.18.0.1", "198.18.0.2"


def shell(command):
    subprocess.run(command, shell=True, check=True)


@pytest.fixture
def there(home):
    """The prefix that runs a program on the other host."""
    holder = (
        home.spawn(shutil.which("unshare"), "--net", "sh", "-c", "echo ready; exec sleep 600").says("ready").process.pid
    )
    prefix = ["nsenter", f"--target={holder}", "--net"]
    shell(
        f"ip link add here type veth peer name there netns {holder}"
        f" && ip addr add {HERE}/30 dev here && ip link set here up"
    )
    shell(f"{' '.join(prefix)} sh -c 'ip link set lo up && ip addr add {THERE}/30 dev there && ip link set there up'")
    yield prefix
    shell("ip link del here")


def start_joinable(home, *flags):
    """Returns the flags of the join command that the GCS prints."""
    gcs = home.start_gcs("--listen", f"{HERE}:{home.port}", *flags).says("raylet --gcs")
    _, address, _, pin = join = re.search(r"raylet (--gcs .*)", gcs.output)[1].split()
    home.client = {"MUSTER_GCS": address, "MUSTER_PIN": pin}
    home.env.update(home.client)
    return join


def test_off_loopback_traffic_is_tls_with_no_set_up(home, there):
    join = start_joinable(home)
    home.add_node("far", *join, prefix=there)
    assert home.muster("run", "--", "echo", "hi") == "hi\n"
    host, port = home.node("far")["address"].split(":")
    for address in [(HERE, home.port), (host, int(port))]:
        with pytest.raises(OSError):
            http_get("http://{}:{}/healthz".format(*address))
    authority = ssl.create_default_context(cafile=home.directory / ".muster" / "gcs" / "ca.crt")
    own_name = home.node("far")["id"] + ".node.muster"
    with pytest.raises(ssl.SSLCertVerificationError, match="Hostname mismatch"):
        authority.wrap_socket(socket.create_connection((host, port)), server_hostname="raylet.muster")
    with authority.wrap_socket(socket.create_connection((host, port)), server_hostname=own_name) as session:
        assert host == THERE
        assert session.version() == "TLSv1.3"

    one_line(home.try_muster("nodes", env={"MUSTER_PIN": ""}), "needs TLS", "--pin")
    one_line(home.try_muster("nodes", "--pin", "sha256:" + "0" * 64), "not the one in --pin")
    one_line(home.try_muster("nodes", "--gcs", f"{host}:{port}"), "TLS", "gcs.muster")
    home.restart_gcs()
    assert home.muster("run", "--", "echo", "again") == "again\n"


def test_other_clients_verify_the_gcs_at_any_of_its_addresses(home, there):
    home.start_gcs("--listen", f"0.0.0.0:{home.port}")
    authority = ssl.create_default_context(cafile=home.directory / ".muster" / "gcs" / "ca.crt")
    for host in (HERE, "127.0.0.1", "localhost"):
        authority.wrap_socket(socket.create_connection((host, home.port)), server_hostname=host).close()
    one_line(home.try_muster("nodes", "--gcs", f"{HERE}:{home.port}", "--plaintext"), "requires TLS", "--pin")


def test_what_browsers_are_given_vouches_for_the_gcs_and_for_no_other_site(home, there):
    home.start_gcs("--listen", f"0.0.0.0:{home.port}")
    store = home.directory / ".muster" / "gcs"
    narrow = ssl.create_default_context(cafile=store / "browser.crt")
    for host in (HERE, "localhost"):
        narrow.wrap_socket(socket.create_connection((host, home.port)), server_hostname=host).close()
    (trusted,) = narrow.get_ca_certs()
    assert ssl.cert_time_to_seconds(trusted["notAfter"]) < time.time() + 3 * 365 * 86400

    stored = b"".join(file.read_bytes() for file in store.glob("store.*"))
    key = re.search(rb"-----BEGIN PRIVATE KEY-----.*?-----END PRIVATE KEY-----", stored, re.S)[0]
    for number, name in enumerate(["DNS:bank.example", "IP:192.0.2.1"]):
        files = make_certificates(home.directory / f"site-{number}", name)
        (files / "ca.key").write_bytes(key)
        shell(
            f"cd {files} && openssl x509 -req -in node.csr -CA {store}/ca.crt -CAkey ca.key -set_serial 1"
            f" -extfile extensions -out node.crt && openssl verify -CAfile {store}/ca.crt node.crt"
            f" && openssl verify -CAfile {store}/browser.crt node.crt 2>&1 | grep 'permitted subtree violation'"
        )


def test_a_copy_on_another_machine_takes_nothing_from_a_node_that_answers(home, there):
    join = start_joinable(home)
    home.add_node("a", "--data-dir", "data")
    run, pid = home.start_sleeper()
    shutil.copytree(home.directory / "data", home.directory / "copy")
    apart = [*there, "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    home.add_node("b", *join, "--data-dir", "copy", "--no-cgroups", prefix=apart).says("still answers")
    assert [node["state"] for node in home.json("nodes")] == ["alive"] * 2
    assert home.muster("run", "--", "echo", "hi") == "hi\n"
    assert is_running(pid) and home.run(run)["state"] == "running"


def test_a_node_that_can_only_call_out_does_not_hold_its_run_for_ever(home, there):
    join = start_joinable(home, "--node-timeout", "1s", "--lost-after", "4s")
    home.add_node("far", *join, "--listen", f"{THERE}:7380", prefix=there)
    run, _ = home.start_sleeper("--retries", 1)
    home.add_node("near")
    shell(f"{' '.join(there)} ip rule add ipproto tcp sport 7380 blackhole")
    eventually(lambda: (home.run(run)["attempt"], home.run(run)["node_names"]) == (1, ["near"]))


def test_a_gang_is_told_the_new_address_of_a_head_that_has_moved(home, there):
    hosts = home.directory / "hosts"
    hosts.write_text(f"{HERE} head\n")
    home.start_gcs("--listen", f"0.0.0.0:{home.port}")
    home.add_node("near", cpus=2)
    own_hosts = [*there, "unshare", "--mount", "sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "-"]
    home.add_node("far", "--gcs", f"head:{home.port}", "--pin", home.json("status")["pin"], prefix=own_hosts)
    moved = "198.18.0.9"
    home.gcs.kill()
    shell(f"ip addr add {moved}/32 dev here && {' '.join(there)} ip route add {moved} dev there")
    hosts.write_text(f"{moved} head\n")
    home.restart_gcs()
    gang = ["run", "--replicas", 2, "--strategy", "strict-spread", "--", "printenv", "MASTER_ADDR"]
    eventually(lambda: home.muster(*gang).split()[1] == moved, 15)
    assert home.json("ps", "--all")[-1]["node_names"] == ["near", "far"]


def test_plain_text_off_loopback_takes_a_flag_on_both_sides(home, there):
    home.start_gcs("--listen", f"0.0.0.0:{home.port}", "--plaintext")
    one_line(home.execute("raylet", "--gcs", f"{HERE}:{home.port}", prefix=there), "--plaintext")
    home.add_node("far", "--gcs", f"{HERE}:{home.port}", "--plaintext", prefix=there)
    assert home.muster("run", "--", "echo", "hi") == "hi\n"


def test_a_gang_led_from_the_gcss_machine_meets_at_an_address_that_other_machines_reach(home, there):
    home.start_gcs("--listen", f"0.0.0.0:{home.port}")
    home.add_node("head", cpus=2)
    home.add_node("far", "--gcs", f"{HERE}:{home.port}", "--pin", home.json("status")["pin"], prefix=there)
    home.restart_gcs()
    eventually(lambda: all(node["available"]["CPU"] for node in home.json("nodes")))
    output = home.muster("run", "--replicas", 2, "--strategy", "strict-spread", "--", sys.executable, "-c", GANG)
    assert sorted(output.splitlines()) == ["[0] sum 1", "[1] sent"]
    assert home.json("ps", "--all")[0]["node_names"] == ["head", "far"]


def test_an_operators_files_are_reloaded_and_a_bad_one_leaves_the_last_good_in_force(home, there):
    first, second = (make_certificates(home.directory / name, f"IP:{HERE},IP:{THERE}") for name in ("first", "second"))
    live = shutil.copytree(first, home.directory / "live")
    files = ["--tls-ca", live / "ca.crt", "--tls-cert", live / "node.crt", "--tls-key", live / "node.key"]
    home.env["MUSTER_GCS"] = f"{HERE}:{home.port}"
    home.start_gcs("--listen", home.env["MUSTER_GCS"], *files)
    home.add_node("far", *files, prefix=there)

    def works(authority):
        return home.try_muster("run", "--tls-ca", authority / "ca.crt", "--", "echo", "hi").stdout == b"hi\n"

    assert works(first)
    assert not works(second)
    shutil.copytree(second, live, dirs_exist_ok=True)
    assert works(second)
    assert not works(first)
    (live / "node.key").write_text("not a key")
    assert works(second)
    assert "keeping the previous TLS files" in home.gcs.output


@contextlib.contextmanager
def partition():
    shell(f"ip route add blackhole {THERE}/32")
    yield
    shell(f"ip route del blackhole {THERE}/32")


def test_a_partition_of_a_minute_costs_no_run_no_output_and_no_exit_code(home, there):
    home.add_node("far", *start_joinable(home), cpus=2, prefix=there)
    script = "i=0; until [ -e go ]; do echo $((i += 1)); sleep 0.1; done; exit 5"
    client = home.spawn("muster", "run", "--quiet", "--name", "long", "--", "sh", "-c", script).says("1")
    brief = home.detach("echo $$; until [ -e brief ]; do sleep 0.1; done; echo meanwhile; exit 9")
    pid, old = int(eventually(lambda: home.muster("logs", brief))), home.node("far")["id"]
    with partition():
        heals_at = time.monotonic() + 60
        assert eventually(lambda: home.node("far")["death"])["cause"] == "silent"
        assert "out of touch" in home.muster("ps") and "node far is out of touch" in home.muster("why", "long")
        (home.directory / "brief").touch()
        time.sleep(heals_at - time.monotonic())  # The length of the fault, not a wait for its effect.
    assert home.try_muster("wait", brief).returncode == 9
    assert home.muster("logs", brief) == f"{pid}\nmeanwhile\n" and home.run(brief)["run_time_ms"] < 50_000
    (home.directory / "go").touch()
    assert client.wait() == 5
    numbers = client.output.split()
    assert len(numbers) > 300 and numbers == [str(number + 1) for number in range(len(numbers))]
    assert home.node("far")["id"] != old and home.muster("nodes").count("far") == 1


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_in_a_longer_partition_an_attempt_stops_before_its_retry_starts(home, there, mode):
    home.add_node("far", *start_joinable(home, "--node-timeout", "2s", "--resource-reporting", mode), prefix=there)
    beat = "echo $$; trap 'echo 0 >> beats' TERM; until [ -e go ]; do echo $MUSTER_ATTEMPT >> beats; sleep 0.02; done"
    run = home.detach(beat, "--retries", 1, "--lost-after", "3s")
    pid, beats = int(eventually(lambda: home.muster("logs", run))), home.directory / "beats"
    home.add_node("near")
    with partition():
        eventually(lambda: beats.read_text().count("1") > 20)
        assert is_running(pid)
    eventually(lambda: not is_running(pid))
    (home.directory / "go").touch()
    home.muster("wait", run)
    assert beats.read_text().split() == sorted(beats.read_text().split())
    assert home.muster("logs", run, "--attempt", 0) == f"{pid}\n" != home.muster("logs", run)


def test_a_run_that_was_given_up_is_ended_when_its_node_comes_back(home, there):
    home.add_node("far", *start_joinable(home, "--node-timeout", "2s", "--lost-after", "1s"), prefix=there)
    run, pid = home.start_sleeper()
    with partition():
        home.reaches(run, "lost")
        assert is_running(pid)
    eventually(lambda: not is_running(pid))
    assert home.muster("run", "--", "echo", "hi") == "hi\n"


def test_a_machine_whose_address_changes_keeps_its_work(home, there):
    home.start_gcs("--listen", f"0.0.0.0:{home.port}")
    shell(f"ip addr add {HERE}/29 dev here")
    home.add_node("far", "--gcs", f"{HERE}:{home.port}", "--pin", home.json("status")["pin"], cpus=2, prefix=there)
    run, pid = home.start_sleeper()
    shell(f"{' '.join(there)} sh -c 'ip addr del {THERE}/30 dev there && ip addr add 198.18.0.5/29 dev there'")
    eventually(lambda: home.node("far")["address"].startswith("198.18.0.5:"))
    assert home.muster("run", "--", "echo", "moved") == "moved\n"
    assert (len(home.json("nodes")), home.run(run)["state"], is_running(pid)) == (1, "running", True)


def test_launches_that_take_longer_than_a_poll_may_cross_a_slow_link(home, there):
    home.add_node("far", *start_joinable(home, "--poll-timeout", "500ms"), prefix=there)
    shell("tc qdisc add dev here root tbf rate 10mbit burst 64k latency 50ms")
    home.muster("wait", home.detach("true", "--cpus", 0.01, "--replicas", 20, "--env", "A=" + "x" * 100_000))


def test_when_most_of_the_fleet_is_cut_off_deaths_are_slowed_and_healing_loses_nothing(home, there):
    join = start_joinable(home, "--node-timeout", "3s")
    for name in "abc":
        home.add_node(name, *join, prefix=there)
    _, pid = home.start_sleeper()
    cut = " ".join([*there, "ip route {} blackhole", f"{HERE}/32"])
    shell(cut.format("add"))
    eventually(lambda: all((node["report_age_ms"] or 0) > 4000 for node in home.json("nodes")))
    assert "deaths are slowed" in home.muster("status")
    shell(cut.format("del"))
    eventually(lambda: home.json("status")["poller"]["silent_nodes"] == 0)
    assert [node["state"] for node in home.json("nodes")] == ["alive"] * 3
    assert is_running(pid)


def test_unauthenticated_peers_cannot_hold_connections_without_limit_or_keep_others_out(site):
    sockets = [socket.create_connection(("127.0.0.1", site.port)) for _ in range(1300)]
    try:
        assert site.muster("run", "--", "echo", "hi") == "hi\n"
        for oldest in sockets[:250]:
            oldest.settimeout(10)
            assert oldest.recv(1) == b""
        # The refusal comes before the body, of which nothing has been sent.
        sockets[-1].sendall(b"POST /muster.v1.Kv/Put HTTP/1.1\r\nhost: x\r\ncontent-length: 999999999\r\n\r\n")
        assert sockets[-1].recv(12) == b"HTTP/1.1 401"
    finally:
        for idle in sockets:
            idle.close()
