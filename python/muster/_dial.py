"""Opening a channel to one GCS."""

from __future__ import annotations

import hashlib
import hmac
import http.client
import ipaddress
import socket
import ssl

import grpc

from muster._discovery import Target
from muster._errors import AuthenticationError, InvalidRequest, Unavailable

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    # A machine that has vanished resets no connection.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
_MAX_CERTIFICATE_BYTES = 1 << 16


def dial(target: Target, address: str) -> grpc.Channel:
    if target.tls_ca:
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(target.tls_ca.read_bytes()), _OPTIONS)
    if target.pin:
        credentials = grpc.ssl_channel_credentials(_fetch_authority(address, target.pin))
        return grpc.secure_channel(address, credentials, [*_OPTIONS, ("grpc.ssl_target_name_override", "gcs.muster")])
    if target.plaintext:
        return grpc.insecure_channel(address, _OPTIONS)
    candidates = _on_loopback(address)
    if not target.token:
        return grpc.insecure_channel(_for_grpc(candidates), _OPTIONS)
    found, certificate = _fetch_attested(candidates, target.token)
    options = [*_OPTIONS, ("grpc.ssl_target_name_override", "loopback.muster")]
    return grpc.secure_channel(_for_grpc([found]), grpc.ssl_channel_credentials(certificate), options)


def _on_loopback(address: str) -> list[str]:
    """Only the host's loopback addresses, so that no later look-up can lead elsewhere."""
    host, _, port = address.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unavailable(str(error)) from None
    ips = (ipaddress.ip_address(ip) for *_, (ip, *_) in found)
    loopback = [it for ip in ips if (it := getattr(ip, "ipv4_mapped", None) or ip).is_loopback]
    if not loopback:
        raise InvalidRequest(f"{address} is not on loopback, so it needs TLS: pass the pin that the GCS printed")
    return [f"{ip}:{port}" if ip.version == 4 else f"[{ip}]:{port}" for ip in loopback]


def _for_grpc(addresses: list[str]) -> str:
    if not any(address.startswith("[") for address in addresses):
        return "ipv4:" + ",".join(addresses)
    return "ipv6:" + ",".join(it if it.startswith("[") else "[::ffff:" + it.replace(":", "]:") for it in addresses)


def _fetch_attested(candidates: list[str], token: str) -> tuple[str, bytes]:
    """The first that answers, and its certificate, which comes with a MAC that takes the token to make.

    Whoever has taken the port learns only a name that is derived from the token.
    """
    name, key = (hmac.digest(token.encode(), purpose, "sha256") for purpose in (b"server name", b"server key"))
    for address in candidates:
        try:
            status, text = _get(
                http.client.HTTPConnection(address, timeout=6), f"/proof/{name[:16].hex()}.token.muster"
            )
            break
        except Unavailable:
            if address == candidates[-1]:
                raise
    if status == http.client.NOT_FOUND:
        raise AuthenticationError("the token is wrong, or has been revoked")
    mac, _, certificate = text.encode().partition(b"\n")
    if not hmac.compare_digest(mac, hmac.digest(key, certificate, "sha256").hex().encode()):
        raise AuthenticationError(
            f"the server at {address} cannot prove that it knows the token, so it was sent nothing: "
            "it is another program, or a GCS before 0.3.0"
        )
    return address, certificate


def _get(connection: http.client.HTTPConnection, path: str) -> tuple[int, str]:
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        text = reply.read(_MAX_CERTIFICATE_BYTES).decode("ascii", "replace")
    except (OSError, http.client.HTTPException) as error:
        raise Unavailable(str(error)) from None
    finally:
        connection.close()
    if reply.status == http.client.SERVICE_UNAVAILABLE:
        raise Unavailable(text.strip())
    return reply.status, text


def _fetch_authority(address: str, pin: str) -> bytes:
    """The server is not trusted yet and is sent nothing. What it returns is checked against the pin."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    _, text = _get(http.client.HTTPSConnection(address, timeout=6, context=context), "/ca.crt")
    try:
        certificate = ssl.PEM_cert_to_DER_cert(text)
    except ValueError:
        raise AuthenticationError(f"{address} has no authority of its own: pass tls_ca in place of the pin") from None
    if hashlib.sha256(certificate).hexdigest() != pin:
        raise AuthenticationError(f"the authority of {address} is not the one in the pin")
    return ssl.DER_cert_to_PEM_cert(certificate).encode()
