"""Debian's Slurm, as a peer."""

import subprocess
import sys

from harness import ROOT


def beside_slurm(slots, script, directory, env):
    """Runs a shell script beside a Slurm of one node, which ends with it, and returns what it printed."""
    apart = ["unshare", "--net", "--pid", "--uts", "--fork", "--mount-proc", "--kill-child"]
    command = [*apart, sys.executable, ROOT / "bench/slurm_peer.py", str(slots), script]
    result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
