"""`snakemake --executor muster`. Snakemake finds this package by its name."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Optional

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

import muster

_LAST_LINES = 20
# A job starts with a Snakemake of its own, which counts against its limit.
_OWN_MEBIBYTES = 256


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    preemptible: bool = field(
        default=False, metadata={"help": "Let Muster stop jobs for other work, and start them again"}
    )
    priority: Optional[int] = field(default=None, metadata={"help": "The priority of each job's run"})


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    # Everyone can read a run's command, and nobody its variables.
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        # Snakemake's own list is empty while it is being checked, which is when a Ctrl-C may come.
        self._runs: dict[str, muster.Run] = {}
        self.next_seconds_between_status_checks = 0.1
        try:
            self._cluster = muster.connect()
        except muster.MusterError as error:
            raise WorkflowError(str(error)) from None

    def run_job(self, job: Any) -> None:
        try:
            run = self._cluster.run(["bash", "-c", self.format_job_exec(job)], **self._options(job))
        except muster.MusterError as error:
            raise WorkflowError(f"Muster refused {job.name}: {error}") from None
        self._runs[run.id] = run
        self.logger.info(f"Job {job.jobid} is Muster's run {run.id}.")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=run.id))

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        # One listing serves all jobs, and a longer one is made less often.
        self.next_seconds_between_status_checks = 0.1 + len(active_jobs) / 500
        if not active_jobs:
            return
        owner = self._runs[active_jobs[0].external_jobid].info.owner
        unfinished = {run.id for run in self._cluster.runs(owner=owner)}
        for info in active_jobs:
            if info.external_jobid in unfinished:
                yield info
                continue
            run = self._runs.pop(info.external_jobid)
            try:
                run.wait()
            except muster.RunFailed as failure:
                self.report_job_error(info, msg=f"Muster's {failure}. {_last_lines(run)}")
            else:
                self.report_job_success(info)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        # The newest first, or those that wait would start in the places of the others.
        for run in reversed(list(self._runs.values())):
            run.cancel()

    def _options(self, job: Any) -> Any:
        asked, settings = job.resources, self.executor_settings or ExecutorSettings()
        megabytes, minutes = asked.get("mem_mb"), asked.get("runtime")
        labels = asked.get("muster_labels")
        return {
            "name": job.name[:100],
            "cpus": job.threads,
            "memory": f"{megabytes + _OWN_MEBIBYTES}MiB" if megabytes else None,
            "gpus": asked.get("gpu") or asked.get("gpus"),
            "time_limit": minutes * 60 if minutes else None,
            "labels": dict(pair.partition("=")[::2] for pair in labels.split()) if labels else None,
            "preemptible": settings.preemptible,
            "priority": settings.priority,
            "env_all": True,
            "env": self.envvars(),
            "cwd": self.workflow.workdir_init,
        }


def _last_lines(run: muster.Run) -> str:
    try:
        lines = run.output(stderr=True).decode(errors="replace").splitlines()[-_LAST_LINES:]
    except muster.MusterError:
        return ""
    return "\n".join([f"This is the end of `muster logs {run.id}`:", *lines, ""])
