"""Real accounts, which exist only in the mount namespace that tests/loopback-only has made."""

import subprocess
from pathlib import Path

import pytest
from harness import BIN

HOMES = Path("/srv")
LAB = 3000
PEOPLE = {"ann": 2001, "bob": 2002, "homeless": 2003, **{f"u{number}": 2100 + number for number in range(100)}}
# Such a root enters nobody's home, just as on an NFS mount that squashes it.
SQUASHED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]

needs_accounts = pytest.mark.skipif(
    Path("/proc/self/uid_map").read_text().split()[2] == "1", reason="a user namespace has only one account"
)


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


class Accounts:
    """`PEOPLE`, of whom ann is in the group `lab`, and the system account `service`."""

    def __init__(self, cluster):
        self._cluster, self._tokens = cluster, {}
        mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", HOMES)
        self.bin = HOMES / "bin"
        self.bin.mkdir()
        mount("--bind", BIN, self.bin)
        uids = {"root": 0, "service": 900, **PEOPLE}
        files = {
            "/etc/passwd": [f"{name}:x:{uid}:{uid}::{HOMES / name}:/bin/sh" for name, uid in uids.items()],
            "/etc/group": [f"lab:x:{LAB}:ann", *(f"{name}:x:{uid}:" for name, uid in uids.items())],
            "/etc/security/limits.conf": ["@lab - nofile 777"],
        }
        for name, uid in uids.items():
            if name != "homeless":
                subprocess.run(["install", "-d", f"-o{uid}", f"-g{uid}", "-m700", HOMES / name], check=True)
        for path, lines in files.items():
            (own := HOMES / Path(path).name).write_text("".join(line + "\n" for line in lines))
            mount("--bind", own, path)
        self._mounts = [*files, HOMES]

    def close(self):
        subprocess.run(["umount", "--lazy", *self._mounts], check=True)

    def token(self, name, role="user"):
        if (name, role) not in self._tokens:
            self._tokens[name, role] = self._cluster.muster("token", "create", "--user", name, "--role", role).strip()
        return self._tokens[name, role]

    def of(self, name, role="user"):
        """Options with which `muster` is run by someone who is in their home, and has a token and no tools."""
        directory = HOMES / name if (HOMES / name).exists() else "/"
        env = {"MUSTER_TOKEN": self.token(name, role), "PATH": "/usr/bin:/bin"}
        return {"env": env, "prefix": ["env", "-u", "VIRTUAL_ENV", "-u", "CONDA_PREFIX", "-C", directory]}

    def shell(self, name, script):
        """As that account would run it after logging in to the node."""
        login = ["setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups", "--reset-env"]
        return subprocess.run([*login, "sh", "-c", script], cwd=HOMES / name, capture_output=True, text=True)
