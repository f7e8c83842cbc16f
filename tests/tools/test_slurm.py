"""The same batch scripts under `muster submit` and under `sbatch`."""

import re

from slurm import beside_slurm

NAMES = """JOB_NAME NNODES JOB_NUM_NODES NODEID PROCID LOCALID NTASKS NPROCS NTASKS_PER_NODE CPUS_PER_TASK CPUS_ON_NODE
    JOB_CPUS_PER_NODE ARRAY_TASK_ID ARRAY_TASK_MIN ARRAY_TASK_MAX ARRAY_TASK_COUNT MEM_PER_NODE MEM_PER_CPU""".split()
BODY = "".join(f'echo {name}="$SLURM_{name}"\n' for name in NAMES) + 'echo "$A,$B,$*,${PWD##*/}"; echo error >&2\n'
DIRECTIVES = [
    "-c 2",
    "-n 3 -J 'two words' # a comment",
    "--ntasks-per-node=2 --cpus-per-task 2 -N1",
    "-n2 -c2 -o %x.out -e %x.err --job=cut",
    "--array=1-10:4,20%2 -o task-%3a-%%-%n.out",
    "-a 0-1",
    "-o old.out",
    "-o old.out --open-mode=append",
    "-e only-%j.err -o %a.out",
    "--export=NONE",
    "--export=ALL,B=2",
    "--export=A",
    "--mem=1024K",
    "--mem-per-cpu=1 --no-requeue",
    "-D below -o here.out",
    "-c 1\n\n# a comment\n#SBATCH -c 3\n##SBATCH -c 2\n #SBATCH -c 4\ntrue\n#SBATCH -J late",
]
TIMES = ["7", "7:01", "1:02:03", "2-0", "2-3", "2-3:04", "2-3:04:05", "100:00:00", "2-"]


def prepare(root):
    for number, options in enumerate(DIRECTIVES):
        (root / str(number) / "below").mkdir(parents=True)
        (root / str(number) / "job.sh").write_text(f"#!/bin/sh\n#SBATCH {options}\n{BODY}")
        (root / str(number) / "old.out").write_text("from before\n")
    return root


def files(directory):
    """With ids taken out of their names."""
    found = (path for path in directory.rglob("*") if path.is_file())
    return {re.sub(r"(slurm|only)-\d+", r"\1-ID", str(it.relative_to(directory))): it.read_text() for it in found}


def test_scripts_leave_the_same_files(home):
    home.start_gcs()
    home.add_node("a", "--no-cgroups", cpus=4)
    ours, theirs = prepare(home.directory / "ours"), prepare(home.directory / "theirs")
    loop = "for n in [0-9]*; do (cd $n; sbatch job.sh x 'y z'); done; while squeue -h | grep -q .; do sleep 0.2; done"
    beside_slurm(4, loop, theirs, {**home.env, "A": "1"})
    for number, options in enumerate(DIRECTIVES):
        there = ["env", "-C", ours / str(number)]
        home.muster("wait", home.muster("submit", "job.sh", "x", "y z", env={"A": "1"}, prefix=there).strip())
        assert files(ours / str(number)) == files(theirs / str(number)), options


def test_times_are_the_same(site):
    loop = f"for t in {' '.join(TIMES)}; do squeue -h -o %l -j $(sbatch --parsable --hold -t $t --wrap true); done"
    for time, shown in zip(TIMES, beside_slurm(1, loop, site.directory, site.env).split(), strict=True):
        parts = reversed([int(part) for part in re.split("[-:]", shown)])
        seconds = sum(part * unit for part, unit in zip(parts, [1, 60, 3600, 86400], strict=False))
        (site.directory / "job.sh").write_text(f"#!/bin/sh\n#SBATCH -t {time}\n")
        assert site.run(site.muster("submit", "job.sh").strip())["spec"]["time_limit_ms"] == seconds * 1000, time
