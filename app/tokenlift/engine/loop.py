"""The thread that steps an Engine, and the inbox through which other threads reach it."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from tokenlift.engine.engine import Engine
from tokenlift.engine.sequence import Constraint, failure
from tokenlift.protocol.request import Progress, Request
from tokenlift.protocol.scheduling import HEARTBEAT_S, Load

log = logging.getLogger(__name__)

# For its process: the engine's thread needs the GIL between steps, and by default waits 5 ms.
SWITCH_INTERVAL_S = 0.0005
_SETTLE_S = 0.05  # before idle work, so that the last reply has left


class Update(NamedTuple):
    progress: list[Progress]
    load: Load | None  # when it changed in a way that could change a grant, or is getting old
    arrived: list[str]  # the requests that this load is the first to count


class _Arrival(NamedTuple):
    request: Request
    constraints: Future[list[Constraint]] | None = None  # done


_Message = _Arrival | str | None  # a request to start, the id of one to cancel, or None to stop


class EngineLoop:
    """`publish` and `crash` are called from the engine's thread."""

    def __init__(
        self,
        engine: Engine,
        publish: Callable[[Update], object],
        crash: Callable[[Exception], object],
    ) -> None:
        self._engine = engine
        self._publish = publish
        self._crash = crash
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        # Constraints are built in other threads, where a ban never waits for a grammar.
        self._ban_executor = ThreadPoolExecutor(1, "bans")
        self._grammar_executor = ThreadPoolExecutor(4, "grammars")
        self._preparing: dict[str, Future[list[Constraint]]] = {}
        self._lock = threading.RLock()
        self.current_step: int | None = None  # its number, while one runs
        # The idle time so far, and the start of the current wait. As one tuple, other threads read
        # both at once.
        self._idle: tuple[float, float | None] = 0.0, None
        self._is_requeueing = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def busy_clock_s(self) -> float:
        """A clock that stands still while the loop waits for requests."""
        idle_s, since = self._idle
        return (since or time.monotonic()) - idle_s

    def submit(self, request: Request) -> None:
        if not self._engine.is_constrained(request):
            self._post(_Arrival(request))
            return
        executor = self._grammar_executor if request.grammar else self._ban_executor
        future = self._preparing[request.id] = executor.submit(self._engine.prepare, request)
        future.add_done_callback(lambda done: self._post_prepared(_Arrival(request, done)))

    def cancel(self, request_id: str) -> None:
        with self._lock:
            if future := self._preparing.pop(request_id, None):
                future.cancel()
            self._inbox.put(request_id)

    def requeue_waiting(self) -> None:
        """After the next step, requeue the requests that it had no room for."""
        self._is_requeueing = self._engine.has_work

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        self._ban_executor.shutdown(cancel_futures=True)
        self._grammar_executor.shutdown(cancel_futures=True)

    def _post_prepared(self, arrival: _Arrival) -> None:
        with self._lock:
            if self._preparing.pop(arrival.request.id, None):
                self._post(arrival)

    def _post(self, arrival: _Arrival) -> None:
        if not (
            arrival.constraints
            and (arrival.constraints.cancelled() or arrival.constraints.exception())
        ):
            self._engine.announce(arrival.request.id)
        self._inbox.put(arrival)

    def _run(self) -> None:
        try:
            self._serve()
        except Exception as error:
            log.exception("The engine has stopped")
            self._crash(error)

    def _serve(self) -> None:
        was_prefilling, reported_at = False, 0.0
        for number in itertools.count():
            progress, arrived, messages = [], [], self._take_messages()
            for message in messages:
                if message is None:
                    return
                if isinstance(message, str):
                    self._engine.cancel(message)
                    continue
                request, constraints = message
                arrived.append(request.id)
                try:
                    self._engine.add(request, constraints.result() if constraints else None)
                except Exception as error:
                    progress.append(failure(request.id, error))

            self.current_step = number
            progress += self._engine.step()
            self.current_step = None
            if self._is_requeueing:
                self._is_requeueing = False
                progress += self._engine.requeue_waiting()

            load, now = None, time.monotonic()
            is_stale = was_prefilling or now - reported_at > HEARTBEAT_S
            if messages or is_stale or any(update.finish for update in progress):
                load, reported_at = self._engine.load(), now
                was_prefilling = any(group.pending_prefill_s for group in load.groups)
            if progress or load:
                self._publish(Update(progress, load, arrived))

    def _take_messages(self) -> list[_Message]:
        """All that is in the inbox, after waiting for some if no step is due."""
        messages: list[_Message] = []
        timeout_s = self._engine.hold_s if self._engine.has_work else None
        if timeout_s != 0:
            idle_s, since = self._idle[0], time.monotonic()
            self._idle = idle_s, since
            messages = self._wait_while_idle() if timeout_s is None else self._wait(timeout_s)
            self._idle = idle_s + time.monotonic() - since, None
        while not self._inbox.empty():
            messages.append(self._inbox.get())
        return messages

    def _wait_while_idle(self) -> list[_Message]:
        messages = self._wait(_SETTLE_S)
        while not messages:
            messages = self._wait(0 if self._engine.touch_page() else None)
        return messages

    def _wait(self, timeout_s: float | None) -> list[_Message]:
        try:
            return [self._inbox.get(timeout=timeout_s)]
        except queue.Empty:
            return []
