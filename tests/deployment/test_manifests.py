"""The manifests of deploy/, before a real API server. It has no nodes, so no pod starts."""

import json
import shutil

import yaml
from kubernetes import ADMIN, ApiServer
from test_deploy import DEPLOY, kuberay_manifests


def test_the_api_server_takes_every_manifest_and_the_patch(home):
    server = ApiServer(home)
    access = (
        f"--server=https://127.0.0.1:{server.port}",
        f"--certificate-authority={server.authority}",
        f"--token={ADMIN}",
    )

    def kubectl(*arguments, **options):
        result = home.execute(shutil.which("kubectl"), *access, *arguments, **options)
        assert (result.returncode, result.stderr) == (0, b"")
        return result.stdout

    kubectl("create", "serviceaccount", "default")
    kubectl("apply", "--validate=strict", "-f", DEPLOY / "kubernetes")
    kubectl("apply", "--validate=strict", "-f", "-", stdin=yaml.safe_dump_all(kuberay_manifests()).encode())
    kubectl("patch", "daemonset", "muster-raylet", "--patch-file", DEPLOY / "kubernetes/cgroups.patch")

    gcs, raylets, budget = (
        json.loads(kubectl("get", "-ojson", name))["spec"]
        for name in ("sts/muster-gcs", "ds/muster-raylet", "pdb/muster-gcs")
    )
    names = ",".join(f"muster-gcs-{number}.{gcs['serviceName']}" for number in range(gcs["replicas"]))
    (member,), (raylet,) = (it["template"]["spec"]["containers"] for it in (gcs, raylets))
    assert member["env"][0]["value"] == raylet["env"][0]["value"] == names
    assert (budget["selector"], budget["maxUnavailable"]) == (gcs["selector"], 1)
    assert raylet["securityContext"]["privileged"] and raylet["volumeMounts"][1]["mountPath"] == "/dev/shm"
