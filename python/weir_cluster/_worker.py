"""An executor's worker.

It dials the executor and listens on nothing, so nobody else can reach it.
"""

import contextlib
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from ._wire import CALL, CALLS, CONTROL, DIRECTIONS, HELLO, NUMBER, RESULT, Pickled, peer_uid, widen

JOINED_WRITE_BYTES = 64 << 10


class Progress:
    """Settles, for each call that was sent ahead, whether it runs here or goes back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._begun = self._skip_to = -1

    def begin(self, number: int) -> bool:
        with self._lock:
            if number > self._skip_to:
                self._begun = number
            return number > self._skip_to

    def answer_take_backs(self, control: socket.socket) -> None:
        with contextlib.suppress(OSError):
            messages = control.makefile("rb")
            while len(message := messages.read(NUMBER.size)) == NUMBER.size:
                with self._lock:
                    (self._skip_to,), begun = NUMBER.unpack(message), self._begun
                control.sendall(NUMBER.pack(begun))
        # The executor has died, so the call in hand is of no use to anyone.
        os._exit(1)


def dial(address: str, directions: str | None, grant: int, kind: int) -> socket.socket:
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.connect(f"\0{address}")
    except ConnectionRefusedError:
        if not directions:
            raise
        from ._tls import dial as dial_far

        stream = dial_far(directions)
    else:
        # Whoever is there can make this process run anything.
        if peer_uid(stream) != os.geteuid():
            sys.exit("the executor's address belongs to another user")
        widen(stream)
    stream.sendall(HELLO.pack(grant, kind))
    return stream


def describe(error: BaseException) -> Pickled:
    """The exception is pickled apart, so that its traceback arrives even if it cannot."""
    text = "".join(
        traceback.format_exception(
            type(error), error, error.__traceback__ and error.__traceback__.tb_next
        )
    )
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = None
    return Pickled((pickled, "".join(traceback.format_exception_only(error)).strip(), text))


def run(function: bytes, arguments: bytes) -> tuple[bool, Pickled]:
    try:
        args, kwargs = pickle.loads(arguments)
        return False, Pickled(pickle.loads(function)(*args, **kwargs))
    except BaseException as error:
        return True, describe(error)


def prepare(
    folder: str, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]
) -> None:
    with contextlib.suppress(OSError):
        os.chdir(folder)
    if initializer:
        initializer(*initargs)


def serve(address: str, grant: int) -> None:
    directions = os.environ.pop(DIRECTIONS, None)
    control, stream, progress, pid = (
        dial(address, directions, grant, CONTROL),
        dial(address, directions, grant, CALLS),
        Progress(),
        os.getpid(),
    )
    threading.Thread(target=progress.answer_take_backs, args=(control,), daemon=True).start()
    calls = stream.makefile("rb", buffering=JOINED_WRITE_BYTES)
    while len(header := calls.read(CALL.size)) == CALL.size:
        number, function_size, arguments_size = CALL.unpack(header)
        function, arguments = calls.read(function_size), calls.read(arguments_size)
        if len(arguments) < arguments_size or not progress.begin(number):
            continue
        start = time.perf_counter()
        raised, result = run(function, arguments)
        # A call that forks returns twice.
        if os.getpid() != pid:
            os._exit(0)
        header = RESULT.pack(raised, time.perf_counter() - start, result.size)
        for part in (
            [b"".join([header, *result])] if result.size < JOINED_WRITE_BYTES else [header, *result]
        ):
            stream.sendall(part)
        del arguments, result, part
