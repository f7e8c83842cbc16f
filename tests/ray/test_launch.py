"""`muster ray install`, and the binary in gcs_server's place."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from bare import SERVER, STOCK, TOKEN, Client, launch, node
from harness import BIN, eventually, listening, one_line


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


def test_a_gcs_that_ends_between_being_found_and_being_listed_fails_no_command(home):
    gcs = launch(home)
    Client(gcs)("CheckAlive")
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    status = subprocess.Popen([BIN / "muster", "ray", "status", "--python", sys.executable], stdout=writer)
    os.close(writer)
    # The full pipe holds it at its first line, in a call whose first argument is stdout.
    eventually(lambda: Path(f"/proc/{status.pid}/syscall").read_text().split()[1:2] == ["0x1"])
    gcs.kill()
    with open(reader) as output:
        assert "Muster's GCS is running" in output.read()
    assert status.wait() == 0


def test_another_version_of_ray_is_refused_by_both_names(home):
    server = fake_ray(home, "2.62.1")
    one_line(home.try_muster("ray", "install", "--python", sys.executable), "2.62.1", "2.52.0 to 2.61")
    assert server.read_bytes() == b"the original"
    server.unlink()
    server.symlink_to(BIN / "gcs")
    gcs = launch(home, server, "--a-new-flag=1")
    assert gcs.wait() == 1
    assert "2.62.1" in gcs.output
    assert "2.52.0 to 2.61" in gcs.output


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
    home.env.update(MUSTER_GCS=client.address, MUSTER_TOKEN=TOKEN)
    client("RegisterNode", node_info=node(1))
    (dead,) = eventually(lambda: client("GetAllNodeInfo", state_filter="DEAD").node_info_list)
    assert dead.death_info.reason_message == "health check failed due to missing too many heartbeats"
    assert "7 polls failed" in home.json("nodes")[0]["death"]["message"]


def test_without_rays_auth_nothing_that_runs_a_command_is_reachable(home):
    home.env["MUSTER_GCS"] = Client(launch(home, env={"RAY_AUTH_MODE": "disabled"}), token=None).address
    assert home.json("nodes") == []
    assert home.muster("kv", "put", "a", "b") == ""
    one_line(home.try_muster("run", "--", "true"), "authentication is disabled")
    one_line(home.execute("raylet", env={"MUSTER_TOKEN": "any"}), "authentication is disabled")


def test_a_store_is_refused_by_a_release_that_writes_other_records(home):
    server = fake_ray(home, "2.56.1")
    shutil.copy(BIN / "gcs", server)
    server.chmod(0o755)
    store = {"gcs_storage": "rocksdb", "gcs_storage_path": str(home.directory / "store")}
    older = launch(home, server, config=store, env={"RAY_AUTH_MODE": ""})
    assert Client(older, token=None)("CheckAlive").ray_version == "2.56.1"
    older.kill()
    assert launch(home, config=store).says("the store is of Ray 2.56.1").wait() == 1


def test_the_log_follows_rays_level_form_and_rotation_and_names_a_setting_that_is_ignored(home):
    log = home.directory / "gcs_server.out"
    env = {"RAY_BACKEND_LOG_JSON": "1", "RAY_ROTATION_MAX_BYTES": "2000", "RAY_ROTATION_BACKUP_COUNT": "2"}
    client = Client(launch(home, SERVER, f"--stdout_filepath={log}", env=env))
    for number in range(1, 60):
        client("RegisterNode", node_info=node(number, node_name=f"n{number}\n"))
    last = json.loads(eventually(lambda: [line for line in log.read_text().splitlines() if "n59" in line])[0])
    assert {"asctime", "filename", "lineno", "message"} < last.keys()
    assert (last["levelname"], last["component"], last["name"]) == ("I", "gcs_server", "n59\n")
    files = sorted(home.directory.glob("gcs_server.out*"))
    assert [file.suffix for file in files] == [".out", ".1", ".2"] and max(it.stat().st_size for it in files) <= 2000

    quiet = launch(home, config={"gcs_max_active_rpcs_per_handler": 5}, env={"RAY_BACKEND_LOG_LEVEL": "Warning"})
    Client(quiet)("GetClusterId")
    assert "INFO" not in quiet.says("gcs_max_active_rpcs_per_handler has no effect").output


@pytest.mark.parametrize("address", ["10.0.0.1", "fd00::1"])
def test_a_head_that_is_not_on_loopback_listens_in_both_ip_families(home, address):
    port = int(Client(launch(home, SERVER, f"--node-ip-address={address}")).address.split(":")[1])
    assert listening(port, "127.0.0.1") and listening(port, "::1")


def test_once_ray_is_upgraded_under_a_cluster_its_gcs_is_not_switched_and_restarts_as_the_old_release(home):
    server = fake_ray(home, ray.__version__)
    shutil.copy(BIN / "gcs", server)
    store = {"gcs_storage": "rocksdb", "gcs_storage_path": str(home.directory / "store")}
    client = Client(gcs := launch(home, server, config=store))
    (server.parents[4] / "_version.py").write_text(f'commit = "{"0" * 40}"\nversion = "2.53.9"\n')

    del home.env["MUSTER_GCS"]
    one_line(home.try_muster("ray", "restart"), f"runs Ray {ray.__version__}", "Ray 2.53.9 has been installed")
    assert "cannot be switched" in home.muster("ray", "status", "--python", sys.executable)
    assert client("CheckAlive").ray_version == ray.__version__
    gcs.kill()
    assert Client(launch(home, server, config=store))("CheckAlive").ray_version == ray.__version__


def test_the_head_is_listed_first_so_that_an_older_rays_driver_joins_it(home):
    client = Client(launch(home))
    for number in (1, 2, 3):
        client("RegisterNode", node_info=node(number, node_name=str(number), is_head_node=number == 2))
    assert [it.node_name for it in client("GetAllNodeInfo").node_info_list] == ["2", "1", "3"]
