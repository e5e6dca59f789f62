"""The `draft` drafter: a small model that samples with the target's rules and noise.

It shares the target's batch rows and page tables, and has KV tensors of its own. It prefills
a request's tokens only once that is worth the time, and never in a step with the target's prefill.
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
from tokenlift.engine.sequence import Sequence
from tokenlift.engine.speculation.draft_budget import AcceptanceRate, Draft, DraftBudget

_FIRST_ACCEPTANCE_RATE = 0.65
# A new request starts from the hit rate of earlier ones, which drifts back to the rate above.
_PRIOR_LEARNING_RATE, _PRIOR_RECOVERY_RATE = 0.05, 0.001
# Inflates the prior, so that only a clearly poor history lowers a new request's estimate.
_LENIENCE = 1.25
_DECAY_PER_GUESS, _DECAY_PER_STEP = (
    0.95,
    0.995,
)  # old results fade, so a drafter that missed tries again
# The draft model's cost is measured only when it runs. So an estimate that keeps it from running
# shrinks by this factor each step, until the model is tried again.
_COST_DECAY = 0.999
_LEAST_HORIZON = 128  # tokens that a reply is taken to go on for
_MARGIN = 1.25  # on the draft model's time, so that a doubtful case isn't tried


@dataclass
class DraftChunk:
    """A run of one request's tokens, for the draft model."""

    sequence: Sequence
    start: int
    count: int
    num_logits: int


class DraftToken(NamedTuple):
    token: int  # negative if the logits were not finite
    logprob: float


# Runs the draft model. Returns a guess for each chunk that has logits, and the time taken.
DraftPass = Callable[[list[DraftChunk]], tuple[list[DraftToken], float]]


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

    def update(self, sequence: Sequence) -> None:
        """Learn from the last guesses, and roll back what was computed after a wrong one."""
        self._fade(_DECAY_PER_STEP)
        if not self.guesses:
            return
        end = self.position
        for guess, token in zip(self.guesses, sequence.tokens[end:], strict=False):
            self.acceptance.learn(_log_odds(guess.logprob), guess.token == token)
            self.prior.move(guess.token == token, _PRIOR_LEARNING_RATE)
            self._fade(_DECAY_PER_GUESS)
            self.num_guesses += 1
            if guess.token != token:
                break
            self.num_hits += 1
            end += 1
        self.guesses = []
        last = len(sequence.tokens) - 1  # its logits are needed
        sequence.num_draft_computed = min(sequence.num_draft_computed, end, last)

    def _fade(self, kept: float) -> None:
        self.num_hits *= kept
        self.num_guesses *= kept


class ModelDrafter:
    def __init__(
        self, run: DraftPass, cost: StepCost, cache: KVCache, max_step_tokens: int
    ) -> None:
        self._run = run
        self._cost = cost
        self._cache = cache
        self._max_step_tokens = max_step_tokens
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._prior = _Prior()

    def expected_gains(self, budget: DraftBudget) -> dict[Sequence, float]:
        pass_s, net_gains = self._pass_s(list(budget.limits)) / len(budget.limits), {}
        self._prior.move(_FIRST_ACCEPTANCE_RATE, _PRIOR_RECOVERY_RATE)
        for sequence, limit in budget.limits.items():
            if not (record := self._records.get(sequence)):
                record = self._records[sequence] = _Record(self._prior)
            record.update(sequence)
            chances = [record.acceptance_rate**count for count in range(1, limit + 1)]
            if not (net_gain := budget.net_gain(chances, pass_s)):
                continue
            self._cache.reuse_draft_prefix(sequence)
            # It must first prefill the tokens that it lacks. That time is spread over the reply.
            length, start = len(sequence.tokens), sequence.num_draft_computed
            horizon = max(_LEAST_HORIZON, length - len(sequence.request.prompt))
            num_steps = min(horizon, sequence.max_length - length) / (1 + sum(chances))
            backlog_s = self._cost.chunk_s(start, length - 1 - start, 0)
            if (net_gain := net_gain - _MARGIN * budget.tokens_per_s * backlog_s / num_steps) > 0:
                net_gains[sequence] = net_gain
        best_rate = max(self._records[sequence].acceptance_rate for sequence in budget.limits)
        if not net_gains and best_rate > 0.5 and budget.net_gain([best_rate]):
            self._cost.scale(_COST_DECAY)
        return net_gains

    def draft(self, sequences: list[Sequence], budget: DraftBudget) -> dict[Sequence, Draft]:
        drafts = {sequence: Draft([], []) for sequence in sequences}
        chunks = self._first_chunks(sequences, budget.slack_s - budget.verify_s(len(sequences)))
        while chunks:
            for chunk in chunks:
                self._cache.forget_draft_pages(
                    chunk.sequence, chunk.start, chunk.start + chunk.count
                )
            guesses, elapsed_s = self._run(chunks)
            self._cost.observe(chunks, elapsed_s)
            budget.spend(elapsed_s)
            for chunk in chunks:
                self._note_computed(chunk)
            going_on = []
            for chunk, guess in zip((r for r in chunks if r.num_logits), guesses, strict=True):
                if self._extend(chunk.sequence, drafts[chunk.sequence], guess, budget):
                    going_on.append(chunk.sequence)
            goes_on = going_on and self._is_worth_another_pass(going_on, drafts, budget)
            chunks = [DraftChunk(s, s.num_draft_computed, 1, 1) for s in going_on if goes_on]
        return drafts

    def _first_chunks(self, sequences: list[Sequence], budget_s: float) -> list[DraftChunk]:
        """Brings each sequence up to its last token, as time allows, the shortest backlog first."""
        chunks, num_left = [], self._max_step_tokens
        for sequence in sorted(sequences, key=lambda s: len(s.tokens) - s.num_draft_computed):
            start = sequence.num_draft_computed
            counts = range(1, min(len(sequence.tokens) - start, num_left) + 1)
            seconds_for = partial(self._cost.chunk_s, start, num_logits=1)
            if count := bisect.bisect_right(counts, budget_s, key=seconds_for):
                chunks.append(
                    DraftChunk(sequence, start, count, start + count == len(sequence.tokens))
                )
                budget_s -= seconds_for(count)
                num_left -= count
        return chunks

    def _extend(
        self, sequence: Sequence, draft: Draft, guess: DraftToken, budget: DraftBudget
    ) -> bool:
        """Returns whether a further token could be of use."""
        record = self._records[sequence]
        record.position = len(sequence.tokens)
        record.guesses.append(guess if guess.token >= 0 else DraftToken(-1, 0.0))
        if guess.token < 0:
            return False
        chance = record.acceptance.chance(_log_odds(guess.logprob))
        draft.tokens.append(guess.token)
        draft.chances.append(chance * (draft.chances[-1] if draft.chances else 1.0))
        has_room = len(draft.tokens) < budget.limits[sequence]
        is_over = guess.token in sequence.request.sampling.stop_tokens
        return (
            has_room
            and not is_over
            and draft.chances[-1] * record.acceptance_rate > budget.least_chance
        )

    def _is_worth_another_pass(
        self, sequences: list[Sequence], drafts: dict[Sequence, Draft], budget: DraftBudget
    ) -> bool:
        """Looks several passes ahead: one more row may start a tile that the next ones fill."""
        num_rows, pass_s = sum(len(d.tokens) for d in drafts.values()), self._pass_s(sequences)
        gain = 0.0
        for depth in range(1, max(budget.limits[s] - len(drafts[s].tokens) for s in sequences) + 1):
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

    def _note_computed(self, chunk: DraftChunk) -> None:
        sequence = chunk.sequence
        end = sequence.num_draft_computed = chunk.start + chunk.count
        start = min(chunk.start, self._records[sequence].position)  # accepted drafts fill pages too
        self._cache.publish_draft_pages(sequence, start, end)
