"""Runs a shell script beside a Slurm of one node, which it starts in the working directory.

    slurm_peer.py SLOTS SCRIPT

`muster bench` gives it a network and a process tree of its own, which end with it. Jobs in the partition
`urgent` preempt the others.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

# Where a default would hold Slurm back, it has the fastest value: it schedules at once, and a job that is requeued
# waits for its credential to expire after 5 s, and not 120.
CONFIG = """
ClusterName=peer
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={here}/munge.socket,cred_expire=5
StateSaveLocation={here}/state
SlurmdSpoolDir={here}/spool
SlurmctldPidFile={here}/slurmctld.pid
SlurmdPidFile={here}/slurmd.pid
SlurmctldLogFile={here}/slurmctld.log
SlurmdLogFile={here}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MaxArraySize=100000
ReturnToService=2
NodeName=node NodeAddr=127.0.0.1 NodeHostname=localhost CPUs={slots}
PartitionName=plain Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2 PreemptMode=OFF
"""


def main() -> None:
    slots, script, here = sys.argv[1], sys.argv[2], Path.cwd() / "slurm"
    here.mkdir(mode=0o755)
    (here / "slurm.conf").write_text(CONFIG.format(here=here, slots=slots))
    (here / "munge.key").write_bytes(os.urandom(128))
    (here / "munge.key").chmod(0o600)
    os.environ.update(SLURM_CONF=str(here / "slurm.conf"), PATH=os.environ["PATH"] + ":/usr/sbin:/sbin")
    # Slurm looks up only the kinds of address that the machine has, and 127.0.0.1 does not count.
    subprocess.run("hostname localhost; ip link set lo up; ip addr add 127.0.0.2/8 dev lo", shell=True, check=True)
    files = [f"--{name}-file={here}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    subprocess.run(["munged", "--force", f"--socket={here}/munge.socket", *files], check=True)
    subprocess.run(["slurmctld"], check=True)
    subprocess.run(["slurmd", "-N", "node"], check=True)
    deadline = time.monotonic() + 60
    while b"idle\n" not in subprocess.run(["sinfo", "--noheader", "--format=%t"], capture_output=True).stdout:
        if time.monotonic() > deadline:
            sys.exit("its node did not come up: " + (here / "slurmd.log").read_text().splitlines()[-1])
        time.sleep(0.1)
    subprocess.run(["sh", "-ec", script], check=True)


main()
