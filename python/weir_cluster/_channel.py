"""The executor's end of one worker: the calls that it has been sent, and the bytes on their way."""

from __future__ import annotations

import itertools
import pickle
import socket
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ._wire import CALL, NUMBER, RESULT, Pickled
from .events import Exited, Unstarted

READ_BYTES = 64 << 10
KEPT_PLACE_BYTES = 4 << 20
MAX_PARTS_IN_A_WRITE = 512


class RemoteTraceback(Exception):
    """Where in the worker an exception was raised. It is that exception's cause."""


@dataclass(slots=True)
class Call:
    future: Future[Any]
    function: Pickled
    arguments: Pickled
    #: Its number with the worker that has it.
    number: int = 0

    def settle(self, raised: bool, result: bytearray | memoryview) -> None:
        try:
            value = pickle.loads(result)
        except BaseException as error:
            return self.future.set_exception(error)
        if not raised:
            return self.future.set_result(value)
        pickled, summary, traceback = value
        try:
            raised_there = pickle.loads(pickled)
        except Exception:
            raised_there = None
        if not isinstance(raised_there, BaseException):
            raised_there = RuntimeError(
                f"the call raised an exception that cannot be pickled: {summary}"
            )
        # A frozen dataclass would refuse a plain assignment.
        object.__setattr__(raised_there, "__cause__", RemoteTraceback(f"\n{traceback}"))
        self.future.set_exception(raised_there)


class Worker:
    def __init__(self, grant: int) -> None:
        self.grant = grant
        self.calls: socket.socket | None = None
        self.control: socket.socket | None = None
        #: Sent and not answered. The first may be running.
        self.sent: deque[Call] = deque()
        self.sent_bytes = 0
        #: When the first of them began, or the worker fell idle.
        self.since = time.monotonic()
        self.is_prepared = False
        #: It gets no more calls, and goes when it has none.
        self.is_leaving = False
        self.is_taking_back = False
        self.has_hung_up = False
        self.end: Exited | Unstarted | None = None
        self.unsent: deque[memoryview] = deque()
        self.awaits_room = False
        self._numbers = itertools.count()
        self._received = bytearray()
        #: A result that is too large for one read is read straight into its place.
        self._large: tuple[bool, float, memoryview] | None = None
        self._place = memoryview(b"")
        self._filled = 0

    def send(self, call: Call) -> None:
        call.number = next(self._numbers)
        if not self.sent:
            self.since = time.monotonic()
        self.sent.append(call)
        self.sent_bytes += call.function.size + call.arguments.size
        header = CALL.pack(call.number, call.function.size, call.arguments.size)
        self.unsent += map(memoryview, [header, *call.function, *call.arguments])

    def flush(self) -> None:
        assert self.calls
        while self.unsent:
            try:
                written = self.calls.sendmsg(
                    itertools.islice(self.unsent, MAX_PARTS_IN_A_WRITE), [], socket.MSG_NOSIGNAL
                )
            except BlockingIOError:
                return
            except OSError:
                # It has died, and reading will say so.
                return self.unsent.clear()
            while self.unsent and written >= len(self.unsent[0]):
                written -= len(self.unsent.popleft())
            if written:
                self.unsent[0] = self.unsent[0][written:]

    def receive(
        self, buffer: memoryview
    ) -> Iterator[tuple[Call, bool, float, bytearray | memoryview]]:
        """Reads once.

        Gives each call that is done, whether it raised, how long it took, and its result.
        """
        assert self.calls
        try:
            size = self.calls.recv_into(self._large[2][self._filled :] if self._large else buffer)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        self.has_hung_up = size == 0
        if self._large:
            self._filled += size
            if self._filled == len(self._large[2]):
                large, self._large = self._large, None
                yield self._finish(), *large
            return
        received = self._received
        received += buffer[:size]
        while len(received) >= RESULT.size:
            raised, took, size = RESULT.unpack_from(received)
            result = received[RESULT.size : RESULT.size + size]
            del received[: RESULT.size + size]
            if len(result) < size:
                # Fresh memory is slow to touch, so the last such place is used again if it is large
                # enough.
                if len(self._place) < size:
                    self._place = memoryview(bytearray(size))
                whole = self._place[:size]
                if size > KEPT_PLACE_BYTES:
                    self._place = memoryview(b"")
                whole[: len(result)] = result
                self._large, self._filled = (raised, took, whole), len(result)
                return
            yield self._finish(), raised, took, result

    def _finish(self) -> Call:
        call = self.sent.popleft()
        self.sent_bytes -= call.function.size + call.arguments.size
        self.since = time.monotonic()
        return call

    def take_back(self) -> None:
        """Asks for the calls that it has not begun."""
        if len(self.sent) > 1 and self.control and not self.is_taking_back:
            self.is_taking_back = True
            try:
                self.control.send(NUMBER.pack(self.sent[-1].number), socket.MSG_NOSIGNAL)
            except OSError:
                return

    def taken_back(self, begun: int) -> list[Call]:
        calls = []
        while self.sent and self.sent[-1].number > begun:
            calls.append(call := self.sent.pop())
            self.sent_bytes -= call.function.size + call.arguments.size
        self.is_taking_back = False
        return calls[::-1]
