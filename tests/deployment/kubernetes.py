"""A real Kubernetes API server, with RBAC and no nodes. `tests/deployment/run` puts its programs on PATH."""

import json
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request

from harness import eventually, free_port, make_certificates

ADMIN = "the-admins-token"


class ApiServer:
    def __init__(self, home):
        self.home, self.port, etcd = home, free_port(), f"http://127.0.0.1:{free_port()}"
        files = make_certificates(home.directory / "kubernetes")
        self.authority = files / "ca.crt"
        (files / "tokens").write_text(f"{ADMIN},admin,1,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", files / "signing.key", "2048"], check=True, capture_output=True)
        peers = f"--listen-peer-urls=http://127.0.0.1:{free_port()}"
        home.spawn(shutil.which("etcd"), f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", peers)
        self.daemon = home.spawn(
            shutil.which("kube-apiserver"),
            *(f"--etcd-servers={etcd}", f"--secure-port={self.port}", "--bind-address=127.0.0.1"),
            *("--advertise-address=10.0.0.1", "--service-cluster-ip-range=10.1.0.0/16", "--authorization-mode=RBAC"),
            "--allow-privileged",
            *(f"--tls-cert-file={files}/node.crt", f"--tls-private-key-file={files}/node.key"),
            *(f"--token-auth-file={files}/tokens", "--service-account-issuer=https://kubernetes.default.svc"),
            *(f"--service-account-{kind}-file={files}/signing.key" for kind in ("key", "signing-key")),
        )
        eventually(lambda: self.ask("/api/v1/namespaces/default")[0] == 200, 120)

    def ask(self, path, body=None):
        """Returns the status and the reply."""
        headers = {"Authorization": f"Bearer {ADMIN}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            f"https://127.0.0.1:{self.port}{path}", body and json.dumps(body).encode(), headers
        )
        try:
            with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=self.authority)) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError as error:
            return None, str(error)

    def create(self, path, name=None, **fields):
        status, reply = self.ask(path, {"metadata": {"name": name}, **fields})
        assert status == 201, reply
        return reply

    def account(self, name, *rules):
        """Makes a service account that may do what the rules say, and returns a token of its."""
        rbac, accounts = "/apis/rbac.authorization.k8s.io/v1", "/api/v1/namespaces/default/serviceaccounts"
        self.create(accounts, name)
        self.create(f"{rbac}/clusterroles", name, rules=rules)
        subject = {"kind": "ServiceAccount", "name": name, "namespace": "default"}
        self.create(
            f"{rbac}/clusterrolebindings", name, subjects=[subject], roleRef={"kind": "ClusterRole", "name": name}
        )
        return self.create(f"{accounts}/{name}/token", name, spec={})["status"]["token"]
