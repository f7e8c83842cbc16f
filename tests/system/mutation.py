"""Makes up requests from their descriptors: mostly plausible, so that they get past the first check, and partly not.

Every address that it makes is on loopback.
"""

from collections import deque
from itertools import starmap

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from harness import TIMEOUT

CALLS_AT_ONCE = 40
ID_LENGTHS = {"job": 4, "actor": 16, "group": 18, "task": 24, "lease": 32}
WORDS = ["", "a", "b", "CPU", "GPU", "memory", "!in(a,b)", "in(", "gcs://package", "é" * 300, "ab" * 8, "\0"]
NUMBERS = [0, 0, 1, 1, 1, 2, 3, -1, 2**31 - 1, -(2**31), 2**63 - 1, 2**64 - 1]
# For fields with which few requests would otherwise get past the first check.
USUAL = {"protocol": [1], "indexes": ["", "1-9"], "lines": ["", "a\nb"], "page_token": [""], "new_id": [""]}
REALS = [0, 0.5, 1, 1, 1, 2, 2, -1, 1e300, 1e-9, float("nan"), float("inf")]


def scalar(field, rng):
    name = field.name
    if name in USUAL and field.type != Field.TYPE_BYTES and rng.random() < 0.9:
        return rng.choice(USUAL[name])
    if field.type == Field.TYPE_STRING:
        if "address" in name:
            return "127.0.0.1:9" if name == "address" else "127.0.0.1"
        return rng.choice(WORDS[1:4] if rng.random() < 0.8 else WORDS)
    if field.type == Field.TYPE_BYTES:
        length = next((length for kind, length in ID_LENGTHS.items() if kind in name), 28)
        # Few distinct ids, so that requests meet.
        return (
            rng.choice([b"", b"\xff" * length, b"\x01" * 5])
            if rng.random() < 0.05
            else bytes([rng.randrange(6)]) * length
        )
    if field.type == Field.TYPE_BOOL:
        return rng.random() < 0.3
    if field.type in (Field.TYPE_DOUBLE, Field.TYPE_FLOAT):
        return rng.choice(REALS[:7] if rng.random() < 0.9 else REALS)
    return 9 if "port" in name else rng.choice(NUMBERS[:7] if rng.random() < 0.8 else NUMBERS)


def fill(message, rng, depth=0):
    for field in message.DESCRIPTOR.fields:
        if depth > 4 or rng.random() < 0.08:
            continue
        slot, inner = getattr(message, field.name), field.message_type
        try:
            for _ in range(rng.randrange(3) if field.is_repeated else 1):
                if inner and inner.GetOptions().map_entry:
                    slot[scalar(inner.fields[0], rng)] = scalar(inner.fields[1], rng)
                elif inner:
                    fill(slot.add() if field.is_repeated else slot, rng, depth + 1)
                elif field.is_repeated:
                    slot.append(scalar(field, rng))
                else:
                    setattr(message, field.name, scalar(field, rng))
        except ValueError:
            pass  # The number does not fit the field.
    return message


def make_request(method, rng):
    request = bytearray(fill(message_factory.GetMessageClass(method.input_type)(), rng).SerializeToString())
    # Damage to the bytes themselves, unless it could turn an address into another.
    if request and b"127.0.0.1" not in request and rng.random() < 0.15:
        request[rng.randrange(len(request))] = rng.randrange(256)
        del request[rng.randrange(2 * len(request)) :]
    return bytes(request)


def fuzz(channel, methods, rng, count, held_open=()):
    """Returns how many requests succeeded. Each must be answered, if only by a refusal.

    Calls of the methods named in `held_open` may rightly never end, so they are abandoned and not counted.
    """
    awaited, held, succeeded = deque(), deque(), 0
    for number in range(count):
        method = methods[number % len(methods)] if number < len(methods) else rng.choice(methods)
        path = f"/{method.containing_service.full_name}/{method.name}"
        call = channel.unary_stream(path)(make_request(method, rng), timeout=TIMEOUT)
        if method.name in held_open:
            held.append(call)
        else:
            awaited.append((path, call))
        if len(held) > CALLS_AT_ONCE:
            held.popleft().cancel()
        if len(awaited) > CALLS_AT_ONCE:
            succeeded += succeeds(*awaited.popleft())
    succeeded += sum(starmap(succeeds, awaited))
    for call in held:
        call.cancel()
    return succeeded


def succeeds(path, call):
    try:
        list(call)
    except grpc.RpcError as error:
        assert error.code() != grpc.StatusCode.DEADLINE_EXCEEDED, f"{path} was never answered"
        return False
    return True
