"""The real driver of `muster bench ray --only training`. It starts a head on the GCS that it is given.

Files in the working directory are its signals: it writes `ready`, waits for `go`, and writes `placed` and `submitted`.
"""

import json
import signal
import sys
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


@ray.remote(num_cpus=4, num_gpus=1)
class Trainer:
    pass


def main(gcs_program: str, bundles: int) -> None:
    ray._private.services.GCS_SERVER_EXECUTABLE = gcs_program
    ray.init(num_cpus=0, include_dashboard=False, object_store_memory=100 << 20)
    processes = vars(ray._private.worker.global_worker.node)["all_processes"]
    pids = [processes[name][0].process.pid for name in ("gcs_server", "raylet")]
    Path("draft").write_text(json.dumps(pids))
    Path("draft").rename("ready")
    while not Path("go").exists():
        time.sleep(0.01)

    group = ray.util.placement_group([{"CPU": 4, "GPU": 1}] * bundles)
    assert group.wait(600)
    Path("placed").touch()
    trainer: Any = Trainer
    strategies = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(bundles))
    _actors = [trainer.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    Path("submitted").touch()
    signal.pause()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
