"""Makes up requests from their descriptors: mostly plausible, so that they get past the first check, and partly not.

Every address that it makes is on loopback.
"""

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Field

ID_LENGTHS = {"job": 4, "actor": 16, "group": 18, "task": 24, "lease": 32}
WORDS = ["", "a", "b", "CPU", "GPU", "memory", "!in(a,b)", "in(", "gcs://package", "é" * 300, "ab" * 8, "\0"]
NUMBERS = [0, 0, 1, 1, 1, 2, 3, -1, 2**31 - 1, -(2**31), 2**63 - 1, 2**64 - 1]
REALS = [0, 0.5, 1, 1, 1, 2, 2, -1, 1e300, 1e-9, float("nan"), float("inf")]


def scalar(field, rng):
    name = field.name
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


def fuzz(channel, methods, rng, count):
    """Returns how many requests succeeded."""
    calls, succeeded = [], 0
    for number in range(count):
        method = methods[number % len(methods)] if number < len(methods) else rng.choice(methods)
        request = bytearray(fill(message_factory.GetMessageClass(method.input_type)(), rng).SerializeToString())
        # Damage to the bytes themselves, unless it could turn an address into another.
        if request and b"127.0.0.1" not in request and rng.random() < 0.15:
            request[rng.randrange(len(request))] = rng.randrange(256)
            del request[rng.randrange(2 * len(request)) :]
        path = f"/{method.containing_service.full_name}/{method.name}"
        # Some calls are rightly held open, so none is waited for long.
        calls.append(channel.unary_stream(path)(bytes(request), timeout=0.3))
        if len(calls) > 40:
            succeeded += succeeds(calls.pop(0))
    return succeeded + sum(map(succeeds, calls))


def succeeds(call):
    try:
        return list(call) is not None
    except grpc.RpcError:
        return False
