"""Finding the GCS, the token and the pin, where the `muster` command does."""

from __future__ import annotations

import fcntl
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from muster._errors import AuthenticationError, InvalidRequest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DEFAULT_PORT = 7379


@dataclass(frozen=True)
class Target:
    addresses: list[str]
    token: str | None = field(repr=False)
    pin: str | None
    tls_ca: Path | None
    plaintext: bool


def find(
    gcs: str | Sequence[str] | None, token: str | None, pin: str | None, tls_ca: str | Path | None, plaintext: bool
) -> Target:
    """An argument beats a variable, which beats the config file."""
    home = Path(os.environ.get("MUSTER_HOME") or Path.home() / ".muster")
    settings = _read_config(Path(os.environ.get("MUSTER_CONFIG") or home / "config.toml").expanduser())
    for name in ("gcs", "pin", "tls_ca", "token_file", "plaintext"):
        if value := os.environ.get(f"MUSTER_{name.upper()}"):
            settings[name] = value

    addresses = _parse_addresses(gcs or settings.get("gcs", ""))
    token, pin = token or os.environ.get("MUSTER_TOKEN"), pin or settings.get("pin")
    if not token and (path := settings.get("token_file")):
        token = _read_token(Path(path).expanduser())
    if (local := _local_cluster(home / "up")) and addresses in ([], local[:1]):
        addresses, token, pin = local[:1], token or local[1], pin or local[2]
    if not token and (home / "token").exists():
        token = _read_token(home / "token")
    if token and not re.fullmatch("[ -~]+", token := token.strip()):
        raise AuthenticationError("the token must be one line of ASCII")
    authority = tls_ca or settings.get("tls_ca")
    if authority and not Path(authority).expanduser().is_file():
        raise InvalidRequest(f"tls_ca names {authority}, which is no file")
    return Target(
        addresses or [f"127.0.0.1:{DEFAULT_PORT}"],
        token,
        pin,
        Path(authority).expanduser() if authority else None,
        plaintext or settings.get("plaintext", "").lower() in ("1", "true", "yes", "on"),
    )


def _read_config(path: Path) -> dict[str, str]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"in the config file {path}: {error}") from None
    return {
        key.lower().replace("-", "_"): ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in table.items()
    }


def _read_token(path: Path) -> str:
    try:
        return path.read_text()
    except (OSError, ValueError) as error:
        raise AuthenticationError(f"cannot use the token file {path}: {error}") from None


def _parse_addresses(given: str | Sequence[str]) -> list[str]:
    listed = (address.strip() for address in (given.split(",") if isinstance(given, str) else given))
    return [it if re.search(r":\d+$", it) else f"{it}:{DEFAULT_PORT}" for it in listed if it]


def _local_cluster(path: Path) -> list[str]:
    """The address, token and pin of a running `muster up`, which keeps its note locked."""
    try:
        with open(path) as note:
            try:
                fcntl.flock(note, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return note.read().splitlines()
    except FileNotFoundError:
        pass
    return []
