"""What the user's settings say of every new run, as they do for `muster run`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

from muster import _config
from muster._errors import InvalidRequest
from muster._units import parse_duration


def _pairs(entries: list[str]) -> dict[str, str]:
    return {key.strip(): value.strip() for key, value in (entry.split("=", 1) for entry in entries)}


def _variables(entries: list[str]) -> dict[str, str]:
    """One without a `=` is passed on from here."""
    if missing := [entry for entry in entries if "=" not in entry and entry not in os.environ]:
        raise ValueError(f"{missing[0]} is not set here; write NAME=VALUE")
    parts = (entry.partition("=") for entry in entries)
    return {name: value if sign else os.environ[name] for name, sign, value in parts}


def _resources(entries: list[str]) -> dict[str, float]:
    return {name: float(amount) for name, amount in _pairs(",".join(entries).split(",")).items()}


# For each setting, the option that it stands for, and how its values are read.
_OPTIONS: dict[str, tuple[str, Callable[[list[str]], object]]] = {
    "cpus": ("cpus", lambda values: float(*values)),
    "memory": ("memory", lambda values: "".join(values)),
    "gpus": ("gpus", lambda values: float(*values)),
    "resource": ("resources", _resources),
    "label": ("labels", _pairs),
    "priority": ("priority", lambda values: int("".join(values))),
    "time_limit": ("time_limit", lambda values: parse_duration(*values)),
    "env": ("env", _variables),
}


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """An option takes the place of its setting, but `env` adds to it."""
    given = {name: value for name, value in options.items() if value is not None}
    names = {name for name, (option, _) in _OPTIONS.items() if option not in given or option == "env"}
    if "MUSTER_RUN_ID" in os.environ and "MUSTER_CPUS" in os.environ:
        # There it says what this command was granted.
        names.discard("cpus")
    if given.get("clean_env") or given.get("owner"):
        names.discard("env")
    defaults: dict[str, Any] = {}
    for name, values in _config.read(names).items():
        option, parse = _OPTIONS[name]
        if name == "env":
            values = [entry for entry in values if entry.partition("=")[0] not in given.get("env", {})]
        try:
            defaults[option] = parse(values)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"bad {name} in the config file, or in MUSTER_{name.upper()}: {error}") from None
    merged = {**dict.fromkeys(options), **defaults, **given}
    if "env" in defaults and isinstance(given.get("env"), Mapping):
        merged["env"] = {**defaults["env"], **given["env"]}
    return merged
