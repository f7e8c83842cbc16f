"""What Redis and backups give away, and what a restore brings back."""

import re
import shutil
import subprocess

import pytest
from harness import BIN, Redis, eventually, one_line
from test_tokens import holding, make
from test_upgrade import RELEASED

SECRETS = b"a-secret-value", b"PRIVATE KEY"


def submit_with_a_variable(home):
    return home.detach("echo $KEY", "--env", "KEY=a-secret-value")


def assert_runs_with_its_variable(home, run):
    home.add_node("a")
    assert home.muster("logs", "--follow", run) == "a-secret-value\n"


def everything_in(redis):
    cli = [shutil.which("redis-cli"), "-p", str(redis.port)]
    keys = subprocess.run([*cli, "KEYS", "*"], capture_output=True, check=True).stdout.split()
    return b"".join(subprocess.run([*cli, "HGETALL", key], capture_output=True).stdout for key in keys)


def refusal_to_start(home, *flags):
    result = home.execute("gcs", "--listen", home.address, *flags)
    assert result.returncode != 0
    return result.stderr.decode().splitlines()[-1]


def test_redis_is_never_sent_a_secret_and_the_token_can_be_changed(home):
    redis = Redis(home)
    home.start_gcs("--store", redis.url)
    pin, run = home.json("status")["pin"], submit_with_a_variable(home)
    home.gcs.kill()

    token = home.directory / ".muster/token"
    token.rename(home.directory / "old")
    assert "--previous-token-file" in refusal_to_start(home, "--store", redis.url)
    home.start_gcs("--store", redis.url, "--previous-token-file", "old").kill()
    home.start_gcs("--store", redis.url)
    assert home.json("status")["pin"] == pin
    assert_runs_with_its_variable(home, run)
    sent = b"".join(file.read_bytes() for file in home.directory.glob("**/*.aof"))
    assert b"echo $KEY" in sent and not any(secret in sent for secret in SECRETS)


def test_what_an_older_release_left_in_redis_is_sealed(home):
    redis = Redis(home)
    home.bin = RELEASED
    home.start_gcs("--store", redis.url)
    run = submit_with_a_variable(home)
    assert all(secret in everything_in(redis) for secret in SECRETS)
    home.gcs.kill()
    home.bin = BIN
    home.start_gcs("--store", redis.url)
    assert not any(secret in everything_in(redis) for secret in SECRETS)
    home.restart_gcs()
    assert_runs_with_its_variable(home, run)


@pytest.mark.parametrize("token", ["kept", "lost"])
def test_a_backup_gives_its_secrets_only_to_the_token(home, token):
    home.start_gcs()
    pin, run, plain = home.json("status")["pin"], submit_with_a_variable(home), home.detach("echo plain")
    home.muster("store", "export", "backup")
    home.gcs.kill()
    backup = (home.directory / "backup").read_bytes()
    assert b"echo $KEY" in backup and not any(secret in backup for secret in SECRETS)
    home.muster("store", "import", "backup", "--data-dir", "restored")
    flags = []
    if token == "lost":
        (home.directory / ".muster/token").unlink()
        refusal = refusal_to_start(home, "--data-dir", "restored", "--lost-token", "00000000")
        flags = re.search(r"`(--lost-token) (\w+)` cancels 1 run with variables, and .* new pin", refusal).groups()
    home.start_gcs("--data-dir", "restored", *flags).kill()
    home.start_gcs("--data-dir", "restored")
    home.muster("release", "--all")
    assert (home.json("status")["pin"] == pin) == (token == "kept")
    if token == "kept":
        assert_runs_with_its_variable(home, run)
    else:
        home.add_node("a")
        assert home.muster("logs", "--follow", plain) == "plain\n"
        assert (home.run(run)["state"], home.run(run)["started_at_ms"]) == ("cancelled", 0)
        assert "variables" in home.run(run)["message"]


def test_after_a_restore_peoples_tokens_are_held_and_nodes_go_on(home):
    home.start_gcs()
    ann, gone = holding(make(home, "ann")), holding(make(home, "gone", "admin"))
    home.add_node("a", "--run-as", "root", **holding(make(home, "rack", "node")))
    home.muster("store", "export", "backup")
    home.muster("token", "revoke", "gone")
    home.gcs.kill()
    home.muster("store", "import", "backup", "--data-dir", "restored")
    home.start_gcs("--data-dir", "restored")
    home.restart_gcs()
    for options in (ann, gone):
        one_line(home.try_muster("ps", **options), "held", "muster token release")
    one_line(home.try_muster("token", "release", "--all", **gone), "held")
    assert {it["user"]: it["held"] for it in home.json("token", "list")} == {"ann": True, "gone": True, "rack": False}

    one_line(home.try_muster("token", "release", "rack"), "no token that is held")
    home.muster("token", "revoke", "gone")
    assert "of ann" in home.muster("token", "release", "--all")
    home.restart_gcs()
    eventually(lambda: home.node("a")["state"] == "alive")
    assert home.muster("run", "--", "echo", "hi", **ann) == "hi\n"
    one_line(home.try_muster("ps", **gone), "revoked")
