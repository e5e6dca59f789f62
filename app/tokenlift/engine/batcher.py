"""Decides what each step computes. Policy alone: no tensors, no I/O and no clock."""

import bisect
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from tokenlift.engine.budget import Pace
from tokenlift.engine.ledger import Ledger, tenant_loads
from tokenlift.engine.pages import PagePool
from tokenlift.engine.policy import Policy
from tokenlift.engine.sequence import Batch, Chunk, Constraint, Outcomes, Sample, Sequence, failure
from tokenlift.protocol.request import Progress, Request
from tokenlift.protocol.scheduling import Load


@dataclass
class Stats:
    num_computed_tokens: int = 0
    num_preemptions: int = 0
    num_priority_preemptions: int = 0  # of those, for a higher priority and not for want of pages


def _rank(sequence: Sequence) -> int:
    return -sequence.request.priority


class Batcher:
    """Packs requests into flat batches: by priority, then first come first served.

    Every request must fit the cache by itself. The first in that order is never preempted, so it
    always ends, and so does each of the others in turn. Batches are committed in the order they
    were planned.
    """

    def __init__(
        self, pace: Pace, policy: Policy, num_pages: int, page_size: int, prefix_cache: bool
    ) -> None:
        self.pool = PagePool(num_pages)
        self.stats = Stats()
        self._pace = pace
        self._policy = policy
        self._page_size = page_size
        self._prefix_cache = prefix_cache
        self._sequences: dict[str, Sequence] = {}
        self._waiting: list[Sequence] = []  # both in order of rank, then of age
        self._running: list[Sequence] = []
        self._evicted: list[Progress] = []
        self._free_rows = list(reversed(range(policy.num_rows)))
        self._in_flight: deque[Batch] = deque()
        self._is_sealed = False  # a static batch has begun to decode
        self._step_s = pace.step_s([])
        self._ledger = Ledger()

    @property
    def has_work(self) -> bool:
        return bool(self._sequences or self._in_flight or self._evicted)

    @property
    def waiting(self) -> list[Sequence]:
        return list(self._waiting)

    def add(
        self, request: Request, now: float = 0.0, constraints: Iterable[Constraint] = ()
    ) -> None:
        if request.id in self._sequences:
            raise ValueError(f"request {request.id} is already running")
        sequence = Sequence(request, self._page_size, now, constraints)
        self._sequences[request.id] = sequence
        bisect.insort_right(self._waiting, sequence, key=_rank)

    def branch(
        self, parent_id: str, request: Request, now: float, constraints: list[Constraint]
    ) -> tuple[int, int] | None:
        """Go on from a paused beam with one more token: in its place, or on its pages in another.

        Returns a page to copy, and where to. With no room, the beam waits as a new request does.
        """
        parent = self._sequences.get(parent_id)
        if parent and parent_id == request.id:
            parent.tokens.append(request.output[-1])
            parent.request, parent.constraints = request, constraints
            return None
        self.add(request, now, constraints)
        has_place = self._free_rows and len(self._running) < self._num_rows()
        if not (parent and has_place and self.pool.num_free_pages):
            return None
        child = self._sequences[request.id]
        num_full, num_left = divmod(parent.num_computed, self._page_size)
        self.pool.hold(parent.pages[:num_full])
        child.pages = [*parent.pages[:num_full], self.pool.allocate()]
        child.inherit(parent)
        self._start(child)
        return (parent.pages[num_full], child.pages[num_full]) if num_left else None

    def cancel(self, request_id: str) -> None:
        if sequence := self._sequences.get(request_id):
            self._end(sequence)

    def requeue_waiting(self) -> list[Progress]:
        """Evict the requests that wait behind running ones, so that they can run elsewhere."""
        movable = [s for s in self._waiting if not (s.is_beam and s.request.output)]
        return [self._evict(sequence) for sequence in movable if self._running]

    def hold_s(self, now: float) -> float:
        """The time until the waiting requests start, unless more arrive."""
        if self._running or self._in_flight or not self._waiting:
            return 0.0
        waited_s = now - min(sequence.arrived_at for sequence in self._waiting)
        return self._policy.hold_s(len(self._waiting), self._num_rows(), waited_s)

    def plan(self, now: float = 0.0) -> Batch:
        """The next step: a token for all that decode, then prompts as far as the budget goes."""
        if self.hold_s(now):
            return []
        self._evict_overtaken(now)
        batch = self._plan_static() if self._policy.is_static else self._plan_continuous()
        if batch:
            self._in_flight.append(batch)
        elif not self._in_flight and (paused := [s for s in self._running if s.is_paused]):
            self._remove(paused[-1])  # it waits for a beam that waits for its room
            return self.plan(now)
        return batch

    def withdraw(self) -> None:
        """Take back the batch that has just been planned."""
        for chunk in self._in_flight.pop():
            chunk.sequence.withdraw(chunk)

    def make_room(self, sequence: Sequence, num_drafts: int) -> int:
        """Pages for as many of the drafts as can have them at no other request's expense."""
        num_missing = self._pages_for(sequence.num_launched + num_drafts) - len(sequence.pages)
        num_spare = self.pool.num_free_pages - len(self._running) + 1
        sequence.pages += [self.pool.allocate() for _ in range(min(num_missing, num_spare))]
        return min(num_drafts, len(sequence.pages) * self._page_size - sequence.num_launched)

    def take_evictions(self) -> list[Progress]:
        """The requests that planning has evicted since the last call."""
        evicted, self._evicted = self._evicted, []
        return evicted

    def commit(self, outcomes: Outcomes) -> list[Progress]:
        """Take in the results of the oldest batch in flight."""
        progress = self.take_evictions()
        for chunk, outcome in zip(self._in_flight.popleft(), outcomes, strict=True):
            sequence = chunk.sequence
            sequence.num_computed += chunk.count
            self.stats.num_computed_tokens += chunk.count
            if sequence.has_ended:
                self._vacate(sequence)
            elif update := self._advance(chunk, outcome):
                progress.append(update)
                self._ledger.output[sequence.request.tenant.name] += len(update.tokens)
                if update.finish:
                    self._end(sequence)
        return progress

    def load(self) -> Load:
        cost, length = self._pace.cost, self._mean_length()
        num_wanted = sum(self._pages_for(len(sequence.tokens)) for sequence in self._waiting)
        is_sealed = self._is_sealed and self._running
        num_rows = len(self._running) if is_sealed else self._num_rows()
        return Load(
            num_rows=num_rows,
            groups=tenant_loads(self._sequences.values(), cost),
            totals=self._ledger.totals(),
            num_cache_tokens=self.pool.num_pages * self._page_size,
            num_free_tokens=(self.pool.num_free_pages - num_wanted) * self._page_size,
            one_row_s=cost.decode_s(1, length),
            full_step_s=cost.decode_s(num_rows, num_rows * length),
            row_s=cost.row_s(length),
            prompt_token_s=cost.seconds.token,
            step_s=self._step_s,
            is_exclusive=any(s.request.is_alone for s in self._sequences.values()),
            num_waiting=len(self._waiting),
        )

    def _num_rows(self) -> int:
        if not self._policy.follows_slo:
            return self._policy.num_rows
        return min(self._policy.num_rows, self._pace.num_rows_within_tpot(self._mean_length()))

    def _mean_length(self) -> int:
        return sum(len(s.tokens) for s in self._sequences.values()) // max(1, len(self._sequences))

    def _plan_continuous(self) -> Batch:
        self._make_way()
        decodes = self._plan_decodes()
        self._admit()
        readers = [sequence for sequence in self._running if self._has_unread(sequence)]
        return decodes + self._plan_prompts(readers, decodes)

    def _plan_static(self) -> Batch:
        """Read every member's prompt, then decode until the longest member ends."""
        if not (self._is_sealed and self._running):
            self._admit()
            readers = [sequence for sequence in self._running if sequence.gap > 1]
            self._is_sealed = not readers
            if readers:
                return self._plan_prompts(readers, [])
        return self._plan_decodes()

    def _evict_overtaken(self, now: float) -> None:
        """Higher priorities could pass a waiting request for ever. In the queue, it ages."""
        while self._waiting and _rank(last := self._waiting[-1]) > _rank(self._waiting[0]):
            if now - last.arrived_at < self._policy.ageing_s:
                return
            self._evicted.append(self._evict(last))

    def _make_way(self) -> None:
        """Evict lower priorities for a higher one, the youngest first."""
        while (
            self._waiting and self._running and _rank(self._waiting[0]) < _rank(self._running[-1])
        ):
            if self._admit_first(self._num_rows()):
                continue
            if len(self._running) + len(self._free_rows) < self._policy.num_rows:
                return  # a step in flight is about to free a row, and its pages
            self._evicted.append(self._evict(self._running[-1]))
            self.stats.num_preemptions += 1
            self.stats.num_priority_preemptions += 1

    def _evict(self, sequence: Sequence) -> Progress:
        self._remove(sequence)
        return Progress(sequence.request.id, (), "evicted")

    def _plan_decodes(self) -> Batch:
        batch = []
        # Preemption shortens the list from its end, and so spares those already planned.
        for sequence in self._running:
            if sequence.gap == 1 and sequence.is_ready and self._has_room_to_grow(sequence):
                batch.append(sequence.launch(1))
        return batch

    def _has_room_to_grow(self, sequence: Sequence) -> bool:
        if sequence.num_launched < len(sequence.pages) * self._page_size:
            return True
        while self.pool.num_free_pages == 0:
            # A step in flight may write to the victim's pages, or free some: let it land.
            if self._in_flight:
                return False
            self._preempt(victim := self._running[-1])
            if victim is sequence:
                return False
        sequence.pages.append(self.pool.allocate())
        return True

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.is_paused:  # its search adds it again, if it goes on
            self._remove(sequence)
            return
        self._running.remove(sequence)
        self._vacate(sequence)
        sequence.was_preempted = True
        bisect.insort_left(self._waiting, sequence, key=_rank)
        self.stats.num_preemptions += 1

    def _admit(self) -> None:
        num_rows = self._num_rows() if self._waiting else 0
        while self._waiting and self._admit_first(num_rows):
            pass

    def _admit_first(self, num_rows: int) -> bool:
        """Give the first waiting request a row, and pages for all the tokens that it has."""
        if not self._free_rows or len(self._running) >= num_rows:
            return False
        sequence = self._waiting[0]
        self._reuse_pages(sequence)
        num_missing = self._pages_for(len(sequence.tokens)) - len(sequence.pages)
        # A spare page for each running request, or the newcomer is preempted at once.
        if num_missing + len(self._running) > self.pool.num_free_pages:
            self._vacate(sequence)
            if not sequence.was_preempted:
                sequence.num_cached = 0
            return False
        sequence.pages += [self.pool.allocate() for _ in range(num_missing)]
        self._start(sequence)
        return True

    def _start(self, sequence: Sequence) -> None:
        sequence.row = self._free_rows.pop()
        self._waiting.remove(sequence)
        bisect.insort_right(self._running, sequence, key=_rank)

    def _reuse_pages(self, sequence: Sequence) -> None:
        """Skip ahead over pages that others have computed, in place of the sequence's own."""
        if not self._prefix_cache or sequence.is_in_flight:
            return
        for index in range(sequence.num_computed // self._page_size, sequence.num_reusable_pages):
            page = self.pool.share(sequence.page_name(index))
            if page is None:
                return
            self.pool.release(sequence.pages[index : index + 1])
            sequence.pages[index : index + 1] = [page]
            sequence.num_sent_pages = min(sequence.num_sent_pages, index)
            end = (index + 1) * self._page_size
            if not sequence.was_preempted:
                sequence.num_cached += end - sequence.num_computed
            sequence.num_computed = sequence.num_launched = end

    def _has_unread(self, sequence: Sequence) -> bool:
        """Known tokens that no step has taken yet, and that have their pages."""
        return sequence.num_launched < len(sequence.tokens) <= len(sequence.pages) * self._page_size

    def _plan_prompts(self, candidates: list[Sequence], decodes: Batch) -> Batch:
        """The oldest prompt is sure of half the budget; the rest goes to the shortest first."""
        if not (candidates := [sequence for sequence in candidates if sequence.is_ready]):
            return []
        self._step_s, budget = self._pace.step_s(decodes), self._pace.prompt_budget(decodes)
        claims: dict[bytes, Sequence] = {}
        for chunk in (chunk for batch in self._in_flight for chunk in batch):
            self._claim(claims, chunk.sequence, chunk.start, chunk.count)
        readers = []
        for sequence in candidates:
            self._reuse_pages(sequence)
            if not self._follows_another(claims, sequence):
                readers.append(sequence)
        if not readers or budget.num_tokens == 0:
            return []

        oldest, *others = readers
        reserved = max(1, budget.affordable(oldest, share=0.5))
        budget.spend(oldest, reserved)
        self._claim(claims, oldest, oldest.num_launched, reserved)
        batch = []
        for sequence in sorted(others, key=lambda other: (_rank(other), other.gap)):
            if self._follows_another(claims, sequence):
                continue
            if count := budget.affordable(sequence):
                budget.spend(sequence, count)
                self._claim(claims, sequence, sequence.num_launched, count)
                batch.append(sequence.launch(count))
        budget.refund(oldest, reserved)
        return [oldest.launch(max(reserved, budget.affordable(oldest))), *batch]

    def _claim(
        self, claims: dict[bytes, Sequence], sequence: Sequence, start: int, count: int
    ) -> None:
        """Note the full pages that a chunk works on, which others will be able to reuse."""
        if self._prefix_cache:
            end = min(self._pages_for(start + count), len(sequence.tokens) // self._page_size)
            for index in range(start // self._page_size, end):
                claims.setdefault(sequence.page_name(index), sequence)

    def _follows_another(self, claims: dict[bytes, Sequence], sequence: Sequence) -> bool:
        index = sequence.num_launched // self._page_size
        if not claims or index >= sequence.num_reusable_pages:
            return False
        return claims.get(sequence.page_name(index), sequence) is not sequence

    def _advance(self, chunk: Chunk, outcome: list[Sample] | Exception) -> Progress | None:
        """Whatever goes wrong with one request's step ends that request, and no other."""
        sequence = chunk.sequence
        try:
            if isinstance(outcome, Exception):
                raise outcome
            progress = sequence.advance(chunk, outcome)  # it rolls back rejected drafts
            if self._prefix_cache:
                size = self._page_size
                for index in range(chunk.start // size, sequence.num_computed // size):
                    self.pool.publish(sequence.pages[index], sequence.page_name(index))
            return progress
        except Exception as error:
            return failure(sequence.request.id, error)

    def _end(self, sequence: Sequence) -> None:
        num_output = len(sequence.tokens) - len(sequence.request.prompt)
        if num_output and not sequence.is_beam:
            self._ledger.end(sequence.request.tenant.name, num_output)
        self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        (self._running if sequence.row >= 0 else self._waiting).remove(sequence)
        sequence.has_ended = True
        self._vacate(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        """Free a sequence's row and pages, unless a step in flight still uses them."""
        if sequence.is_in_flight:
            return
        self.pool.release(sequence.pages)
        if sequence.row >= 0:
            self._free_rows.append(sequence.row)
        sequence.row, sequence.pages, sequence.is_row_written = -1, [], False
        sequence.num_computed = sequence.num_launched = sequence.num_sent_pages = 0
        sequence.num_draft_computed = 0

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_size)
