"""The user's settings, as the `muster` command reads them: a variable beats the config file."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from muster._errors import InvalidRequest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def home() -> Path:
    return Path(os.environ.get("MUSTER_HOME") or Path.home() / ".muster")


def read(names: Iterable[str]) -> dict[str, list[str]]:
    """Those of the `names` that are set, each with the values that its flag would have been given."""
    if named := os.environ.get("MUSTER_CONFIG"):
        file = _read_file(Path(named).expanduser())
    else:
        file = _read_file(home() / "config.toml") if (home() / "config.toml").exists() else {}
    settings = {}
    for name in names:
        if value := os.environ.get(f"MUSTER_{name.upper()}"):
            settings[name] = [value]
        elif name in file:
            settings[name] = file[name]
    return settings


def _read_file(path: Path) -> dict[str, list[str]]:
    try:
        # A label `python = 3.10` is not 3.1.
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=str)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"in the config file {path}: {error}") from None
    settings = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in settings:
            raise InvalidRequest(f"in the config file {path}: `{key}` is set twice")
        if isinstance(value, dict):
            settings[name] = [f"{entry}={_text(item)}" for entry, item in value.items()]
        else:
            settings[name] = list(map(_text, value if isinstance(value, list) else [value]))
    return settings


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
