"""A reload costs neither the raylet nor its commands, whatever has happened to its settings and its disk."""

import shutil
import signal
import socket

import pytest
from harness import eventually, free_port, is_running


def joins(raylet):
    return raylet.output.count("joined the cluster")


def reload(raylet):
    before = joins(raylet)
    raylet.signal(signal.SIGUSR2)
    eventually(lambda: joins(raylet) > before)


def assert_is_supervised(home, run, pid):
    assert is_running(pid) and (home.run(run)["state"], home.run(run)["attempt"]) == ("running", 0)
    home.muster("cancel", run)
    assert not is_running(pid)


def test_settings_that_would_fail_are_not_taken(home):
    home.start_gcs()
    address, config = home.env.pop("MUSTER_GCS"), home.directory / "a.toml"
    (home.directory / "wrong").write_text("not the token")
    (home.directory / "viewers").write_text(
        home.muster("token", "create", "--user", "vi", "--role", "viewer", "--gcs", address)
    )

    def configure(**changes):
        settings = {"gcs": address, "listen": own_port, "data_dir": "data", **changes}
        config.write_text("".join(f'{name} = "{value}"\n' for name, value in settings.items()))

    own_port = f"127.0.0.1:{free_port()}"
    configure()
    raylet = home.add_node("a", "--config", config)
    home.env["MUSTER_GCS"] = address
    run, pid = home.start_sleeper()
    with socket.create_server(("127.0.0.1", 0)) as other:
        for refusals, (change, cause) in enumerate(
            [
                ({"tls_ca": "missing.pem"}, "missing.pem"),
                ({"token_file": "missing"}, "no token in missing"),
                ({"token_file": "wrong"}, "token is wrong"),
                ({"token_file": "viewers"}, "viewer"),
                ({"listen": "{}:{}".format(*other.getsockname())}, "is in use"),
                ({"advertise": "no host"}, "bad --advertise"),
                ({"gcs": "127.0.0.1:1"}, "cannot join 127.0.0.1:1"),
                ({"data_dir": "elsewhere"}, "--data-dir is no longer"),
            ],
            1,
        ):
            configure(**change)
            raylet.signal(signal.SIGUSR2)
            eventually(lambda refusals=refusals: raylet.output.count("cannot reload") == refusals)
            assert cause in raylet.output.splitlines()[-1]
    configure(label="zone=b")
    reload(raylet)
    assert home.node("a")["labels"] == {"zone": "b"}
    assert_is_supervised(home, run, pid)


def test_a_token_that_is_refused_only_after_the_reload_does_not_end_the_raylet(home):
    home.start_gcs()
    (token := home.directory / "own").write_text(home.token)
    raylet = home.add_node("a", "--token-file", token)
    run, pid = home.start_sleeper()
    home.gcs.kill()
    token.write_text("not the token")
    raylet.signal(signal.SIGUSR2)
    raylet.says("starting again")
    home.restart_gcs()
    raylet.says("the token is wrong")
    token.write_text(home.token)
    reload(raylet)
    assert_is_supervised(home, run, pid)


def test_signals_during_a_reload_do_no_harm(home):
    home.start_gcs()
    raylet = home.add_node("a")
    run, pid = home.start_sleeper()
    while raylet.output.count("starting again") < 5:
        raylet.signal(signal.SIGUSR2)
        assert raylet.process.poll() is None
    assert_is_supervised(home, run, pid)


def test_reloads_on_a_full_disk_keep_the_commands(home, disk):
    home.start_gcs()
    raylet = home.add_node("a", "--data-dir", disk / "a")
    run, pid = home.start_sleeper()
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(13 << 20))
    for _ in range(3):
        reload(raylet)
    assert_is_supervised(home, run, pid)


def test_a_reload_stays_in_its_own_directory(home):
    home.start_gcs()
    neighbour, raylet = home.add_node("neighbour"), home.add_node("a")
    neighbour.signal(signal.SIGTERM)
    neighbour.wait()
    run, pid = home.start_sleeper()
    reload(raylet)
    assert home.muster("logs", run) == f"{pid}\n"
    assert_is_supervised(home, run, pid)


@pytest.mark.parametrize("fate", ["deleted", "moved to another disk"])
def test_the_commands_are_found_whatever_became_of_the_directory(home, disk, fate):
    home.start_gcs()
    raylet = home.add_node("a", "--data-dir", "data")
    run, pid = home.start_sleeper("--retries", 1)
    if fate == "deleted":
        # The folder itself stays, so that the new one cannot get its inode.
        shutil.move(home.directory / "data", home.directory / "trash")
        reload(raylet)
    else:
        raylet.kill()
        home.add_node("a", "--data-dir", shutil.move(home.directory / "data", disk))
    assert_is_supervised(home, run, pid)


def test_a_copy_of_a_running_raylets_directory_makes_a_new_node(home):
    home.start_gcs()
    home.add_node("a", "--data-dir", "data")
    run, pid = home.start_sleeper()
    shutil.copytree(home.directory / "data", home.directory / "copy")
    home.add_node("b", "--data-dir", "copy").says("is a copy")
    assert [node["state"] for node in home.json("nodes")] == ["alive"] * 2
    assert_is_supervised(home, run, pid)


def test_sigquit_leaves_the_commands_for_the_next_raylet(home):
    home.start_gcs()
    raylet = home.add_node("a")
    run, pid = home.start_sleeper()
    raylet.signal(signal.SIGQUIT)
    assert raylet.wait() == 0
    home.add_node("a")
    assert_is_supervised(home, run, pid)
