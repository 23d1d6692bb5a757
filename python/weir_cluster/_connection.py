"""HTTP over a Unix socket, or TLS after `weir login`.

Every write has a key, so it can be repeated.
"""

import base64
import contextlib
import http.client
import json
import os
import pwd
import random
import select
import socket
import ssl
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlencode

from ._home import Home
from ._silence import SILENT, Watch
from ._wire import keep_alive, peer_uid
from .errors import GrantGone, WeirError

MACHINE_SOCKET = "\0weir/machine"
PATIENCE_SECONDS = 60.0
PAUSE_SECONDS = 0.05
MAX_IDLE_CONNECTIONS = 8
DIAL_SECONDS = 4.0
PROBE_SECONDS = 1.5
MAX_ADDRESSES = 32
# A Unix socket that is ready for writing takes this much without blocking.
SEND_BYTES = 64 << 10
# After a refusal as busy. Many programs may be trying, and must leave room for their user's other
# commands.
BUSY_PAUSE_SECONDS = (0.2, 1.5)
# How the messages begin of failures that came before the request had reached a manager.
NEVER_LEFT = ("cannot reach the manager", "no manager is leading", "cannot look up")

Patience = bool | Literal["once reached"]


class _Link(http.client.HTTPConnection):
    def __init__(
        self, stream: socket.socket, login: Mapping[str, Any] | None = None, address: str = ""
    ) -> None:
        super().__init__("weir")
        self.login, self.address = login or {}, address
        self.headers = {"authorization": f"Bearer {login['secret']}"} if login else {}
        self.sock, self.auto_open, self.pid = stream, 0, os.getpid()
        self.watch: Watch | None = None

    def send(self, data: Any) -> None:
        """A body may be more than the socket holds, and a stopped daemon takes none of it."""
        for start in range(0, len(data), SEND_BYTES):
            if len(data) > SEND_BYTES:
                self.await_ready(select.POLLOUT)
            super().send(data[start : start + SEND_BYTES])

    def await_ready(self, event: int) -> None:
        """A frozen or cut-off leader never says so, but fails to take a new connection."""
        ready = select.poll()
        ready.register(self.sock, event)
        while not ready.poll(PROBE_SECONDS * 1000):
            if self.login.get("failover"):
                _shake_hands(self.login, self.address).close()
            elif self.watch:
                self.watch.check()

    def detach(self) -> socket.socket:
        """Gives up the socket, which is then not closed with this."""
        stream: socket.socket = self.sock
        self.sock = None
        return stream

    def __del__(self) -> None:
        self.close()


def _plain(value: Any) -> int | float:
    """Numbers such as numpy's."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"{value!r} cannot be sent to the cluster")
    return int(value) if hasattr(value, "__index__") else float(value)


class Connection:
    """Safe to share between threads."""

    def __init__(self, home: str | os.PathLike[str] | None, token: str | None) -> None:
        self._home = Home(home)
        token = token or os.environ.get("WEIR_TOKEN")
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._idle: list[_Link] = []

    def get(
        self, path: str, query: Mapping[str, Any] | None = None, *, patient: bool = False
    ) -> Any:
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
        """Fields that are None are left out.

        With `start`, a private cluster is started if none runs.
        """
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
        headers = (
            self._headers
            if body is None
            else {**self._headers, "idempotency-key": str(uuid.uuid4())}
        )
        failing_since = None
        while True:
            began = time.monotonic()
            try:
                return self._send_once(method, path, body, headers)
            except WeirError as error:
                now = time.monotonic()
                is_absent = error.code == "no_cluster"
                if is_absent and patient == "once reached" and failing_since is None:
                    raise self._home.explain_absence() from None
                # It has been waited for long enough already.
                if error.message.startswith(SILENT) and not patient:
                    raise
                # A request that stayed open for a while had reached the cluster, so this is a new
                # outage.
                never_left = error.message.startswith((*NEVER_LEFT, SILENT))
                if failing_since is None or (now - began > 1 and not never_left):
                    failing_since = now
                may_pass = error.code in ("unavailable", "busy") or (
                    is_absent and (patient or start)
                )
                if not may_pass or now - failing_since > PATIENCE_SECONDS:
                    raise self._home.explain_absence() if is_absent else error from None
                # The usual generator is the program's, and may be seeded.
                pause = (
                    random.SystemRandom().uniform(*BUSY_PAUSE_SECONDS)
                    if error.code == "busy"
                    else PAUSE_SECONDS
                )
            if is_absent and start:
                self._home.start_cluster()
            else:
                time.sleep(pause)

    def _send_once(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str]
    ) -> tuple[bytes, http.client.HTTPMessage]:
        link = self._link()
        try:
            with contextlib.closing(
                Watch(path, link.sock, lambda: self._connect().detach())
            ) as watch:
                link.watch = watch
                # A body that is too large is refused before it is all sent, and the answer says so.
                with contextlib.suppress(BrokenPipeError):
                    link.request(method, path, body, {**link.headers, **headers})
                link.await_ready(select.POLLIN)
            link.watch = None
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
            error = json.loads(
                answer or '{"code": "malformed", "message": "the request is too long"}'
            )
            kind = GrantGone if error["code"] in ("recalled", "no_grant") else WeirError
            raise kind(error["code"], error["message"], error.get("hint", ""))
        if len(self._idle) < MAX_IDLE_CONNECTIONS and not response.will_close:
            self._idle.append(link)
        return answer, response.headers

    def _learn(self, link: _Link, managers: list[str]) -> None:
        """Keeps the managers' addresses in the login, the leader's first."""
        addresses = list(dict.fromkeys([*managers, *link.login["addresses"]]))[:MAX_ADDRESSES]
        login, path = {**link.login, "addresses": addresses, "failover": True}, self._home.login
        if login != link.login:
            link.login = login
            with contextlib.suppress(OSError):
                if json.loads(path.read_text())["secret"] == login["secret"]:
                    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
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
        """The home's manager or agent, or else its login, or else this machine's cluster."""
        folder = self._home.folder()
        try:
            for name in ("weir.sock", "agent.sock"):
                if stream := _dial_in(folder, name):
                    return _Link(stream)
            if self._home.login.exists():
                return _dial_remote(json.loads(self._home.login.read_text()))
        except OSError as cause:
            if self._home.is_chosen:
                message = f"cannot reach the cluster in {folder}: {cause}"
                raise WeirError("system", message, "check WEIR_HOME") from None
        if not self._home.is_chosen and (stream := _dial(MACHINE_SOCKET)):
            return _Link(stream)
        raise self._home.absence()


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
            raise WeirError(
                "forbidden", message, "ask them to stop it, or set WEIR_HOME to start your own"
            )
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
                f"the certificate at {address} is not the one that the token names: "
                f"{cause.verify_message}"
            )
            error = WeirError(
                "wrong_certificate", message, "if the manager was replaced, get a new token"
            )
        except OSError as cause:
            if "no application protocol" in str(cause):
                message = f"no manager is leading ({address} is standing by)"
                standby = WeirError("unavailable", message, "check that etcd has a quorum")
            elif error.code == "unavailable":
                error = WeirError(
                    "unavailable",
                    f"cannot reach the manager at {address}: {cause}",
                    "check that it runs",
                )
        else:
            stream.settimeout(None)
            return _Link(stream, login, address)
    raise standby or error
