"""The command line as a person meets it: on a terminal, with Tab, and with --json."""

import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios

import pytest
from harness import BIN, one_line


def on_terminal(cluster, *arguments, columns=80, **env):
    """The lines that it prints there."""
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    env = {**cluster.env, "TERM": "xterm", **env}
    process = subprocess.Popen([BIN / "muster", *arguments], env=env, stdout=terminal)
    os.close(terminal)
    printed = b""
    with pytest.raises(OSError), open(screen, "rb", buffering=0) as file:
        while True:
            printed += file.read(4096)
    assert process.wait() == 0
    return printed.decode().splitlines()


def completions(cluster, line):
    """What bash offers at the end of the line."""
    words = line.split(" ")
    script = f"""source <(muster completions bash)
        COMP_WORDS=({" ".join(f"'{word}'" for word in words)}) COMP_CWORD={len(words) - 1}
        $(complete -p muster | grep -o '_clap[a-z_]*') muster '{words[-1]}'; printf '%s\\n' "${{COMPREPLY[@]}}" """
    env = {**cluster.env, "PATH": f"{BIN}:{os.environ['PATH']}"}
    return subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True).stdout.split()


def test_tables_fit_a_terminal_and_are_whole_in_a_pipe(site):
    name = "a-node-with-a-name-" + "x" * 60
    site.add_node(name, "--label", "zone=" + "y" * 50)
    site.muster("run", "--name", "n" * 60, "--node", name, "--array", "1-2", "--", "true", "z" * 50)
    run = site.detach("sleep 600", "--memory", "1GiB")
    site.reaches(run, "running")
    for command in ["ps --all", "nodes", "usage", f"show {'n' * 60} --tasks", "doctor a"]:
        for columns in 80, 120:
            lines = on_terminal(site, *command.split(), columns=columns, NO_COLOR="1")
            assert len(lines) > 1 and max(map(len, lines)) <= columns and "\x1b" not in "".join(lines), lines
    heading, _, row, *_ = on_terminal(site, "ps", "--all")
    assert {"ID", "STATE", "COMMAND"} <= set(heading.split()) and re.search("\x1b.36mrunning\x1b.0m.*sleep 600", row)
    piped = site.muster("nodes") + site.muster("ps", "--all")
    assert name in piped and "n" * 60 in piped and "\x1b" not in piped


def test_names_and_states_complete(site):
    site.env["LOGNAME"] = "ann"
    run = site.detach("sleep 600", "--name", "nightly")
    site.detach("true", "--name", "ni$(reboot)")
    assert completions(site, "muster --tok") == ["--token-file"]
    assert completions(site, "muster logs ni") == ["nightly"]
    assert completions(site, f"muster run --after {run[:6]}") == [run[:8]]
    assert completions(site, "muster drain a") == completions(site, "muster ps --node ") == ["a"]
    assert completions(site, "muster ps --owner ") == ["ann"]
    assert completions(site, "muster ps --state failed,l") == ["failed,lost"]
    with site.gcs.paused():
        assert completions(site, "muster logs ni") == []


def test_every_word_that_ps_shows_for_a_state_selects_it(site):
    held, pending = (site.detach("true", "--cpus", "9") for _ in range(2))
    site.muster("hold", held)
    assert [row.split()[1] for row in site.muster("ps").splitlines()[1:]] == ["held", "pending"]
    assert [run["id"] for run in site.json("ps", "--state", "Held")] == [held]
    assert [run["id"] for run in site.json("ps", "--state", "pending,out-of-touch")] == [held, pending]


def test_commands_that_act_print_json(site):
    def printed(*arguments):
        return json.loads(site.muster(arguments[0], "--json", *arguments[1:]))

    failed = site.try_muster("run", "--json", "--", "sh", "-c", "echo not json; exit 3")
    assert (failed.returncode, json.loads(failed.stdout)["exit_code"]) == (3, 3)
    assert site.muster("logs", json.loads(failed.stdout)["id"]) == "not json\n"
    (site.directory / "job.sh").write_text("#!/bin/sh\ntrue\n")
    again = printed("rerun", printed("submit", "job.sh")["id"])
    assert [run["state"] for run in printed("wait", again["id"])] == ["succeeded"]

    run = printed("run", "--detach", "--cpus", "9", "--", "sleep", "600")["id"]
    assert printed("hold", run)[0]["held"]
    assert printed("update", run, "--cpus", "1")["spec"]["resources"] == {"CPU": 1}
    assert printed("release", run) == {"released": 1}
    site.reaches(run, "running")
    assert printed("drain", "a")[0]["state"] == "draining" and printed("undrain", "a")[0]["state"] == "alive"
    assert printed("signal", run, "CONT") == {"commands": 1}
    assert printed("requeue", run)[0]["id"] == run
    assert printed("cancel", run)[0]["state"] == "cancelled" and printed("cancel", "--all")["cancelled"] == 0

    assert printed("reporting", "push") == {"mode": "push"}
    assert site.json("token", "create", "--user", "ann")["token"]
    assert site.json("token", "revoke", "ann")[0]["user"] == "ann" and site.json("token", "release", "--all") == []
    assert site.json("limit", "set", "ann", "--gpus", "2")["held"] == {"GPU": 2}
    assert site.json("limit", "clear", "ann")["owner"] == "ann"
    assert site.json("kv", "del", "none") == {"deleted": 0}
    assert site.json("ray", "status")["running"] == []
    assert printed("remove", "a")[0]["death"]["cause"] == "removed"


def test_json_as_a_setting_leaves_the_ids_that_scripts_read(site):
    site.env["MUSTER_JSON"] = "true"
    assert [run["id"] for run in json.loads(site.muster("ps"))] == []
    assert re.fullmatch("[0-9a-f]{16}", site.detach("true"))


def test_several_nodes_are_drained_at_once_or_none_is(site):
    site.add_node("b", "--label", "zone=east")
    one_line(site.try_muster("drain", "a", "typo"), "no node typo")
    assert site.node("a")["state"] == "alive"
    assert "Nothing runs on b." in site.muster("drain", "a", "b", "--wait")
    assert [node["state"] for node in site.json("nodes")] == ["draining"] * 2
    assert [node["name"] for node in site.json("nodes", "--label", "zone=in(east,west)")] == ["b"]
    assert [node["name"] for node in site.json("nodes", "--label", "zone=!east")] == ["a"]


def test_a_wait_that_times_out_leaves_the_run(site):
    ended = site.detach("true")
    run, _ = site.start_sleeper()
    result = site.try_muster("wait", ended, run, "--timeout", "0s", "--json")
    assert (result.returncode, [it["state"] for it in json.loads(result.stdout)]) == (124, ["succeeded", "running"])
    assert site.muster("wait", ended, "--timeout", "0s") == ""


def test_up_declares_cpus_and_gpus_to_try_things_with(home):
    home.spawn("muster", "up", "--listen", home.address, "--nodes", "2", "--cpus", "8", "--gpus", "4").says("Ctrl-C")
    assert [(node["total"]["CPU"], node["total"]["GPU"]) for node in home.json("nodes")] == [(8, 4)] * 2
    assert len(home.muster("run", "--gpus", "4", "--", "printenv", "CUDA_VISIBLE_DEVICES").split(",")) == 4
    assert "--members" not in home.muster("up", "--help") and home.muster("--help").count("Options:") == 1
