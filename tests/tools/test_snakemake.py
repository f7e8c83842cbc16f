"""Snakemake on Muster."""

import shutil
import signal

import pytest
import snakemake.common.tests
from harness import ROOT, eventually, is_running

SNAKEMAKE = [shutil.which("snakemake"), "--executor", "muster", "--jobs", "10"]


@pytest.mark.usefixtures("user")
class TestSnakemakesOwnKit(snakemake.common.tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "muster"

    def get_executor_settings(self):
        return None


def test_the_example_runs_with_its_rules_resources(user):
    result = user.execute(*SNAKEMAKE, "--muster-priority", "3", "--snakefile", ROOT / "examples/snakemake/Snakefile")
    assert result.returncode == 0 and (user.directory / "total.txt").read_text() == "14\n", result.stderr.decode()
    specs = [run["spec"] for run in user.json("ps", "--all", "--name", "square")]
    asked = [(spec["resources"]["memory"], spec["time_limit_ms"], spec["priority"]) for spec in specs]
    assert asked == [(756 << 20, 300_000, 3)] * 4


def test_a_failure_is_explained_and_ctrl_c_cancels(user):
    rule = 'rule {}:\n    output: "{}.txt"\n    shell: "{}"\n'
    rules = rule.format("bad", "a", "echo its own $((6 * 7)) >&2; false")
    (user.directory / "Snakefile").write_text(rules + rule.format("slow", "b", "echo $$ >pid; sleep 600"))
    result = user.execute(*SNAKEMAKE, "bad")
    assert result.returncode == 1 and b"its own 42" in result.stderr, result.stderr.decode()

    client = user.spawn(*SNAKEMAKE, "slow")
    pid = int(eventually(lambda: (user.directory / "pid").exists() and (user.directory / "pid").read_text()))
    client.signal(signal.SIGINT)
    client.wait()
    assert user.json("ps") == [] and not is_running(pid)
