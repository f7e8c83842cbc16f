"""The manual's own words, for tests that run them."""

import re
import subprocess

from harness import ROOT, TIMEOUT


def blocks(page, heading):
    """The shell blocks of one section of a page in docs/."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


def follow(cluster, recipe):
    """Runs it in the cluster's directory, stops at its first failure, and returns what it printed."""
    env = {**cluster.env, "PATH": f"{cluster.bin}:{cluster.env['PATH']}"}
    shell = subprocess.run(
        ["bash", "-ec", recipe], cwd=cluster.directory, env=env, capture_output=True, text=True, timeout=2 * TIMEOUT
    )
    assert shell.returncode == 0, shell.stderr
    return shell.stdout


def write_script(cluster, name, text):
    (cluster.directory / name).write_text(text)
    (cluster.directory / name).chmod(0o755)
