"""Finding the GCS, the token and the pin, where the `muster` command does. test_clients_agree.py holds both to that."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from muster import _config
from muster._errors import AuthenticationError, InvalidRequest

DEFAULT_PORT = 7379
_MAX_LISTED = 16
_YES, _NO = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")


@dataclass(frozen=True)
class Target:
    addresses: list[str]
    token: str | None = field(repr=False)
    pin: str | None  # Its 64 hex digits.
    tls_ca: Path | None
    plaintext: bool


def find(
    gcs: str | Sequence[str] | None, token: str | None, pin: str | None, tls_ca: str | Path | None, plaintext: bool
) -> Target:
    """An argument beats a variable, which beats the config file."""
    home, configured = _config.home(), _config.read(["gcs", "pin", "tls_ca", "token_file", "plaintext"])
    settings = {name: ",".join(values) for name, values in configured.items()}
    listed = gcs or settings.get("gcs")
    addresses = [] if listed is None else _parse_addresses(listed)
    token, pin = token or os.environ.get("MUSTER_TOKEN") or None, pin or settings.get("pin")
    if token is None and (path := settings.get("token_file")):
        token = _read_token(Path(path).expanduser())
    if (local := _local_cluster(home / "up")) and addresses in ([], local[:1]):
        addresses, token, pin = local[:1], local[1] if token is None else token, pin or local[2]
    if token is None and (home / "token").exists():
        token = _read_token(home / "token")
    if token is not None and not re.fullmatch("[ -~]+", token := token.strip()):
        raise AuthenticationError("the token must be one line of ASCII")
    authority = tls_ca or settings.get("tls_ca")
    if authority and not Path(authority).expanduser().is_file():
        raise InvalidRequest(f"tls_ca names {authority}, which is no file")
    return Target(
        addresses or [f"127.0.0.1:{DEFAULT_PORT}"],
        token,
        _parse_pin(pin) if pin else None,
        Path(authority).expanduser() if authority else None,
        plaintext or _parse_switch("plaintext", settings.get("plaintext", "no")),
    )


def _read_token(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise AuthenticationError(f"cannot use the token file {path}: {error}") from None


def _parse_addresses(given: str | Sequence[str]) -> list[str]:
    words = (given if isinstance(given, str) else ",".join(given)).replace(",", " ").split()
    addresses = [_parse_address(word) for word in words]
    if not 0 < len(addresses) <= _MAX_LISTED:
        raise InvalidRequest(f"expected HOST:PORT, or up to {_MAX_LISTED} with commas between them")
    if repeated := [address for address in addresses if addresses.count(address) > 1]:
        raise InvalidRequest(f"{repeated[0]} is listed twice")
    return addresses


def _parse_address(word: str) -> str:
    """Its port may be left out. A number alone is no host."""
    with contextlib.suppress(ValueError):
        return f"[{ipaddress.IPv6Address(word)}]:{DEFAULT_PORT}"
    match = re.fullmatch(r"([\w.-]+|\[[0-9a-f:.]+\])(?::(\d+))?", word.lower(), re.ASCII)
    if not match or word.isdigit() or int(match[2] or 0) > 65535:
        raise InvalidRequest(f"expected HOST:PORT, such as 127.0.0.1:7379 or [::1]:7379, not {word!r}")
    return f"{match[1]}:{match[2] or DEFAULT_PORT}"


def _parse_pin(pin: str) -> str:
    digest = pin.strip().lower().removeprefix("sha256:").replace(":", "")
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise InvalidRequest("bad pin: expected sha256: and 64 hex digits, as the GCS prints at start")
    return digest


def _parse_switch(name: str, word: str) -> bool:
    if word.lower() not in (*_YES, *_NO):
        raise InvalidRequest(f"{name} must be true or false, not {word!r}")
    return word.lower() in _YES


def _local_cluster(path: Path) -> list[str]:
    """The address, token and pin of a running `muster up`, which keeps its note locked."""
    try:
        with open(path) as note:
            try:
                fcntl.flock(note, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return note.read().splitlines()
    except OSError:
        pass
    return []
