"""The README's and the walk-through's commands, as they are written, and the links between the pages."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transcript
from accounts import HOMES, Accounts, mount, needs_accounts
from harness import ROOT, TIMEOUT, compile_library, eventually

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
DAEMONS = "gcs ", "raylet ", "muster up"
# A reader takes a moment between two commands, in which the cluster catches up.
LOOKS = tuple(f"muster {it}" for it in ("logs", "nodes", "ps", "show", "status", "usage", "why"))


class Reader:
    """Types each command, and pastes the tokens and pins that earlier ones printed."""

    def __init__(self, cluster, log_in):
        self._cluster, self._log_in, self._secrets, self._daemons = cluster, log_in, {}, []

    def follow(self, steps):
        try:
            for step in steps:
                self._take(step)
        finally:
            for daemon in reversed(self._daemons):
                daemon.process.terminate()
                daemon.wait()

    def _paste(self, text):
        return transcript.SHORTENED.sub(lambda it: self._secrets[it[0]], text)

    def _take(self, step):
        shell, command = [*self._log_in(step), "bash", "-c"], self._paste(step.command)
        for path, text in step.files.items():
            subprocess.run([*shell, f"cat >{path}"], input=self._paste(text), text=True, check=True)

        def run():
            result = subprocess.run(
                [*shell, command],
                input="",
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=TIMEOUT,
            )
            assert result.returncode == 0, f"{command}\n{result.stdout}"
            return result.stdout

        def check(printed):
            self._secrets.update(transcript.compare(step.shown, printed))
            print(f"$ {command}\n{printed}", end="")
            return True

        if command.startswith(DAEMONS):
            self._daemons.append(daemon := self._cluster.spawn(*shell, f"exec {command}"))
            eventually(lambda: check(daemon.output))
        elif command.startswith(LOOKS):
            eventually(lambda: check(run()))
        else:
            check(run())


def in_directory(directory, **variables):
    return [shutil.which("env"), "-i", "-C", directory, *(f"{name}={value}" for name, value in variables.items())]


def test_the_readme(home):
    steps, others = transcript.read(ROOT / "README.md")
    assert len(steps) > 3
    # tests/install and ray/test_switching.py cover these, which compile or change the environment.
    assert others == ["cargo install --path cli --locked", "pip install .", "muster ray install", "tests/run"]
    (home.directory / "examples").symlink_to(ROOT / "examples")
    path = f"{home.bin}:{Path(sys.executable).parent}:{os.defpath}"
    shell = in_directory(home.directory, HOME=home.directory, PATH=path, PYTHONPATH=ROOT / "python")
    Reader(home, lambda step: shell).follow(steps)


@pytest.fixture
def log_in(home, switch):
    """Three machines that know each other's names and share people's homes. One has GPUs."""
    machines = {name: switch.add() for name in ("head", "cpu-1", "gpu-1")}
    for name in machines:
        (home.directory / name).mkdir()
    driver = home.directory / "gpu-1"
    compile_library(driver / "libnvidia-ml.so.1", Path(__file__).with_name("nvml.c").read_text())
    hosts = home.directory / "hosts"
    hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{it.ip} {name}\n" for name, it in machines.items()))
    mount("--bind", hosts, "/etc/hosts")
    accounts = Accounts(home)

    def log_in(step):
        account, machine = step.account, step.machine
        directory = home.directory / machine if account == "root" else HOMES / account
        variables = {"HOME": directory, "USER": account, "PATH": f"{accounts.bin}:{os.defpath}"}
        if machine == "gpu-1":
            variables |= {"LD_LIBRARY_PATH": driver, "NVML_STATE": driver}
        return [
            *in_directory(directory, **variables),
            *machines[machine].prefix,
            *("unshare", "--uts", "sh", "-c", 'hostname $0; exec "$@"', machine),
            *("setpriv", f"--reuid={account}", f"--regid={account}", "--init-groups"),
        ]

    yield log_in
    accounts.close()
    subprocess.run(["umount", "--lazy", "/etc/hosts"], check=True)


@needs_accounts
def test_the_walk_through(home, log_in):
    steps, others = transcript.read(ROOT / "docs/walkthrough.md")
    assert {step.machine for step in steps} == {"head", "cpu-1", "gpu-1"}
    # These need a compiler, an SSH server or systemd.
    assert {line.split()[0] for line in others} <= {"cargo", "sudo", "ssh"}
    Reader(home, log_in).follow(steps)


def test_output_that_differs_from_the_page_is_noticed():
    shown = ["3f2a9c01  running  1.5s", "muster_node_5c1e…"]
    assert transcript.compare(shown, "ID\n81c0d2e4 running 20ms\nmuster_node_77\n") == {shown[1]: "muster_node_77"}
    for printed in ("81c0d2e4 failed 20ms\nmuster_node_77", "muster_node_77\n81c0d2e4 running 20ms", ""):
        with pytest.raises(AssertionError):
            transcript.compare(shown, printed)


def prose(page):
    return transcript.BLOCK.sub(lambda block: block[0].split("```")[0], page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page.resolve(), anchor) for path, anchor in found]


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert [page.name for page in ROOT.glob("docs/**/*.md") if page.resolve() not in listed] == []


def test_every_page_that_the_code_names_exists():
    folders = "bench", "cli", "common", "deploy", "examples", "gcs", "proto", "python", "ray", "raylet", "tests"
    found = subprocess.run(
        ["grep", "-rIohE", r"docs/[a-z/-]+\.md", *folders], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert [path for path in set(found.stdout.split()) if not (ROOT / path).exists()] == []
