"""A command starts as it would from a shell, and its output and its end are told truly."""

import json
import os
import resource
import shutil
import signal
import subprocess

import pytest
from harness import BIN, compile_library, eventually, is_running, one_line

SIZE = 30 << 20


def start_slow_reader(site):
    """An attached run that has ended, and most of whose output is yet to be read."""
    command = [BIN / "muster", "run", "--", "head", "-c", str(SIZE), "/dev/zero"]
    client = subprocess.Popen(command, env=site.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)
    eventually(lambda: [run["state"] for run in site.json("ps", "--all")] == ["succeeded"])
    return client


def test_a_node_that_leaves_waits_for_a_slow_reader(site):
    client = start_slow_reader(site)
    site.a.signal(signal.SIGTERM)
    site.a.says("leaving")
    assert (len(client.communicate()[0]), client.returncode, site.a.wait()) == (SIZE, 0, 0)


def test_neither_run_nor_logs_exits_with_0_when_output_is_missing(site):
    client = start_slow_reader(site)
    site.a.kill()
    output, complaint = client.communicate()
    assert (client.returncode, len(output) < SIZE, b"output is missing" in complaint) == (125, True, True)

    site.add_node("b", "--max-run-output", "1MiB")
    run = site.detach(f"head -c {SIZE} /dev/zero")
    site.muster("wait", run)
    assert [site.try_muster("logs", run, *flags).returncode for flags in ([], ["--follow"])] == [1, 1]


def test_the_last_lines_arrive_through_a_filter_and_what_else_is_left_is_stopped(site):
    stamp = 'while read -r line; do echo "$(date +%T) $line"; done'
    script = f"exec > >({stamp}) 2>&1; sleep 600 & seq 50; echo the reason; exit 3"
    result = site.try_muster("run", "--", "bash", "-c", script)
    assert (result.returncode, result.stderr, result.stdout.endswith(b"the reason\n")) == (3, b"", True)

    at_once = "exec > >(tee log); echo the reason"
    assert {site.muster("run", "--", "bash", "-c", at_once) for _ in range(20)} == {"the reason\n"}

    deaf = site.try_muster("run", "--", "bash", "-c", "true | sleep 600 & echo $!")
    assert (deaf.returncode, b"was stopped" in deaf.stderr, is_running(int(deaf.stdout))) == (0, True, False)


def test_nothing_of_the_raylets_own_process_state_reaches_a_command(home):
    home.start_gcs()
    careless = ["bash", "-c", "ulimit -Sn 777; trap '' HUP QUIT USR1; exec 9</dev/null; cd /; exec \"$@\"", "-"]
    home.add_node("a", prefix=careless, env={"NOTIFY_SOCKET": "/run/notify"})
    status = dict(
        line.split(":\t") for line in home.muster("run", "--", "grep", "^Sig", "/proc/self/status").splitlines()
    )
    assert (int(status["SigIgn"], 16) & 0x7FFFFFFF, int(status["SigBlk"], 16)) == (0, 0)
    assert home.muster("run", "--", "sh", "-c", "ulimit -Sn; ls /proc/$$/fd").split() == ["777", "0", "1", "2"]
    variables = home.muster("run", "--cwd", "/usr", "--", "env", "-0").split("\0")[:-1]
    environment = dict(variable.split("=", 1) for variable in variables)
    assert (environment["PWD"], {"OLDPWD", "NOTIFY_SOCKET"} & set(environment)) == ("/usr", set())


def test_a_command_starts_in_the_callers_directory_or_not_at_all(home):
    home.start_gcs()
    project = home.directory / "projects" / "mine"
    (project / "data").mkdir(parents=True)
    here = ["env", "-C", project]
    home.add_node("near", "--label", "sees=yes")
    for flags, expected in [([], project), (["--cwd", "."], project), (["--cwd", "data/../data"], project / "data")]:
        assert home.muster("run", *flags, "--", "printenv", "PWD", prefix=here) == f"{expected}\n"
    assert home.muster("run", "--cwd=~/projects", "--", "pwd", "-P") == f"{project.parent}\n"

    hidden = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs tmpfs {project.parent} && exec "$@"', "-"]
    home.add_node("far", prefix=hidden)
    result = home.try_muster("run", "--label", "sees=!yes", "--", "pwd", "-P", prefix=here)
    assert result.returncode != 0 and result.stdout == b""
    assert str(project) in result.stderr.decode() and "--cwd" in result.stderr.decode()
    home.muster("run", "--name", "sweep", "--array", "1-20", "--", "pwd", "-P", prefix=here)
    assert home.muster("logs", "sweep").count(f"{project}\n") == 20


@pytest.mark.parametrize("damage", ["emptied", "deleted"])
@pytest.mark.parametrize("flags", [[], ["--array", "1-30"]])
def test_output_that_the_node_has_lost_is_said_to_be_missing(site, damage, flags):
    """As by a power cut, and by a cleaner of old files."""
    run = site.detach("seq 100", *flags)
    site.muster("wait", run)
    site.a.kill()
    for file in (site.directory / ".muster").glob("raylet-*/output/*/*"):
        file.write_bytes(b"") if damage == "emptied" else file.unlink()
    site.add_node("a")
    result = site.try_muster("logs", run)
    assert result.returncode != 0 and result.stderr


def test_tasks_that_print_a_line_take_far_less_than_a_block_each(site):
    run = site.detach("echo $MUSTER_TASK", "--array", "1-2000")
    site.muster("wait", run)
    assert site.muster("logs", run) == "".join(f"[{task}] {task}\n" for task in range(1, 2001))
    kept = (site.directory / ".muster").glob("raylet-*/output/**/*")
    assert sum(path.stat().st_blocks * 512 for path in kept) < 2000 * 2048


@pytest.mark.parametrize("how", ["cancel", "time limit"])
def test_a_command_that_cannot_be_signalled_is_reported_and_holds_its_resources(home, how):
    home.start_gcs()
    may_not_signal_others = ["setpriv", "--bounding-set=-kill"]
    raylet = home.add_node("a", "--stop-grace", "100ms", "--no-cgroups", prefix=may_not_signal_others)
    limit = ["--time-limit", "1s"] if how == "time limit" else []
    run = home.detach("exec setpriv --reuid=65533 sh -c 'echo $$; exec sleep 600'", *limit)
    pid = int(eventually(lambda: home.muster("logs", run)))
    try:
        one_line(home.try_muster("cancel" if how == "cancel" else "wait", run), f"process {pid}", "another user")
        assert "cannot be stopped" in home.muster("why", run)
        raylet.says("cannot be stopped")
        assert (home.run(run)["state"], home.node("a")["available"]["CPU"]) == ("running", 0)
    finally:
        os.kill(pid, signal.SIGKILL)
    home.reaches(run, "cancelled" if how == "cancel" else "failed")


def test_gangs_on_one_machine_have_ports_of_their_own_and_what_lightning_reads(home):
    home.start_gcs()
    # The kernel has few ports to choose from, as it has in effect under many gangs.
    ports = "/proc/sys/net/ipv4/ip_local_port_range"
    with open(ports) as file:
        usual = file.read()
    home.add_node("a", cpus=20)
    home.add_node("b", cpus=20)
    subprocess.run(f"echo 40000 40199 > {ports}", shell=True, check=True)
    try:
        runs = [home.detach("echo $MASTER_PORT; exec sleep 600", "--replicas", 1) for _ in range(30)]
    finally:
        subprocess.run(f"echo {usual.strip()} > {ports}", shell=True, check=True)
    assert len({eventually(lambda run=run: home.muster("logs", run)) for run in runs}) == 30
    ranks = home.muster("run", "--replicas", 2, "--", "sh", "-c", "echo $NODE_RANK $GROUP_RANK $LOCAL_WORLD_SIZE")
    assert sorted(ranks.splitlines()) == ["[0] 0 0 1", "[1] 1 1 1"]


def test_machines_that_share_a_home_but_not_its_locks_leave_each_others_files_alone(home):
    no_locks = compile_library(home.directory / "locks.so", "int flock(int file, int how) { return 0; }")

    def machine(name):
        return ["unshare", "--uts", "sh", "-c", f'hostname {name}; LD_PRELOAD={no_locks} exec "$@"', "-"]

    home.start_gcs(prefix=machine("one"))
    home.add_node("one", prefix=machine("one"))
    run = home.detach("echo before; until [ -e go ]; do sleep 0.05; done; echo after")
    eventually(lambda: home.muster("logs", run))
    home.add_node("two", prefix=machine("two"))
    (first,) = (home.directory / ".muster").glob("raylet-one-*")
    one_line(home.execute("raylet", "--data-dir", first, prefix=machine("two")), "in use")
    one_line(home.execute("gcs", "--listen", "127.0.0.1:0", prefix=machine("two")), "in use")
    (home.directory / "go").touch()
    assert home.muster("logs", "--follow", run) == "before\nafter\n"


def test_a_raylet_out_of_descriptors_takes_no_work_says_why_and_recovers(home):
    home.start_gcs()
    broken = home.add_node("broken", cpus=8)
    pid = broken.process.pid
    eventually(lambda: home.node("broken")["report_age_ms"] < 100)
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (len(os.listdir(f"/proc/{pid}/fd")) + 2, usual[1]))
    runs = [home.detach("echo $MUSTER_ATTEMPT") for _ in range(4)]
    eventually(lambda: "Too many open files" in home.muster("nodes"))
    eventually(lambda: "Too many open files" in home.muster("why", runs[0]))
    home.gcs.says("node is faulty")

    home.add_node("sound")
    assert [home.muster("logs", "--follow", run) for run in runs] == ["0\n"] * 4
    resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)
    home.muster("run", "--cpus", 8, "--", "true")


NVML = """
#include <stdio.h>
#include <stdint.h>
/* Card 1 has fallen off the bus, and card 3 is in two slices. */
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *card) { *card = index; return index == 1 ? 15 : 0; }
int nvmlDeviceGetUUID(intptr_t card, char *uuid, unsigned length) {
    snprintf(uuid, length, "%s-%d", card < 10 ? "GPU" : "MIG", (int) card);
    return 0;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *card) { *card = uuid[4] - '0'; return 0; }
int nvmlDeviceGetIndex(intptr_t card, unsigned *index) { *index = card; return 0; }
int nvmlDeviceGetMigMode(intptr_t card, unsigned *now, unsigned *next) { *now = *next = card == 3; return 0; }
int nvmlDeviceGetMaxMigDeviceCount(intptr_t card, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(intptr_t card, unsigned index, intptr_t *slice) {
    *slice = 10 + index;
    return index < 2 ? 0 : 6;
}
"""


def test_a_lost_gpu_costs_only_itself_slices_go_singly_and_no_gpu_is_offered_twice(home):
    compile_library(home.directory / "libnvidia-ml.so.1", NVML)
    driver = {"LD_LIBRARY_PATH": str(home.directory)}
    home.start_gcs()
    home.add_node("a", env=driver).says("GPU 1 is left out")
    assert home.node("a")["total"]["GPU"] == 4
    devices = home.muster("run", "--gpus", 2, "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER")
    assert devices == "GPU-0,GPU-2 PCI_BUS_ID\n"
    assert home.json("why", home.detach("true", "--gpus", 3))["verdict"] == "never"

    home.add_node("b", env=driver).says("another raylet on this machine offers GPU GPU-0")
    assert "GPU" not in home.node("b")["total"]
    shared = home.execute("raylet", "--detect", "--json", "--gpus", 1, env=driver)
    assert (json.loads(shared.stdout)["total"]["GPU"], b"will share it" in shared.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--memory", "4096"], ["needs a unit", "4096MiB"]),
        (["--gpus", 1, "--resource", "gpu=2"], ["GPU is given twice"]),
        (["--env", "CUDA_VISIBLE_DEVICES=0"], ["cannot be set", "--gpus"]),
        (["--env", "LATIN"], ["not UTF-8"]),
    ],
)
def test_a_value_that_would_change_on_the_way_in_is_refused(site, flags, words):
    one_line(site.try_muster("run", *flags, "--", "true", env={"LATIN": os.fsdecode(b"caf\xe9")}), *words)
    assert site.json("ps", "--all") == []


def test_a_raylets_flags_are_read_as_strictly(home):
    one_line(home.execute("raylet", "--detect", "--memory", "4096"), "needs a unit")
    one_line(home.execute("raylet", "--detect", "--label", "zone=a,zone=b"), "zone is given twice")


def test_a_backup_is_durable_by_the_time_that_it_is_said_to_be_written(site):
    trace = site.directory / "trace"
    strace = [
        shutil.which("strace"),
        "--follow-forks",
        "--decode-fds=path",
        "--trace=/^rename,fsync",
        "--output",
        trace,
    ]
    site.muster("store", "export", "backup", prefix=strace)
    assert f"<{site.directory}>" in trace.read_text().split("rename")[1]
