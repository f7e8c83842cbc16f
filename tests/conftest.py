"""Fixtures that the tests of Muster's own nodes and of Ray's share."""

import faulthandler
import importlib
import math
import os
import shutil
import subprocess

import pytest

# Ray starts its programs by fork and exec. In between, grpcio's fork handlers would start threads in the child.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
pytest.register_assert_rewrite("harness", "members", "traffic")

from harness import ROOT, Cluster  # noqa: E402
from machines import Switch  # noqa: E402


def pytest_collection_finish():
    with open("/proc/net/route") as table:
        if any(row.split()[0] != "lo" for row in list(table)[1:]):
            raise pytest.UsageError("Ray and Chromium contact outside addresses: run this through tests/loopback-only")


@pytest.fixture(autouse=True)
def allow_long_tests(request):
    """No marker or flag moves pytest.ini's last resort, so a test that is given at least that long goes without it."""
    marker = request.node.get_closest_marker("timeout")
    allowed = marker.args[0] if marker else request.config.getoption("timeout")
    if allowed is not None and (allowed or math.inf) >= float(request.config.getini("faulthandler_timeout")):
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture
def home(tmp_path):
    """A scratch home in which nothing runs yet."""
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture
def site(home):
    """A GCS that does not wait for dead nodes, and a node `a` of one CPU."""
    home.start_gcs("--node-timeout", "3s", "--lost-after", "0s")
    home.a = home.add_node("a", "--stop-grace", "1s")
    return home


@pytest.fixture
def disk(tmp_path):
    """A file system of 12 MiB."""
    path = tmp_path / "disk"
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", path], check=True)
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture(scope="session")
def api():
    """`muster.v1`, as protoc has generated it for the Python package."""
    for file in (ROOT / "proto/muster/v1").glob("*.proto"):
        importlib.import_module(f"muster.v1.{file.stem}_pb2_grpc")
    return importlib.import_module("muster.v1")


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"), args=quiet
        )
        yield browser
        browser.close()


@pytest.fixture
def console(browser):
    """Opens tabs of the console. A test fails if a script in one of them did."""
    from tabs import Tabs

    tabs = Tabs(browser)
    yield tabs.open
    assert tabs.errors == []


@pytest.fixture
def switch(home):
    network = Switch(home)
    yield network
    network.close()
