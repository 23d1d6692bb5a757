"""Several hosts on one machine, each with its own network, mounts, name and users.

It needs root.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

T = TypeVar("T")
# Ids differ from host to host, as they may on real machines.
USERS = {"ana": 61_000, "ben": 62_000}
UNIX_GROUP = "vision"


def eventually(holds: Callable[[], T], seconds: float = 30) -> T:
    deadline = time.monotonic() + seconds
    while not (result := holds()):
        if time.monotonic() > deadline:
            raise TimeoutError("gave up waiting")
        time.sleep(0.02)
    return result


def is_alive(pid: int) -> bool:
    """A killed process shows as a zombie while its other threads still have its sockets open."""
    with contextlib.suppress(OSError):
        has_other_threads = len(os.listdir(f"/proc/{pid}/task")) > 1
        return has_other_threads or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


class Host:
    def __init__(self, site: "Site", name: str, number: int) -> None:
        self.site, self.name, self.number, self.address = site, name, number, f"10.77.0.{number}"
        self.inner_home = site.folder / name
        self.inner_home.mkdir(mode=0o711)
        self.environment = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
        # It holds the namespaces until its input closes.
        holder = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec cat"]
        self.holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout and self.holder.stdout.readline()
        #: The same folder as seen from outside, with whatever the host has mounted there.
        self.home = Path(f"/proc/{self.holder.pid}/root{self.inner_home}")
        self.namespace = os.readlink(f"/proc/{self.holder.pid}/ns/net")

    def set_users(self, *users: str) -> None:
        """Ana is in the Unix group `vision`."""
        added = {
            "passwd": [
                f"{user}:x:{USERS[user] + self.number}:{USERS[user]}::/:/bin/sh" for user in users
            ],
            "group": [f"{UNIX_GROUP}:x:63000:ana", *(f"{user}:x:{USERS[user]}:" for user in users)],
        }
        for name, lines in added.items():
            own = self.site.folder / f"{self.name}.{name}"
            own.write_text(Path("/etc", name).read_text() + "".join(f"{line}\n" for line in lines))
            self.run("mount", "--bind", own, f"/etc/{name}")

    def command(self, *command: object, user: str | None = None) -> list[str]:
        """Root has the host's home. A user has an empty one, and finds the cluster as users do."""
        home = (
            {"HOME": self.site.folder / f"{user}@{self.name}"}
            if user
            else {"WEIR_HOME": self.inner_home}
        )
        variables = [f"{name}={value}" for name, value in {**self.environment, **home}.items()]
        as_user = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"] if user else []
        enter = [
            "nsenter",
            "--target",
            self.holder.pid,
            "--net",
            "--mount",
            "--uts",
            f"--wdns={self.site.folder}",
        ]
        return [str(word) for word in (*enter, *as_user, "env", "-i", *variables, *command)]

    def attempt(
        self, *command: object, user: str | None = None, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self.command(*command, user=user),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def run(self, *command: object, user: str | None = None, stdin: str = "") -> str:
        done = self.attempt(*command, user=user, stdin=stdin)
        if done.returncode:
            raise RuntimeError(f"{command} on {self.name} gave {done.returncode}: {done.stderr}")
        return done.stdout

    def weir(self, *arguments: object, user: str | None = None, stdin: str = "") -> str:
        return self.run(self.site.program, *arguments, user=user, stdin=stdin)

    def pid(self, role: str) -> int:
        return int((self.home / ("agent.pid" if role == "agent" else "weir.pid")).read_text())

    def kill(self, role: str) -> None:
        os.kill(pid := self.pid(role), signal.SIGKILL)
        eventually(lambda: not is_alive(pid))

    def processes(self) -> dict[int, str]:
        """All that were started on it, by their names."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (
                    os.readlink(folder / "ns/net") == self.namespace
                    and int(folder.name) != self.holder.pid
                ):
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def plug(self, is_plugged: bool) -> None:
        """Its packets vanish without a word, as in a partition."""
        self.site.switch.run(
            "ip",
            "link",
            "set",
            f"port{self.number}",
            *(["master", "bridge0"] if is_plugged else ["nomaster"]),
        )

    def cut(self, others: "list[Host]", is_cut: bool) -> None:
        """The same, between it and some others only."""
        for near, far in [pair for other in others for pair in ((self, other), (other, self))]:
            nowhere = ["lladdr", "02:00:00:00:00:01", "nud", "permanent"] if is_cut else []
            near.run(
                "ip",
                "neigh",
                "replace" if is_cut else "delete",
                far.address,
                "dev",
                "eth0",
                *nowhere,
            )


class Site:
    def __init__(self, folder: Path, program: Path) -> None:
        self.folder, self.program = folder, Path(shutil.copy(program, folder / "weir"))
        self.hosts: list[Host] = []
        self.switch = Host(self, "switch", 0)
        self.switch.run("sh", "-ec", "ip link add name bridge0 type bridge; ip link set bridge0 up")

    def add(self, name: str, users: tuple[str, ...] = tuple(USERS)) -> Host:
        self.hosts.append(host := Host(self, name, len(self.hosts) + 1))
        port = f"port{host.number}"
        self.switch.run(
            "ip", "link", "add", port, "type", "veth", "peer", "eth0", "netns", host.holder.pid
        )
        self.switch.run("ip", "link", "set", port, "master", "bridge0", "up")
        host.run("hostname", name)
        # Root's daemons mark their machine in these two.
        for folder in ("/run", "/var/lib"):
            host.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
        host.run(
            "sh",
            "-ec",
            f"ip link set lo up; ip addr add {host.address}/24 dev eth0; ip link set eth0 up",
        )
        host.set_users(*users)
        return host

    def give_up(self) -> NoReturn:
        """Ends the process from an exception's handler, with the ends of the logs.

        Threads may be waiting.
        """
        traceback.print_exc()
        for log in (log for host in self.hosts for log in host.home.glob("*.log")):
            print(
                log.parent.name,
                *log.read_text().splitlines()[-15:],
                sep="\n  ",
                file=sys.stderr,
                flush=True,
            )
        self.close()
        os._exit(1)

    def close(self) -> None:
        # Supervisors come last, as they remove their cgroups if they are let.
        for spared in ("weir-supervisor", None):
            for pid, name in [
                process for host in self.hosts for process in host.processes().items()
            ]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, 0 if name == spared else signal.SIGKILL)
            with contextlib.suppress(TimeoutError):
                eventually(lambda: not any(host.processes() for host in self.hosts), 3)
        for host in (*self.hosts, self.switch):
            host.holder.communicate()


@contextlib.contextmanager
def open_site(program: Path, inside: Path | None = None) -> Iterator[Site]:
    """Its folder is every command's working folder, and is open to all users."""
    with tempfile.TemporaryDirectory(prefix="weir-", dir=inside) as folder:
        os.chmod(folder, 0o1777)
        with contextlib.closing(Site(Path(folder), program)) as site:
            yield site
