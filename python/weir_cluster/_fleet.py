"""The executor as a job manager.

Its threads talk to the cluster, so that dispatching never waits.
"""

import contextlib
import queue
import sys
import threading
from collections.abc import Callable, Sequence

from ._tls import Bridge
from ._wire import DIRECTIONS
from .errors import GrantGone, WeirError
from .events import Event
from .job_manager import JobManager, Request

WORKER = "import sys; from weir_cluster._worker import serve; serve(sys.argv[1], int(sys.argv[2]))"


class Fleet:
    def __init__(
        self,
        job: JobManager,
        request: Request,
        address: str,
        hear: Callable[[Event | WeirError], None],
    ) -> None:
        self.job, self._request, self._address, self._hear = job, request, address, hear
        self._wanted = self._asked = 0
        self._bridge = Bridge(address, *identity) if (identity := job._identity()) else None
        self._is_cut_off = False
        self._orders: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._acting = threading.Thread(target=self._act, name="weir-orders", daemon=True)
        self._acting.start()
        threading.Thread(target=self._listen, name="weir-events", daemon=True).start()

    def want(self, count: int) -> None:
        if count != self._wanted:
            self._wanted = count
            self._orders.put(self._ask)

    def start_worker(self, grant: int) -> None:
        env = {DIRECTIONS: self._bridge.directions} if self._bridge else {}

        def start() -> None:
            # If the grant has gone, an event says so.
            with contextlib.suppress(GrantGone):
                self.job.launch(
                    grant, [sys.executable, "-u", "-c", WORKER, self._address, str(grant)], env=env
                )

        self._orders.put(start)

    def give_back(self, grant: int) -> None:
        self._orders.put(lambda: self.job.give_back(grant, again=True))

    def trade(
        self, keep: Sequence[int], give_up: Sequence[int], done: Callable[[bool], None]
    ) -> None:
        def answer() -> None:
            try:
                self.job.answer_recall(keep=keep, give_up=give_up)
            except WeirError:
                done(False)
            else:
                done(True)

        self._orders.put(answer)

    def close(self, failure: str | None) -> None:
        self._orders.put(None)
        self._acting.join()
        try:
            if not self._is_cut_off:
                self.job.close(failure)
        finally:
            self.job.detach()
            if self._bridge:
                self._bridge.close()

    def _ask(self) -> None:
        # Only the latest count matters, however many changes have queued up.
        if (count := self._wanted) != self._asked:
            self._request.set(count)
            self._asked = count

    def _act(self) -> None:
        while order := self._orders.get():
            if not self._is_cut_off:
                self._guard(order)

    def _listen(self) -> None:
        self._guard(lambda: any(map(self._hear, self.job.events())))

    def _guard(self, work: Callable[[], object]) -> None:
        try:
            work()
        except WeirError as error:
            self._is_cut_off |= error.code in ("no_cluster", "unavailable")
            # The job's last event says why it ended.
            if error.code != "job_ended":
                self._hear(error)
        except Exception as error:
            self._hear(WeirError("system", f"the executor crashed: {error!r}"))
