"""Prints how long 10,000 trivial calls take on 2 slots, under Muster and under Dask's `distributed`. Run it by name."""

import os
import time

from distributed import Client

import muster

CALLS = 10_000


def timed(map_all):
    began = time.monotonic()
    assert list(map_all(lambda n: n + 1, range(CALLS))) == list(range(1, CALLS + 1))
    return time.monotonic() - began


def test_map(home, monkeypatch):
    home.start_gcs()
    home.add_node("a", cpus=2)
    monkeypatch.setattr(os, "environ", home.env)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        for _ in range(3):
            # Muster's time includes the start of its workers, and Dask's does not.
            with muster.Executor(2) as pool:
                ours = timed(pool.map)
            theirs = timed(lambda *work: client.gather(client.map(*work, pure=False)))
            print(f"Muster {ours:.2f} s, Dask {theirs:.2f} s")
