"""The options of a run, in the form that the GCS takes."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from muster import _caller
from muster._defaults import with_defaults
from muster._errors import InvalidRequest
from muster._units import parse_duration, parse_size, to_ms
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
    preemptible: bool
    replicas: int
    strategy: Literal["pack", "spread", "strict-pack", "strict-spread"]
    same: str
    after: Run | str | Sequence[Run | str]
    after_any: Run | str | Sequence[Run | str]
    env: Mapping[str, str]
    env_all: bool
    clean_env: bool
    cwd: str | os.PathLike[str]
    output: str | os.PathLike[str]
    deadline: float
    time_limit: float
    lost_after: float
    warn: tuple[int | str, float] | str
    grace: float
    retries: int
    retry_on: str | Sequence[Literal["lost", "failure", "time-limit"]]
    max_parallel: int
    owner: str
    on_drained: bool


_FIELDS_OF: dict[str, Callable[[Any], dict[str, Any]]] = {
    "command": lambda it: {"command": [os.fspath(word) for word in it]},
    "name": lambda it: {"name": it},
    "cpus": lambda it: {"resources": {"CPU": it}},
    "memory": lambda it: {"resources": {"memory": parse_size(it)}},
    "gpus": lambda it: {"resources": {"GPU": it}},
    "resources": lambda it: {"resources": it},
    "labels": lambda it: {"labels": it},
    "node": lambda it: {"node": it},
    "priority": lambda it: {"priority": it},
    "replicas": lambda it: {"replicas": it},
    "strategy": lambda it: {"strategy": _word("STRATEGY", it)},
    "after": lambda it: {"after": _ids(it)},
    "env": lambda it: {"env": it},
    "cwd": lambda it: {"cwd": os.fspath(it)},
    "output": lambda it: {"output": os.fspath(it)},
    "deadline": lambda it: {"deadline_ms": to_ms(it)},
    "time_limit": lambda it: {"time_limit_ms": to_ms(it, least=1)},
    "lost_after": lambda it: {"lost_after_ms": to_ms(it)},
    "retries": lambda it: {"retries": it},
    "retry_on": lambda it: {
        "retry_on": [_word("CAUSE", cause) for cause in (it.split(",") if isinstance(it, str) else it)]
    },
    "preemptible": lambda it: {"preemptible": it},
    "same": lambda it: {"same": it},
    "after_any": lambda it: {"after_any": _ids(it)},
    "warn": lambda it: {"warning": _parse_warning(it)},
    "grace": lambda it: {"grace_ms": to_ms(it)},
    "max_parallel": lambda it: {"array": {"max_parallel": it}},
    "on_drained": lambda it: {"on_drained": it},
    # The request has these, and not its spec.
    "owner": lambda _: {},
    "clean_env": lambda _: {},
    "env_all": lambda _: {},
}

_LINUX_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT "
    "CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
).split(" ")


def make_spec(command: Sequence[str | os.PathLike[str]], options: RunOptions) -> runs_pb2.RunSpec:
    if isinstance(command, str):
        raise InvalidRequest('a command is a list of words, and no shell reads it: write ["sh", "-c", "…"]')
    spec, _ = _read({"command": command, **with_defaults(options)})
    spec.caller_dir, spec.owner = os.getcwd(), _caller.login_name()
    spec.tools.CopyFrom(_caller.tools(options.get("clean_env", False)))
    return spec


def make_change(options: RunOptions) -> runs_pb2.SpecChange:
    spec, fields = _read(options)
    if "cwd" in fields and not spec.cwd.startswith(("/", "~")):
        spec.cwd = os.path.join(os.getcwd(), spec.cwd)
    # The GCS sets the entries of maps one by one.
    fields = ["max_parallel" if field == "array" else field for field in fields if field not in ("resources", "labels")]
    return runs_pb2.SpecChange(values=spec, fields=fields)


def parse_signal(name: int | str) -> int:
    """Linux's number, since that is what the nodes run."""
    if isinstance(name, signal.Signals):
        name = name.name
    if isinstance(name, int) or name.strip().isdigit():
        return int(name)
    if (word := name.strip().upper().removeprefix("SIG")) not in _LINUX_SIGNALS:
        raise InvalidRequest(f"there is no signal {name}: name one such as USR1, TERM or INT")
    return _LINUX_SIGNALS.index(word) + 1


def _read(options: Mapping[str, object]) -> tuple[runs_pb2.RunSpec, list[str]]:
    """Also returns the names of the fields that the options have set."""
    spec = runs_pb2.RunSpec(env=_caller.variables() if options.get("env_all") else {})
    fields: list[str] = []
    for name, value in options.items():
        if name not in _FIELDS_OF:
            raise InvalidRequest(f"there is no option {name}; they are {', '.join(RunOptions.__annotations__)}")
        try:
            values = {} if value is None else _FIELDS_OF[name](value)
            spec.MergeFrom(runs_pb2.RunSpec(**values))
            fields += values
        except (TypeError, ValueError, AttributeError) as error:
            raise InvalidRequest(f"bad value for {name}; see muster.RunOptions: {error}") from None
    return spec, fields


def _word(kind: str, word: str) -> str:
    return f"{kind}_{word.strip().upper().replace('-', '_')}"


def _parse_warning(warning: tuple[int | str, float] | str) -> dict[str, int]:
    if isinstance(warning, str):
        if "@" not in warning:
            raise ValueError(f'expected ("USR1", 120) or "USR1@2m", not {warning!r}')
        signal_name, _, duration = warning.partition("@")
        warning = (signal_name, parse_duration(duration))
    name, before = warning
    return {"signal": parse_signal(name), "before_ms": to_ms(before)}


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


def _ids(runs: Run | str | Sequence[Run | str]) -> list[str]:
    several = runs if isinstance(runs, Sequence) and not isinstance(runs, str) else [runs]
    return [run if isinstance(run, str) else run.id for run in several]
