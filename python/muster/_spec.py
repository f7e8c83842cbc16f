"""The options of a run, in the form that the GCS takes."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypedDict

from muster._errors import InvalidRequest
from muster.v1 import runs_pb2

if TYPE_CHECKING:
    from muster._run import Run


class RunOptions(TypedDict, total=False):
    """As the flags of `muster run`. Times are in seconds, and memory is in bytes or like "4GiB"."""

    name: str
    cpus: float
    memory: int | str
    gpus: float
    resources: Mapping[str, float]
    labels: Mapping[str, str]
    node: str
    priority: int
    replicas: int
    strategy: Literal["pack", "spread", "strict-pack", "strict-spread"]
    after: Sequence[Run | str]
    env: Mapping[str, str]
    cwd: str | os.PathLike[str]
    output: str
    deadline: float
    time_limit: float
    lost_after: float
    retries: int


def make_spec(command: Sequence[str | os.PathLike[str]], options: RunOptions) -> runs_pb2.RunSpec:
    if isinstance(command, str):
        raise InvalidRequest('a command is a list of words, and no shell reads it: write ["sh", "-c", "…"]')
    if unknown := set(options) - set(RunOptions.__annotations__):
        raise InvalidRequest(f"there is no option {min(unknown)}; they are {', '.join(RunOptions.__annotations__)}")
    built_in = {"CPU": options.get("cpus"), "GPU": options.get("gpus"), "memory": _parse_size(options.get("memory"))}
    return runs_pb2.RunSpec(
        command=[os.fspath(word) for word in command],
        name=options.get("name"),
        resources={**options.get("resources", {}), **{name: it for name, it in built_in.items() if it is not None}},
        labels=options.get("labels"),
        node=options.get("node"),
        priority=options.get("priority"),
        replicas=options.get("replicas"),
        strategy="STRATEGY_" + options.get("strategy", "pack").upper().replace("-", "_"),
        after=[run if isinstance(run, str) else run.id for run in options.get("after", [])],
        env=options.get("env"),
        cwd=os.fspath(options.get("cwd", "")),
        caller_dir=os.getcwd(),
        output=options.get("output"),
        deadline_ms=_to_ms(options.get("deadline")),
        time_limit_ms=_to_ms(options.get("time_limit")),
        lost_after_ms=_to_ms(options.get("lost_after")),
        retries=options.get("retries"),
        owner=_login_name(),
    )


def join_lines(inputs: Iterable[object]) -> str:
    """The GCS skips blank lines, so these refusals keep each input with its task."""
    if isinstance(inputs, str):
        raise InvalidRequest("the inputs are one string: pass a list")
    lines = list(map(str, inputs))
    for number, line in enumerate(lines, 1):
        if not line.strip() or "\n" in line or "\r" in line:
            raise InvalidRequest(f"input {number} is blank or has a line break: encode it, as with json.dumps")
    if not lines:
        raise InvalidRequest("there are no inputs")
    return "\n".join(lines)


def _parse_size(size: int | str | None) -> float | None:
    if not isinstance(size, str):
        return size
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgtp])(i?)b?|b)", size.strip().lower())
    if not match:
        raise InvalidRequest(f"expected a size, such as 512MiB or 4G, not {size!r}")
    power = " kmgtp".index(match[2] or " ")
    return float(int(float(match[1]) * (1024 if match[3] else 1000) ** power))


def _to_ms(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def _login_name() -> str:
    """A container's user may have only a number."""
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return str(os.getuid())
