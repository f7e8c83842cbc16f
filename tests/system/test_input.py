"""`--stdin`, `--tty` and `--node`."""

import fcntl
import hashlib
import os
import pty
import random
import select
import signal
import struct
import subprocess
import termios

from harness import BIN, TIMEOUT, eventually, one_line


class Terminal:
    """`muster`, as a person at a terminal runs it."""

    def __init__(self, site, *arguments):
        self.master, self.device = pty.openpty()
        self.resize(24, 80)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = subprocess.Popen(["setsid", "--ctty", BIN / "muster", *arguments], env=site.env, **streams)
        self.screen = b""

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def shows(self, text):
        while text.encode() not in self.screen:
            assert select.select([self.master], [], [], TIMEOUT)[0], self.screen
            self.screen += os.read(self.master, 65536)
        self.screen = self.screen.split(text.encode(), 1)[1]

    def is_raw(self):
        return not termios.tcgetattr(self.device)[3] & termios.ICANON


def test_a_shell_has_a_terminal_with_a_size_and_ctrl_c(site):
    terminal = Terminal(site, "run", "--tty", "--env", "PS1=ready>", "--", "bash", "--norc")
    terminal.shows("ready>")
    eventually(terminal.is_raw)
    terminal.type("stty size\r")
    terminal.shows("24 80\r\n")
    terminal.resize(50, 132)
    terminal.type("until [ \"$(stty size)\" = '50 132' ]; do sleep 0.01; done; echo $((6 * 7))\r")
    terminal.shows("42\r\n")
    terminal.type("sh -c 'echo $((7 * 7)); exec sleep 600'\r")
    terminal.shows("49\r\n")
    terminal.type("\x03")
    terminal.shows("ready>")
    terminal.type("exit $?\r")
    assert terminal.process.wait(TIMEOUT) == 130 and not terminal.is_raw()
    assert [(run["state"], run["exit_code"]) for run in site.json("ps", "--all")] == [("failed", 130)]


def test_closing_the_terminal_cancels_the_run_however_many_hang_ups_follow(site):
    terminal = Terminal(site, "run", "--tty", "--", "sh", "-c", "echo ready; exec sleep 600")
    terminal.shows("ready")
    with site.gcs.paused():
        os.close(terminal.master)
        for _ in range(2000):
            terminal.process.send_signal(signal.SIGHUP)
    terminal.process.wait(TIMEOUT)
    eventually(lambda: [run["state"] for run in site.json("ps", "--all")] == ["cancelled"])


def test_ctrl_c_frees_a_terminal_whose_node_is_out_of_touch(home):
    home.start_gcs("--node-timeout", "2s")
    raylet = home.add_node("a")
    terminal = Terminal(home, "run", "--tty", "--", "sh", "-c", "echo ready; exec sleep 600")
    terminal.shows("ready")
    eventually(terminal.is_raw)
    with raylet.paused():
        eventually(lambda: terminal.type("\x03") or terminal.process.poll() is not None)
        terminal.shows("does not answer")
        assert terminal.process.returncode == 125 and not terminal.is_raw()
        eventually(lambda: [run["state"] for run in home.json("ps", "--all")] == ["cancelled"])


def test_streams_that_another_program_has_made_non_blocking_are_waited_for(site):
    (their_input, feed), (drain, their_output) = os.pipe(), os.pipe()
    for end in (their_input, their_output):
        os.set_blocking(end, False)
    script = "seq 200000; cat"
    argv = [BIN / "muster", "run", "--stdin", "--", "sh", "-c", script]
    client = subprocess.Popen(argv, env=site.env, cwd=site.directory, stdin=their_input, stdout=their_output)
    eventually(lambda: not select.select([], [their_output], [], 0)[1])
    os.close(their_output)
    with open(feed, "w") as keys:
        keys.write("last\n")
    with open(drain) as printed:
        assert printed.read().split() == [*map(str, range(1, 200001)), "last"]
    assert client.wait(TIMEOUT) == 0


def test_input_arrives_byte_for_byte(site):
    data = random.Random(0).randbytes(20 << 20)
    assert site.try_muster("run", "--stdin", "--", "cat", stdin=data).stdout == data
    assert site.try_muster("run", "--stdin", "--", "head", "-c3", stdin=data).stdout == data[:3]
    assert site.muster("run", "--stdin", "--", "wc", "-c") == "0\n"


def test_input_survives_a_restart_of_the_raylet_and_of_the_gcs(site):
    command = [BIN / "muster", "run", "--stdin", "--lost-after", "1m", "--", "sh", "-c", "tee copy | sha256sum"]
    client = subprocess.Popen(command, env=site.env, cwd=site.directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    part, copy = random.Random(0).randbytes(40_000), site.directory / "copy"

    def restart_raylet():
        site.a.kill()
        site.add_node("a")

    for count, restart in enumerate([restart_raylet, site.restart_gcs], 1):
        client.stdin.write(part)
        client.stdin.flush()
        eventually(lambda count=count: copy.exists() and copy.stat().st_size == count * len(part))
        restart()
    assert client.communicate(part, TIMEOUT)[0].split()[0].decode() == hashlib.sha256(3 * part).hexdigest()


def test_what_cannot_be_fed_is_refused_and_a_bare_shell_gets_a_hint(site):
    for flags, cause in [
        (["--tty", "--array", "1-3"], "not an array"),
        (["--stdin", "--replicas", "2"], "gang"),
        (["--stdin", "--retries", "1"], "--retries"),
        (["--stdin", "--detach"], "detached"),
        (["--tty"], "needs a terminal"),
    ]:
        one_line(site.try_muster("run", *flags, "--", "cat"), cause)
    assert site.json("ps", "--all") == []
    assert b"--tty" in site.try_muster("run", "--", "bash").stderr


def test_a_run_goes_to_the_node_that_it_names(site):
    site.add_node("b")
    for name in "abba":
        assert site.reaches(site.detach("true", "--node", name), "succeeded")["node_names"] == [name]
    assert "no live node is named c" in site.muster("why", site.detach("true", "--node", "c"))
