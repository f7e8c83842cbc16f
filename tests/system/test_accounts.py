"""A command runs as its owner, and is out of everyone else's reach."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from accounts import HOMES, LAB, PEOPLE, SQUASHED, Accounts, needs_accounts
from harness import compile_library, eventually, http_get, is_running, one_line
from test_input import Terminal
from test_reload import reload

pytestmark = needs_accounts

ANN = PEOPLE["ann"]
WHO = "echo $(id -un) $(id -G) $HOME $USER $(ulimit -n)"
AS_ANN = f"ann {ANN} {LAB} {HOMES}/ann ann 777"
SLOW_DIRECTORY = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>
int getpwnam_r(const char *name, void *entry, char *buffer, size_t size, void *found) {
    while (!strcmp(name, "bob")) sleep(1);
    int (*real)(const char *, void *, char *, size_t, void *) = dlsym(RTLD_NEXT, "getpwnam_r");
    return real(name, entry, buffer, size, found);
}
"""


@pytest.fixture
def people(home):
    """A GCS, and no node yet."""
    accounts = Accounts(home)
    home.start_gcs()
    yield accounts
    accounts.close()


def add_node(home, people, name="a", *flags, **options):
    """Laid out as in deploy/systemd, below a directory that anyone may enter."""
    env = {"MUSTER_TOKEN": people.token(name, "node"), "OF_THE_OPERATOR": "a secret", **options.pop("env", {})}
    (state := HOMES / f"raylet-{name}").mkdir(mode=0o755, exist_ok=True)
    return home.add_node(name, "--data-dir", state, *flags, cpus=4, env=env, prefix=SQUASHED, **options)


def start(home, script, *flags, **options):
    """Returns the run, and the pid of its shell."""
    run = home.muster("run", "-d", *flags, "--", "sh", "-c", f"echo $$; {script}", **options).strip()
    return run, int(eventually(lambda: home.muster("logs", run)).split()[0])


def test_every_kind_of_run_has_its_owners_account_files_and_limits(home, people):
    add_node(home, people)
    ann = people.of("ann")
    for flags, commands in [([], 1), (["--array", "1-40"], 40), (["--replicas", 2], 2), (["--retries", 1], 1)]:
        run = home.muster("run", "-d", *flags, "--", "sh", "-c", f"touch made; {WHO} >/dev/stdout", **ann).strip()
        home.muster("wait", run)
        lines = home.muster("logs", run, **ann).splitlines()
        assert [line.split("] ")[-1] for line in lines] == [AS_ANN] * commands
    assert home.muster("run", "--stdin", "--", "sh", "-c", f"cat; {WHO}", stdin=b"in\n", **ann) == f"in\n{AS_ANN}\n"
    home.muster("run", "--output", "~/logs/out", "--", "sh", "-c", WHO, **ann)
    assert (HOMES / "ann/logs/out").read_text() == AS_ANN + "\n"
    assert {(file.stat().st_uid, file.stat().st_gid) for file in (HOMES / "ann").rglob("*")} == {(ANN, ANN)}
    assert people.shell("ann", "rm -r made logs").returncode == 0

    status = home.muster("run", "--", "cat", "/proc/self/status", **ann)
    assert f"Uid:\t{ANN}\t{ANN}\t{ANN}\t{ANN}\n" in status and f"CapPrm:\t{0:016}\n" in status
    assert "a secret" not in home.muster("run", "--", "env", **ann)

    home.env.update(ann["env"])
    script = f"{WHO}; stat -c %U $(tty); read word; echo got $word"
    terminal = Terminal(home, "run", "--tty", "--clean-env", "--cwd=~", "--", "sh", "-c", script)
    terminal.shows(f"{AS_ANN}\r\nann\r\n")
    terminal.type("this\r")
    terminal.shows("got this")


def test_owners_stay_apart_across_a_reload_and_a_crash(home, people):
    raylet = add_node(home, people)
    wait = "until [ -e go ]; do sleep 0.05; done; id -un"
    ann, bob = people.of("ann"), people.of("bob")
    hers = home.muster("run", "-d", "--output", "out", "--", "sh", "-c", f"echo began; {wait}", **ann).strip()
    his, pid = start(home, wait, **bob)
    task = "sleep 0.01; id -un >> tasks"
    sweeps = [home.muster("run", "-d", "--array", "1-150", "--", "sh", "-c", task, **it).strip() for it in (ann, bob)]
    eventually(lambda: (HOMES / "ann/out").exists() and (HOMES / "bob/tasks").exists())
    reload(raylet)
    raylet.kill()
    add_node(home, people)
    assert people.shell("ann", "touch go").returncode == people.shell("bob", f"kill -USR1 {pid}").returncode == 0
    assert home.try_muster("wait", his).returncode == 128 + signal.SIGUSR1
    home.muster("wait", hers, *sweeps)
    assert (HOMES / "ann/out").read_text() == "began\nann\n"
    assert [(HOMES / name / "tasks").read_text() for name in ("ann", "bob")] == ["ann\n" * 150, "bob\n" * 150]


def test_no_shim_or_cgroup_passes_between_owners(home, people):
    add_node(home, people)
    seen = {"ann": set(), "bob": set()}
    for name in [*seen] * 8:
        seen[name].add(home.muster("run", "--", "sh", "-c", "echo $PPID $MUSTER_SHIM", **people.of(name)))
    assert seen["ann"].isdisjoint(seen["bob"]) and len(seen["ann"]) < 8


def test_what_one_user_might_try_on_anothers_command(home, people):
    raylet = add_node(home, people)
    ann, bob = people.of("ann"), people.of("bob")
    run, pid = start(home, "echo private > notes; exec sleep 600", "--env", "HF_TOKEN=hers", "--memory=64MiB", **ann)
    shim, state = psutil.Process(pid).ppid(), HOMES / "raylet-a"
    (output,) = state.glob("output/*/stdout.0")
    # Each works for root, unless it says otherwise, so none fails for a slip of the pen.
    attempts = {
        "list her home": f"ls {HOMES}/ann",
        "read her file": f"cat {HOMES}/ann/notes",
        "read her variables": f"cat /proc/{pid}/environ",
        "open her memory": f"true < /proc/{pid}/mem",
        "enter her directory": f"ls /proc/{pid}/cwd/",
        "write to her output": f"true > /proc/{pid}/fd/1",
        "read her output from the disk": f"cat {output}",
        "signal her command": f"kill -0 {pid}",
        "signal her shim": f"kill -0 {shim}",
        "signal the raylet": f"kill -0 {raylet.process.pid}",
        "open her shim's descriptors": f"ls /proc/{shim}/fd",
        "read the node's identity": f"cat {state}/node.json",
        "read the cluster's token": f"cat {home.directory}/.muster/token",
    }
    if not home.node("a")["why_no_cgroups"]:
        (cgroup, *_) = Path("/sys/fs/cgroup").glob(f"**/{psutil.Process(pid).environ()['MUSTER_SHIM']}")
        attempts["enter her cgroup"] = f"true >> {cgroup}/cgroup.procs"
        attempts["leave his cgroup"] = f"true >> {cgroup.parent}/cgroup.procs"
    for what, script in attempts.items():
        assert people.shell("root", script).returncode == 0, what
        assert people.shell("bob", script).returncode != 0, what
        assert home.try_muster("run", "--", "sh", "-c", script, **bob).returncode in (1, 2), what
    assert home.try_muster("run", "--", "sh", "-c", "kill -0 $PPID", **bob).returncode == 1

    (home.directory / "within").write_text("the raylet's directory")
    os.chmod(home.directory, 0o755)
    assert home.try_muster("run", "--cwd=/proc/self/cwd", "--", "cat", "within", **bob).returncode == 1

    for flags, cause in [
        (["--cwd", HOMES / "ann"], "Permission denied"),
        (["--output", HOMES / "ann/notes"], "Permission denied"),
        (["--output", state / "planted"], "Permission denied"),
        (["--owner", "ann"], "admin"),
    ]:
        result = home.try_muster("run", "--quiet", *flags, "--", "echo", "ran", **bob)
        assert result.returncode != 0 and cause in result.stderr.decode(), flags
    for command in (["logs"], ["cancel"], ["rerun"], ["hold"], ["requeue"], ["update", "--priority=1"]):
        one_line(home.try_muster(*command, run, **bob), "ann")
    one_line(home.try_muster("signal", run, "KILL", **bob), "ann")
    one_line(home.try_muster("logs", run, **people.of("vi", "viewer")), "ann")
    assert "hers" not in home.muster("show", run, "--json", **bob)

    def read_on_the_page(options):
        key = home.muster("ui", **options).strip().split("#key=")[1]
        return str(pid) in http_get(f"http://{home.address}/api/output?id={run}", key)[1]

    assert [read_on_the_page(it) for it in (bob, ann, people.of("op", "admin"), {})] == [False, True, True, True]
    assert is_running(pid) and (HOMES / "ann/notes").read_text() == "private\n"
    assert people.shell("ann", f"kill {pid}").returncode == 0


def test_a_shim_and_a_raylet_deal_with_no_other_account(home, people):
    raylet = add_node(home, people)
    run, pid = start(home, "exec sleep 600", **people.of("ann"))
    name = psutil.Process(pid).environ()["MUSTER_SHIM"]
    raylet.kill()
    # As a raylet, she would be sent the command's pipes. As a shim, she would be believed.
    posing = f"""
import os, socket, time
os.setresuid({ANN}, {ANN}, {ANN})
as_raylet, as_shim = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
as_raylet.connect("\\0{name}")
as_shim.bind("\\0{name}0")
as_shim.listen()
print("was sent", as_raylet.recv(99), flush=True)
print("was told", as_shim.accept()[0].recv(99), flush=True)
"""
    impostor = home.spawn(psutil.Process().exe(), "-c", posing).says("was sent b''")
    add_node(home, people)
    impostor.says("was told b''")
    assert not home.node("a")["fault"] and home.run(run)["state"] == "running"
    home.muster("cancel", run)
    assert not is_running(pid)


def test_who_may_run_as_whom(home, people):
    add_node(home, people)

    def account(*flags, **options):
        return home.muster("run", "--clean-env", "--cwd=/", *flags, "--", "id", "-un", **options).strip()

    admin = people.of("bob", "admin")
    assert [account(*flags, **admin) for flags in ([], ["--owner=ann"], ["--owner=service"], ["--owner=root"])] == [
        *("bob", "ann", "service", "root")
    ]
    assert [account(env={"LOGNAME": name}) for name in ("ann", "stranger")] == ["ann", "root"]
    assert account(**{**people.of("bob"), "env": {**people.of("bob")["env"], "LOGNAME": "ann"}}) == "bob"


def test_a_node_without_the_account_is_passed_over_unless_it_shares_one(home, people):
    add_node(home, people)
    stranger = people.of("stranger")
    run = home.muster("run", "-d", "--", "id", "-un", **stranger).strip()
    eventually(lambda: "no account stranger" in home.muster("why", run))
    add_node(home, people, "shared", "--run-as", "service")
    run = home.muster("run", "-d", "--", "id", "-un", **stranger).strip()
    assert home.muster("logs", "--follow", run, **stranger) == "service\n"
    one_line(home.execute("raylet", "--run-as", "stranger"), "--run-as", "no account")


def test_muster_up_can_share_an_account(home, people):
    home.gcs.kill()
    home.spawn("muster", "up", "--listen", home.address, "--run-as", "service").says("is up")
    assert home.muster("run", "--", "id", "-un", **people.of("stranger")) == "service\n"


def test_a_raylet_that_is_not_root_runs_only_its_own_accounts_commands(home, people):
    as_bob = ["setpriv", "--reuid=bob", "--regid=bob", "--clear-groups", "env", "-C", HOMES / "bob"]
    env = {"MUSTER_TOKEN": people.token("a", "node"), "MUSTER_HOME": str(HOMES / "bob/.muster")}
    home.spawn(people.bin / "raylet", "--name", "a", env=env, prefix=as_bob).says("joined the cluster")
    run = ["run", "--clean-env", "--cwd=/", "--", "id", "-un"]
    assert home.muster(*run, **people.of("bob")) == home.muster(*run, env={"LOGNAME": "ann"}) == "bob\n"
    hers = home.muster("run", "-d", *run[1:], **people.of("ann")).strip()
    eventually(lambda: "not root" in home.muster("why", hers))
    one_line(home.execute(people.bin / "raylet", "--run-as", "ann", env=env, prefix=as_bob), "only root")


def test_bad_accounts_start_nothing_and_stall_nobody(home, people):
    add_node(home, people, env={"LD_PRELOAD": str(compile_library(HOMES / "slow.so", SLOW_DIRECTORY))})
    (mark := HOMES / "marks").mkdir()
    os.chmod(mark, 0o777)
    causes = {
        "bob": "no answer came",
        "root": "system account",
        "service": "system account",
        "Ann": "no account",
        str(ANN): "no account",
        "homeless": f"{HOMES}/homeless",
    }
    submit = ["run", "-d", "--cpus=0.1", "--cwd=~", "--", "touch"]
    runs = {name: home.muster(*submit, mark / name, **people.of(name)).strip() for name in causes}
    assert home.muster("run", "--", "id", "-un", **people.of("ann")) == "ann\n"
    assert "no answer came" not in home.muster("why", runs["bob"])
    for name, run in runs.items():
        eventually(lambda name=name, run=run: causes[name] in home.muster("why", run))
    assert list(mark.iterdir()) == [] and not home.node("a")["fault"]


def test_a_command_has_its_callers_tools_and_can_submit_more(home, people):
    add_node(home, people)
    setup = f"""mkdir -p venv/bin .muster; echo {people.token("ann")} > .muster/token
        printf '#!/bin/sh\\necho her python\\n' > venv/bin/python; chmod +x venv/bin/python"""
    assert people.shell("ann", setup).returncode == 0
    tools = (
        f"umask 027; export MUSTER_GCS={home.address} VIRTUAL_ENV=~/venv PATH=~/venv/bin:{people.bin}:$PATH HF_TOKEN=x"
    )

    def run(arguments):
        return people.shell("ann", f"{tools}; muster run {arguments}").stdout

    assert run("-- python") == "her python\n"
    assert run("-- sh -c 'umask; echo $VIRTUAL_ENV ${HF_TOKEN-none}'") == f"0027\n{HOMES}/ann/venv none\n"
    assert run("--env-all -- printenv HF_TOKEN") == "x\n"
    assert run("--clean-env -- printenv VIRTUAL_ENV") == ""
    inner = json.loads(home.muster("show", run("-- muster run -d -- python").strip(), "--json"))
    assert (inner["owner"], home.muster("logs", "--follow", inner["id"])) == ("ann", "her python\n")


def test_a_hundred_owners_each_get_their_own_account(home, people):
    names = [name for name in PEOPLE if name.startswith("u")]
    submit = ["run", "-d", "--clean-env", "--cwd=~", "--array=1-5", "--", "sh", "-c", "id -un >> tasks"]
    runs = [home.muster(*submit, env={"LOGNAME": name}).strip() for name in names]
    add_node(home, people)
    home.muster("wait", *runs)
    assert [name for name in names if (HOMES / name / "tasks").read_text() != f"{name}\n" * 5] == []
