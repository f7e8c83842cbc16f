"""Times one load on HyperQueue, for `muster bench tasks`, and prints the seconds that it took.

Arguments: slots, tasks, `separate` or `array`, and the command. It works in the current directory.
"""

import sys
import time
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
from hyperqueue.ffi.protocol import ResourceRequest


def main(slots: int, tasks: int, separate: bool, command: list[str]) -> None:
    jobs = [Job() for _ in range(tasks if separate else 1)]
    for index in range(tasks):
        jobs[index % len(jobs)].program(command, stdout=None, stderr=None)
    # `wait_for_jobs` polls, so the end is marked by a task that can only run when all others have.
    end = Path("end").absolute()
    jobs[-1].program(["touch", str(end)], stdout=None, stderr=None, priority=-1, resources=ResourceRequest(cpus=slots))

    with LocalCluster(None, WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        warm_up = Job()
        warm_up.program(["true"], stdout=None, stderr=None)
        client.wait_for_jobs([client.submit(warm_up)])
        start = time.time()
        client.wait_for_jobs([client.submit(job) for job in jobs])
        print(end.stat().st_mtime - start)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "separate", sys.argv[4:])
