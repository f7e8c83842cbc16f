"""`submitit.AutoExecutor(folder, cluster="muster")`. submitit finds these classes through their entry points.

Muster itself starts a job again after a preemption or a time limit, so the job only has to save and exit.
"""

from __future__ import annotations

import functools
import os
import shlex
import signal
import sys
import time
import uuid
from pathlib import Path
from typing import Any

from submitit.core import core, job_environment, utils

import muster
from muster._errors import state_word
from muster._spec import make_spec

_STATES = {"succeeded": "COMPLETED", "expired": "DEADLINE", "lost": "NODE_FAIL"}
_GENERIC = {"name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node"}
_OWN = {"stderr_to_stdout", "signal_delay_s", "setup"}
_SET_HERE = {"cpus", "gpus", "memory", "replicas", "time_limit", "warn", "output", "retry_on"}
# submitit's helper for PyTorch sets these itself, and refuses to if they are set.
_GANG = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT"


@functools.cache
def _cluster() -> muster.Cluster:
    return muster.connect()


class MusterWatcher(core.InfoWatcher):
    """A job's id is its run's, and for a task `_` and its index follow."""

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return str(self.get_info(job_id, mode).get("State", "UNKNOWN"))

    def update(self) -> None:
        self._num_calls += 1
        for run_id in {job_id.partition("_")[0] for job_id in self._registered - self._finished}:
            try:
                run = _cluster().get(run_id)
            except muster.NotFound:
                continue
            tasks: dict[str, Any] = {f"{run_id}_{task.index}": task for task in run.tasks()} if run.info.tasks else {}
            for job_id, record in {run_id: run.info, **tasks}.items():
                word = state_word(record.state)
                self._info_dict[job_id] = {"State": _STATES.get(word, word.upper()), "Reason": record.message}
                if word not in ("pending", "running"):
                    self._finished.add(job_id)
        self._last_status_check = time.time()


class MusterJob(core.Job[core.R]):
    watcher = MusterWatcher(delay_s=10)

    def cancel(self, check: bool = True) -> None:
        run_id, _, task = self.job_id.partition("_")
        try:
            _cluster().get(run_id).cancel(task=int(task) if task else None)
        except muster.MusterError:
            if check:
                raise


class _Handler(job_environment.SignalHandler):
    def has_timed_out(self) -> bool:
        """submitit would guess, and take any signal in a job's last ten minutes for its time limit."""
        warned_at = int(os.environ["MUSTER_END_TIME"]) - float(os.environ["SUBMITIT_MUSTER_WARNING"])
        return time.time() >= warned_at - 1


class MusterJobEnvironment(job_environment.JobEnvironment):
    """Each task sees only its own GPUs, so to submitit it is a node."""

    _env = {
        "job_id": "MUSTER_RUN_ID",
        "array_job_id": "SUBMITIT_MUSTER_ARRAY",
        "array_task_id": "MUSTER_TASK",
        "num_tasks": "SUBMITIT_MUSTER_SIZE",
        "num_nodes": "SUBMITIT_MUSTER_SIZE",
        "node": "SUBMITIT_MUSTER_RANK",
        "global_rank": "SUBMITIT_MUSTER_RANK",
        "local_rank": "SUBMITIT_MUSTER_LOCAL_RANK",
    }

    @property
    def hostnames(self) -> list[str]:
        """Only the first task's is known."""
        return [os.environ["SUBMITIT_MUSTER_HOST"] or self.hostname]

    def _handle_signals(self, paths: utils.JobPaths, submission: utils.DelayedSubmission) -> None:
        signal.signal(self._usr_sig(), _Handler(self, paths, submission).checkpoint_and_try_requeue)


class MusterExecutor(core.Executor):
    job_class = MusterJob

    def __init__(self, folder: str | Path, max_num_timeout: int = 3, python: str | None = None) -> None:
        super().__init__(folder)
        self.max_num_timeout, self.python = max_num_timeout, python or shlex.quote(sys.executable)

    @classmethod
    def affinity(cls) -> int:
        """That this package is installed is no reason to send work to a cluster."""
        return -1

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return _GENERIC | _OWN | muster.RunOptions.__annotations__.keys() - _SET_HERE

    def _internal_update_parameters(self, **kwargs: Any) -> None:
        if unknown := kwargs.keys() - self._valid_parameters():
            raise muster.InvalidRequest(f"there is no parameter {unknown.pop()} for Muster")
        super()._internal_update_parameters(**kwargs)

    def _internal_process_submissions(self, delayed_submissions: list[utils.DelayedSubmission]) -> list[core.Job[Any]]:
        options = self._options(any(hasattr(it.function, "checkpoint") for it in delayed_submissions))
        count, ranks = len(delayed_submissions), range(options.get("replicas", 1))
        if count > 1 and len(ranks) > 1:
            return [job for it in delayed_submissions for job in self._internal_process_submissions([it])]
        staging = utils.JobPaths.get_first_id_independent_folder(self.folder)
        staging.mkdir(parents=True, exist_ok=True)
        pickles = [staging / f"{uuid.uuid4().hex}.pkl" for _ in range(count)]
        try:
            for delayed, path in zip(delayed_submissions, pickles):
                delayed.set_timeout(options["time_limit"] / 60, self.max_num_timeout)
                delayed.dump(path)
            spec = make_spec(["bash", "-c", self._script(options["warn"][1])], options)
            if count > 1:
                spec.array.indexes = f"0-{count - 1}"
            else:
                spec.ClearField("array")
            run = _cluster()._submit(spec, options)
            ids = [f"{run.id}_{index}" for index in range(count)] if count > 1 else [run.id]
            jobs: list[core.Job[Any]] = [MusterJob(self.folder, job_id, ranks) for job_id in ids]
            for job, path in zip(jobs, pickles):
                job.paths.move_temporary_file(path, "submitted_pickle")
            return jobs
        finally:
            for path in pickles:
                path.unlink(missing_ok=True)

    def _options(self, can_save: bool) -> Any:
        given = self.parameters
        seconds, tasks = given.get("timeout_min", 5) * 60, given.get("tasks_per_node", 1)
        options = {
            "name": given.get("name", "submitit"),
            "cpus": given.get("cpus_per_task", 1),
            "gpus": given.get("gpus_per_node", 0) / tasks,
            "memory": f"{given['mem_gb'] / tasks:f}GiB" if "mem_gb" in given else None,
            "time_limit": seconds,
            "warn": (MusterJobEnvironment.USR_SIG, min(given.get("signal_delay_s", 90), seconds / 2)),
            "retries": self.max_num_timeout,
            "retry_on": ["time-limit"] if can_save and self.max_num_timeout else [],
            "env_all": not given.get("clean_env"),
        }
        if (replicas := given.get("nodes", 1) * tasks) > 1:
            options.update(replicas=replicas, strategy="strict-spread" if tasks == 1 else "pack")
        return options | {name: value for name, value in given.items() if name not in _GENERIC | _OWN}

    def _script(self, warning: float) -> str:
        def in_folder(name: str) -> str:
            word = "'" + str(self.folder / name).replace("'", "'\\''") + "'"
            fields = {"%j": "job", "%t": "SUBMITIT_MUSTER_RANK", "%A": "MUSTER_RUN_ID", "%a": "MUSTER_TASK"}
            for field, variable in fields.items():
                word = word.replace(field, f"'\"${variable}\"'")
            return word

        errors = "2>&1" if self.parameters.get("stderr_to_stdout") else f"2>>{in_folder('%j_%t_log.err')}"
        return "\n".join(
            [
                "export SUBMITIT_EXECUTOR=muster SUBMITIT_MUSTER_ARRAY=${MUSTER_TASK:+$MUSTER_RUN_ID}",
                "export SUBMITIT_MUSTER_RANK=${RANK:-0} SUBMITIT_MUSTER_SIZE=${WORLD_SIZE:-1}",
                f"export SUBMITIT_MUSTER_HOST=$MASTER_ADDR SUBMITIT_MUSTER_WARNING={warning}",
                f"unset {_GANG}; job=$MUSTER_RUN_ID${{MUSTER_TASK:+_$MUSTER_TASK}}",
                # An earlier attempt has declined to be started again, and its caller may have read why.
                f"[ ! -e {in_folder('%j_0_result.pkl')} ] || [ $MUSTER_ATTEMPT = 0 ] || exit 1",
                f"mkdir -p {in_folder('')} && exec >>{in_folder('%j_%t_log.out')} {errors} || exit",
                *self.parameters.get("setup", []),
                f"exec {self.python} -u -m submitit.core._submit {shlex.quote(str(self.folder))}",
            ]
        )
