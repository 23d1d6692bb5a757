"""The executor's one thread for its workers: it sends calls, takes results, and sizes the fleet."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import selectors
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future

from ._channel import READ_BYTES, Call, Worker
from ._fleet import Fleet
from ._wire import CALLS, HELLO, NUMBER, Pickled, peer_uid, widen
from .errors import WeirError, WorkerLost
from .events import Ended, Event, Exited, Granted, Recalled, Released, Unstarted
from .job_manager import JobManager, Request

#: How much work a worker is sent ahead, so that it never waits for us.
AHEAD_SECONDS, MAX_AHEAD, MAX_AHEAD_BYTES = 0.01, 64, 2 << 20
#: Calls that were sent ahead do not wait longer than this behind one that turns out slow.
SLOW_SECONDS = 0.05
#: How long a worker may take to exit, as one that has started threads may never.
EXIT_SECONDS = 10.0


class Dispatcher:
    def __init__(
        self,
        job: JobManager,
        request: Request,
        preparation: tuple[Pickled, Pickled],
        max_workers: int,
        idle_timeout: float,
        last_words: Callable[[int], str],
    ) -> None:
        self.queue: deque[Call] = deque()
        #: Held to add to the queue, and to close it, which the garbage collector may do at any
        #: point.
        self.lock = threading.RLock()
        self.is_closed = False
        self.failure: str | None = None
        #: Not `Thread.join`, which takes a thread for ended once Ctrl-C has interrupted it.
        self.has_ended = threading.Event()
        self._preparation, self._max_workers, self._idle_timeout = (
            preparation,
            max_workers,
            idle_timeout,
        )
        self._last_words = last_words
        #: Calls that came back unstarted. Their futures are already running.
        self._again: deque[Call] = deque()
        self._workers: dict[int, Worker] = {}
        self._inbox: deque[Callable[[], None]] = deque()
        self._pace = 2 * AHEAD_SECONDS
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._is_awake = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._listener = socket.socket(socket.AF_UNIX)
        address = f"weir/executor/{uuid.uuid4()}"
        self._listener.bind(f"\0{address}")
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.DefaultSelector()
        self._selector.register(
            self._bell, selectors.EVENT_READ, lambda _: os.eventfd_read(self._bell)
        )
        self._selector.register(self._listener, selectors.EVENT_READ, lambda _: self._accept())
        self._fleet = Fleet(job, request, address, lambda event: self.later(self._hear, event))
        self.thread = threading.Thread(target=self._run, name="weir-executor", daemon=True)
        self.thread.start()

    def wake(self) -> None:
        """The caller holds the lock."""
        if not self._is_awake:
            self._is_awake = True
            os.eventfd_write(self._bell, 1)

    def later(self, function: Callable[..., None], *arguments: object) -> None:
        """Runs a function on the dispatcher's thread."""
        with self.lock:
            self._inbox.append(functools.partial(function, *arguments))
            self.wake()

    def fail(self, failure: str) -> None:
        self.failure = self.failure or failure

    def _run(self) -> None:
        try:
            while not self.failure and (timeout := self._turn()) is not None:
                for key, events in self._selector.select(timeout):
                    key.data(events)
        except BaseException as error:
            self.fail(f"the executor crashed: {error!r}")
            raise
        finally:
            try:
                self._finish()
            finally:
                self.has_ended.set()

    def disown(self) -> None:
        """In a forked child, which must not keep the workers' connections open."""
        self.lock, self._is_awake = threading.RLock(), True
        self.failure = "an executor cannot be used in a process that was forked from its own"
        for key in list((self._selector.get_map() or {}).values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self.has_ended.set()

    def _turn(self) -> float | None:
        """Does what is due. Says how long it may then sleep, or None once all is done."""
        with self.lock:
            self._is_awake, is_closed = False, self.is_closed
        while self._inbox:
            self._inbox.popleft()()
        self._hand_out()
        while self.queue and self.queue[0].future.cancelled():
            self.queue.popleft().future.set_running_or_notify_cancel()
        prepared = [worker for worker in self._workers.values() if worker.is_prepared]
        unfinished = (
            len(self.queue) + len(self._again) + sum(len(worker.sent) for worker in prepared)
        )
        if is_closed and not unfinished:
            if not prepared:
                return None
            self._let_go(list(self._workers.values()))
        now = time.monotonic()
        due = min(
            (self._attend(worker, now) for worker in self._workers.values()), default=float("inf")
        )
        staying = sum(not worker.is_leaving for worker in self._workers.values())
        finishing = sum(worker.is_leaving and bool(worker.sent) for worker in prepared)
        self._fleet.want(min(self._max_workers, max(staying, unfinished - finishing)))
        return None if self.failure else min(max(0.0, due - now), 3600.0)

    def _next_call(self) -> Call | None:
        if self._again:
            return self._again.popleft()
        while self.queue:
            call = self.queue.popleft()
            if call.future.set_running_or_notify_cancel():
                return call
        return None

    def _hand_out(self) -> None:
        """Round by round, so that no worker is sent a second call while another has none."""
        if not (self.queue or self._again):
            return
        now, depth = (
            time.monotonic(),
            1 + min(MAX_AHEAD, int(AHEAD_SECONDS / max(self._pace, 1e-9))),
        )
        takers = [
            worker
            for worker in self._workers.values()
            if worker.is_prepared
            and not (worker.is_leaving or worker.is_taking_back)
            and (not worker.sent or now < worker.since + SLOW_SECONDS)
        ]
        for level in range(min((len(worker.sent) for worker in takers), default=depth), depth):
            for worker in takers:
                if len(worker.sent) == level and worker.sent_bytes < MAX_AHEAD_BYTES:
                    if not (call := self._next_call()):
                        return
                    worker.send(call)

    def _attend(self, worker: Worker, now: float) -> float:
        """Says when the worker next needs looking at."""
        if worker.calls and (worker.unsent or worker.awaits_room):
            worker.flush()
            if worker.awaits_room != bool(worker.unsent):
                worker.awaits_room = bool(worker.unsent)
                events = selectors.EVENT_READ | (selectors.EVENT_WRITE if worker.unsent else 0)
                self._selector.modify(
                    worker.calls, events, self._selector.get_key(worker.calls).data
                )
        if len(worker.sent) > 1 and not worker.is_taking_back:
            if not worker.is_leaving and now < worker.since + SLOW_SECONDS:
                return worker.since + SLOW_SECONDS
            worker.take_back()
        elif worker.is_prepared and worker.calls and not worker.sent:
            if not worker.is_leaving and now < worker.since + self._idle_timeout:
                return worker.since + self._idle_timeout
            self._hang_up(worker)
        if worker.has_hung_up and worker.control:
            if now < worker.since + EXIT_SECONDS:
                return worker.since + EXIT_SECONDS
            self._cut_off(worker)
        return float("inf")

    def _accept(self) -> None:
        stream, _ = self._listener.accept()
        # Results are unpickled, so only our own user may send any.
        if peer_uid(stream) != os.geteuid():
            return stream.close()
        widen(stream)
        stream.setblocking(False)
        self._selector.register(stream, selectors.EVENT_READ, lambda _: self._greet(stream))

    def _greet(self, stream: socket.socket) -> None:
        self._selector.unregister(stream)
        hello = _read(stream, HELLO.size)
        grant, kind = HELLO.unpack(hello) if len(hello) == HELLO.size else (0, 0)
        worker = self._workers.get(grant)
        if not worker or worker.has_hung_up or (worker.calls if kind == CALLS else worker.control):
            stream.close()
        elif kind == CALLS:
            worker.calls = stream
            self._selector.register(
                stream, selectors.EVENT_READ, functools.partial(self._receive, worker)
            )
            worker.send(Call(Future(), *self._preparation))
        else:
            worker.control = stream
            self._selector.register(stream, selectors.EVENT_READ, lambda _: self._take_back(worker))

    def _receive(self, worker: Worker, events: int) -> None:
        if not (worker.calls and events & selectors.EVENT_READ):
            return
        for call, raised, took, result in worker.receive(self._buffer):
            if worker.is_prepared:
                self._pace += (took - self._pace) / (1 if took > self._pace else 4)
                call.settle(raised, result)
            elif raised:
                self.fail(f"a worker's initializer raised:\n{pickle.loads(result)[2]}")
            worker.is_prepared = True
        if worker.has_hung_up:
            self._hang_up(worker)
            self._bury(worker)

    def _take_back(self, worker: Worker) -> None:
        if worker.control and len(answer := _read(worker.control, NUMBER.size)) == NUMBER.size:
            self._again += worker.taken_back(NUMBER.unpack(answer)[0])
        else:
            self._cut_off(worker)

    def _cut_off(self, worker: Worker) -> None:
        """The worker then exits at once."""
        if worker.control:
            self._close(worker.control)
        worker.control = None

    def _hang_up(self, worker: Worker) -> None:
        """The worker then exits in good order."""
        if worker.calls:
            self._close(worker.calls)
        worker.calls, worker.has_hung_up, worker.is_leaving = None, True, True
        worker.since = time.monotonic()

    def _close(self, stream: socket.socket) -> None:
        self._selector.unregister(stream)
        # A child that was forked from this process may have the socket too.
        with contextlib.suppress(OSError):
            stream.shutdown(socket.SHUT_RDWR)
        stream.close()

    def _hear(self, event: Event | WeirError) -> None:
        match event:
            case Granted(grant):
                self._workers[grant.id] = Worker(grant.id)
                self._fleet.start_worker(grant.id)
            case Recalled(grants, forced=forced):
                self._recall(
                    [self._workers[grant] for grant in grants if grant in self._workers], forced
                )
            case Exited(grant) | Unstarted(grant) if grant in self._workers:
                worker = self._workers[grant]
                worker.end = event
                # Its last results may be unread. A child of its own can no longer be holding the
                # socket open.
                if not worker.calls:
                    self._bury(worker)
            case Released(grant) if grant in self._workers and not self._workers[grant].end:
                del self._workers[grant]
            case Ended(state, reason):
                self.fail(
                    f"job {self._fleet.job.id} ended as {state}"
                    + (f": {reason.message}" if reason else "")
                )
            case WeirError():
                self.fail(str(event))

    def _recall(self, recalled: list[Worker], forced: bool) -> None:
        """Gives up idle workers rather than wait for busy ones."""
        idle = [
            w
            for w in self._workers.values()
            if w.is_prepared and not (w.sent or w.is_leaving or w in recalled)
        ]
        busy = [w for w in recalled if w.sent and w.is_prepared and not (w.is_leaving or forced)][
            : len(idle)
        ]
        for worker in recalled + idle[: len(busy)]:
            worker.is_leaving = worker not in busy
            if worker.is_leaving and not worker.is_prepared:
                self._fleet.give_back(worker.grant)
        if busy:
            keep, give_up = [w.grant for w in busy], [w.grant for w in idle[: len(busy)]]
            self._fleet.trade(
                keep, give_up, lambda traded: None if traded else self.later(self._let_go, busy)
            )

    def _let_go(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.is_leaving = True

    def _bury(self, worker: Worker) -> None:
        """Settles a worker's calls, once it has both hung up and been reported gone."""
        if not (end := worker.end):
            return
        del self._workers[worker.grant]
        self._cut_off(worker)
        self._fleet.give_back(worker.grant)
        if isinstance(end, Unstarted):
            return
        cause = end.reason.message if end.reason else "exit code 0"
        was_evicted = end.reason is not None and end.reason.code == "evicted"
        if not worker.is_prepared:
            if end.state != "cancelled":
                self.fail(
                    f"a worker could not start: {cause}\n{self._last_words(end.task)}".strip()
                )
            return
        if end.state == "cancelled" and not was_evicted:
            self.fail(f"job {self._fleet.job.id} was cancelled, or its lease ran out")
        elif worker.sent and not was_evicted:
            hint = f"see `weir logs {self._fleet.job.id} --task {end.task}`"
            lost = WorkerLost("worker_lost", f"the worker died under this call: {cause}", hint)
            worker.sent.popleft().future.set_exception(lost)
        self._again += worker.sent

    def _finish(self) -> None:
        with self.lock:
            # Nobody rings the bell from now on.
            self.is_closed = self._is_awake = True
        unfinished = [
            call for worker in self._workers.values() if worker.is_prepared for call in worker.sent
        ]
        for call in [*unfinished, *iter(self._next_call, None)]:
            call.future.set_exception(BrokenExecutor(self.failure))
        for worker in self._workers.values():
            self._hang_up(worker)
        try:
            self._fleet.close(self.failure)
        finally:
            for key in list(self._selector.get_map().values()):
                if isinstance(key.fileobj, socket.socket):
                    self._close(key.fileobj)
            self._selector.close()
            os.close(self._bell)


def _read(stream: socket.socket, size: int) -> bytes:
    try:
        return stream.recv(size)
    except OSError:
        return b""
