"""A group of GCSs, on loopback or on machines of their own."""

from itertools import zip_longest

from harness import eventually, free_port


class Member:
    def __init__(self, home, machine=None, port=None):
        self.home, self.machine = home, machine
        self.address = f"{machine.ip if machine else '127.0.0.1'}:{port or free_port()}"
        self.directory = home.directory / f"member-{self.address}"

    def start(self, members, *flags, program="gcs", **options):
        self._launch = members, flags, {"program": program, **options}
        listed = ",".join(member.address for member in members)
        self.daemon = self.home.spawn(
            *(program, "--listen", self.address, "--members", listed, "--data-dir", self.directory, *flags),
            prefix=self.machine.prefix if self.machine else (),
            **options,
        )
        return self.daemon

    def restart(self):
        self.daemon.kill()
        members, flags, options = self._launch
        return self.start(members, *flags, **options)


class Group:
    """From now on, the cluster's commands and raylets are given all of its addresses."""

    def __init__(self, home, machines=(None, None, None), ports=(), kind=Member):
        self.home = home
        self.members = [kind(home, machine, port) for machine, port in zip_longest(machines, ports)]
        home.env["MUSTER_GCS"] = ",".join(member.address for member in self.members)

    def start(self, *flags):
        for member in self.members:
            member.start(self.members, *flags)
        return self.settled()

    def roles(self):
        return {member["address"]: member["role"] for member in self.home.json("members")}

    def settled(self):
        expected = ["follower"] * (len(self.members) - 1) + ["leader"]
        eventually(lambda: sorted(self.roles().values()) == expected)
        return self

    @property
    def leader(self):
        address = eventually(lambda: self.home.json("status")["leader"])
        return next(member for member in self.members if member.address == address)

    @property
    def followers(self):
        leader = self.leader
        return [member for member in self.members if member is not leader]
