"""Dask on `muster.Executor`."""

import os

import dask

import muster


def test_a_graph_runs_on_the_cluster(site, monkeypatch):
    monkeypatch.setattr(os, "environ", site.env)
    leaves = [dask.delayed(lambda n: n * ("MUSTER_RUN_ID" in os.environ))(n) for n in range(100)]
    with muster.Executor(2, cpus=0.5) as pool:
        assert dask.delayed(sum)(leaves).compute(scheduler=pool) == 4950
