"""submitit on Muster."""

import sys
import threading
import time

import pytest
import submitit
from harness import ROOT, eventually

from muster import submitit_plugin


@pytest.fixture
def executor(user):
    submitit_plugin._cluster.cache_clear()
    return submitit.AutoExecutor(user.directory / "it's/%j", cluster="muster", muster_max_num_timeout=1)


def test_jobs_arrays_and_gangs_give_their_results_and_errors(user, executor):
    executor.update_parameters(name="sums", mem_gb=0.5, muster_max_parallel=2, slurm_partition="ignored")
    one = executor.submit(lambda a, b: print("adding") or a + b, 1, 2)
    array = executor.map_array(lambda n: 6 // n, [1, 2, 0])
    assert (one.result(), array[0].result(), array[1].result()) == (3, 6, 3) and "adding" in one.stdout()
    assert "ZeroDivisionError" in str(array[2].exception())
    eventually(lambda: [job.state for job in array] == ["COMPLETED", "COMPLETED", "FAILED"])
    with pytest.raises(TypeError, match="pickle"):
        executor.submit(print, threading.Lock())
    assert [run["spec"]["resources"]["memory"] for run in user.json("ps", "--all")] == [2**29] * 2

    executor.update_parameters(nodes=2)
    gang = executor.submit(lambda: ((it := submitit.JobEnvironment()).global_rank, it.num_tasks))
    assert gang.results() == [(0, 2), (1, 2)]


def test_the_example_saves_at_its_time_limit(user):
    result = user.execute(sys.executable, ROOT / "examples/submitit/count.py")
    assert result.stdout == b"counted to 100 in 2 starts\n", result.stderr


def test_a_job_saves_when_it_is_preempted_and_that_is_no_time_out(user, executor):
    class Saver(submitit.helpers.Checkpointable):
        starts = 0

        def __call__(self):
            self.starts += 1
            print("start", self.starts)
            time.sleep(600 if self.starts < 3 else 0)
            return self.starts

    executor.update_parameters(muster_preemptible=True, muster_node="a")
    job = executor.submit(Saver())
    for start in (1, 2):
        eventually(lambda start=start: f"start {start}" in (job.stdout() or ""))
        user.muster("run", "--priority", "5", "--node", "a", "true")
    assert job.result() == 3


def test_a_job_that_cannot_save_ends_at_its_limit_and_another_is_cancelled(user, executor):
    cancelled = executor.submit(time.sleep, 600)
    executor.update_parameters(muster_timeout_min=0.2)
    job = executor.submit(time.sleep, 600)
    cancelled.cancel()
    assert cancelled.get_info()["State"] == "CANCELLED"
    assert "not checkpointable" in str(job.exception())
    assert user.reaches(job.job_id, "failed")["attempt"] == 0
