"""Mistakes get one line that names the cause and the next step, and change nothing."""

import json

import pytest
from harness import Redis, one_line


def test_a_missing_gcs_a_busy_port_and_a_data_directory_in_use(home):
    one_line(home.try_muster("nodes", env={"MUSTER_GCS": ""}), "127.0.0.1:7379", "muster up")
    one_line(elsewhere := home.try_muster("nodes"), home.address, "is running")
    assert b"muster up" not in elsewhere.stderr
    home.start_gcs()
    home.add_node("a", "--data-dir", "node")
    one_line(home.execute("gcs", "--listen", home.address, "--data-dir", "other"), "in use", "--listen")
    one_line(home.execute("gcs", "--listen", "127.0.0.1:0"), "in use", "--data-dir")
    one_line(home.execute("raylet", "--data-dir", "node"), "in use", "--data-dir")
    assert not (home.directory / "other").exists()
    assert len(home.json("nodes")) == 1


def test_a_wrong_token_is_refused(site):
    wrong = {"MUSTER_TOKEN": "not-the-token"}
    one_line(site.try_muster("run", "--", "true", env=wrong), "refused the token", "MUSTER_TOKEN")
    one_line(site.execute("raylet", env=wrong), "refused the token", "MUSTER_TOKEN")
    assert site.json("ps", "--all") == []
    assert len(site.json("nodes")) == 1


def test_a_request_that_makes_no_sense_holds_nothing(site):
    for flags, words in [
        (["--cpus", "-1"], ["negative"]),
        (["--cpus", "NaN"], ["NaN"]),
        (["--cpus", "1e30"], ["exceed"]),
        (["--memory", "lots"], ["512MiB"]),
        (["--resource", "fpga"], ["KEY=VALUE"]),
        (["--gpus", "1.5"], ["whole number"]),
        (["--replicas", "0"], ["replicas"]),
        (["--label", "zone=in(a"], ["malformed", "in(a,b)"]),
        (["--label", "zone!=a"], ["zone=!v"]),
        (["--label", "zone==a"], ["zone=v"]),
        (["--gcs", "7379"], ["HOST:PORT"]),
        (["--deadline", "5"], ["unit"]),
        (["--strategy", "tight"], ["strict-pack"]),
    ]:
        one_line(site.try_muster("run", *flags, "--", "true"), *words)
    assert site.json("ps", "--all") == []


def test_a_command_that_cannot_start_says_why_and_gives_its_room_back(site):
    script = site.directory / "windows.sh"
    script.write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    script.chmod(0o755)
    for arguments, code, words in [
        (["--", "no-such-program"], 127, ["no-such-program", "not found"]),
        (["--", script], 126, ["interpreter", "CRLF"]),
        (["--", "/etc/passwd"], 126, ["Permission denied"]),
        (["--cwd", "/no/such/place", "--", "true"], 126, ["directory", "/no/such/place", "--cwd"]),
    ]:
        result = site.try_muster("run", *arguments)
        one_line(result, *words)
        assert result.returncode == code
    assert site.node("a")["available"]["CPU"] == 1


def test_unknown_and_ambiguous_names(site):
    firsts = [site.detach("true")[0] for _ in range(17)]
    one_line(site.try_muster("cancel", max(firsts, key=firsts.count)), "ambiguous")
    one_line(site.try_muster("logs", "zzz"), "no run zzz", "muster ps")
    one_line(site.try_muster("drain", "zzz"), "no node zzz", "muster nodes")
    site.add_node("a")
    one_line(site.try_muster("remove", "a"), "ambiguous", "id")


def test_a_name_that_is_used_again_means_the_unfinished_run(site):
    old, _ = site.start_sleeper("--name", "nightly", "--cpus", 0.1)
    site.muster("run", "--name", "nightly", "--cpus", 0.1, "--", "true")
    newest, _ = site.start_sleeper("--name", "nightly", "--cpus", 0.1)
    one_line(site.try_muster("cancel", "nightly"), "ambiguous", old, newest)
    site.muster("cancel", newest)
    site.muster("cancel", "nightly")
    assert site.run(old)["state"] == "cancelled"
    assert site.json("why", "nightly")["id"] == newest


def test_the_kv_keeps_bytes_and_refuses_what_is_too_large(home):
    home.start_gcs("--max-kv-size", "1MiB")
    home.muster("kv", "put", "bytes", stdin=bytes(range(256)))
    home.muster("kv", "put", "bytes", "other", "--namespace", "apart")
    one_line(home.try_muster("kv", "put", "k" * 70_000, "v"), "64 KiB")
    one_line(home.try_muster("kv", "put", "large", stdin=bytes(17 << 20)), "16.0 MiB")
    one_line(home.try_muster("kv", "put", "large", stdin=bytes(2 << 20)), "`kv` is full")
    one_line(home.try_muster("kv", "del", "--prefix", ""), "every key")
    assert home.try_muster("kv", "get", "bytes").stdout == bytes(range(256))
    assert home.json("kv", "ls") == ["bytes"]
    assert home.muster("kv", "del", "by", "--prefix") == "1\n"
    one_line(home.try_muster("kv", "get", "bytes"), "no key")


def test_past_their_limits_runs_are_refused_and_history_is_forgotten_across_restarts(home):
    home.start_gcs("--max-unfinished-runs", 2, "--max-finished-runs", 3)
    for _ in range(3):
        runs = [home.detach("true"), home.detach("true")]
        one_line(home.try_muster("run", "--", "true"), "`unfinished_runs` is full")
        home.restart_gcs()
        for run in runs:
            home.muster("cancel", run)
    tables = {table["name"]: table["entries"] for table in home.json("status")["tables"]}
    assert (tables["unfinished_runs"], tables["finished_runs"]) == (0, 3)
    assert "finished_runs" in home.muster("status", "--memory")


def test_a_flag_beats_a_variable_which_beats_the_file(home):
    config = home.directory / "raylet.toml"
    config.write_bytes(
        b'\xef\xbb\xbfCPUs = 1\r\nmemory = "4G"\r\ngpus = 1\r\nlog_format = "JSON"\r\n[resource]\r\nfpga = 0.5\r\n'
    )
    result = home.execute(
        "raylet", "--detect", "--json", "--config", config, "--gpus", 3, env={"MUSTER_GPUS": "2", "MUSTER_CPUS": "0.25"}
    )
    assert json.loads(result.stdout)["total"] == {"CPU": 0.25, "memory": 4_000_000_000, "GPU": 3, "fpga": 0.5}
    assert any("offering 3 GPU" in json.loads(line)["message"] for line in result.stderr.splitlines())


def test_settings_reach_only_the_commands_that_they_are_meant_for(home):
    (home.directory / "gcs.toml").write_text('data-dir = "~/state"')
    home.start_gcs("--config", "gcs.toml", env={"RUST_LOG": "everything"})
    assert (home.directory / "state" / "store.redb").exists()
    (home.directory / "shared.toml").write_text('memory = "4G"')
    assert "Nodes" in home.muster("status", "--config", "shared.toml", env={"MUSTER_MEMORY": "4G"})
    one_line(home.try_muster("up", "--config", "shared.toml"), "unknown key", "memory")


def test_a_redis_password_that_is_missing_and_a_backup_with_nowhere_to_go(home):
    url = Redis(home, "--requirepass", "secret").url
    one_line(home.execute("gcs", "--listen", home.address, "--store", url), "needs a password")
    home.start_gcs()
    one_line(home.try_muster("store", "export", "unmounted/backup"), "no directory", "unmounted")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('node-timeuot = "5s"', ["unknown key", "node-timeuot"]),
        ("node-timeout = 5", ["node-timeout", "unit"]),
        ("\nlisten = localhost", ["line 2"]),
    ],
)
def test_a_bad_config_file_names_its_fault(home, text, words):
    (home.directory / "gcs.toml").write_text(text)
    one_line(home.execute("gcs", "--config", "gcs.toml"), "gcs.toml", *words)
    assert not (home.directory / ".muster").exists()


def test_users_text_cannot_act_on_a_terminal(site):
    site.muster("run", "--", "true", "\x1b[2J\nfake row")
    site.muster("kv", "put", "\x1b]0;title\x07", "x")
    shown = site.muster("ps", "--all") + site.muster("kv", "ls")
    assert "\x1b" not in shown
    assert shown.count("\n") == 3
    one_line(site.execute("raylet", "--name", "a\nb"), "control characters")


def test_a_name_is_quoted_once_in_a_log_of_either_format(home):
    name = 'a "b" c=d'
    gcs = home.start_gcs("--log-format", "json")
    assert r'name="a \"b\" c=d"' in home.add_node(name).output
    events = map(json.loads, gcs.says("node is alive").output.splitlines())
    assert [event["name"] for event in events if event["message"] == "node is alive"] == [name]
