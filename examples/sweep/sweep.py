"""Finds the learning rate and momentum with which train.py does best. Start a cluster with `muster up`, then:

python sweep.py
"""

import itertools
import json
import sys
from pathlib import Path

import muster

TRIALS = [
    {"rate": rate, "momentum": momentum}
    for rate, momentum in itertools.product([0.001, 0.01, 0.1, 0.5], [0.0, 0.5, 0.9])
]


def main() -> None:
    with muster.connect() as cluster:
        command = [sys.executable, str(Path(__file__).resolve().with_name("train.py"))]
        sweep = cluster.map(command, map(json.dumps, TRIALS), name="sweep", memory="256MiB", time_limit=60)
        losses = [float(output) for output in sweep.wait().outputs()]
    loss = min(losses)
    best = TRIALS[losses.index(loss)]
    print(f"the best of {len(TRIALS)} trials is {best}, with a loss of {loss:.4f}")


if __name__ == "__main__":
    main()
