"""The real queue and real batchers, on a simulated clock."""

import itertools
from collections import Counter
from dataclasses import dataclass, replace

from tests.generate import random_tokens, request
from tests.rig import COST, make_batcher
from tokenlift.config.resolve import batching_fields
from tokenlift.config.settings import parse_settings
from tokenlift.engine.cost import StepCost
from tokenlift.engine.sequence import Sample
from tokenlift.protocol.request import Request
from tokenlift.protocol.scheduling import Report, Ticket
from tokenlift.scheduling.prefixes import prefix_hashes
from tokenlift.scheduling.queue import Queue


@dataclass
class Call:
    request: Request
    sent_at: float
    decoder: str | None = None
    is_degraded: bool = False
    started_at: float | None = None
    ended_at: float | None = None
    error: Exception | None = None
    num_tokens: int = 0
    num_requeues: int = 0


class Simulation:
    def __init__(self, num_decoders=1, num_rows=8, num_pages=4096, cost=COST, **args):
        self._num_pages = num_pages
        self.settings = parse_settings({"engine": {"max_batch_size": num_rows}, **args})
        self.queue, self.cost, self.now = Queue(self.settings), StepCost(cost), 0.0
        self.calls, self.served = {}, Counter()
        self.batchers, self._free_at, self._arrived = {}, {}, {}
        self._numbers, self._ticked_at = itertools.count(), 0.0
        for _ in range(num_decoders):
            self.add_decoder()

    def add_decoder(self):
        name = f"decoder {next(self._numbers)}"
        fields = batching_fields(self.settings) | {"page_size": 16, "max_step_tokens": 512}
        self.batchers[name], _, _ = make_batcher(self.cost, self._num_pages, **fields)
        self._free_at[name], self._arrived[name] = self.now, []
        self._report(name, is_busy=False)

    def send(self, tenant, prompt=20, output=30, count=1, prefix=()):
        calls = []
        for number in itertools.islice(self._numbers, count):
            one = request(number, [*prefix, *random_tokens(prompt, seed=number)], output)
            calls.append(Call(replace(one, tenant=tenant), self.now))
            self.calls[one.id] = calls[-1]
            self._enqueue(calls[-1])
        return calls

    def run(self, seconds, each_step=lambda: None):
        end = self.now + seconds
        while self.now < end:
            name = min(self._free_at, key=self._free_at.get)
            self.now = self._free_at[name]
            each_step()
            self._step(name)
            if self.now >= self._ticked_at + 0.25:
                self._ticked_at = self.now
                self._reject(self.queue.tick(self.now))

    def _step(self, name):
        batcher = self.batchers[name]
        batch = batcher.plan(self.now)
        self._free_at[name] = self.now + (self.cost.step_s(batch) if batch else 0.02)
        for progress in self._commit(name, batch) if batch else ():
            call = self.calls[progress.request_id]
            if progress.finish == "requeued":
                call.num_requeues += 1
                self._enqueue(call, is_resumed=True, is_admitted=True)
                continue
            if call.num_tokens == 0:
                call.started_at = self.now
                self.served[call.request.tenant.name] += len(call.request.prompt)
            call.num_tokens += 1
            self.served[call.request.tenant.name] += 1
            call.ended_at = self.now if progress.finish else None
        self._report(name, is_busy=bool(batch))

    def _commit(self, name, batch):
        return self.batchers[name].commit([[Sample(5)] * chunk.num_logits for chunk in batch])

    def _shares(self, name, is_busy):
        return {"utilization": float(is_busy)}

    def _report(self, name, is_busy):
        arrived, self._arrived[name] = tuple(self._arrived[name]), []
        load = self.batchers[name].load()
        self.queue.update(Report(name, load, arrived, **self._shares(name, is_busy)))
        self._grant()

    def _enqueue(self, call, **flags):
        one = call.request
        left = one.sampling.max_tokens - call.num_tokens
        prefix = prefix_hashes(one.prompt, one.tenant.name)
        size = len(one.prompt) + call.num_tokens
        ticket = Ticket(one.id, size, left, left, prefix, one.tenant, may_degrade=True, **flags)
        self._reject(self.queue.add(ticket, self.now))
        self._grant()

    def _grant(self):
        for grant in self.queue.grant(self.now):
            call = self.calls[grant.request_id]
            call.decoder, call.is_degraded = grant.decoder_id, grant.is_degraded
            resumed = replace(call.request, output=[5] * call.num_tokens, priority=grant.priority)
            self.batchers[grant.decoder_id].add(resumed, self.now)
            self._arrived[grant.decoder_id].append(grant.request_id)

    def _reject(self, rejections):
        for name, error in rejections.items():
            self.calls[name].error, self.calls[name].ended_at = error, self.now
