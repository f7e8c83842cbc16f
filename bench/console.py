"""Times each page of the console in headless Chromium, with 10,000 nodes and a million tasks each ended and waiting.

tests/loopback-only target/venv/bin/python bench/console.py target/release/muster
"""

import contextlib
import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import sync_playwright

BIN, ADDRESS = Path(sys.argv[1]).parent, "127.0.0.1:7379"
NODES, NODES_A_PROCESS, ROUNDS = 10_000, 5000, 3
VIEWS = [f"view={view}" for view in ("overview", "runs", "queue", "nodes", "gpus", "owners", "internals")]
PLACES = [*VIEWS, "view=nodes&sort=cpus&words=7", "run=ended", "run=waiting"]


def muster(*words: str) -> str:
    return subprocess.check_output([BIN / "muster", *words], text=True)


@contextlib.contextmanager
def daemon(program: str, *words: str, stdin: str = "") -> Iterator[None]:
    with subprocess.Popen([BIN / program, *words], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.stdin
        process.stdin.write(stdin.encode())
        process.stdin.flush()
        try:
            yield
        finally:
            process.kill()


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
    with contextlib.ExitStack() as stack:
        home, token = stack.enter_context(tempfile.TemporaryDirectory()), secrets.token_hex(32)
        os.environ.update(
            MUSTER_HOME=home, MUSTER_TOKEN=token, MUSTER_GCS=ADDRESS, MUSTER_PLAINTEXT="1", RUST_LOG="error"
        )
        stack.enter_context(daemon("gcs", "--listen", ADDRESS))
        while subprocess.run([BIN / "muster", "status"], capture_output=True).returncode:
            time.sleep(0.1)
        join = json.dumps({"Join": {"gcs": ADDRESS, "token": token, "nodes": NODES_A_PROCESS, "tls": False}})
        for _ in range(NODES // NODES_A_PROCESS):
            stack.enter_context(daemon("muster-bench", "fleet", stdin=f"{join}\n"))
        while json.loads(muster("status", "--json"))["nodes"]["alive"] < NODES:
            time.sleep(1)
        muster("run", "--quiet", "--name", "ended", "--array", "1-1000000", "--", "work")
        muster("run", "--detach", "--name", "waiting", "--array", "1-1000000", "--cpus", "9999", "--", "work")
        time_pages(muster("ui").strip())


if __name__ == "__main__":
    main()
