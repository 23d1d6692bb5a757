"""A user directory that fails or hangs changes nobody's identity, and holds up nobody else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.fixtures import skip_without
from harness.hosts import USERS

CONFIG = '[groups.lab]\nmembers = ["@vision"]'
# More requests than a runtime has threads for blocking work. It prints when it has sent them.
FLOOD = r"""
import os, socket, sys

os.setuid(int(sys.argv[1]))
streams = [socket.socket(socket.AF_UNIX) for _ in range(600)]
for stream in streams:
    stream.connect("\0weir/machine")
    stream.sendall(b"GET /v1/nodes HTTP/1.1\r\nhost: weir\r\n\r\n")
print(flush=True)
sys.stdin.read()
"""


class Scene:
    """A cluster in which the daemon on `host` has a directory that can be made to fail."""

    def __init__(self, site, role):
        skip_without("a C compiler", shutil.which("cc"))
        library = site.folder / "directory.so"
        source = Path(__file__).with_name("failing_directory.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
        self.switch = site.folder / "fault"
        preload = ["env", f"LD_PRELOAD={library}", f"DIRECTORY_FAULT={self.switch}", site.program]
        (site.folder / "config.toml").write_text(CONFIG)
        self.manager = self.host = site.add("manager")
        program = preload if role == "manager" else [site.program]
        token = self.manager.run(
            *program, "manager", "--detach", "--config", "config.toml"
        ).split()[-1]
        if role == "agent":
            self.host = site.add("n1")
            self.host.run(*preload, "agent", "--join", token, "--detach")
        self.log = self.host.home / ("agent.log" if role == "agent" else "weir.log")

    def uid(self, user):
        return USERS[user] + self.host.number

    def fail(self, kind, user=None):
        self.switch.write_text(f"{kind} {self.uid(user) if user else 0}")

    def submit(self, user):
        return self.host.weir("submit", "--hold", "--park", "true", user=user).strip()

    def post_job(self, user):
        """One try, where the command would go on trying."""
        job = '{"command": ["true"], "folder": "/", "hold": true, "park": true}'
        socket = ["--abstract-unix-socket", "weir/machine"]
        return self.host.run(
            "curl", "--silent", *socket, "--data", job, "http://weir/v1/jobs", user=user
        )

    def owners(self):
        rows = [row.split() for row in self.manager.weir("jobs").splitlines()[1:]]
        return {(row[2], row[3]) for row in rows}


@pytest.fixture(params=["manager", "agent"])
def scene(site, request):
    return Scene(site, request.param)


def test_a_failed_look_up_is_never_taken_for_an_answer(scene):
    for fault in (("error", "ana"), ("groups",)):
        scene.fail(*fault)
        assert "cannot look up" in scene.post_job("ana")
    assert scene.owners() == set() and "the user directory has failed" in scene.log.read_text()

    scene.switch.unlink()
    scene.submit("ana")
    for fault in (("error", "ana"), ("missing", "ana"), ("hang", "ana"), ("groups",)):
        scene.fail(*fault)
        scene.host.weir("cancel", scene.submit("ana"), user="ana")
    assert scene.owners() == {("ana", "lab")}


def test_a_hung_look_up_holds_up_nobody_else(scene):
    scene.fail("hang", "ana")
    command = scene.host.command(sys.executable, "-c", FLOOD, scene.uid("ana"))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as flood:
        flood.stdout.readline()
        program = ["timeout", 20, scene.host.site.program]
        job = scene.host.run(*program, "submit", "--hold", "--park", "true", user="ben").strip()
        scene.host.run(*program, "cancel", job)
        assert scene.owners() == {("ben", "ben")}
