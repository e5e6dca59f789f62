"""Continuous batching: which sequences each step runs, and how their prefill is chunked.

This is policy alone, with no tensors, I/O or clock. The KVCache decides about pages.
"""

import bisect
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from tokenlift.engine.cost import StepPacer
from tokenlift.engine.kv_cache.manager import KVCache, PageCopy
from tokenlift.engine.sequence import Batch, Chunk, Constraint, Outcomes, Sample, Sequence, failure
from tokenlift.engine.tenant_loads import TenantTotals, tenant_loads
from tokenlift.protocol.request import Progress, Request
from tokenlift.protocol.scheduling import Load


@dataclass
class Stats:
    num_computed_tokens: int = 0
    num_preemptions: int = 0
    num_priority_preemptions: int = 0  # of those, for a higher priority and not for want of pages


def _priority_key(sequence: Sequence) -> int:
    return -sequence.request.priority


class Batcher:
    """Packs requests into flat batches: by priority, then first come first served.

    Every request must fit the cache by itself. The first in that order is never preempted, so it
    always ends, and so does each of the others in turn. Batches are committed in the order they
    were planned, and at most two are in flight.
    """

    def __init__(self, pacer: StepPacer, cache: KVCache) -> None:
        self.stats = Stats()
        self._pacer, self._config, self._cache = pacer, pacer.config, cache
        self._sequences: dict[str, Sequence] = {}
        self._waiting: list[Sequence] = []  # both in order of priority, then of age
        self._running: list[Sequence] = []
        self._requeued: list[Progress] = []
        self._free_rows = list(reversed(range(self._config.num_rows)))
        self._in_flight: deque[Batch] = deque()
        self._is_sealed = False  # a static batch has begun to decode
        self._step_s = pacer.step_s([])
        self._totals = TenantTotals()

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._in_flight or self._requeued)

    @property
    def waiting(self) -> list[Sequence]:
        return list(self._waiting)

    def add(
        self, request: Request, now: float = 0.0, constraints: Iterable[Constraint] = ()
    ) -> None:
        if request.id in self._sequences:
            raise ValueError(f"request {request.id} is already running")
        sequence = Sequence(request, self._cache.page_size, now, constraints)
        self._sequences[request.id] = sequence
        bisect.insort_right(self._waiting, sequence, key=_priority_key)

    def continue_beam(
        self, parent_id: str, request: Request, now: float, constraints: list[Constraint]
    ) -> list[PageCopy]:
        """Continues a paused beam with one more token: as the same sequence, or as a fork of it.

        A fork that finds no row or no page waits, as a new request does.
        """
        parent = self._sequences.get(parent_id)
        if parent and parent_id == request.id:
            parent.tokens.append(request.output[-1])
            parent.request, parent.constraints = request, constraints
            return []
        self.add(request, now, constraints)
        child = self._sequences[request.id]
        if not (parent and self._has_free_row(self._num_rows())):
            return []
        if (copies := self._cache.fork(parent, child)) is None:
            return []
        self._start(child)
        return copies

    def cancel(self, request_id: str) -> None:
        if sequence := self._sequences.get(request_id):
            self._end(sequence)

    def requeue_waiting(self) -> list[Progress]:
        """Requeues the requests that wait behind running ones, so that they can run elsewhere."""
        movable = [s for s in self._waiting if not (s.is_beam and s.request.output)]
        return [self._requeue(sequence) for sequence in movable if self._running]

    def hold_s(self, now: float) -> float:
        """How much longer an idle engine waits for more requests, to start a better batch."""
        if self._running or self._in_flight or not self._waiting:
            return 0.0
        num_waiting, num_rows = len(self._waiting), self._num_rows()
        preferred = self._config.preferred_batch_sizes
        if num_waiting in preferred or num_waiting >= min(
            num_rows, max(preferred, default=num_rows)
        ):
            return 0.0
        waited_s = now - min(sequence.arrived_at for sequence in self._waiting)
        return max(0.0, self._config.max_queue_delay_s - waited_s)

    def plan(self, now: float = 0.0) -> Batch:
        """The next step: a token for each sequence that decodes, then chunks of prefill."""
        if self.hold_s(now):
            return []
        self._requeue_starved(now)
        batch = self._plan_static() if self._config.is_static else self._plan_continuous()
        if batch:
            self._in_flight.append(batch)
        elif not self._in_flight and (paused := [s for s in self._running if s.is_paused]):
            # All running beams are paused for a sibling that has no pages. Preempt one, or none
            # can go on.
            self._remove(paused[-1])
            return self.plan(now)
        return batch

    def withdraw(self) -> None:
        """Take back the batch that has just been planned."""
        for chunk in self._in_flight.pop():
            chunk.sequence.withdraw(chunk)

    def reserve_drafts(self, sequence: Sequence, num_drafts: int) -> int:
        """Returns how many of the drafts got slots. Each other sequence keeps a spare page."""
        if sequence.num_launched + num_drafts > sequence.num_slots:
            self._cache.grow(sequence, sequence.num_launched + num_drafts, len(self._running) - 1)
        return min(num_drafts, sequence.num_slots - sequence.num_launched)

    def take_requeued(self) -> list[Progress]:
        """The requests that planning has requeued since the last call."""
        requeued, self._requeued = self._requeued, []
        return requeued

    def commit(self, outcomes: Outcomes) -> list[Progress]:
        """Take in the results of the oldest batch in flight."""
        progress = self.take_requeued()
        for chunk, outcome in zip(self._in_flight.popleft(), outcomes, strict=True):
            sequence = chunk.sequence
            sequence.num_computed += chunk.count
            self.stats.num_computed_tokens += chunk.count
            if sequence.has_ended:
                self._free(sequence)
            elif update := self._advance(chunk, outcome):
                progress.append(update)
                self._totals.output[sequence.request.tenant.name] += len(update.tokens)
                if update.finish:
                    self._end(sequence)
        for chunk in self._in_flight[0] if self._in_flight else ():
            if chunk.unverified and not chunk.sequence.has_ended:
                chunk.sequence.settle(chunk)
        return progress

    def load(self) -> Load:
        cost, length = self._pacer.cost, self._mean_length()
        is_sealed = self._is_sealed and self._running
        num_rows = len(self._running) if is_sealed else self._num_rows()
        return Load(
            num_rows=num_rows,
            groups=tenant_loads(self._sequences.values(), cost),
            totals=self._totals.totals(),
            cache=self._cache.load(len(sequence.tokens) for sequence in self._waiting),
            one_row_s=cost.decode_s(1, length),
            full_step_s=cost.decode_s(num_rows, num_rows * length),
            row_s=cost.row_s(length),
            prompt_token_s=cost.seconds.token,
            step_s=self._step_s,
            batch_limit=min((s.batch_limit for s in self._sequences.values()), default=math.inf),
            num_waiting=len(self._waiting),
        )

    def _num_rows(self) -> int:
        if not self._config.follows_slo:
            return self._config.num_rows
        return min(self._config.num_rows, self._pacer.num_rows_within_tpot(self._mean_length()))

    def _mean_length(self) -> int:
        return sum(len(s.tokens) for s in self._sequences.values()) // max(1, len(self._sequences))

    def _plan_continuous(self) -> Batch:
        self._preempt_for_priority()
        decodes = self._plan_decodes()
        self._admit()
        pending = [one for one in self._running if one.num_launched < len(one.tokens)]
        return decodes + self._chunk_prefills(pending, decodes)

    def _plan_static(self) -> Batch:
        """Prefills every member's prompt, then decodes until the longest member ends."""
        if not (self._is_sealed and self._running):
            self._admit()
            for sequence in self._running:
                if sequence.num_unscheduled > 1:
                    self._prepare_prefill(sequence)
            pending = [sequence for sequence in self._running if sequence.num_unscheduled > 1]
            self._is_sealed = not pending
            if pending:
                return self._chunk_prefills(pending, [])
        return self._plan_decodes()

    def _requeue_starved(self, now: float) -> None:
        """Requeues requests that have waited `ageing_s` behind higher priorities.

        Here they could wait for ever. In the Scheduler's queue their priority rises with age.
        """
        while self._waiting and _priority_key(last := self._waiting[-1]) > _priority_key(
            self._waiting[0]
        ):
            if now - last.arrived_at < self._config.ageing_s:
                return
            self._requeued.append(self._requeue(last))

    def _preempt_for_priority(self) -> None:
        """Requeues running requests for a waiting one of a higher priority, the youngest first."""
        while (
            self._waiting
            and self._running
            and _priority_key(self._waiting[0]) < _priority_key(self._running[-1])
        ):
            if self._admit_first(self._num_rows()):
                continue
            if len(self._running) + len(self._free_rows) < self._config.num_rows:
                return  # a step in flight is about to free a row, and its pages
            self._requeued.append(self._requeue(self._running[-1]))
            self.stats.num_preemptions += 1
            self.stats.num_priority_preemptions += 1

    def _requeue(self, sequence: Sequence) -> Progress:
        self._remove(sequence)
        return Progress(sequence.request.id, (), "requeued")

    def _plan_decodes(self) -> Batch:
        """Schedules a token for each sequence that decodes, and gets pages for those in prefill.

        One loop does both, so that all get their pages in order of priority.
        """
        batch: Batch = []
        # Preemption shortens the list from its end, and so spares those already planned.
        for sequence in self._running:
            if (num_unscheduled := sequence.num_unscheduled) > 1:
                self._prepare_prefill(sequence)
            elif num_unscheduled and sequence.is_ready and self._reserve_next_slot(sequence, batch):
                batch.append(sequence.launch(1))
        return batch

    def _prepare_prefill(self, sequence: Sequence) -> None:
        """Looks its prefix up again, and allocates its next pages in the windowed groups."""
        self._cache.reuse_prefix(sequence)
        if sequence.num_slots < len(sequence.tokens):
            self._cache.grow(sequence, len(sequence.tokens), len(self._running) - 1)
            self._reserve_next_slot(sequence, [])

    def _reserve_next_slot(self, sequence: Sequence, planned: Batch) -> bool:
        """Gets a slot for its next token. That may preempt the last running ones, or itself."""
        while sequence.num_launched >= sequence.num_slots:
            self._cache.grow(sequence, sequence.num_launched + 1)
            if sequence.num_launched < sequence.num_slots:
                break
            # A step in flight may write to the victim's pages, or free some: let it land.
            if self._in_flight or self._cache.is_state_coming(sequence, planned):
                return False
            self._preempt(victim := self._running[-1])
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.is_paused:  # its search adds it again, if it goes on
            self._remove(sequence)
            return
        self._running.remove(sequence)
        self._free(sequence)
        sequence.was_preempted = True
        bisect.insort_left(self._waiting, sequence, key=_priority_key)
        self.stats.num_preemptions += 1

    def _admit(self) -> None:
        num_rows = self._num_rows() if self._waiting else 0
        while self._waiting and self._admit_first(num_rows):
            pass

    def _admit_first(self, num_rows: int) -> bool:
        """Gives the first waiting request a row and its pages, if both are free."""
        if not self._has_free_row(num_rows):
            return False
        sequence = self._waiting[0]
        # Each running request needs a spare page, or the newcomer would be preempted at once.
        if not self._cache.admit(sequence, num_others=len(self._running)):
            if not sequence.was_preempted:
                sequence.num_cached = 0
            return False
        self._start(sequence)
        return True

    def _has_free_row(self, num_rows: int) -> bool:
        return bool(self._free_rows) and len(self._running) < num_rows

    def _start(self, sequence: Sequence) -> None:
        sequence.row = self._free_rows.pop()
        self._waiting.remove(sequence)
        bisect.insort_right(self._running, sequence, key=_priority_key)

    def _chunk_prefills(self, pending: list[Sequence], decodes: Batch) -> Batch:
        """Chunked prefill: cuts each prompt to what is left of the step's budget.

        The oldest prompt of the highest priority is sure of half the budget. The others go next,
        by priority and then the shortest first. What they leave goes to the oldest too.
        """
        if not (pending := [one for one in pending if one.is_ready and one.num_computable]):
            return []
        self._step_s, budget = self._pacer.step_s(decodes), self._pacer.prefill_budget(decodes)
        # Sequences with a common prefix compute it once: one claims each page, and the others wait.
        claims: dict[bytes, Sequence] = {}
        for chunk in (chunk for batch in self._in_flight for chunk in batch):
            self._claim(claims, chunk.sequence, chunk.start, chunk.count)
        pending = [one for one in pending if not self._waits_for_prefix(claims, one)]
        if not pending or budget.num_tokens == 0:
            return []

        oldest, *others = pending
        reserved = max(1, budget.affordable(oldest, share=0.5))
        budget.spend(oldest, reserved)
        self._claim(claims, oldest, oldest.num_launched, reserved)
        batch = []
        for sequence in sorted(
            others, key=lambda other: (_priority_key(other), other.num_unscheduled)
        ):
            if self._waits_for_prefix(claims, sequence):
                continue
            if count := budget.affordable(sequence):
                budget.spend(sequence, count)
                self._claim(claims, sequence, sequence.num_launched, count)
                batch.append(self._launch_prefill(sequence, count))
        budget.refund(oldest, reserved)  # so that its chunk is sized as one piece
        return [self._launch_prefill(oldest, max(reserved, budget.affordable(oldest))), *batch]

    def _launch_prefill(self, sequence: Sequence, count: int) -> Chunk:
        self._cache.place_states(sequence, count, len(self._running) - 1)
        return sequence.launch(count)

    def _claim(
        self, claims: dict[bytes, Sequence], sequence: Sequence, start: int, count: int
    ) -> None:
        """Notes the full pages that a chunk works on, which others will be able to reuse."""
        if self._cache.caches_prefixes:
            size = self._cache.page_size
            end = min(-(-(start + count) // size), len(sequence.tokens) // size)
            for index in range(start // size, end):
                claims.setdefault(sequence.prefix_hash(index), sequence)

    def _waits_for_prefix(self, claims: dict[bytes, Sequence], sequence: Sequence) -> bool:
        """Whether another sequence is computing this one's next page, which will then be cached."""
        index = sequence.num_launched // self._cache.page_size
        if not claims or index >= sequence.num_reusable_pages:
            return False
        return claims.get(sequence.prefix_hash(index), sequence) is not sequence

    def _advance(self, chunk: Chunk, outcome: list[Sample] | Exception) -> Progress | None:
        """Whatever goes wrong with one request's step ends that request, and no other."""
        sequence = chunk.sequence
        try:
            if isinstance(outcome, Exception):
                raise outcome
            progress = sequence.advance(chunk, outcome)  # it rolls back rejected drafts
            self._cache.commit(sequence, chunk.start)
            return progress
        except Exception as error:
            return failure(sequence.request.id, error)

    def _end(self, sequence: Sequence) -> None:
        num_output = len(sequence.tokens) - len(sequence.request.prompt)
        if num_output and not sequence.is_beam:
            self._totals.end(sequence.request.tenant.name, num_output)
        self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        (self._running if sequence.row >= 0 else self._waiting).remove(sequence)
        sequence.has_ended = True
        self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        """Free a sequence's row and pages, unless a step in flight still uses them."""
        if sequence.is_in_flight:
            return
        self._cache.free(sequence)
        if sequence.row >= 0:
            self._free_rows.append(sequence.row)
        sequence.row, sequence.is_row_written = -1, False
