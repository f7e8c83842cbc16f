"""Starts, breaks and stops Muster's own programs. It only ever signals processes that it started."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("MUSTER_TEST_BIN", ROOT / "target" / "debug"))
TIMEOUT = 40  # seconds; only a failing test waits this long

# A program whose other ranks each send their number to rank 0.
GANG = """
import os, socket
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
leader = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0:
    server = socket.create_server(leader)
    print("sum", sum(int(server.accept()[0].recv(8)) for _ in range(size - 1)), end="")
else:
    while (link := socket.socket()).connect_ex(leader):
        pass
    link.send(b"%d" % rank)
    print("sent")
"""

# Below the kernel's ephemeral range, so that nothing takes a port while its server is down.
_ports = itertools.count(11000)


def free_port():
    return next(port for port in _ports if not listening(port))


def listening(port, host="127.0.0.1"):
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def eventually(check, timeout=TIMEOUT):
    """Calls `check` until it returns something true without failing an assertion, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            value = check()
            assert value, f"the last result was {value!r}"
            return value
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def freezer_of(pid):
    """The file that freezes the cgroup that a raylet has given to this process, if it has one."""
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        places = {"freezer": ["freezer{}/freezer.state"], "": ["unified{}/cgroup.freeze", ".{}/cgroup.freeze"]}
        for file in (Path("/sys/fs/cgroup", place.format(path)) for place in places.get(controllers, [])):
            if file.parent.name.startswith("muster-") and file.exists():
                return file
    return None


def is_paused(pid):
    # A shell that is caught in vfork cannot stop before its child, which has stopped, goes on.
    process = psutil.Process(pid)
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children()] if process.status() == psutil.STATUS_DISK_SLEEP else [process]
        if any(it.status() == psutil.STATUS_STOPPED for it in family):
            return True
    freezer = freezer_of(pid)
    if freezer and freezer.name == "cgroup.freeze":
        return "frozen 1" in freezer.with_name("cgroup.events").read_text()
    return bool(freezer) and freezer.read_text() == "FROZEN\n"


def http_get(url, token=None, headers=None):
    """Returns the status and the text."""
    headers = {**({"authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=TIMEOUT) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def one_line(result, *words):
    """Asserts that the command failed with one line that has all of the words."""
    text = result.stderr.decode()
    assert result.returncode != 0 and text.count("\n") == 1 and all(word in text for word in words), text


class Daemon:
    """A process whose output can be read while it runs."""

    def __init__(self, argv, env, log):
        self.log = log
        with open(log, "ab") as file:
            self.process = subprocess.Popen(
                list(map(str, argv)), env=env, cwd=log.parent, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def says(self, text):
        def check():
            assert text in self.output, self.output
            return self

        return eventually(check)

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(TIMEOUT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        self.signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal(signal.SIGCONT)


class Cluster:
    """A scratch home, and whatever is started in it. `prefix` arguments run a program in another namespace."""

    def __init__(self, directory):
        self.directory = directory
        self.bin = BIN
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MUSTER_", "RAY_"))}
        self.env = {**inherited, "HOME": str(directory), "MUSTER_GCS": self.address}
        self._daemons = []

    def close(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
            print(f"--- {daemon.log.name}\n{daemon.output[-3000:]}")
        eventually(self._end_commands)
        assert [daemon.log.name for daemon in self._daemons if "panicked at" in daemon.output] == []

    def shims_and_commands(self):
        """What this cluster's raylets have started, which outlives them."""
        environments = ((process, process.info["environ"] or {}) for process in psutil.process_iter(["environ"]))
        return [it for it, env in environments if "MUSTER_SHIM" in env and env.get("HOME") == str(self.directory)]

    def _end_commands(self):
        left = self.shims_and_commands()
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                # A shim that is asked removes its cgroup.
                process.send_signal(signal.SIGTERM if process.cmdline()[:1] == ["muster-shim"] else signal.SIGKILL)
        return not left

    @property
    def token(self):
        return (self.directory / ".muster" / "token").read_text().strip()

    def spawn(self, program, *arguments, env=None, prefix=()):
        """`program` is one of Muster's, or a whole path."""
        log = self.directory / f"{Path(program).name}-{len(self._daemons)}.log"
        self._daemons.append(Daemon([*prefix, self.bin / program, *arguments], {**self.env, **(env or {})}, log))
        return self._daemons[-1]

    def execute(self, program, *arguments, env=None, stdin=b"", prefix=()):
        argv, env = [*prefix, self.bin / program, *arguments], {**self.env, **(env or {})}
        return subprocess.run(
            list(map(str, argv)), env=env, cwd=self.directory, input=stdin, capture_output=True, timeout=TIMEOUT
        )

    def start_gcs(self, *flags, **options):
        listen = [] if "--listen" in flags else ["--listen", self.address]
        self._gcs_launch = flags, options
        self.gcs = self.spawn("gcs", *listen, *flags, **options).says("is serving")
        return self.gcs

    def unpack_store(self, name, form):
        """Makes the data directory `gcs` from a `directory` or a `backup` in tests/stores. Returns its folder."""
        fixture = ROOT / "tests" / "stores" / name
        if form == "backup":
            self.muster("store", "import", fixture / "cluster.backup", "--data-dir", "gcs")
        else:
            shutil.unpack_archive(fixture / "gcs.tar.xz", self.directory, filter="data")
        return fixture

    def restart_gcs(self):
        self.gcs.kill()
        flags, options = self._gcs_launch
        return self.start_gcs(*flags, **options)

    def add_node(self, name, *flags, cpus=1, **options):
        return self.spawn("raylet", "--name", name, "--cpus", cpus, *flags, **options).says("joined the cluster")

    def try_muster(self, *arguments, **options):
        return self.execute("muster", *arguments, **options)

    def muster(self, *arguments, **options):
        result = self.try_muster(*arguments, **options)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    def json(self, *arguments):
        return json.loads(self.muster(*arguments, "--json"))

    def node(self, name):
        """The latest node of this name."""
        return max((node for node in self.json("nodes") if node["name"] == name), key=lambda node: node["joined_at_ms"])

    def run(self, run_id):
        (run,) = [run for run in self.json("ps", "--all") if run["id"] == run_id]
        return run

    def detach(self, script, *flags):
        return self.muster("run", "--detach", *flags, "--", "sh", "-c", script).strip()

    def reaches(self, run_id, state):
        eventually(lambda: self.run(run_id)["state"] == state)
        return self.run(run_id)

    def start_sleeper(self, *flags):
        """Starts a run that goes on until it is ended, and returns its id and its pid."""
        run_id = self.detach("echo $$; exec sleep 600", *flags)
        return run_id, int(eventually(lambda: self.muster("logs", run_id)))

    def metric(self, name, address=None):
        status, text = http_get(f"http://{address or self.address}/metrics", self.token)
        assert status == 200
        (line,) = [line for line in text.splitlines() if line.startswith(name + " ")]
        return float(line.split()[1])


class Redis:
    """A real redis-server, which syncs every write unless told to keep nothing."""

    def __init__(self, cluster, *flags, persistent=True):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        persistence = ["--appendonly", "yes", "--appendfsync", "always"] if persistent else []
        self._cluster, self._flags = (
            cluster,
            ["--bind", "127.0.0.1", "--port", self.port, "--save", "", *persistence, *flags],
        )
        self.start()

    def start(self):
        self.daemon = self._cluster.spawn(shutil.which("redis-server"), *self._flags).says("Ready to accept")


def make_certificates(directory, names="IP:127.0.0.1"):
    """A new authority, and a certificate signed by it: ca.crt, node.crt and node.key."""
    directory.mkdir()
    (directory / "extensions").write_text(f"subjectAltName={names}\n")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"req -x509 {key} -days 2 -subj /CN={directory.name} -keyout ca.key -out ca.crt",
        f"req {key} -subj /CN=node -keyout node.key -out node.csr",
        "x509 -req -in node.csr -CA ca.crt -CAkey ca.key -set_serial 1 -days 2 -extfile extensions -out node.crt",
    ):
        subprocess.run(["openssl", *command.split()], cwd=directory, check=True, capture_output=True)
    return directory


def compile_library(path, source):
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"], input=source.encode(), check=True)
    return path
