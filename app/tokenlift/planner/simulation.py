"""Plays a workload through the server's own queue and batchers, on a simulated clock."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from tokenlift.api.auth import terms_of
from tokenlift.bench.result import Outcome, Result
from tokenlift.bench.schedule import Call, Schedule
from tokenlift.config.engine_config import EngineConfig
from tokenlift.config.resolve import batching_fields
from tokenlift.config.settings import Settings
from tokenlift.engine.batcher import Batcher
from tokenlift.engine.cost import StepCost, StepPacer, work_of
from tokenlift.engine.kv_cache.manager import KVCache
from tokenlift.engine.sequence import Batch, Sample
from tokenlift.models.checkpoint.random_weights import RandomCheckpoint
from tokenlift.planner.replica import Replica
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Progress, Request, Sampling, Tenant
from tokenlift.protocol.scheduling import HEARTBEAT_S, Report, Ticket
from tokenlift.scheduling.prefixes import prefix_hashes
from tokenlift.scheduling.queue import Queue, Rejections

_TICK_S = 0.25
_REQUEST_S = 0.006  # in the Ingress and the Scheduler, where no record says otherwise
_ANY_TOKEN = [Sample(0)]


@dataclass
class _Decoder:
    name: str
    batcher: Batcher
    cost: StepCost  # what the batcher believes, and learns as the real one does
    inbox: list[Request] = field(default_factory=list)
    arrived: list[str] = field(default_factory=list)
    is_stepping: bool = False
    has_news: bool = False
    reported_at: float = 0.0


@dataclass
class _Flight:
    request: Request
    result: Result
    then: Callable[[], object]
    decoder: _Decoder | None = None
    first_step_at: float = 0.0


class Simulation:
    """With a fixed number of replicas, and no drafts."""

    def __init__(self, replica: Replica, settings: Settings, num_replicas: int) -> None:
        self.now = self.busy_s = 0.0
        self._replica, self._settings, self._queue = replica, settings, Queue(settings)
        self._request_s = replica.fit.request if replica.fit else _REQUEST_S
        self._tenants = {tenant.name: terms_of(tenant, settings) for tenant in settings.tenants}
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._numbers = itertools.count()
        self._flights: dict[str, _Flight] = {}
        device = {"device": "cuda" if replica.device.is_gpu else "cpu"}
        on_device = settings.model_copy(
            update={"engine": settings.engine.model_copy(update=device)}
        )
        self._config = EngineConfig(
            checkpoint=RandomCheckpoint(replica.model),
            max_context=replica.model.max_positions,
            page_size=replica.page_size,
            num_pages=None,
            **batching_fields(on_device),
        )
        self._layout = replace(self._config.cache_layout, groups=replica.cache_groups)
        room_bytes = int(replica.usable_bytes - replica.weight_bytes)
        room = self._layout.pages_within(room_bytes) * self._layout.page_size
        asked = settings.engine.kv_cache_tokens
        self._cache_tokens = room if asked == "auto" else asked
        if not 0 < self._cache_tokens <= room:
            weights_gb, usable_gb = replica.weight_bytes / 1e9, replica.usable_bytes / 1e9
            raise SetupError(
                f"The weights take {weights_gb:.1f} of {usable_gb:.1f} GB, which leaves a cache of "
                f"{room:,} tokens. That is too little."
            )
        self._decoders = {str(index): self._decoder(str(index)) for index in range(num_replicas)}
        for decoder in self._decoders.values():
            self._report(decoder)

    def play(self, schedule: Schedule, show: Callable[[int], object] = int) -> list[Result]:
        self._workload, self._show = schedule.workload, show
        self._play(iter(schedule.primers()), 4, None)
        self.busy_s = 0.0
        return self._play(iter(schedule), schedule.num_users, schedule.workload.duration_s)

    def _play(
        self, calls: Iterator[Call], num_users: int | None, duration_s: float | None
    ) -> list[Result]:
        start, results = self.now, list[Result]()

        def go_on() -> None:
            is_in_time = not duration_s or self.now - start < duration_s
            if is_in_time and (call := next(calls, None)):
                results.append(self._send(call, go_on))

        def arrive(call: Call | None) -> None:
            if call:
                results.append(self._send(call, int))
            if following := next(calls, None):
                self._at(start + (following.at_s or 0), partial(arrive, following))

        def tick() -> None:
            self._reject(self._queue.tick(self.now))
            self._grant()
            self._show(len(results) - len(self._flights))
            if self._events or self._flights:
                self._at(self.now + _TICK_S, tick)

        for begin in [go_on] * num_users if num_users else [partial(arrive, None)]:
            begin()
        tick()
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            event()
        return results

    def _at(self, time_s: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time_s, next(self._numbers), event))

    def _send(self, call: Call, then: Callable[[], object]) -> Result:
        prompt = [call.prefix or 0] * self._workload.prefix_tokens
        prompt += [call.seed % 2**31] * call.prompt_tokens
        anyone = Tenant(max_wait_s=self._settings.scheduling.max_queue_wait_s)
        tenant = self._tenants.get(call.tenant, anyone)
        request = Request(
            str(next(self._numbers)), prompt, Sampling(call.output_tokens), tenant=tenant
        )
        result = Result(call, self.now, num_prompt_tokens=len(prompt))
        self._flights[request.id] = _Flight(request, result, then)
        self._at(self.now + self._request_s, partial(self._enqueue, request.id))
        if give_up_s := self._workload.give_up_s:
            self._at(self.now + give_up_s, partial(self._give_up, request.id))
        return result

    def _enqueue(self, name: str, is_resumed: bool = False) -> None:
        if not (flight := self._flights.get(name)):
            return None
        request, num_done = flight.request, len(flight.result.token_times)
        length, left = len(request.prompt) + num_done, request.sampling.max_tokens - num_done
        if length + left > self._cache_tokens:
            return self._end(name, "failed")
        prefix = prefix_hashes(request.prompt, request.tenant.name)
        ticket = Ticket(name, length, left, left, prefix, request.tenant)
        ticket = replace(ticket, is_resumed=is_resumed, is_admitted=is_resumed)
        flight.decoder = None
        self._reject(self._queue.add(ticket, self.now))
        return self._grant()

    def _grant(self) -> None:
        for grant in self._queue.grant(self.now):
            flight = self._flights[grant.request_id]
            flight.decoder = decoder = self._decoders[grant.decoder_id]
            output = [0] * len(flight.result.token_times)
            decoder.inbox.append(replace(flight.request, output=output, priority=grant.priority))
            self._at(self.now, partial(self._step, decoder))

    def _give_up(self, name: str) -> None:
        if flight := self._flights.get(name):
            self._queue.withdraw(name)
            if decoder := flight.decoder:
                decoder.batcher.cancel(name)
                decoder.has_news = True
                self._at(self.now, partial(self._step, decoder))
            self._end(name, "cancelled")

    def _reject(self, rejections: Rejections) -> None:
        for name in rejections:
            self._end(name, "refused")

    def _end(self, name: str, outcome: Outcome) -> None:
        flight = self._flights.pop(name)
        flight.result.outcome, flight.result.ended_at = outcome, self.now
        flight.then()

    def _decoder(self, name: str) -> _Decoder:
        layout, replica = self._layout, self._replica
        cost = StepCost(replica.first_estimates, replica.model.weight_reads)
        cache = KVCache(layout, layout.pages_for(self._cache_tokens), self._config.prefix_cache)
        return _Decoder(name, Batcher(StepPacer(cost, self._config), cache), cost)

    def _step(self, decoder: _Decoder) -> None:
        if decoder.is_stepping:
            return
        mail, decoder.inbox, batcher = decoder.inbox, [], decoder.batcher
        for request in mail:
            decoder.arrived.append(request.id)
            if request.id in self._flights:
                batcher.add(request, self.now)
        if batch := batcher.plan(self.now):
            decoder.is_stepping, step_s = True, self._replica.step_s(work_of(batch))
            self._at(self.now + step_s, partial(self._land, decoder, batch, step_s))
        elif hold_s := batcher.hold_s(self.now):
            self._at(self.now + hold_s + 1e-6, partial(self._step, decoder))
        if not batch and (decoder.arrived or decoder.has_news):
            self._report(decoder)

    def _land(self, decoder: _Decoder, batch: Batch, step_s: float) -> None:
        self.busy_s += step_s
        decoder.cost.observe(batch, step_s)
        for chunk in batch:
            if (flight := self._flights.get(chunk.sequence.request.id)) and chunk.is_first:
                flight.first_step_at = self.now - step_s
        progress = decoder.batcher.commit([_ANY_TOKEN * chunk.num_logits for chunk in batch])
        for one in progress:
            self._take(one)
        is_stale = self.now - decoder.reported_at > HEARTBEAT_S
        has_changed = any(one.finish for one in progress) or any(c.count > 1 for c in batch)
        decoder.is_stepping = False
        self._step(decoder)  # a real one doesn't wait for the Scheduler's answer either
        if is_stale or has_changed or decoder.has_news:
            self._report(decoder)

    def _take(self, progress: Progress) -> None:
        if progress.finish == "requeued":
            self._enqueue(progress.request_id, is_resumed=True)
        elif flight := self._flights.get(progress.request_id):
            if not flight.result.token_times:
                flight.result.num_cached_tokens = progress.num_cached_tokens
                flight.result.timings["prefill_ms"] = 1000 * (self.now - flight.first_step_at)
            flight.result.token_times.append(self.now)
            if progress.finish:
                self._end(progress.request_id, "completed")

    def _report(self, decoder: _Decoder) -> None:
        arrived, held = tuple(decoder.arrived), tuple(request.id for request in decoder.inbox)
        decoder.arrived, decoder.has_news, decoder.reported_at = [], False, self.now
        self._queue.update(Report(decoder.name, decoder.batcher.load(), arrived, held=held))
        self._grant()
