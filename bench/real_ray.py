"""Runs real Ray on its own GCS and on Muster's, in turns, and prints a table of medians and ranges.

    tests/loopback-only target/venv/bin/python bench/real_ray.py target/release/muster

It swaps the GCS of the Ray that this Python has, and leaves Muster's in place.
"""

import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict

ROUNDS = int(os.environ.get("ROUNDS", 3))
INIT = "import ray, time; start = time.time(); ray.init(); print('ray.init(), seconds', time.time() - start, '+-')"
LINES = ["single client tasks sync", "single client tasks async", "1:1 actor calls sync", "n:n actor calls async"]
# `ray microbenchmark` can select only one line, and has none for creating actors.
MICROBENCHMARK = f"""
import ray
from ray._private import ray_perf, ray_microbenchmark_helpers as helpers
wanted = {[*LINES, "placement group create/removal"]!r}
ray_perf.timeit = lambda name, *more: helpers.timeit(name, *more, warmup_time_sec=0) if name in wanted else [None]
ray_perf.client_microbenchmark_main = lambda results: None
ray_perf.main()

ray.shutdown()
ray.init()
Actor = ray.remote(num_cpus=0)(type("Actor", (), {{}}))
helpers.timeit("actors created", lambda: ray.get([Actor.remote().__ray_ready__.remote() for _ in range(4)]), 4, 0)
"""


def measure(program: str) -> list[tuple[str, float]]:
    output = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    return [(name, float(value)) for name, value in re.findall(r"^(.*) ([\d.]+) \+-", output, re.M)]


def spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.4g} ({min(samples):.4g}–{max(samples):.4g})"


def main(muster: str) -> None:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    turns = [turn for number in range(ROUNDS) for turn in ["uninstall", "install"][:: -1 if number % 2 else 1]]
    for number, turn in enumerate(turns, 1):
        print(f"{number}/{len(turns)} {turn}", file=sys.stderr)
        subprocess.run([muster, "ray", turn, "--python", sys.executable], check=True, capture_output=True)
        for name, value in measure(INIT) + measure(MICROBENCHMARK):
            samples[name][turn].append(value)
    subprocess.run([muster, "ray", "install", "--python", sys.executable], check=True, capture_output=True)
    print("| Measure | Stock | Muster |\n|---|---|---|")
    for name, both in samples.items():
        print(f"| {name} | {spread(both['uninstall'])} | {spread(both['install'])} |")


if __name__ == "__main__":
    main(sys.argv[1])
