"""The token goes only to a peer that has proved itself, and secrets are not left where others can read them."""

import contextlib
import hmac
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from harness import TIMEOUT, Redis, free_port, http_get, one_line

import muster

TLS_HANDSHAKE = b"\x16\x03"


def heard_by_a_squatter(port):
    """Listens as an HTTP/2 server would, and returns all that its first caller says."""
    with socket.create_server(("127.0.0.1", port)) as squatter:
        squatter.settimeout(TIMEOUT)
        with squatter.accept()[0] as caller, contextlib.suppress(ConnectionResetError):
            caller.settimeout(TIMEOUT)
            heard = caller.recv(65536)
            caller.sendall(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
            while heard.startswith(TLS_HANDSHAKE) and (more := caller.recv(65536)):
                heard += more
    return heard


def is_only_a_hello(heard):
    """One handshake record, and at most an alert after it."""
    return heard.startswith(TLS_HANDSHAKE) and len(heard) <= 5 + int.from_bytes(heard[3:5]) + 7


def test_a_raylet_says_nothing_to_whoever_takes_the_port_of_its_gcs(site):
    run, _ = site.start_sleeper()
    site.gcs.kill()
    assert is_only_a_hello(heard_by_a_squatter(site.port))
    site.restart_gcs()
    assert site.run(run)["state"] == "running"


def test_the_gcs_says_nothing_to_whoever_takes_the_port_of_a_raylet(site):
    port = int(site.node("a")["address"].split(":")[1])
    site.a.kill()
    assert is_only_a_hello(heard_by_a_squatter(port))


@pytest.mark.parametrize("variable", ["MUSTER_TOKEN", "RAY_AUTH_TOKEN"])
def test_a_client_gives_no_token_to_a_server_that_only_asks_for_it(home, variable):
    heard = []

    class Impostor(grpc.GenericRpcHandler):
        def service(self, call):
            heard.extend(value for name, value in call.invocation_metadata if name == "authorization")
            return grpc.unary_unary_rpc_method_handler(self.refuse)

        def refuse(self, _, context):
            context.set_trailing_metadata([("muster-realm", "ray")])
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "send it")

    server = grpc.server(ThreadPoolExecutor(1), [Impostor()])
    server.add_insecure_port(home.address)
    server.start()
    try:
        result = home.try_muster("nodes", env={variable: "the-token"})
    finally:
        server.stop(None).wait()
    assert heard == []
    one_line(result, home.address, "cannot prove")


def test_python_gives_no_token_to_whoever_takes_the_port(site):
    cluster = muster.connect(site.address, token=site.token)
    cluster.kv.put("key", "value")
    site.restart_gcs()
    assert cluster.kv.get("key") == b"value"
    # All that an impostor could have noted from another user's exchange with the real GCS.
    other = site.muster("token", "create", "--user", "other").strip()
    name = hmac.digest(other.encode(), b"server name", "sha256")[:16].hex()
    status, replayed = http_get(f"http://{site.address}/proof/{name}.token.muster")
    assert status == 200
    site.a.kill()
    site.gcs.kill()

    with socket.create_server(("127.0.0.1", free_port())) as squatter, ThreadPoolExecutor(1) as pool:
        squatter.settimeout(TIMEOUT)
        connecting = pool.submit(muster.connect, "{}:{}".format(*squatter.getsockname()), token=site.token)
        with squatter.accept()[0] as caller:
            heard = caller.recv(65536)
            caller.sendall(f"HTTP/1.0 200 OK\r\n\r\n{replayed}".encode())
        with pytest.raises(muster.AuthenticationError, match="cannot prove"):
            connecting.result()
    assert heard.startswith(b"GET /proof/") and site.token.encode() not in heard


def test_a_command_finds_no_secret_in_the_proc_entries_of_the_daemons(home):
    url = Redis(home, "--requirepass", "secret-password").url.replace("//", "//:secret-password@")
    home.env.update(MUSTER_TOKEN="secret-token", A_COPY="secret-token", KEPT="for commands")
    daemons = [
        home.start_gcs("--store", url, env={"RAY_AUTH_TOKEN": "secret-of-ray"}),
        home.add_node("a", env={"MUSTER_STORE": url}),
        home.spawn("muster", "up", "--listen", "127.0.0.1:0", "--data-dir", "up").says("is up"),
    ]
    entries = [f"/proc/{daemon.process.pid}/{file}" for daemon in daemons for file in ("environ", "cmdline")]
    seen = home.muster("run", "--", "sh", "-c", f"cat {' '.join(entries)} /proc/$PPID/environ; env")
    assert "secret-" not in seen.replace(str(home.directory), "")
    assert "--store\0redis://***" in seen and "KEPT=for commands" in seen


def stored_bytes(directory):
    return b"".join(file.read_bytes() for file in Path(directory).iterdir())


def test_variables_are_never_in_clear_in_the_store_and_their_key_goes_with_the_run(home):
    home.start_gcs("--data-dir", "gcs")
    run = home.detach("echo $KEY", "--env", "KEY=a-secret-value")
    assert b"a-secret-value" not in stored_bytes(home.directory / "gcs")
    home.restart_gcs()
    before = shutil.copytree(home.directory / "gcs", home.directory / "before")
    home.add_node("a")
    home.muster("wait", run)
    assert home.muster("logs", run) == "a-secret-value\n"

    shutil.copy(home.directory / "gcs" / "store.keys", before)
    one_line(home.execute("gcs", "--listen", "127.0.0.1:0", "--data-dir", before), "lacks the key")


@pytest.mark.parametrize("form", ["directory", "backup"])
def test_the_variables_of_format_1_reach_their_runs_and_leave_the_files(home, form):
    home.unpack_store("format-1-with-variables", form)
    if form == "directory":
        assert b"secret-in-a-freed-page" in stored_bytes(home.directory / "gcs")
    home.start_gcs("--data-dir", "gcs")
    assert b"secret-" not in stored_bytes(home.directory / "gcs")
    home.restart_gcs()
    backup = home.try_muster("store", "export").stdout
    assert backup and b"secret-" not in backup
    home.muster("release", "--all")
    home.add_node("a")
    for name in ("in-the-database", "in-the-log"):
        home.muster("wait", name)
        assert home.muster("logs", name) == f"secret-{name}\n"
