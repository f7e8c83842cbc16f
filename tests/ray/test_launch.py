"""`muster ray install`, and the binary in gcs_server's place."""

import os
import signal
import sys

import pytest
from bare import SERVER, STOCK, Client, launch, node
from harness import BIN, eventually, one_line


def fake_ray(home, version):
    package = home.directory / "site" / "ray"
    server = package / "core/src/ray/gcs/gcs_server"
    server.parent.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "_version.py").write_text(f'version = "{version}"\n')
    server.write_bytes(b"the original")
    home.env["PYTHONPATH"] = str(package.parent)
    return server


def test_the_gcs_under_test_is_ours():
    assert SERVER.read_bytes() == (BIN / "gcs").read_bytes() != STOCK.read_bytes()


def test_install_swaps_by_rename_can_be_repeated_and_is_undone_byte_for_byte(home):
    server, python = fake_ray(home, "2.61.0"), ["--python", sys.executable]
    os.link(server, home.directory / "cache")
    for _ in range(2):
        home.muster("ray", "install", *python)
        assert server.read_bytes() == (BIN / "gcs").read_bytes()
        assert "starts Muster's" in home.muster("ray", "status", *python)
    assert (home.directory / "cache").read_bytes() == b"the original"
    for _ in range(2):
        home.muster("ray", "uninstall", *python)
        assert server.read_bytes() == b"the original"
        assert list(server.parent.iterdir()) == [server]
    assert "its own" in home.muster("ray", "status", *python)


def test_another_version_of_ray_is_refused_by_both_names(home):
    server = fake_ray(home, "2.62.1")
    one_line(home.try_muster("ray", "install", "--python", sys.executable), "2.62.1", "2.61.0")
    assert server.read_bytes() == b"the original"
    server.unlink()
    server.symlink_to(BIN / "gcs")
    gcs = launch(home, server, "--a-new-flag=1")
    assert gcs.wait() == 1
    assert "2.62.1" in gcs.output
    assert "2.61.0" in gcs.output


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"RAY_ENABLE_GCS_LEADER_ELECTION": "1"}, "a store that the heads share"),
        ({"RAY_AUTH_TOKEN": ""}, "no token"),
        ({"RAY_health_check_period_ms": "soon"}, "health_check_period_ms"),
        ({"MUSTER_MAX_KV_SIZE": "plenty"}, "max-kv-size"),
    ],
)
def test_a_refusal_goes_where_ray_looks_for_it(home, env, words):
    gcs = launch(home, SERVER, f"--stderr_filepath={home.directory}/gcs_server.err", env=env)
    assert gcs.wait() == 1
    (line,) = (home.directory / "gcs_server.err").read_text().splitlines()
    assert " C " in line
    assert words in line


def test_sigterm_exits_with_0_while_calls_are_open(home):
    gcs = launch(home)
    client = Client(gcs)
    held = client.start("WaitPlacementGroupUntilReady", placement_group_id=bytes(18))
    client("GetClusterId")
    gcs.signal(signal.SIGTERM)
    assert gcs.wait() == 0
    assert held.exception()
    assert gcs.port_file.exists()


def test_health_settings_are_followed_exactly(home):
    settings = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 100, "health_check_failure_threshold": 7}
    client = Client(launch(home, config=settings))
    client("RegisterNode", node_info=node(1))
    (dead,) = eventually(lambda: client("GetAllNodeInfo", state_filter="DEAD").node_info_list)
    assert "7 polls failed" in dead.death_info.reason_message


def test_without_rays_auth_nothing_that_runs_a_command_is_reachable(home):
    home.env["MUSTER_GCS"] = Client(launch(home, env={"RAY_AUTH_MODE": "disabled"}), token=None).address
    assert home.json("nodes") == []
    assert home.muster("kv", "put", "a", "b") == ""
    one_line(home.try_muster("run", "--", "true"), "authentication is disabled")
    one_line(home.execute("raylet", env={"MUSTER_TOKEN": "any"}), "authentication is disabled")
