"""Real etcd members and Weir managers, each on a host of its own.

It needs root, and Debian's etcd.
"""

import json
import subprocess
from typing import Any

from harness.hosts import Host, Site, eventually


class Etcd:
    def __init__(
        self, site: Site, members: int = 3, *options: object, scheme: str = "http"
    ) -> None:
        self.hosts = [site.add(f"e{number + 1}") for number in range(members)]
        self.options, self.scheme, self.processes = (
            options,
            scheme,
            dict[Host, subprocess.Popen[bytes]](),
        )
        self.urls = ",".join(f"{scheme}://{host.address}:2379" for host in self.hosts)
        for host in self.hosts:
            self.start(host)

    def start(self, host: Host) -> None:
        peers = {other.name: f"http://{other.address}:2380" for other in self.hosts}
        own = f"{self.scheme}://{host.address}:2379"
        command = host.command(
            *("etcd", "--name", host.name, "--data-dir", host.inner_home / "etcd"),
            *("--listen-client-urls", own, "--advertise-client-urls", own),
            *(
                "--listen-peer-urls",
                peers[host.name],
                "--initial-advertise-peer-urls",
                peers[host.name],
            ),
            *(
                "--initial-cluster",
                ",".join(f"{name}={url}" for name, url in peers.items()),
                *self.options,
            ),
        )
        self.processes[host] = subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def kill(self, host: Host) -> None:
        self.processes[host].kill()
        self.processes[host].wait()

    def control(self, *arguments: object) -> str:
        return self.hosts[0].run("etcdctl", "--endpoints", self.urls, *arguments)

    def await_health(self, *options: object) -> None:
        check = (
            "etcdctl",
            "--endpoints",
            self.urls,
            "--command-timeout=1s",
            *options,
            "endpoint",
            "health",
        )
        eventually(lambda: self.hosts[0].attempt(*check).returncode == 0)

    def statuses(self) -> list[Any]:
        return [
            member["Status"]
            for member in json.loads(self.control("endpoint", "status", "-w", "json"))
        ]


def start_managers(hosts: list[Host], etcd: Etcd, *options: object) -> str:
    """The first leads. Returns a join token."""
    options = ("manager", "--detach", "--etcd", etcd.urls, *options)
    hosts[0].weir(*options, "--listen", hosts[0].address)
    for host in hosts[1:]:
        host.weir(
            *options, "--listen", host.address, "--join", "-", stdin=hosts[0].weir("etcd", "key")
        )
    return hosts[0].weir("token", "join").split()[-1]


def leader_among(hosts: list[Host], asker: Host) -> Host | None:
    def is_ready(host: Host) -> bool:
        ask = (
            "curl",
            "-sf",
            "-m1",
            "--cacert",
            host.inner_home / "weir.crt",
            "--connect-to",
            f"::{host.address}:7477",
        )
        return asker.attempt(*ask, "https://weir-manager.invalid/readyz").returncode == 0

    return next(filter(is_ready, hosts), None)
