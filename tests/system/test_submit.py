"""Batch scripts. tools/test_slurm.py compares them with Slurm's."""

import sys

import pytest
from harness import ROOT, eventually, one_line
from manual import blocks, follow, write_script


def submit(cluster, text, *flags, arguments=(), **options):
    (cluster.directory / "job.sh").write_text(text)
    return cluster.muster("submit", *flags, "job.sh", *arguments, **options).strip()


def test_the_manuals_recipe_and_the_example(site):
    script, recipe = blocks("scripts.md", "Submit a script")
    write_script(site, "hello.sh", script)
    assert follow(site, recipe) == "hello, world\n"
    example = ROOT / "examples/batch/squares.sh"
    printed = follow(site, f"muster wait $(muster submit {example}) && cat squares-*.out")
    assert printed == "".join(f"{n} squared is {n * n}\n" for n in range(1, 5))


def test_a_script_is_stored_as_it_was_and_shown_to_nobody(site):
    blocker, _ = site.start_sleeper()
    text = f"#!{sys.executable} -u\nimport sys; print('the first text', sys.argv[1:])"
    run = submit(site, text, "--env", f"TMPDIR={site.directory}", arguments=["a b", "--cpus", "$x"])
    (site.directory / "job.sh").unlink()
    site.restart_gcs()
    assert "the first text" not in site.muster("show", run, "--json")
    site.muster("cancel", blocker)
    site.muster("wait", run)
    again = site.muster("rerun", run, "--env", f"TMPDIR={site.directory}").strip()
    site.muster("wait", again)
    assert {site.muster("logs", it) for it in (run, again)} == {"the first text ['a b', '--cpus', '$x']\n"}
    assert list(site.directory.glob("tmp.*")) == []


def test_the_command_line_beats_muster_lines_which_beat_sbatch_lines_which_beat_settings(site):
    text = "#!/bin/sh\n#MUSTER --name b --gpus 2\n#SBATCH -J c --gres=gpu:3 -c 7 -p long --mail-type=END\ntrue\n"
    (site.directory / "job.sh").write_text(text)
    result = site.try_muster("submit", "--name", "a", "job.sh", env={"MUSTER_CPUS": "9", "MUSTER_PRIORITY": "4"})
    assert b"these have no effect here: #SBATCH --mail-type, --partition\n" in result.stderr
    spec = site.run(result.stdout.decode().strip())["spec"]
    assert (spec["name"], spec["resources"], spec["priority"]) == ("a", {"CPU": 7, "GPU": 2}, 4)


def test_a_script_for_two_nodes_runs_on_each_and_is_warned(site):
    site.add_node("b")
    text = """#!/bin/sh
#SBATCH -N 2 --signal=B:USR1@1 -o out/%x-%n
trap 'echo saved $SLURM_RESTART_COUNT' USR1
echo $SLURM_PROCID of $SLURM_NNODES $SLURM_RESTART_COUNT
until [ "$SLURM_RESTART_COUNT" ]; do sleep 0.1; done
"""
    run = submit(site, text)
    files = [site.directory / f"out/job.sh-{rank}" for rank in range(2)]
    eventually(lambda: all(file.exists() and file.read_text() for file in files))
    site.muster("requeue", run)
    site.muster("wait", run)
    for rank, file in enumerate(files):
        lines = [line for line in file.read_text().splitlines() if line != "Terminated"]
        assert lines == [f"{rank} of 2", "saved", f"{rank} of 2 1"]


def test_run_says_that_it_reads_no_directives(site):
    write_script(site, "gpu.sh", "#!/bin/sh\n#SBATCH --gres=gpu:2\ntrue\n")
    write_script(site, "plain.sh", "#!/bin/sh\n##SBATCH --gres=gpu:2\ntrue\n")
    for command, is_told in ((["./gpu.sh"], True), (["sh", "gpu.sh"], True), (["./plain.sh"], False)):
        assert (b"read only by `muster submit`" in site.try_muster("run", *command).stderr) == is_told


def test_a_bad_script_is_refused_in_one_line(site):
    for text, cause in [
        (b"#!/bin/sh\r\ntrue\r\n", "CRLF"),
        (b"true\n", "#!/bin/bash"),
        (b"", "#!/bin/bash"),
        (b"\x7fELF\0", "not text"),
        (b"#!/bin/sh\n" + b"#" * (1 << 20), "larger than"),
        (b"#!/bin/sh\n#SBATCH --exclusive\n", "line 2: #SBATCH --exclusive"),
        (b"#!/bin/sh\n#SBATCH -d afterok:404\n", "404"),
    ]:
        (site.directory / "job.sh").write_bytes(text)
        one_line(site.try_muster("submit", "job.sh"), cause)
    one_line(site.try_muster("submit", "missing.sh"), "missing.sh", "No such file")
    assert site.json("ps", "--all") == []


@pytest.mark.parametrize("export, seen", [("ALL,B=2", "1 2"), ("NONE", ""), ("A,UNSET", "1")])
def test_export_chooses_the_variables(site, export, seen):
    text = f"#!/bin/sh\n#SBATCH --export={export}\necho $A $B $SLURM_ARRAY_TASK_ID\n"
    run = submit(site, text, env={"A": "1", "SLURM_ARRAY_TASK_ID": "of the caller"})
    site.muster("wait", run)
    assert (site.directory / f"slurm-{run}.out").read_text() == seen + "\n"
