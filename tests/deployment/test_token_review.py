"""Ray's tokens from Kubernetes, against a real API server."""

import subprocess
import sys

import grpc
import pytest
from bare import Client, launch
from harness import eventually
from kubernetes import ApiServer
from testbed import MINOR

VERB = "ray:write" if MINOR >= 54 else "ray-user"
REVIEWS = [
    {"apiGroups": ["authentication.k8s.io"], "resources": ["tokenreviews"], "verbs": ["create"]},
    {"apiGroups": ["authorization.k8s.io"], "resources": ["subjectaccessreviews"], "verbs": ["create"]},
]
WORK = """
import ray
ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
print("answer", ray.get(ray.remote(type("Actor", (), {"ask": lambda self: 42})).remote().ask.remote()))
"""


def may_use(cluster):
    return {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "resourceNames": [cluster], "verbs": [VERB]}


@pytest.fixture
def pod(home):
    """Gives this process what a head's pod has. Returns the API server."""
    server = ApiServer(home)
    token = server.account("head", *REVIEWS, may_use("ours"))
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/var/run"], check=True)
    for owner in ("kubernetes.io", "ray.io"):
        (directory := home.directory / "/var/run/secrets" / owner / "serviceaccount").mkdir(parents=True)
        (directory / "token").write_text(token)
        (directory / "ca.crt").write_text(server.authority.read_text())
    home.env.update(KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT=str(server.port))
    home.env.update(RAY_CLUSTER_NAME="ours", RAY_CLUSTER_NAMESPACE="default", RAY_ENABLE_K8S_TOKEN_AUTH="true")
    home.env["RAY_AUTH_MODE"] = "token" if MINOR >= 54 else "k8s"
    yield server
    subprocess.run(["umount", "--lazy", "/var/run"], check=True)


def test_only_a_token_that_may_use_this_cluster_is_let_in_and_an_outage_is_no_refusal(home, pod):
    tokens = [pod.account(name, may_use(cluster)) for name, cluster in [("a", "ours"), ("b", "ours"), ("c", "theirs")]]
    gcs = launch(home, env={"RAY_AUTH_TOKEN": ""})

    def outcome(token):
        call = Client(gcs, token).start("GetClusterId")
        return call.code() if call.exception() else grpc.StatusCode.OK

    eventually(lambda: outcome(tokens[0]) == grpc.StatusCode.OK)
    assert [outcome(token) for token in (tokens[2], "forged", None)] == [grpc.StatusCode.UNAUTHENTICATED] * 3
    pod.daemon.kill()
    assert [outcome(token) for token in tokens[:2]] == [grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE]


def test_ray_runs_an_actor_with_no_token_but_its_service_accounts(home, pod):
    (home.directory / "ray_bootstrap_config.yaml").write_text("{}")
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    driver = home.spawn(sys.executable, "-c", WORK, env=env)
    assert driver.wait() == 0 and "answer 42" in driver.output
    assert not (home.directory / ".ray" / "auth_token").exists()
