"""Prints how long a workflow of JOBS short jobs (200) takes on 2 slots, on Muster and on Slurm. Run it by name."""

import os
import shutil
import subprocess

from harness import ROOT
from manual import write_script
from slurm import beside_slurm

JOBS = int(os.environ.get("JOBS", 200))


def timed(flags):
    # This Slurm has no memory to give.
    options = f"--jobs {JOBS} --config count={JOBS - 1} --set-resources square:mem_mb=0 --default-resources mem_mb=0"
    snakemake = f"snakemake -s {ROOT}/examples/snakemake/Snakefile {options} {flags}"
    return f"began=$(date +%s); {snakemake} >&2; echo $(($(date +%s) - began))"


def test_workflow(user):
    user.muster("drain", "a")
    for name in ("ours", "theirs"):
        (user.directory / name).mkdir()
    ours = subprocess.check_output(["sh", "-ec", timed("--executor muster")], cwd="ours", env=user.env, text=True)
    print(f"Muster {ours.strip()} s")
    fastest = "--slurm-init-seconds-before-status-checks 1 --slurm-status-command squeue --slurm-no-account"
    # The plugin removes SLURM_CONF before it calls srun.
    srun = f'#!/bin/sh\nSLURM_CONF={user.directory}/theirs/slurm/slurm.conf exec {shutil.which("srun")} "$@"\n'
    write_script(user, "site/srun", srun)
    env = {**user.env, "PATH": f"{user.directory}/site:{user.env['PATH']}"}
    print(f"Slurm {beside_slurm(2, timed(f'--executor slurm {fastest}'), 'theirs', env).strip()} s")
