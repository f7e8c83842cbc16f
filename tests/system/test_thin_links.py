"""Python's client on a link that is too thin for its first deadline. The command's has a test with a fake clock."""

import pytest
from machines import shell


@pytest.mark.usefixtures("api")
def test_python_writes_and_reads_a_value_that_takes_longer_than_its_deadline(home, switch, monkeypatch):
    import muster

    machine = switch.add()
    address, value = f"{machine.ip}:7379", bytes(2 << 20)
    home.start_gcs("--listen", address, "--plaintext", prefix=machine.prefix)
    machine.throttle(mbit=8)
    shell("tc qdisc add dev eth0 root tbf rate 8mbit burst 16kb latency 50ms", machine.prefix)
    with muster.connect(address, token=home.token, plaintext=True, patience=30) as cluster:
        monkeypatch.setattr("muster._connection._DEADLINE", 1)
        cluster.kv["large"] = value
        assert cluster.kv["large"] == value
