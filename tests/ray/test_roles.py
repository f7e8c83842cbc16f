"""Named tokens, on a GCS that Ray started."""

import grpc
from bare import TOKEN
from clients import connect, refusal
from harness import eventually, make_certificates, one_line
from mocks import Head
from test_deploy import start_prometheus


def muster(home, *arguments, token=TOKEN):
    return home.try_muster(*arguments, env={"MUSTER_TOKEN": token})


def make(home, role):
    return muster(home, "token", "create", "--user", role, "--role", role).stdout.decode().strip()


def test_only_the_clusters_token_reaches_rays_services_and_only_admins_its_keys(home):
    address = Head(home).call.address
    for role in ("admin", "user", "viewer", "node"):
        channel = connect(address, token := make(home, role))
        for path in ("rpc.InternalKVGcsService/InternalKVGet", "rpc.syncer.RaySyncer/StartSync", "rpc.New/Method"):
            error = refusal(channel.unary_unary(f"/ray.{path}"), b"")
            assert (error.code(), "cluster's own token" in error.details()) == (grpc.StatusCode.PERMISSION_DENIED, True)
        assert (muster(home, "status", token=token).returncode == 0) == (role != "node")
        if role in ("user", "viewer"):
            one_line(muster(home, "kv", "ls", token=token), "only admins")


def test_prometheus_scrapes_it_with_a_viewers_token(home):
    address = Head(home).call.address
    make_certificates(home.directory / "prometheus")
    ask = start_prometheus(home, {"ray-head": address}, make(home, "viewer"))
    eventually(lambda: "muster-gcs-under-ray" in ask("muster_ray_actors"))
