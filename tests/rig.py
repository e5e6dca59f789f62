"""The batcher and its KV cache, driven without a model."""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest

from tests.generate import collect
from tokenlift.config.cache_layout import CacheGroup, CacheLayout
from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.batcher import Batcher
from tokenlift.engine.cost import StepCost, StepPacer, Terms
from tokenlift.engine.kv_cache.manager import KVCache
from tokenlift.engine.sequence import Sample
from tokenlift.engine.speculation.draft_model import DraftResult, DraftToken, ModelDrafter
from tokenlift.engine.speculation.speculator import Speculator
from tokenlift.models.checkpoint.random_weights import RandomCheckpoint
from tokenlift.models.shapes import SHAPES
from tokenlift.protocol.request import Logprobs
from tokenlift_kernels.shapes import NO_PAGE
from tokenlift_kernels.state import Abandoned

COST = Terms(step=0.010, token=0.001, logit_row=0.0003, key=1e-6, pair=3e-7)
# A large model on a CPU, and a draft model of a twelfth its size.
LARGE = Terms(step=0.110, token=0.019, logit_row=0.001, key=6e-6, pair=2e-6)
SMALL = Terms(step=0.009, token=0.0012, logit_row=0.0003, key=1e-6, pair=3e-7)
STOP = 0
STATES = CacheGroup(2, 1, bytes_per_state=1)  # in place of a window, for recurrent layers
DRAFT_STATES = STATES._replace(is_for_draft=True)


def next_token(tokens):
    return hash(tuple(tokens)) % 23


def expected_output(one):
    tokens = list(one.prompt)
    for _ in range(one.sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in one.sampling.stop_tokens:
            break
    return tokens[len(one.prompt) :]


def make_batcher(cost, num_pages, windows=(0,), **fields):
    """Returns its pacer and its cache too. There is a cache group for each window."""
    checkpoint = RandomCheckpoint(SHAPES["tiny"])
    config = EngineConfig(checkpoint=checkpoint, max_context=0, num_pages=num_pages, **fields)
    groups = tuple(one if isinstance(one, CacheGroup) else CacheGroup(one, 1) for one in windows)
    layout = CacheLayout(
        groups, config.page_size, config.num_rows, config.max_step_tokens, 0, False, 4
    )
    pacer, cache = StepPacer(cost, config), KVCache(layout, num_pages, config.prefix_cache)
    return Batcher(pacer, cache), pacer, cache


class Rig:
    """A batcher on a pretend device, which knows only what each step sends it.

    A cache slot holds the tokens that led to it, so reading a wrong or stale page is caught.
    """

    def __init__(
        self,
        rows=64,
        pages=999,
        page_size=16,
        step_tokens=512,
        cache=True,
        depth=1,
        cost=COST,
        draft_cost=None,
        hit_rate=0.8,
        next_token=next_token,
        lookup=False,
        abandon_rate=0.0,
        windows=(0,),
        host_s=0.0,
        has_recurrent_draft=False,
        reads=None,
        **policy,
    ):
        self.cost = StepCost(cost, reads)
        if draft_cost:  # as `cache_groups` has it
            windows = (0, *windows[1:], *[DRAFT_STATES] * has_recurrent_draft)
        sizes = {"num_rows": rows, "page_size": page_size, "max_step_tokens": step_tokens}
        self.batcher, pacer, self.cache = make_batcher(
            self.cost, pages, windows, prefix_cache=cache, **sizes, **policy
        )
        model = draft_cost and ModelDrafter(
            self._draft, StepCost(draft_cost), self.cache, step_tokens, depth > 1
        )
        max_drafts = 8 if lookup or model else 0
        self.speculator = Speculator(pacer, max_drafts, self.batcher.reserve_drafts, model)
        self.draft_cost, self.hit_rate, self.next_token = draft_cost, hit_rate, next_token
        self.draft_slots, self.num_draft_reads, self.elapsed_s = {}, 0, 0.0
        self.page_size, self.step_tokens, self.depth = page_size, step_tokens, depth
        self.requests, self.requeued, self.num_moved = {}, [], 0
        self.abandon_rate, self.dice, self.host_s = abandon_rate, random.Random(0), host_s
        self.rows, self.tables, self.slots, self.windows = {}, {}, {}, windows
        self.in_flight, self.results, self.sequences = deque(), {}, set()

    def add(self, *requests):
        for one in requests:
            self.requests[one.id] = one
            self.batcher.add(one)

    def step(self):
        batch = []
        self._read_drafts()
        while len(self.in_flight) < self.depth and (batch := self.batcher.plan()):
            try:
                drafts_s = self.speculator.extend(batch, self.host_s)
                if drafts_s and self.dice.random() < self.abandon_rate:
                    raise Abandoned
            except Abandoned:
                self.batcher.withdraw()
                continue
            self.elapsed_s += self.cost.step_s(batch)
            assert sum(chunk.count for chunk in batch) <= self.step_tokens
            assert len({chunk.sequence.row for chunk in batch}) == len(batch)
            self.sequences |= {chunk.sequence for chunk in batch}
            self.in_flight.append((batch, [self._compute(chunk) for chunk in batch]))
            self._read_drafts()
        assert self.in_flight or not self.batcher.has_work, "work is waiting, and nothing runs"
        if self.in_flight:
            for progress in self.batcher.commit(self.in_flight.popleft()[1]):
                if progress.finish == "requeued":
                    self._send_again(progress.request_id)
                else:
                    collect(self.results, [progress])
        return batch

    def finish(self, max_steps=20_000):
        for _ in range(max_steps):
            if not self.batcher.has_work:
                return
            self.step()
        pytest.fail("livelock")

    def _read_drafts(self):
        if self.in_flight:
            self.speculator.read_drafts(self.in_flight[0][0])

    def _draft(self, chunks):
        """A draft model that is right at `hit_rate`, with slots of its own behind the pages."""
        assert sum(chunk.count for chunk in chunks) <= self.step_tokens
        guesses, size = [], self.page_size
        for chunk in [replace(one, target=self._moved_back(one.target)) for one in chunks]:
            if self.windows[-1] == DRAFT_STATES:
                self._send_pages(chunk.sequence)
                self._recur(chunk, len(self.windows) - 1, self.rows[chunk.sequence.row])
            if self.dice.random() < self.abandon_rate / 4:
                slot = chunk.sequence.tables[0].pages[chunk.start // size], chunk.start % size
                content = hash(tuple(self.rows[chunk.sequence.row][: chunk.start + 1]))
                if self.draft_slots.get(slot) != content:  # it is left half written
                    self.draft_slots[slot] = None
                raise Abandoned
            tokens, end = self.rows[chunk.sequence.row], chunk.start + chunk.count
            self.num_draft_reads += chunk.count
            for position in range(end):
                slot = chunk.sequence.tables[0].pages[position // size], position % size
                content = hash(tuple(tokens[: position + 1]))
                if position < chunk.start:
                    assert self.draft_slots[slot] == content, "the draft model read a stale slot"
                self.draft_slots[slot] = content
            if chunk.num_logits:
                is_hit = random.Random(content).random() < self.hit_rate
                tokens[end:] = [self.next_token(tokens[:end]) + (not is_hit)]
                guesses.append(DraftToken(tokens[end], -0.5))
        self.elapsed_s += (seconds := StepCost(self.draft_cost).step_s(chunks))
        return lambda: DraftResult(guesses, seconds)

    def _send_again(self, name):
        self.requeued.append(name)
        output = self.results[name].tokens if name in self.results else ()
        self.add(replace(self.requests[name], output=tuple(output)))

    def _compute(self, chunk):
        chunk = self._moved_back(chunk)
        sequence, end = chunk.sequence, chunk.start + chunk.count
        if chunk.is_first:
            self.rows[sequence.row] = list(sequence.tokens)
            self.tables[sequence.row] = [{} for _ in self.cache.groups]
        tokens = self.rows[sequence.row]
        self._send_pages(sequence)
        if chunk.guess:
            tokens[chunk.start + 1 :] = chunk.drafts
        for group, kind in enumerate(self.windows):
            if kind != DRAFT_STATES:
                (self._recur if kind == STATES else self._attend)(chunk, group, tokens)
        if chunk.samples_token:
            first = end - len(chunk.drafts)
            tokens[first:] = [self.next_token(tokens[:length]) for length in range(first, end + 1)]
        positions = range(end - chunk.num_logits, end)
        return [Sample(tokens[p + 1], Logprobs(-p, [])) for p in positions]

    def _send_pages(self, sequence):
        if sequence.has_unsent_pages:
            sequence.has_unsent_pages = False
            for sent, table in zip(self.tables[sequence.row], sequence.tables, strict=True):
                sent |= dict(list(enumerate(table.pages))[max(table.num_sent, table.num_freed) :])
                table.num_sent = len(table.pages)

    def _moved_back(self, chunk):
        """Where a chunk really lies, by the samples that the step before has left in its row."""
        if not chunk.unverified:
            return chunk
        first, num_accepted = len(chunk.sequence.tokens), 0
        for draft, sample in zip(chunk.unverified, self.rows[chunk.row][first:], strict=False):
            if draft != sample:
                break
            num_accepted += 1
        self.num_moved += num_accepted < len(chunk.unverified)
        drafts = chunk.guess[num_accepted + 1 :][: len(chunk.drafts)] or chunk.drafts
        return replace(chunk, start=first + num_accepted, drafts=drafts)

    def _recur(self, chunk, group, tokens):
        """It needs all of the page before the chunk, and writes to each page that it is given."""
        sequence, size = chunk.sequence, self.page_size
        tables = [other.tables[group] for other in self.sequences if other.tables]
        holders = Counter(page for table in tables for page in table.pages)
        for position in range(max(0, chunk.start - 1) // size * size, chunk.start + chunk.count):
            page = self.tables[sequence.row][group][position // size]
            assert page == sequence.tables[group].pages[position // size], "used a freed page"
            slot, content = (group, page, position % size), hash(tuple(tokens[: position + 1]))
            if position < chunk.start:
                assert self.slots[slot] == content, "resumed from another state"
            elif page != NO_PAGE:
                assert holders[page] == 1, "wrote to a shared page"
                self.slots[slot] = content

    def _attend(self, chunk, group, tokens):
        sequence, size, window = chunk.sequence, self.page_size, self.cache.groups[group].window
        tables = [other.tables[group] for other in self.sequences if other.tables]
        holders = Counter(page for table in tables for page in table.pages[table.num_freed :])
        if window:
            first_held = sequence.tables[group].num_freed * size
            assert sequence.num_computed - first_held < window + size, "kept a page too long"
        first_seen = max(0, chunk.start + 1 - window) if window else 0
        for position in range(first_seen, chunk.start + chunk.count):
            page = self.tables[sequence.row][group][position // size]
            assert page == sequence.tables[group].pages[position // size], "used a freed page"
            slot, content = (group, page, position % size), hash(tuple(tokens[: position + 1]))
            if position < chunk.start:
                assert self.slots[slot] == content, "read a page that holds something else"
            else:
                assert holders[page] == 1, "wrote to a shared page"
                self.slots[slot] = content
