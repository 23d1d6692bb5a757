"""Where the cluster's state is. The `weir` program starts a cluster, or says why none answers."""

import contextlib
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

from .errors import WeirError


def _default_home() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local/state") / "weir"


def _machine_folder_name() -> str:
    """The same as the `weir` program makes."""
    machine_id = b""
    with contextlib.suppress(OSError):
        machine_id = Path("/etc/machine-id").read_bytes()
    return f"{socket.gethostname().replace('/', '_')}-{hashlib.sha256(machine_id).hexdigest()[:8]}"


class Home:
    def __init__(self, given: str | os.PathLike[str] | None) -> None:
        chosen = given or os.environ.get("WEIR_HOME")
        self.is_chosen = bool(chosen)
        self._path = Path(chosen or _default_home()).absolute()
        self.login = self._path / "login.json"

    def folder(self) -> Path:
        """Where machines share the usual home, each but the first has a folder of its own in it."""
        if self.is_chosen:
            return self._path
        own = self._path / "machines" / _machine_folder_name()
        return own if os.path.isdir(own) else self._path

    def absence(self) -> WeirError:
        message = f"no cluster is running in {self.folder()}"
        return WeirError("no_cluster", message, "start it, or a new one with `weir up --detach`")

    def explain_absence(self) -> WeirError:
        """What a command would say. It starts a process, so it is not for every try."""
        done = self._run_up("--explain-absence")
        return (
            WeirError(**json.loads(done.stdout))
            if done and done.returncode == 0
            else self.absence()
        )

    def start_cluster(self) -> None:
        if not (done := self._run_up("--if-private")):
            raise WeirError(
                "no_cluster", "no cluster is running, and `weir` is not in PATH", "start one"
            )
        if done.returncode == 0:
            print(
                "weir: started a private cluster on this machine; `weir down` stops it",
                file=sys.stderr,
            )
        # Another program may be starting the same cluster.
        elif "already" not in done.stderr:
            raise WeirError("no_cluster", f"cannot start a cluster: {done.stderr.strip()}")

    def _run_up(self, option: str) -> subprocess.CompletedProcess[str] | None:
        beside = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        if not (program := shutil.which("weir", path=beside)):
            return None
        environment = {**os.environ, "WEIR_HOME": str(self._path)} if self.is_chosen else None
        return subprocess.run(
            [program, "up", option],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
