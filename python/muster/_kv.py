"""The cluster's key-value store."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Iterator, MutableMapping

from muster._connection import Connection
from muster._errors import NotFound
from muster.v1 import kv_pb2


class _Calls(threading.local):
    """Numbers one thread's changes, so that one which is repeated takes effect once."""

    def __init__(self) -> None:
        self._pid, self._caller, self._number = 0, b"", 0

    def next(self) -> kv_pb2.CallId:
        # A child of a fork is another caller.
        if self._pid != os.getpid():
            self._pid, self._caller = os.getpid(), secrets.token_bytes(16)
        self._number += 1
        return kv_pb2.CallId(caller=self._caller, number=self._number)


class Kv(MutableMapping[str, bytes]):
    """A dict whose every change is durable on return."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._calls = connection, _Calls()

    def __getitem__(self, key: str) -> bytes:
        try:
            return self._connection.call("Kv/Get", kv_pb2.GetRequest(key=_encode(key)), kv_pb2.GetReply).value
        except NotFound:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: bytes | str) -> None:
        self.put(key, value)

    def __delitem__(self, key: str) -> None:
        request = kv_pb2.DeleteRequest(key=_encode(key), call=self._calls.next())
        if not self._connection.call("Kv/Delete", request, kv_pb2.DeleteReply).deleted:
            raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return self.with_prefix("")

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def put(self, key: str, value: bytes | str, *, if_absent: bool = False) -> bool:
        """Returns whether the key was new."""
        data = value.encode() if isinstance(value, str) else memoryview(value).tobytes()
        request = kv_pb2.PutRequest(key=_encode(key), value=data, if_absent=if_absent, call=self._calls.next())
        return self._connection.call("Kv/Put", request, kv_pb2.PutReply).added

    def with_prefix(self, prefix: str) -> Iterator[str]:
        """The keys that start with it, in order."""
        request = kv_pb2.ListRequest(prefix=_encode(prefix), page_size=5000)
        while True:
            page = self._connection.call("Kv/List", request, kv_pb2.ListReply)
            yield from (key.decode(errors="surrogateescape") for key in page.keys)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token


def _encode(key: str) -> bytes:
    """Other clients may have stored keys that are not UTF-8."""
    return key.encode(errors="surrogateescape")
