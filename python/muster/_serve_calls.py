"""The program of an Executor's worker. It runs as a script, so that it need not import gRPC.

Its stdin and stdout carry frames: a length, then that many bytes. It reads its caller's `sys.path`, and answers with
an empty frame. Each further frame is a list of calls, and each call gets one frame, which starts with its outcome.
"""

import os
import pickle
import struct
import sys
import time
import traceback

LENGTH = struct.Struct("!Q")
RETURNED, RAISED, SKIPPED = b"r", b"e", b"s"
# Once a batch has taken this many seconds, the rest of it goes back, for whichever worker is free.
LONGEST_BATCH = 0.2


def main() -> None:
    # What a call prints or reads must not mix with the frames.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def receive() -> bytes:
        header = requests.read(LENGTH.size)
        return requests.read(LENGTH.unpack(header)[0]) if header else sys.exit()

    def send(outcome: bytes, data: bytes = b"") -> None:
        replies.writelines([LENGTH.pack(len(outcome) + len(data)), outcome, data])
        replies.flush()

    sys.path[:] = pickle.loads(receive())
    import cloudpickle

    send(b"")
    while True:
        calls, began = pickle.loads(receive()), time.monotonic()
        for number, call in enumerate(calls):
            if number and time.monotonic() - began > LONGEST_BATCH:
                send(SKIPPED)
                continue
            try:
                function, arguments, keywords = pickle.loads(call)
                outcome, data = RETURNED, cloudpickle.dumps(function(*arguments, **keywords))
            except BaseException as error:
                try:
                    pickled = cloudpickle.dumps(error)
                except Exception:
                    pickled = b""
                summary = "".join(traceback.format_exception_only(error)).strip()
                outcome, data = RAISED, pickle.dumps((pickled, summary, traceback.format_exc()))
            if not sys.stderr.closed:
                sys.stderr.flush()
            send(outcome, data)


if __name__ == "__main__":
    main()
