"""A program that passes frames between two interfaces, late and not all of them. Not every kernel has netem.

usage: long_cable.py INTERFACE INTERFACE DELAY_MS LOSS
"""

import collections
import contextlib
import random
import select
import socket
import sys
import time

ETH_P_ALL, SOL_PACKET, PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING = 3, 263, 15, 23


def open_end(interface):
    end = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    # With this header, frames keep what the kernel has left undone: their checksums, and their splitting.
    end.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    end.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    end.bind((interface, ETH_P_ALL))
    return end


def main(one, other, delay_ms, loss):
    ends, under_way = [open_end(one), open_end(other)], collections.deque()
    print("ready", flush=True)
    while True:
        pause = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for end in select.select(ends, [], [], pause)[0]:
            frame = end.recv(1 << 17)
            if random.random() >= float(loss):
                under_way.append((time.monotonic() + float(delay_ms) / 1000, ends[end is ends[0]], frame))
        while under_way and under_way[0][0] <= time.monotonic():
            _, end, frame = under_way.popleft()
            with contextlib.suppress(OSError):
                end.send(frame)


if __name__ == "__main__":
    main(*sys.argv[1:])
