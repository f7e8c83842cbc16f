"""Makes the checkout look installed, since that is how the tools find their plugins."""

import os
import tomllib

import pytest
from harness import ROOT


@pytest.fixture
def user(site, monkeypatch):
    """A cluster of three CPUs, whose user this process is."""
    site.add_node("b", cpus=2)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    record = site.directory / "site/muster_cluster-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    entries = "".join(f"{name} = {target}\n" for name, target in project["entry-points"]["submitit"].items())
    (record / "entry_points.txt").write_text(f"[submitit]\n{entries}")
    site.env["PYTHONPATH"] = f"{ROOT / 'python'}:{record.parent}"
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.setattr(os, "environ", site.env)
    monkeypatch.chdir(site.directory)
    return site
