"""Several machines on one switch, each a network namespace. The test itself is one more."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

SUBNET = "198.18.1"


def shell(command, prefix=()):
    subprocess.run([*prefix, "sh", "-ec", command], check=True)


class Switch:
    def __init__(self, cluster):
        self._cluster, self._machines = cluster, []
        self.ip = f"{SUBNET}.254"
        shell(f"ip link add switch type bridge; ip addr add {self.ip}/24 dev switch; ip link set switch up")

    def add(self):
        self._machines.append(Machine(self._cluster, len(self._machines) + 1))
        return self._machines[-1]

    def close(self):
        shell("; ".join(f"ip link del {link}" for link in ["switch", *(it.cable for it in self._machines)]))


class Machine:
    """`prefix` runs a program on it."""

    def __init__(self, cluster, number):
        self._cluster = cluster
        self.ip, self.cable = f"{SUBNET}.{number}", f"cable{number}"
        holder = cluster.spawn(shutil.which("unshare"), "--net", "sh", "-c", "echo ready; exec sleep 86400")
        self.pid = pid = holder.says("ready").process.pid
        self.prefix = ["nsenter", f"--target={pid}", "--net"]
        shell(
            f"ip link add {self.cable} type veth peer name eth0 netns {pid}; ip link set {self.cable} master switch up"
        )
        shell(f"ip link set lo up; ip addr add {self.ip}/24 dev eth0; ip link set eth0 up", self.prefix)

    def unplug(self):
        """Nothing leaves it any more, not even a reset."""
        shell(f"ip link set {self.cable} nomaster")

    def plug_in(self):
        shell(f"ip link set {self.cable} master switch")

    def throttle(self, mbit):
        """Of what it is sent."""
        shell(f"tc qdisc add dev {self.cable} root tbf rate {mbit}mbit burst 16kb latency 50ms")

    def unthrottle(self):
        shell(f"tc qdisc del dev {self.cable} root")

    @contextlib.contextmanager
    def far_away(self, ms, loss=0):
        """Each way between it and the switch takes `ms`, and loses that share of the packets."""
        near, far = f"{self.cable}-near", f"{self.cable}-far"
        shell(f"ip link add {near} type veth peer name {far}; ip link set {near} master switch up")
        shell(f"ip link set {far} arp off up; ip link set {self.cable} arp off")
        program = Path(__file__).with_name("long_cable.py")
        cable = self._cluster.spawn(sys.executable, program, self.cable, far, ms, loss).says("ready")
        self.unplug()
        try:
            yield
        finally:
            cable.kill()
            shell(f"ip link del {near}")
            self.plug_in()

    def cut_off_from(self, others):
        """It sends them nothing. Others still reach it."""
        shell("; ".join(f"ip route add blackhole {other.ip}" for other in others), self.prefix)

    def mend(self):
        shell("ip route flush type blackhole", self.prefix)
