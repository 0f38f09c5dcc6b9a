"""A real Kubernetes API server on loopback. It has no nodes and no controllers, so it runs no pods."""

import json
import os
import secrets
import shutil
import ssl
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import trustme

from tests.support.processes import TOOLS, free_port, wait_until


class KubernetesError(Exception):
    pass


class ApiServer:
    """etcd and kube-apiserver, with RBAC and signed ServiceAccount tokens. `kubectl` and `helm` act as its admin."""

    def __init__(self, *options):
        self._folder = Path(tempfile.mkdtemp(prefix="mx-kubernetes-"))
        self._processes = []
        self._admin_token = secrets.token_hex(16)
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.ca_file = str(self._folder / "ca.crt")
        try:
            self._write_credentials()
            self._start_api_server(self._start_etcd(), options)
            wait_until(self._is_ready, timeout=90)
        except BaseException:
            self.kill()
            raise

    def _write_credentials(self):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self._folder / "server.pem")
        trustme.CA().private_key_pem.write_to_path(self._folder / "signing.key")
        (self._folder / "tokens.csv").write_text(f"{self._admin_token},admin,admin,system:masters\n")
        config = {
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority": self.ca_file}}],
            "users": [{"name": "admin", "user": {"token": self._admin_token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (self._folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))

    def _start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        return clients

    def _start_api_server(self, etcd, options):
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # A Service's endpoint may not be on loopback.
            f"--secure-port={self.port}",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=signing.key",
            "--service-account-signing-key-file=signing.key",
            "--service-cluster-ip-range=10.96.0.0/16",
            *options,
        )

    def _start(self, program, *arguments):
        with (self._folder / f"{program}.log").open("w") as log:
            self._processes.append(
                subprocess.Popen([TOOLS / program, *arguments], cwd=self._folder, env={}, stdout=log, stderr=log)
            )

    def _is_ready(self):
        for process in self._processes:
            if process.poll() is not None:
                raise KubernetesError((self._folder / f"{process.args[0].name}.log").read_text()[-2000:])
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.ca_file)),
        )
        opener.addheaders = [("Authorization", f"Bearer {self._admin_token}")]
        try:
            for path in ("readyz", "api/v1/namespaces/default"):
                opener.open(f"{self.url}/{path}", timeout=5).close()
        except OSError:
            return False
        return True

    def _run(self, program, arguments, input=None):
        environment = {
            "HOME": str(self._folder),
            "KUBECONFIG": str(self._folder / "kubeconfig"),
            "PATH": os.environ["PATH"],
        }
        command = [TOOLS / program, *map(str, arguments)]
        done = subprocess.run(command, input=input, env=environment, capture_output=True, text=True, timeout=90)
        if done.returncode:
            raise KubernetesError(done.stderr)
        return done.stdout

    def kubectl(self, *args, input=None):
        """What it prints. A failure raises KubernetesError."""
        return self._run("kubectl", args, input)

    def helm(self, *args, input=None):
        return self._run("helm", args, input)

    def token(self, namespace, account, audience=None):
        """A token of that ServiceAccount, which is made if it is missing, as is its namespace."""
        missing = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account, "namespace": namespace}},
        ]
        items = json.dumps({"apiVersion": "v1", "kind": "List", "items": missing})
        self.kubectl("apply", "--server-side", "--field-manager=token", "--filename=-", input=items)
        audiences = [f"--audience={audience}"] if audience else []
        return self.kubectl("create", "token", account, f"--namespace={namespace}", *audiences).strip()

    def kill(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
