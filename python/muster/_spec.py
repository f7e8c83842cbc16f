"""The options of a run, in the form that the GCS takes."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, TypedDict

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
    after: Run | str | Sequence[Run | str]
    env: Mapping[str, str]
    cwd: str | os.PathLike[str]
    output: str | os.PathLike[str]
    deadline: float
    time_limit: float
    lost_after: float
    retries: int


# A smaller number without a unit was probably meant as megabytes.
_SURELY_BYTES = 16 << 20

_FIELDS_OF: dict[str, Callable[[Any], dict[str, Any]]] = {
    "command": lambda it: {"command": [os.fspath(word) for word in it]},
    "name": lambda it: {"name": it},
    "cpus": lambda it: {"resources": {"CPU": it}},
    "memory": lambda it: {"resources": {"memory": _parse_size(it)}},
    "gpus": lambda it: {"resources": {"GPU": it}},
    "resources": lambda it: {"resources": it},
    "labels": lambda it: {"labels": it},
    "node": lambda it: {"node": it},
    "priority": lambda it: {"priority": it},
    "replicas": lambda it: {"replicas": it},
    "strategy": lambda it: {"strategy": "STRATEGY_" + it.upper().replace("-", "_")},
    "after": lambda it: {"after": _ids(it)},
    "env": lambda it: {"env": it},
    "cwd": lambda it: {"cwd": os.fspath(it)},
    "output": lambda it: {"output": os.fspath(it)},
    "deadline": lambda it: {"deadline_ms": _to_ms(it)},
    "time_limit": lambda it: {"time_limit_ms": _to_ms(it, least=1)},
    "lost_after": lambda it: {"lost_after_ms": _to_ms(it)},
    "retries": lambda it: {"retries": it},
}


def make_spec(command: Sequence[str | os.PathLike[str]], options: RunOptions) -> runs_pb2.RunSpec:
    if isinstance(command, str):
        raise InvalidRequest('a command is a list of words, and no shell reads it: write ["sh", "-c", "…"]')
    spec = runs_pb2.RunSpec(caller_dir=os.getcwd(), owner=_login_name())
    for name, value in {"command": command, **options}.items():
        if name not in _FIELDS_OF:
            raise InvalidRequest(f"there is no option {name}; they are {', '.join(RunOptions.__annotations__)}")
        try:
            if value is not None:
                spec.MergeFrom(runs_pb2.RunSpec(**_FIELDS_OF[name](value)))
        except (TypeError, ValueError, AttributeError) as error:
            raise InvalidRequest(f"bad value for {name}; see muster.RunOptions: {error}") from None
    return spec


def join_lines(inputs: Iterable[object]) -> str:
    """The GCS skips blank lines, so these refusals keep each input with its task."""
    if isinstance(inputs, (str, bytes)):
        raise InvalidRequest("the inputs are one string: pass a list")
    texts = (_as_text(number, it) for number, it in enumerate(inputs, 1))
    lines = [text.removesuffix("\n").removesuffix("\r") for text in texts]
    for number, line in enumerate(lines, 1):
        if not line.strip() or "\n" in line or "\r" in line:
            raise InvalidRequest(f"input {number} is blank or has a line break: encode it, as with json.dumps")
    if not lines:
        raise InvalidRequest("there are no inputs")
    return "\n".join(lines)


def _as_text(number: int, value: object) -> str:
    if isinstance(value, (bytes, os.PathLike)):
        return os.fsdecode(value)
    if culprit := _lossy_part(value):
        raise InvalidRequest(
            f"input {number} holds an object of type {culprit}, whose text is not whole: encode it, as with json.dumps"
        )
    return str(value)


def _lossy_part(value: object) -> str | None:
    """The type of an array or a table, which prints with gaps, or of an object that prints as an address."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, (list, tuple, set, frozenset)):
        return next(filter(None, map(_lossy_part, value)), None)
    kind = type(value)
    has_no_text = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
    is_array = len(getattr(value, "shape", [])) > 0
    return kind.__name__ if has_no_text or is_array else None


def _parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)[ \t]*((?:([kmgtpe])(i?))?b?)", str(size).strip().lower(), re.ASCII)
    if not match or (not match[2] and 0 < Decimal(match[1]) < _SURELY_BYTES):
        raise ValueError(f"expected a size with a unit, such as 512MiB or 4G, not {size!r}")
    return int(Decimal(match[1]) * (1024 if match[4] else 1000) ** " kmgtpe".index(match[3] or " "))


def _ids(runs: Run | str | Sequence[Run | str]) -> list[str]:
    several = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    return [run if isinstance(run, str) else run.id for run in several]


def _to_ms(seconds: float, least: int = 0) -> int:
    if (ms := round(float(seconds) * 1000)) < least:
        raise ValueError(f"{seconds} seconds is too short")
    return ms


def _login_name() -> str:
    """A container's user may have only a number."""
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return str(os.getuid())
