"""HTTP over a Unix socket, or TLS after `weir login`. Every write has a key, so it can be repeated."""

import base64
import contextlib
import http.client
import json
import os
import pwd
import select
import shutil
import socket
import ssl
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode

from ._wire import keep_alive, peer_uid
from .errors import GrantGone, WeirError

MACHINE_SOCKET = "\0weir/machine"
PATIENCE_SECONDS = 60.0
PAUSE_SECONDS = 0.05
MAX_IDLE_CONNECTIONS = 8
DIAL_SECONDS = 4.0
PROBE_SECONDS = 1.5
MAX_ADDRESSES = 32

Patience = bool | Literal["once reached"]


class _Link(http.client.HTTPConnection):
    def __init__(
        self, stream: socket.socket, login: Mapping[str, Any] | None = None, address: str = ""
    ) -> None:
        super().__init__("weir")
        self.login, self.address = login or {}, address
        self.headers = {"authorization": f"Bearer {login['secret']}"} if login else {}
        self.sock, self.auto_open, self.pid = stream, 0, os.getpid()

    def await_answer(self) -> None:
        """A leader that is frozen or cut off never says so, but then fails to take a new connection."""
        if self.login.get("failover"):
            answer = select.poll()
            answer.register(self.sock, select.POLLIN)
            while not answer.poll(PROBE_SECONDS * 1000):
                _shake_hands(self.login, self.address).close()

    def __del__(self) -> None:
        self.close()


def _plain(value: Any) -> int | float:
    """Numbers such as numpy's."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{value!r} cannot be sent to the cluster")
    return int(value) if hasattr(value, "__index__") else float(value)


def _default_home() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local/state") / "weir"


class Connection:
    """Safe to share between threads."""

    def __init__(self, home: str | os.PathLike[str] | None, token: str | None) -> None:
        chosen = home or os.environ.get("WEIR_HOME")
        self.home, self._is_chosen = Path(chosen or _default_home()).absolute(), bool(chosen)
        token = token or os.environ.get("WEIR_TOKEN")
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._idle: list[_Link] = []

    def get(self, path: str, query: Mapping[str, Any] | None = None, *, patient: bool = False) -> Any:
        given = {name: value for name, value in (query or {}).items() if value is not None}
        return json.loads(self.send("GET", f"{path}?{urlencode(given)}", patient=patient)[0])

    def write(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any],
        *,
        patient: Patience = False,
        start: bool = False,
    ) -> Any:
        """Fields that are None are left out. With `start`, a private cluster is started if none runs."""
        given = json.dumps(
            {name: value for name, value in body.items() if value is not None}, default=_plain
        ).encode()
        return json.loads(self.send(method, path, given, patient=patient, start=start)[0])

    def send(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        patient: Patience = False,
        start: bool = False,
    ) -> tuple[bytes, http.client.HTTPMessage]:
        """With `patient`, it waits for a cluster that is not there, as during a restart."""
        headers = self._headers if body is None else {**self._headers, "idempotency-key": str(uuid.uuid4())}
        failing_since = None
        while True:
            began = time.monotonic()
            try:
                return self._send_once(method, path, body, headers)
            except WeirError as error:
                now = time.monotonic()
                is_absent = error.code == "no_cluster"
                if is_absent and patient == "once reached" and failing_since is None:
                    raise
                # A request that stayed open for a while had reached the cluster, so this is a new outage.
                never_left = error.message.startswith(("cannot reach the manager", "no manager is leading"))
                if failing_since is None or (now - began > 1 and not never_left):
                    failing_since = now
                may_pass = error.code in ("unavailable", "busy") or (is_absent and (patient or start))
                if not may_pass or now - failing_since > PATIENCE_SECONDS:
                    raise
            if is_absent and start:
                self._start_cluster()
            else:
                time.sleep(PAUSE_SECONDS)

    def _send_once(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> tuple[bytes, http.client.HTTPMessage]:
        link = self._link()
        try:
            # A body that is too large is refused before it is all sent, and the answer says so.
            with contextlib.suppress(BrokenPipeError):
                link.request(method, path, body, {**link.headers, **headers})
            link.await_answer()
            response = link.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as cause:
            self._idle.clear()
            raise WeirError(
                "unavailable", f"the connection to the cluster broke: {cause}", "try again"
            ) from None
        if link.login and (managers := response.headers.get("weir-managers")):
            self._learn(link, managers.split(","))
        if response.status >= 400:
            error = json.loads(answer or '{"code": "malformed", "message": "the request is too long"}')
            kind = GrantGone if error["code"] in ("recalled", "no_grant") else WeirError
            raise kind(error["code"], error["message"], error.get("hint", ""))
        if len(self._idle) < MAX_IDLE_CONNECTIONS and not response.will_close:
            self._idle.append(link)
        return answer, response.headers

    def _learn(self, link: _Link, managers: list[str]) -> None:
        """Keeps the managers' addresses in the login, the leader's first."""
        addresses = list(dict.fromkeys([*managers, *link.login["addresses"]]))[:MAX_ADDRESSES]
        login, path = {**link.login, "addresses": addresses, "failover": True}, self.home / "login.json"
        if login != link.login:
            link.login = login
            with contextlib.suppress(OSError):
                if json.loads(path.read_text())["secret"] == login["secret"]:
                    with tempfile.NamedTemporaryFile("w", dir=self.home, delete=False) as draft:
                        json.dump(login, draft)
                    os.replace(draft.name, path)

    def _link(self) -> _Link:
        try:
            # One that was opened before a fork is the parent's.
            while (link := self._idle.pop()).pid != os.getpid():
                pass
        except IndexError:
            return self._connect()
        return link

    def _connect(self) -> _Link:
        """The manager or the agent in the home, or else its login, or else this machine's cluster."""
        try:
            for name in ("weir.sock", "agent.sock"):
                if stream := _dial_in(self.home, name):
                    return _Link(stream)
            if (login := self.home / "login.json").exists():
                return _dial_remote(json.loads(login.read_text()))
        except OSError as cause:
            if self._is_chosen:
                message = f"cannot reach the cluster in {self.home}: {cause}"
                raise WeirError("system", message, "check WEIR_HOME") from None
        if not self._is_chosen and (stream := _dial(MACHINE_SOCKET)):
            return _Link(stream)
        raise WeirError(
            "no_cluster",
            f"no cluster is running in {self.home}",
            "start it, or a new one with `weir up --detach`",
        )

    def _start_cluster(self) -> None:
        beside = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        if not (program := shutil.which("weir", path=beside)):
            raise WeirError("no_cluster", "no cluster is running, and `weir` is not in PATH", "start one")
        environment = {**os.environ, "WEIR_HOME": str(self.home)} if self._is_chosen else None
        done = subprocess.run(
            [program, "up", "--if-private"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode == 0:
            print("weir: started a private cluster on this machine; `weir down` stops it", file=sys.stderr)
        # Another program may be starting the same cluster.
        elif "already" not in done.stderr:
            raise WeirError("no_cluster", f"cannot start a cluster: {done.stderr.strip()}")


def _dial_in(home: Path, name: str) -> socket.socket | None:
    try:
        folder = os.open(home, os.O_PATH)
    except FileNotFoundError:
        return None
    try:
        # A socket's address holds only 108 bytes, which a home's path may pass.
        return _dial(f"/proc/self/fd/{folder}/{name}")
    finally:
        os.close(folder)


def _dial(address: str) -> socket.socket | None:
    with contextlib.ExitStack() as unless_kept:
        stream = unless_kept.enter_context(socket.socket(socket.AF_UNIX))
        try:
            stream.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        # Anyone can listen on a socket, and a submission carries the user's environment.
        if (owner := peer_uid(stream)) not in (0, os.geteuid()):
            name = next((user.pw_name for user in pwd.getpwall() if user.pw_uid == owner), owner)
            message = f"this machine belongs to a cluster that runs only the tasks of user {name}"
            raise WeirError("forbidden", message, "ask them to stop it, or set WEIR_HOME to start your own")
        unless_kept.pop_all()
        return stream


def _shake_hands(login: Mapping[str, Any], address: str) -> socket.socket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=base64.b64decode(login["certificate"]))
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if login.get("failover"):
        # A standby refuses it.
        context.set_alpn_protocols(["weir-leader"])
    host, _, port = address.rpartition(":")
    patience = PROBE_SECONDS if login.get("failover") else DIAL_SECONDS
    with socket.create_connection((host.strip("[]"), int(port)), patience) as plain:
        keep_alive(plain)
        return context.wrap_socket(plain, server_hostname=login["name"])


def _dial_remote(login: Mapping[str, Any]) -> _Link:
    error = WeirError("unavailable", "the login has no address", "log in again")
    standby = None
    for address in login["addresses"]:
        try:
            stream = _shake_hands(login, address)
        except ssl.SSLCertVerificationError as cause:
            message = (
                f"the certificate at {address} is not the one that the token names: {cause.verify_message}"
            )
            error = WeirError("wrong_certificate", message, "if the manager was replaced, get a new token")
        except OSError as cause:
            if "no application protocol" in str(cause):
                message = f"no manager is leading ({address} is standing by)"
                standby = WeirError("unavailable", message, "check that etcd has a quorum")
            elif error.code == "unavailable":
                error = WeirError(
                    "unavailable", f"cannot reach the manager at {address}: {cause}", "check that it runs"
                )
        else:
            stream.settimeout(None)
            return _Link(stream, login, address)
    raise standby or error
