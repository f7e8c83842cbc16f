"""Times each page of the console in headless Chromium, with 10,000 nodes and a million tasks each ended and waiting.

    tests/loopback-only target/venv/bin/python bench/console.py target/release/muster

It borrows the simulated fleet of `muster bench scale`.
"""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import psutil
from playwright.sync_api import sync_playwright

MUSTER, NODES, ROUNDS = sys.argv[1], 10_000, 3
VIEWS = [f"view={view}" for view in ("overview", "runs", "queue", "nodes", "gpus", "owners", "internals")]
PLACES = [*VIEWS, "view=nodes&sort=cpus&words=7", "run=ended", "run=waiting"]


def client_of(gcs: psutil.Process) -> Callable[..., str]:
    (address,) = (flag.split("=")[1] for flag in gcs.cmdline() if flag.startswith("--listen="))
    env = {"MUSTER_GCS": address, "MUSTER_TOKEN": gcs.environ()["MUSTER_TOKEN"], "MUSTER_PLAINTEXT": "1"}
    return lambda *words: subprocess.check_output([MUSTER, *words], env=env, text=True, stderr=subprocess.DEVNULL)


def await_fleet(bench: psutil.Popen) -> Callable[..., str]:
    while bench.poll() is None:
        with contextlib.suppress(psutil.Error, subprocess.CalledProcessError):
            for muster in (client_of(child) for child in bench.children(recursive=True) if child.name() == "gcs"):
                if json.loads(muster("status", "--json"))["nodes"]["alive"] == NODES:
                    return muster
        time.sleep(1)
    sys.exit("the benchmark ended before its large fleet had joined")


def time_pages(link: str) -> None:
    """Each in a new profile, from the request for the page until the frame that shows its data."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for place in PLACES:
            times = []
            for _ in range(ROUNDS):
                with browser.new_context() as context:
                    page = context.new_page()
                    page.goto(f"{link}&{place}", wait_until="commit")
                    shown = page.wait_for_function("() => document.querySelector('main section') && performance.now()")
                    times.append(shown.json_value())
            print(f"{place}: {statistics.median(times):.0f} ms ({min(times):.0f}–{max(times):.0f})", flush=True)


def main() -> None:
    bench = psutil.Popen([MUSTER, "bench", "scale", "--nodes", str(NODES), "--duration", "90s"])
    try:
        muster = await_fleet(bench)
        muster("run", "--quiet", "--name", "ended", "--array", "1-1000000", "--", "work")
        muster("run", "--detach", "--name", "waiting", "--array", "1-1000000", "--cpus", "9999", "--", "work")
        time_pages(muster("ui").strip())
    finally:
        for process in [*bench.children(recursive=True), bench]:
            process.kill()


if __name__ == "__main__":
    main()
