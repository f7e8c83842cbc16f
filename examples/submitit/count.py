"""A job that needs longer than its time limit, and so saves and goes on. It needs the extra `submitit`."""

import time

import submitit


class Counter(submitit.helpers.Checkpointable):
    def __init__(self) -> None:
        self.count = self.starts = 0

    def __call__(self, goal: int) -> str:
        self.starts += 1
        while self.count < goal:
            self.count += 1
            time.sleep(0.1)
        return f"counted to {self.count} in {self.starts} starts"


executor = submitit.AutoExecutor("logs/%j", cluster="muster")
# A real job would say timeout_min=240, and leave the warning at 90 s.
executor.update_parameters(muster_timeout_min=0.2, muster_signal_delay_s=4)
print(executor.submit(Counter(), 100).result())
