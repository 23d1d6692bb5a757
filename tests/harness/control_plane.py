"""A real Kubernetes control plane on 127.0.0.1, with Weir's manifests and stand-in kubelets.

etcd is Debian's, and the rest comes from conda-forge by `bench/kube-install`. etcd asks for no
password, so on a machine that others use, run this in a network namespace.
"""

import contextlib
import http.client
import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness.clusters import TARGET
from harness.hosts import eventually

REPOSITORY = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("WEIR_KUBE", REPOSITORY / "target/kube")) / "bin"
MERGE = "application/merge-patch+json"
# Not the one for nodes, which would taint those that have no kubelet.
CONTROLLERS = "serviceaccount,namespace,garbagecollector,job,disruption,daemonset,resourcequota"
CONTROLLERS += ",resource-claim-controller"
# As on GKE, a critical pod is admitted only where a ResourceQuota allows it.
CRITICAL = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-cluster-critical"]}
QUOTA_CONFIGURATION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "ResourceQuotaConfiguration",
    "limitedResources": [{"resource": "pods", "matchScopes": [CRITICAL]}],
}
ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [{"name": "ResourceQuota", "configuration": QUOTA_CONFIGURATION}],
}


class Refused(Exception):
    pass


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def pod(
    name: str, cpu: str = "1", labels: dict[str, str] | None = None, **spec: Any
) -> dict[str, Any]:
    container = {"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu}}}
    spec = {
        "containers": [container],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        **spec,
    }
    return {"metadata": {"name": name, "labels": labels or {}}, "spec": spec}


class ControlPlane:
    def __init__(self, folder: Path) -> None:
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex()
        self.processes = dict[str, subprocess.Popen[bytes]]()
        self.local, self.etcd = threading.local(), f"http://127.0.0.1:{free_port()}"

    def start(self) -> None:
        make = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 "
            "-nodes -subj /CN=kube"
        )
        make += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        make += " -keyout tls.key -out tls.crt"
        subprocess.run(make.split(), cwd=self.folder, check=True, capture_output=True)
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        (self.folder / "admission.json").write_text(json.dumps(ADMISSION))
        peer, admin = f"http://127.0.0.1:{free_port()}", self.kubeconfig("admin", self.token)
        urls = [f"--{name}-client-urls={self.etcd}" for name in ("listen", "advertise")]
        self.spawn("etcd", str(shutil.which("etcd")), *urls, f"--listen-peer-urls={peer}")
        self.start_api_server()
        client = [f"--kubeconfig={admin}", "--leader-elect=false", "--secure-port=0"]
        client += ["--kube-api-qps=5000", "--kube-api-burst=5000"]
        self.spawn("scheduler", PROGRAMS / "kube-scheduler", *client)
        self.spawn(
            "controllers",
            PROGRAMS / "kube-controller-manager",
            *client,
            f"--controllers={CONTROLLERS}",
        )

    def start_api_server(self) -> None:
        self.spawn(
            *(
                "api",
                PROGRAMS / "kube-apiserver",
                "--bind-address=127.0.0.1",
                f"--secure-port={self.port}",
            ),
            *(
                "--tls-cert-file=tls.crt",
                "--tls-private-key-file=tls.key",
                f"--etcd-servers={self.etcd}",
            ),
            *(
                "--token-auth-file=tokens.csv",
                "--anonymous-auth=false",
                "--authorization-mode=RBAC",
            ),
            *("--service-account-key-file=tls.crt", "--service-account-signing-key-file=tls.key"),
            *(
                "--service-account-issuer=https://kube.invalid",
                "--service-cluster-ip-range=10.96.0.0/24",
            ),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            "--disable-admission-plugins=TaintNodesByCondition",
            "--admission-control-config-file=admission.json",
        )
        eventually(lambda: self.works(lambda: self.call("GET", "/readyz")), 120)

    def spawn(self, name: str, *command: str | Path, **environment: str) -> None:
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, env={**os.environ, **environment}
            )

    def kill(self, *names: str) -> None:
        for process in [self.processes.pop(name) for name in names]:
            process.kill()
            process.wait()

    def kubeconfig(self, name: str, token: str) -> Path:
        cluster = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority": str(self.folder / "tls.crt"),
        }
        parts = {
            "cluster": cluster,
            "user": {"token": token},
            "context": {"cluster": "it", "user": "it"},
        }
        config = {f"{kind}s": [{"name": "it", kind: part}] for kind, part in parts.items()}
        (path := self.folder / f"{name}.json").write_text(
            json.dumps({**config, "current-context": "it"})
        )
        return path

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        command = [
            str(PROGRAMS / "kubectl"),
            "--kubeconfig=admin.json",
            "--cache-dir=cache",
            *arguments,
        ]
        done = subprocess.run(command, cwd=self.folder, input=stdin, capture_output=True, text=True)
        if done.returncode != 0:
            raise Refused(done.stderr)
        return done.stdout

    def connect(self) -> http.client.HTTPSConnection:
        context = ssl.create_default_context(cafile=self.folder / "tls.crt")
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=context)

    def call(self, method: str, path: str, body: object = None) -> Any:
        """A path that does not begin with `/` is below /api/v1."""
        connection = vars(self.local).pop("connection", None) or self.connect()
        headers = {
            "authorization": f"Bearer {self.token}",
            "content-type": MERGE if method == "PATCH" else "application/json",
        }
        connection.request(
            method,
            path if path[0] == "/" else f"/api/v1/{path}",
            None if body is None else json.dumps(body),
            headers,
        )
        response = connection.getresponse()
        answer, self.local.connection = response.read(), connection
        if response.status >= 400:
            raise Refused(answer.decode())
        return json.loads(answer) if answer.startswith(b"{") else answer

    def works(self, call: Callable[[], object]) -> bool:
        with contextlib.suppress(OSError, http.client.HTTPException, Refused):
            return call() is not None
        return False

    def watch(self, kind: str) -> Iterator[Any]:
        connection = self.connect()
        connection.request(
            "GET", f"/api/v1/{kind}?watch=true", headers={"authorization": f"Bearer {self.token}"}
        )
        with contextlib.suppress(OSError, http.client.HTTPException, ValueError):
            yield from map(json.loads, connection.getresponse())

    def add_node(
        self, name: str, cpus: int, labels: dict[str, str] | None = None, **spec: Any
    ) -> None:
        offers = {"cpu": str(cpus), "memory": "64Gi", "pods": "110"}
        status = {
            "capacity": offers,
            "allocatable": offers,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        self.call(
            "POST",
            "nodes",
            {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status},
        )

    def add_namespace(self, name: str, is_enabled: bool) -> None:
        """Returns once it takes pods, and if it is enabled gates them."""
        self.call(
            "POST",
            "namespaces",
            {"metadata": {"name": name, "labels": {"weir/enabled": "true"} if is_enabled else {}}},
        )

        def try_one() -> object:
            spec = self.call("POST", f"namespaces/{name}/pods?dryRun=All", pod("trial"))["spec"]
            return spec.get("schedulingGates") if is_enabled else spec

        eventually(lambda: self.works(try_one), 60)

    def remove_pod(self, namespace: str, name: str) -> None:
        self.call("DELETE", f"namespaces/{namespace}/pods/{name}?gracePeriodSeconds=0")

    def install_weir(self) -> None:
        """As shipped, but for the webhook's address: no pod really runs here."""
        self.webhook_port = free_port()
        manifests = (REPOSITORY / "deploy/kubernetes.yaml").read_text()
        service = "service: {name: weir, namespace: weir-system, path: /gate}"
        self.kubectl(
            "apply",
            "-f-",
            stdin=manifests.replace(service, f"url: 'https://127.0.0.1:{self.webhook_port}/gate'"),
        )
        self.kubeconfig(
            "weir", self.kubectl("create", "token", "weir", "--namespace=weir-system").strip()
        )

    def start_weir(self, program: Path, name: str = "weir", *options: str) -> Path:
        """Under its service account.

        The webhook points to the one named `weir`. Returns its home.
        """
        port = self.webhook_port if name == "weir" else free_port()
        places = {
            "WEIR_HOME": str(self.folder / name),
            "KUBECONFIG": str(self.folder / "weir.json"),
        }
        self.spawn(name, program, "kube", f"--webhook=127.0.0.1:{port}", *options, **places)
        return self.folder / name


@contextlib.contextmanager
def control_plane() -> Iterator[ControlPlane]:
    # Not in /tmp, which may be memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix="kube-", dir=TARGET) as folder:
        plane = ControlPlane(Path(folder))
        try:
            plane.start()
            yield plane
        finally:
            plane.kill(*plane.processes)
