"""What a run takes with it from the program that submits it."""

import contextlib
import getpass
import os

from muster.v1 import runs_pb2

# How programs and libraries are found, and the locale. None is a secret.
_TOOLS = {
    *("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG"),
    *("LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"),
}
# The token, and those that describe this program or the run that it is in, and would be wrong for another.
_NEVER_PASSED = {
    *("_", "PWD", "OLDPWD", "SHLVL", "HOSTNAME", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR", "MASTER_PORT"),
    *("MUSTER_TOKEN", "HOME", "USER", "LOGNAME", "SHELL"),
    *("RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    *(f"MUSTER_{name}" for name in ("RUN_ID", "ATTEMPT", "TASK", "LINE", "CPUS", "END_TIME", "OWNER", "SHIM")),
}


def tools(is_clean: bool) -> runs_pb2.Tools:
    # It can be read only by setting it. A file that another thread makes meanwhile is private.
    umask = os.umask(0o077)
    os.umask(umask)
    found = {} if is_clean else {name: value for name, value in _own_variables().items() if name in _TOOLS}
    return runs_pb2.Tools(variables=found, umask=umask)


def variables() -> dict[str, str]:
    """For `env_all`."""
    return {name: value for name, value in _own_variables().items() if name not in _TOOLS | _NEVER_PASSED}


def login_name() -> str:
    """A container's user may have only a number."""
    with contextlib.suppress(KeyError, OSError):
        return os.environ.get("MUSTER_OWNER") or getpass.getuser()
    return str(os.getuid())


def _own_variables() -> dict[str, str]:
    """Without those that are not UTF-8."""
    return {
        name: value
        for name, value in os.environ.items()
        if (text := name + value).encode(errors="ignore").decode() == text
    }
