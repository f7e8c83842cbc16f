"""The daemons' own logs."""

import fcntl
import os
import subprocess

from harness import BIN, TIMEOUT, eventually, http_get, listening


def test_a_log_that_nobody_reads_stops_nothing_and_owns_up_to_what_it_dropped(home):
    reader, writer = os.pipe()
    os.write(writer, b"." * fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ))
    # At this level, each connection is a line.
    env = {**home.env, "RUST_LOG": "muster_common=debug"}
    gcs = subprocess.Popen([BIN / "gcs", "--listen", home.address], env=env, stdout=writer, stderr=writer)
    try:
        eventually(lambda: home.try_muster("kv", "put", "key", "value").returncode == 0)
        home.add_node("a")
        while not home.metric("muster_log_lines_dropped_total"):
            assert all(listening(home.port) for _ in range(500))
        assert home.muster("run", "--", "echo", "hi") == "hi\n"

        log = b""
        while b"lines were dropped" not in log:
            log = log[-100:] + os.read(reader, 1 << 16)

        dropped = home.metric("muster_log_lines_dropped_total")
        while home.metric("muster_log_lines_dropped_total") == dropped:
            assert all(listening(home.port) for _ in range(500))
        gcs.terminate()
        assert gcs.wait(TIMEOUT) == 0
    finally:
        gcs.kill()
        os.close(reader)
        os.close(writer)


def test_refused_tokens_are_logged_at_a_bounded_rate_and_never_quoted(home):
    gcs = home.start_gcs()
    for _ in range(200):
        assert http_get(f"http://{home.address}/metrics", "a-wrong-guess")[0] == 401
    eventually(lambda: home.try_muster("nodes", env={"MUSTER_TOKEN": "a-wrong-guess"}) and "not_logged=" in gcs.output)
    assert 10 <= gcs.output.count("the token is wrong") < 100
    assert "a-wrong-guess" not in gcs.output
