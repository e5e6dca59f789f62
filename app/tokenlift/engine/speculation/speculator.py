"""Adds to each step the drafts that give the most tokens a second."""

from collections.abc import Callable

from tokenlift.engine.cost import StepPacer
from tokenlift.engine.sequence import Batch, Chunk, Sequence
from tokenlift.engine.speculation.draft_budget import Draft, DraftBudget
from tokenlift.engine.speculation.draft_model import ModelDrafter
from tokenlift.engine.speculation.ngram import NgramDrafter

_MAX_BREAK_EVEN_CHANCE = 0.95  # where a row needs a token this likely, the batch is compute-bound
# The share that drafts may add to a step that prefills a resumed request, whose stream is stalled.
_SLACK_BESIDE_PREFILL = 0.02
_DECAY_PER_STEP = 0.85
# Where the host has no time to spare, it looks for drafts in one of so many steps, unless recent
# ones have raised the throughput by this factor.
_PROBE_INTERVAL, _BOOST_WORTH_HOST_TIME = 8, 1.2
# The small launches with which a step follows drafts. An H200 takes 74 us for one request, and 88
# for 64.
_MOVE_BACK_S = 0.0001


class Speculator:
    """Each request's drafts come from the lookup, or from a draft model that should gain more.

    Beside prefill, only the lookup is asked. Neither makes a step wait for the one in flight: both
    guess past the tokens that it is choosing, and take its drafts for accepted.
    """

    def __init__(
        self,
        pacer: StepPacer,
        max_tokens: int,
        reserve_drafts: Callable[[Sequence, int], int],
        model: ModelDrafter | None = None,
    ) -> None:
        self._lookup, self._model = NgramDrafter(), model
        self._pacer = pacer
        self._max_tokens = max_tokens
        self._reserve_drafts = reserve_drafts
        # Recent steps' expected tokens, and those that their time would have given undrafted.
        self._tokens_with_drafts = self._tokens_without_drafts = 1.0
        self._num_overlapped = 0

    def extend(self, batch: Batch, host_s: float = 0.0) -> float:
        """Returns the time that the drafts add to the step, unless prefill is part of it.

        `host_s` is the host's own time for a step, which matters where steps overlap.
        """
        if not self._max_tokens:
            return 0.0
        is_overlapped = any(chunk.num_unseen for chunk in batch)
        if is_overlapped and not self._is_time_to_look(batch, host_s):
            return 0.0
        if any(chunk.is_before_first_token for chunk in batch):
            return 0.0
        if not (chunks := {chunk.sequence: chunk for chunk in batch if chunk.may_draft}):
            return 0.0
        is_all_decoding = len(chunks) == len(batch)
        budget, drafts = self._budget(batch, list(chunks), is_all_decoding), {}
        if budget.least_chance <= _MAX_BREAK_EVEN_CHANCE and budget.verify_s(1) <= budget.slack_s:
            drafts = self._lookup.draft(chunks.values(), budget)
            if self._model and is_all_decoding:
                chosen = self._choose_for(self._model, drafts, budget)
                drafts |= self._model.draft([chunks[one] for one in chosen], budget)

        max_rows = self._pacer.config.max_step_tokens - sum(chunk.count for chunk in batch)
        num_rows, gain = self._add_best(drafts, chunks, budget, max_rows, is_overlapped)
        if not is_all_decoding:
            return 0.0
        verify_s = budget.verify_s(num_rows)
        extra_s = budget.spent_s + verify_s
        self._tokens_with_drafts = (
            _DECAY_PER_STEP * self._tokens_with_drafts + 1 + gain / len(chunks)
        )
        self._tokens_without_drafts = (
            _DECAY_PER_STEP * self._tokens_without_drafts + 1 + extra_s / budget.step_s
        )
        return verify_s

    def read_drafts(self, batch: Batch) -> None:
        """Fills in the drafts that only the device has. No earlier step may be in flight."""
        if self._model:
            self._model.read_drafts(batch)

    @property
    def _boost(self) -> float:
        """The factor by which drafts should have raised the recent throughput."""
        return max(1.0, self._tokens_with_drafts / self._tokens_without_drafts)

    def _is_time_to_look(self, batch: Batch, host_s: float) -> bool:
        """It never is if one draft for each request would make the step compute-bound."""
        cost = self._pacer.cost
        if len(batch) > 1 and 2 * len(batch) * cost.seconds.token > cost.weights_s(len(batch)):
            return False
        self._num_overlapped += 1
        is_due = self._boost > _BOOST_WORTH_HOST_TIME or self._num_overlapped % _PROBE_INTERVAL == 0
        return is_due or 2 * host_s <= cost.step_s(batch)

    def _budget(
        self, batch: Batch, sequences: list[Sequence], is_all_decoding: bool
    ) -> DraftBudget:
        """Values time at the recent throughput with drafts, which a weak draft must then beat."""
        limits = {s: min(self._max_tokens, s.max_length - s.num_launched - 1) for s in sequences}
        budget = DraftBudget(self._pacer.cost, batch, self._boost, limits)
        if is_all_decoding:  # drafts may lengthen a step as far as a prompt may
            budget.slack_s = self._pacer.step_s(batch) - budget.step_s
        else:
            budget.slack_s = _SLACK_BESIDE_PREFILL * budget.step_s
        return budget

    def _choose_for(
        self, model: ModelDrafter, looked_up: dict[Sequence, Draft], budget: DraftBudget
    ) -> list[Sequence]:
        """The requests for which the model should gain more than the lookup.

        It writes to the cache as it drafts, so they get their slots now.
        """
        chosen = []
        for sequence, gain in model.expected_gains(budget).items():
            if sequence in looked_up and gain <= budget.net_gain(looked_up[sequence].chances):
                continue
            if limit := self._reserve_drafts(sequence, budget.limits[sequence]):
                budget.limits[sequence] = limit
                chosen.append(sequence)
        return chosen

    def _add_best(
        self,
        drafts: dict[Sequence, Draft],
        chunks: dict[Sequence, Chunk],
        budget: DraftBudget,
        max_rows: int,
        is_overlapped: bool,
    ) -> tuple[int, float]:
        """Adds what is worth verifying. Returns its rows, and the tokens that it should gain."""
        chances = {one: self._usable(one, draft, budget) for one, draft in drafts.items()}
        lengths = budget.choose_lengths(chances, max_rows)
        gain = sum(sum(chances[one][:count]) for one, count in lengths.items())
        if is_overlapped and gain < budget.tokens_per_s * _MOVE_BACK_S:
            return 0, 0.0
        for sequence, count in lengths.items():
            sequence.add_drafts(chunks[sequence], drafts[sequence].tokens, count)
        return sum(lengths.values()), gain

    def _usable(self, sequence: Sequence, draft: Draft, budget: DraftBudget) -> list[float]:
        """The chances of the leading drafts that the constraints allow, and that get slots."""
        if not draft.tokens:  # they are on the device, and each will need a mask
            return draft.chances if all(one.may_overlap for one in sequence.constraints) else []
        count, first = budget.limits[sequence], len(draft.tokens) - len(draft.chances)
        for constraint in sequence.constraints:
            count = min(count, max(0, constraint.num_allowed(draft.tokens) - first))
        return draft.chances[: self._reserve_drafts(sequence, min(count, len(draft.chances)))]
