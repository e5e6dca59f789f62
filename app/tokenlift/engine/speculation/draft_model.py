"""The `draft` drafter: a small model that samples with the target's rules and noise.

It shares the target's batch rows and page tables, and has KV tensors of its own. It prefills
a request's tokens only once that is worth the time, and never in a step with the target's prefill.

Where steps overlap, its passes are launched one after another without a wait, and the host reads
their guesses afterwards. Elsewhere, the model's confidence in each guess decides whether to go on.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tokenlift.engine.cost import StepCost
from tokenlift.engine.kv_cache.manager import KVCache
from tokenlift.engine.sequence import Batch, Chunk, Sequence
from tokenlift.engine.speculation.draft_budget import AcceptanceRate, Draft, DraftBudget

_FIRST_ACCEPTANCE_RATE = 0.65
# A new request starts from the hit rate of earlier ones, which drifts back to the rate above.
_PRIOR_LEARNING_RATE, _PRIOR_RECOVERY_RATE = 0.05, 0.001
# Inflates the prior, so that only a clearly poor history lowers a new request's estimate.
_LENIENCE = 1.25
# Old results fade, so a drafter that missed tries again.
_DECAY_PER_GUESS, _DECAY_PER_STEP = 0.95, 0.995
# The draft model's cost is measured only when it runs. So an estimate that keeps it from running
# shrinks by this factor each step, until the model is tried again.
_COST_DECAY = 0.999
_LEAST_HORIZON = 128  # tokens that a reply is taken to go on for
_MARGIN = 1.25  # on the draft model's time, so that a doubtful case isn't tried


@dataclass
class DraftChunk:
    """A run of one request's tokens, for the draft model."""

    target: Chunk  # the one that it drafts for, and moves back with
    offset: int  # from that one's start
    count: int
    num_logits: int

    @property
    def sequence(self) -> Sequence:
        return self.target.sequence

    @property
    def start(self) -> int:
        return self.target.start + self.offset


class DraftToken(NamedTuple):
    token: int  # negative if the logits were not finite
    logprob: float


class DraftResult(NamedTuple):
    guesses: list[DraftToken]  # for each chunk that has logits
    elapsed_s: float


class _Pass(NamedTuple):
    chunks: list[DraftChunk]
    wait: Callable[[], DraftResult]


def _log_odds(logprob: float) -> float:
    """The target agrees somewhat more often than the draft model believes."""
    belief = min(max(math.exp(logprob), 0.01), 0.998)
    return 0.8 * math.log(belief / (1 - belief)) + 0.5


@dataclass
class _Prior:
    acceptance_rate: float = _FIRST_ACCEPTANCE_RATE

    def move(self, target: float, share: float) -> None:
        self.acceptance_rate = self.acceptance_rate + share * (target - self.acceptance_rate)


@dataclass
class _Record:
    prior: _Prior
    acceptance: AcceptanceRate = field(default_factory=AcceptanceRate)
    num_hits: float = 0.0
    num_guesses: float = 0.0
    position: int = 0  # of the first of the guesses, which have yet to be judged
    guesses: list[DraftToken] = field(default_factory=list)

    @property
    def acceptance_rate(self) -> float:
        first = min(_LENIENCE * self.prior.acceptance_rate, _FIRST_ACCEPTANCE_RATE)
        return (self.num_hits + 2 * first) / (self.num_guesses + 2)

    def judge(self, sequence: Sequence) -> None:
        """Learn from the last guesses, and roll back what was computed after a wrong one."""
        if not self.guesses or len(sequence.tokens) == self.position:  # no step has verified them
            return
        end = self.position
        for guess, token in zip(self.guesses, sequence.tokens[end:], strict=False):
            self.acceptance.learn(_log_odds(guess.logprob), guess.token == token)
            self.prior.move(guess.token == token, _PRIOR_LEARNING_RATE)
            self.fade(_DECAY_PER_GUESS)
            self.num_guesses += 1
            if guess.token != token:
                break
            self.num_hits += 1
            end += 1
        self.guesses = []
        last = len(sequence.tokens) - 1  # its logits are needed
        sequence.num_draft_computed = min(sequence.num_draft_computed, end, last)

    def fade(self, kept: float) -> None:
        self.num_hits *= kept
        self.num_guesses *= kept


class ModelDrafter:
    def __init__(
        self,
        launch: Callable[[list[DraftChunk]], Callable[[], DraftResult]],
        cost: StepCost,
        cache: KVCache,
        max_step_tokens: int,
        is_overlapped: bool,
    ) -> None:
        self._launch = launch
        self._is_overlapped = is_overlapped
        self._unread: list[_Pass] = []  # of the latest step that it has drafted for
        self._cost = cost
        self._cache = cache
        self._max_step_tokens = max_step_tokens
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._prior = _Prior()

    def expected_gains(self, budget: DraftBudget) -> dict[Sequence, float]:
        """The net gain, in tokens, that it expects for each request that it would draft for."""
        pass_s, net_gains = self._pass_s(list(budget.limits)) / len(budget.limits), {}
        self._prior.move(_FIRST_ACCEPTANCE_RATE, _PRIOR_RECOVERY_RATE)
        for sequence, limit in budget.limits.items():
            if not (record := self._records.get(sequence)):
                record = self._records[sequence] = _Record(self._prior)
            record.fade(_DECAY_PER_STEP)
            record.judge(sequence)
            chances = [record.acceptance_rate**count for count in range(1, limit + 1)]
            if not (net_gain := budget.net_gain(chances, pass_s)):
                continue
            self._cache.reuse_draft_prefix(sequence)
            # It must first prefill the tokens that it lacks. That time is spread over the reply.
            length, start = len(sequence.tokens), sequence.num_draft_computed
            horizon = max(_LEAST_HORIZON, length - len(sequence.request.prompt))
            num_steps = min(horizon, sequence.max_length - length) / (1 + sum(chances))
            backlog_s = self._cost.chunk_s(start, max(0, length - 1 - start), 0)
            if (net_gain := net_gain - _MARGIN * budget.tokens_per_s * backlog_s / num_steps) > 0:
                net_gains[sequence] = net_gain
        best_rate = max(self._records[sequence].acceptance_rate for sequence in budget.limits)
        if not net_gains and best_rate > 0.5 and budget.net_gain([best_rate]):
            self._cost.scale(_COST_DECAY)
        return net_gains

    def draft(self, targets: list[Chunk], budget: DraftBudget) -> dict[Sequence, Draft]:
        drafts, self._unread = {target.sequence: Draft([], []) for target in targets}, []
        chunks = self._first_chunks(targets, budget.slack_s - budget.verify_s(len(targets)))
        while chunks := [chunk for chunk in chunks if self._prepare(chunk)]:
            launched = _Pass(chunks, self._launch(chunks))
            if self._is_overlapped:
                self._unread.append(launched)
                budget.spend(self._cost.step_s(chunks))
            else:
                budget.spend(self._take_in(launched))
            going_on = [
                chunk
                for chunk in chunks
                if chunk.num_logits and self._extend(chunk.sequence, drafts[chunk.sequence], budget)
            ]
            sequences = [chunk.sequence for chunk in going_on]
            if not (going_on and self._is_worth_another_pass(sequences, drafts, budget)):
                break
            chunks = [DraftChunk(one.target, one.offset + one.count, 1, 1) for one in going_on]
        return drafts

    def read_drafts(self, batch: Batch) -> None:
        """Waits for the passes that were launched for this batch, and fills in its drafts."""
        targets = [chunk.target for chunk in self._unread[0].chunks] if self._unread else []
        if not (targets and any(targets[0] is chunk for chunk in batch)):
            return
        while self._unread:
            self._take_in(self._unread.pop(0))
        for target in targets:  # in place, since the sequence holds the same list
            guesses = self._records[target.sequence].guesses[: len(target.drafts)]
            target.drafts[:] = [max(0, guess.token) for guess in guesses]  # as the sampler does

    def _first_chunks(self, targets: list[Chunk], budget_s: float) -> list[DraftChunk]:
        """Brings each sequence up to its last token, as time allows, the shortest backlog first."""
        chunks, num_left = [], self._max_step_tokens
        backlogs = [(backlog, one) for one in targets if (backlog := self._backlog(one))]
        for backlog, target in sorted(backlogs, key=lambda pair: pair[0]):
            counts = range(1, min(backlog, num_left) + 1)
            seconds_for = partial(self._cost.chunk_s, target.start + 1 - backlog, num_logits=1)
            count = bisect.bisect_right(counts, budget_s, key=seconds_for)
            if count == backlog or (count and not target.unverified):
                chunks.append(DraftChunk(target, 1 - backlog, count, count == backlog))
                budget_s -= seconds_for(count)
                num_left -= count
        return chunks

    def _backlog(self, target: Chunk) -> int:
        """The tokens that the model must compute for its next guess, or 0 if that isn't known."""
        sequence = target.sequence
        num_missing = max(0, target.start - sequence.num_draft_computed)
        if not target.unverified:
            return num_missing + 1
        # Of its own drafts it has computed all but the last, so two tokens do wherever the chunk
        # comes to lie. After the lookup's, it waits for a step that has none in flight.
        own = [guess.token for guess in self._records[sequence].guesses[: len(target.unverified)]]
        return 2 if num_missing <= 1 and own == target.unverified else 0

    def _prepare(self, chunk: DraftChunk) -> bool:
        """Readies the cache for a chunk. Returns whether there is room for it."""
        sequence, lowest = chunk.sequence, chunk.start - len(chunk.target.unverified)
        sequence.num_draft_computed = min(sequence.num_draft_computed, lowest)
        self._cache.forget_draft_pages(sequence, lowest, end := chunk.start + chunk.count)
        return self._cache.reserve_draft_states(sequence, end)

    def _take_in(self, launched: _Pass) -> float:
        """Notes what a pass has computed and guessed. Returns the time that it took."""
        guesses, elapsed_s = launched.wait()
        self._cost.observe(launched.chunks, elapsed_s)
        remaining = iter(guesses)
        for chunk in launched.chunks:
            sequence, record = chunk.sequence, self._records[chunk.sequence]
            # Accepted drafts fill pages too, from the token before them on.
            start = min(chunk.start, max(0, record.position - 1))
            if chunk.offset <= 0:  # the step's first pass
                record.judge(sequence)
                record.guesses = []
            end = sequence.num_draft_computed = chunk.start + chunk.count
            self._cache.publish_draft_pages(sequence, start, end)
            if chunk.num_logits:
                guess, record.position = next(remaining), len(sequence.tokens)
                record.guesses.append(guess if guess.token >= 0 else DraftToken(-1, 0.0))
        return elapsed_s

    def _extend(self, sequence: Sequence, draft: Draft, budget: DraftBudget) -> bool:
        """Adds the latest guess to the draft. Returns whether a further one could be of use."""
        record = self._records[sequence]
        chance, is_over = record.acceptance_rate, False
        if not self._is_overlapped:
            token, logprob = record.guesses[-1]
            if token < 0:
                return False
            draft.tokens.append(token)
            chance = record.acceptance.chance(_log_odds(logprob))
            is_over = token in sequence.request.sampling.stop_tokens
        draft.chances.append(chance * (draft.chances[-1] if draft.chances else 1.0))
        return (
            len(draft.chances) < budget.limits[sequence]
            and not is_over
            and draft.chances[-1] * record.acceptance_rate > budget.least_chance
        )

    def _is_worth_another_pass(
        self, sequences: list[Sequence], drafts: dict[Sequence, Draft], budget: DraftBudget
    ) -> bool:
        """Looks several passes ahead: one more row may start a tile that the next ones fill."""
        num_rows, pass_s = sum(len(d.chances) for d in drafts.values()), self._pass_s(sequences)
        gain = 0.0
        for depth in range(
            1, max(budget.limits[s] - len(drafts[s].chances) for s in sequences) + 1
        ):
            gain += sum(
                drafts[s].chances[-1] * self._records[s].acceptance_rate ** depth for s in sequences
            )
            seconds = depth * pass_s + budget.verify_s(num_rows + depth * len(sequences))
            if seconds > budget.slack_s:
                break
            if gain > budget.tokens_per_s * (seconds - budget.verify_s(num_rows)):
                return True
        return False

    def _pass_s(self, sequences: list[Sequence]) -> float:
        count, keys = len(sequences), sum(len(sequence.tokens) for sequence in sequences)
        return _MARGIN * self._cost.decode_s(count, keys)
