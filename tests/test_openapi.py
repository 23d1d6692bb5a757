"""Schemathesis makes up requests from the OpenAPI document, and checks each answer against it."""

import contextlib
import os
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

from harness.fixtures import REPOSITORY


class Relay(socketserver.BaseRequestHandler):
    """Schemathesis speaks only TCP."""

    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with socket.socket(socket.AF_UNIX) as cluster:
            cluster.connect("home/weir.sock")
            back = threading.Thread(target=copy, args=(cluster, self.request))
            back.start()
            copy(self.request, cluster)
            back.join()


def copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def test_schemathesis_finds_nothing(lab):
    cluster = lab.up(64)
    # Jobs and grants with low ids, so that some made-up requests get past the lookup.
    with cluster.open_job(lease=3600) as job:
        job.request(8).next_grant()
        job.detach()
    cluster.wait(cluster.submit(["echo", "hello"]))
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        folder = REPOSITORY / "tests/schemathesis"
        done = subprocess.run(
            [
                Path(sys.executable).parent / "schemathesis",
                *("--config-file", folder / "config.toml", "run", "--no-color"),
                *("--max-examples", os.environ.get("WEIR_TEST_SEEDS", "30")),
                f"http://127.0.0.1:{relay.server_address[1]}/v1/openapi.json",
            ],
            env={**os.environ, "SCHEMATHESIS_HOOKS": str(folder / "hooks.py")},
            capture_output=True,
            text=True,
        )
        relay.shutdown()
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(cluster.jobs()) > 10
