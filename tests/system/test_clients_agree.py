"""The `muster` command and the Python package, held to the same tables: they share no code."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc import StatusCode
from harness import free_port

import muster

REFUSED = "refused"

SIZES = {
    "4GiB": 4 << 30,
    "4gi": 4 << 30,
    "4G": 4 * 10**9,
    " 1.5 mb\r": 1_500_000,
    "2\tTiB": 2 << 40,
    ".5G": 5 * 10**8,
    "4.G": 4 * 10**9,
    "4.35k": 4350,
    "0.0001EB": 10**14,
    "4096B": 4096,
    "16777216": 16 << 20,
    "20000000.7": 20_000_000,
    **dict.fromkeys(["4096", "1.5", "-1G", "1e9", "4i", "4ib", "4 GiBs", "1.2.3G", "G", "٤G", "1PiB"], REFUSED),
}

# Variables, files in the home, and the cluster that is then found: `default`, at port 7379 and with its token in
# ~/.muster/token; `other`, with its token in ~/other-token; or `up`, which is a running `muster up`.
CONFIG = ".muster/config.toml"
AS_OTHER = {"MUSTER_TOKEN_FILE": "~/other-token"}
DISCOVERY = [
    ({}, {}, "up"),
    ({"MUSTER_GCS": "", "MUSTER_HOME": "", "MUSTER_TOKEN": "", "MUSTER_CONFIG": ""}, {}, "up"),
    ({"MUSTER_GCS": "{up}"}, {}, "up"),
    ({"MUSTER_TOKEN": "wrong"}, {}, REFUSED),
    ({"MUSTER_HOME": "{home}/elsewhere"}, {"elsewhere/token": "{token}"}, "default"),
    ({"MUSTER_GCS": "LocalHost"}, {}, "default"),
    ({"MUSTER_GCS": "127.1"}, {}, "default"),
    ({"MUSTER_GCS": "::ffff:127.0.0.1"}, {}, "default"),
    ({"MUSTER_GCS": "127.0.0.1:1 127.0.0.1\r\n"}, {}, "default"),
    ({"MUSTER_GCS": "127.0.0.1,127.0.0.1:7379"}, {}, REFUSED),
    ({"MUSTER_GCS": "127.0.0.1,7379"}, {}, REFUSED),
    ({"MUSTER_GCS": "127.0.0.1,http://localhost:7379"}, {}, REFUSED),
    ({"MUSTER_GCS": "127.0.0.1,localhost:65536"}, {}, REFUSED),
    ({"MUSTER_GCS": ","}, {}, REFUSED),
    ({"MUSTER_GCS": "{other}"}, {}, REFUSED),
    ({"MUSTER_GCS": "{other}", **AS_OTHER}, {}, "other"),
    ({"MUSTER_GCS": "localhost", "MUSTER_TOKEN": " {token}\n", **AS_OTHER}, {}, "default"),
    ({"MUSTER_TOKEN_FILE": "~/missing"}, {}, REFUSED),
    ({"MUSTER_TOKEN_FILE": "~/empty"}, {"empty": ""}, REFUSED),
    ({"MUSTER_GCS": "localhost", "MUSTER_TOKEN_FILE": "~/saved"}, {"saved": "\ufeff{token}\r\n"}, "default"),
    ({}, {CONFIG: '\ufeffGCS = ["127.0.0.1:1", "{other}"]\r\nTOKEN_FILE = "~/other-token"\r\n'}, "other"),
    ({"MUSTER_GCS": "localhost"}, {CONFIG: 'gcs = "{other}"'}, "default"),
    ({"MUSTER_CONFIG": "~/named"}, {"named": 'gcs = "localhost"', CONFIG: 'gcs = "{other}"'}, "default"),
    ({"MUSTER_CONFIG": "~/missing"}, {}, REFUSED),
    ({}, {CONFIG: "gcs = localhost"}, REFUSED),
    ({}, {CONFIG: 'gcs = "localhost"\nGCS = "localhost"'}, REFUSED),
    ({"MUSTER_GCS": "localhost", "MUSTER_PIN": "{pin}"}, {}, "default"),
    ({"MUSTER_GCS": "{other}", "MUSTER_PIN": "{pin}", **AS_OTHER}, {}, REFUSED),
    ({"MUSTER_PIN": "sha256:short"}, {}, REFUSED),
    ({"MUSTER_PLAINTEXT": "Y"}, {}, "up"),
    ({"MUSTER_PLAINTEXT": "perhaps"}, {}, REFUSED),
]

# A status that a server gives once, and whether a client that waits for a run then goes on.
RETRIES = {
    StatusCode.UNAVAILABLE: True,
    StatusCode.DEADLINE_EXCEEDED: True,
    StatusCode.CANCELLED: True,
    StatusCode.UNKNOWN: True,
    StatusCode.NOT_FOUND: False,
    StatusCode.INVALID_ARGUMENT: False,
    StatusCode.UNAUTHENTICATED: False,
    StatusCode.PERMISSION_DENIED: False,
    StatusCode.RESOURCE_EXHAUSTED: False,
    StatusCode.INTERNAL: False,
}


@pytest.fixture
def ask_both(home, monkeypatch):
    """Returns what the command prints, and what the function returns from a connection, as text."""

    def ask(arguments, function, env=None):
        result = home.try_muster(*arguments, env=env)
        monkeypatch.setattr(os, "environ", {**home.env, **(env or {})})
        try:
            with muster.connect() as cluster:
                of_python = str(function(cluster))
        except muster.MusterError:
            of_python = REFUSED
        return result.stdout.decode().strip() if result.returncode == 0 else REFUSED, of_python

    return ask


def test_sizes(home, ask_both):
    home.start_gcs()
    for text, expected in SIZES.items():
        runs = ask_both(
            ["run", "--detach", f"--memory={text}", "true"], lambda it, text=text: it.run(["true"], memory=text).id
        )
        sizes = [run if run == REFUSED else home.run(run)["spec"]["resources"]["memory"] for run in runs]
        assert sizes == [expected] * 2, text


def test_finding_the_gcs(home, ask_both):
    del home.env["MUSTER_GCS"]
    addresses = {"default": "127.0.0.1:7379", "other": home.address, "up": f"127.0.0.1:{free_port()}"}
    flags = {"default": [], "other": ["--token-file", "other-token"], "up": ["--token-file", "up-token"]}
    for name, address in addresses.items():
        program, ready = (["muster", "up"], "is up") if name == "up" else (["gcs"], "is serving")
        home.spawn(*program, "--listen", address, "--data-dir", name, *flags[name]).says(ready)
        home.muster("kv", "put", "name", name, "--gcs", address, *flags[name])
    pin = home.json("status", "--gcs", "localhost")["pin"].upper()
    facts = {**addresses, "home": home.directory, "token": home.token, "pin": pin}

    for variables, files, expected in DISCOVERY:
        for name, text in files.items():
            (home.directory / name).parent.mkdir(exist_ok=True)
            (home.directory / name).write_text(text.format(**facts))
        env = {name: value.format(**facts) for name, value in variables.items()}
        found = ask_both(["kv", "get", "name"], lambda cluster: cluster.kv["name"].decode(), env)
        assert found == (expected, expected), (variables, files)
        for name in files:
            (home.directory / name).unlink()


@contextmanager
def server_that_fails_the_first_wait(address, api, code):
    waits = []

    def follow_run(request, context):
        waits.append(request)
        if len(waits) == 1:
            context.abort(code, "it failed")
        yield api.runs_pb2.Run(id="run", state="RUN_STATE_SUCCEEDED", exit_code=0).SerializeToString()

    running = api.runs_pb2.Run(id="run", state="RUN_STATE_RUNNING").SerializeToString()
    services = {
        "Failover": {"AwaitLeader": grpc.unary_unary_rpc_method_handler(lambda *_: b"")},
        "Runs": {
            "GetRun": grpc.unary_unary_rpc_method_handler(lambda *_: running),
            "FollowRun": grpc.unary_stream_rpc_method_handler(follow_run),
        },
    }
    handlers = [grpc.method_handlers_generic_handler(f"muster.v1.{name}", it) for name, it in services.items()]
    server = grpc.server(ThreadPoolExecutor(), handlers)
    server.add_insecure_port(address)
    server.start()
    try:
        yield waits
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize("code", RETRIES)
def test_which_failures_are_ridden_out(home, api, ask_both, code):
    def wait(cluster):
        waits.clear()
        cluster.get("run").wait()
        return ""

    with server_that_fails_the_first_wait(home.address, api, code) as waits:
        outcomes = ask_both(["wait", "run"], wait, {"MUSTER_PLAINTEXT": "1", "MUSTER_TOKEN": "any"})
    assert outcomes == ("" if RETRIES[code] else REFUSED,) * 2
