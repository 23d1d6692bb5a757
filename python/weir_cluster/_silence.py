"""Notices a cluster that takes a request and never answers, as one does that is stopped by SIGSTOP.

A slow answer proves nothing, since some requests wait for days. So the client asks for `/healthz`
on a second connection, which a daemon that runs answers at once. The times are those of the `weir`
program.
"""

import contextlib
import socket
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path

from .errors import WeirError

SILENT = "the cluster does not answer"
PROBE_BRIEF_AFTER_SECONDS = 3.0
PROBE_WAITING_AFTER_SECONDS = 20.0
SLOWEST_PROBE_SECONDS = 2.0
REPORT_AFTER_SECONDS = 6.0
GIVE_UP_AFTER_SECONDS = 25.0
GIVE_UP_ON_STOPPED_AFTER_SECONDS = 6.0
PROBE = b"GET /healthz HTTP/1.1\r\nhost: weir\r\n\r\n"
# An agent answers so when the manager behind it does not. Any other refusal is a sign of life.
UNAVAILABLE = b"HTTP/1.1 503"
PEER_CREDENTIALS = struct.Struct("3i")


class Watch:
    """Watches over one request."""

    def __init__(
        self, path: str, stream: socket.socket, connect: Callable[[], socket.socket]
    ) -> None:
        self._stream = stream
        self._connect = connect
        call = path.partition("?")[0].rpartition("/")[2]
        # These belong to a job that runs on meanwhile.
        self._may_give_up = call != "events" and "follow=true" not in path
        is_brief = self._may_give_up and call != "wait"
        self._interval = PROBE_BRIEF_AFTER_SECONDS if is_brief else PROBE_WAITING_AFTER_SECONDS
        self._probe_at = time.monotonic() + self._interval
        self._probe: socket.socket | None = None
        self._has_spoken = False

    def check(self) -> None:
        """Is called now and then while the answer has not come.

        It raises when it is time to give up.
        """
        if time.monotonic() < self._probe_at:
            return
        if self._is_alive():
            self._probe_at = time.monotonic() + self._interval
            return
        pid = self._stopped_process()
        error = _describe(pid)
        patience = GIVE_UP_ON_STOPPED_AFTER_SECONDS if pid else GIVE_UP_AFTER_SECONDS
        silent_for = time.monotonic() - self._probe_at
        if self._may_give_up and silent_for > patience:
            raise error
        if not self._has_spoken and (pid or silent_for > REPORT_AFTER_SECONDS):
            self._has_spoken = True
            print(f"weir: {error.message}; still waiting", file=sys.stderr)

    def _is_alive(self) -> bool:
        status = b""
        try:
            if not self._probe:
                self._probe = self._connect()
                self._probe.settimeout(SLOWEST_PROBE_SECONDS)
                self._probe.sendall(PROBE)
            status = self._probe.recv(len(UNAVAILABLE))
        except TimeoutError:
            # It stays open for the next check, as a stopped daemon's queue of connections would
            # fill up.
            return False
        except (OSError, WeirError):
            pass
        self.close()
        return status not in (b"", UNAVAILABLE)

    def _stopped_process(self) -> int | None:
        with contextlib.suppress(OSError):
            peer = self._stream.getsockopt(
                socket.SOL_SOCKET, socket.SO_PEERCRED, PEER_CREDENTIALS.size
            )
            pid: int = PEER_CREDENTIALS.unpack(peer)[0]
            if b"\nstate:\tt" in Path(f"/proc/{pid}/status").read_bytes().lower():
                return pid
        return None

    def close(self) -> None:
        if self._probe:
            self._probe.close()
            self._probe = None


def _describe(stopped: int | None) -> WeirError:
    doubt = "it may yet act on this request, so check `weir jobs` before you repeat a submission"
    if stopped:
        message = f"{SILENT}, as its process {stopped} is stopped"
        return WeirError("unavailable", message, f"resume it with `kill -CONT {stopped}`; {doubt}")
    message = f"{SILENT}: its manager is stopped, overloaded or out of reach"
    return WeirError("unavailable", message, f"check the manager's machine; {doubt}")
