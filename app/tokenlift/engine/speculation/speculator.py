"""Adds to each step the drafts that give the most tokens a second."""

from collections.abc import Callable

from tokenlift.engine.cost import StepPacer
from tokenlift.engine.sequence import Batch, Sequence
from tokenlift.engine.speculation.draft_budget import Draft, DraftBudget, Drafter

_MAX_BREAK_EVEN_CHANCE = 0.95  # where a row needs a token this likely, the batch is compute-bound
# The share that drafts may add to a step that prefills a resumed request, whose stream is stalled.
_SLACK_BESIDE_PREFILL = 0.02
_DECAY_PER_STEP = 0.85
_PROBE_INTERVAL = 8  # steps, where the host has no time to spare for a look at each


class Speculator:
    """The first drafter takes no time to speak of, and is the only one asked beside prefill.

    A step that overlaps the one before has no drafts, since the host lacks its last tokens. The
    drafters then look at the tokens that it has, while the device works. The next step gives up
    the overlap only if they expect to gain more than the device would compute in that stall.
    """

    def __init__(
        self,
        drafters: list[Drafter],
        pacer: StepPacer,
        max_tokens: int,
        reserve_drafts: Callable[[Sequence, int], int],
    ) -> None:
        self._drafters = drafters
        self._pacer = pacer
        self._max_tokens = max_tokens
        self._reserve_drafts = reserve_drafts
        # Recent steps' expected tokens, and those that their time would have given undrafted.
        self._tokens_with_drafts = self._tokens_without_drafts = 1.0
        self._num_overlapped = 0
        # Whether the next step should wait for the one in flight, so that it can have drafts.
        self.needs_the_last_tokens = False

    def extend(self, batch: Batch, stall_s: float = 0.0) -> float:
        """Returns the time that the drafts add to the step, unless prefill is part of it.

        `stall_s` is how long the device stands idle before a step that doesn't overlap.
        """
        self.needs_the_last_tokens = False
        is_overlapped = any(chunk.sequence.num_output_placeholders > 1 for chunk in batch)
        if not self._drafters or (is_overlapped and not self._is_time_to_look(batch, stall_s)):
            return 0.0
        if any(chunk.is_before_first_token for chunk in batch):
            return 0.0
        if not (chunks := {chunk.sequence: chunk for chunk in batch if chunk.may_draft}):
            return 0.0
        is_all_decoding = len(chunks) == len(batch)
        drafters = self._drafters if is_all_decoding else self._drafters[:1]
        budget = self._budget(batch, list(chunks), is_all_decoding)
        if is_overlapped:
            net_gain = sum(
                net_gain for net_gain, _ in self._best_drafters(budget, drafters).values()
            )
            self.needs_the_last_tokens = net_gain > budget.tokens_per_s * stall_s
            return 0.0

        drafts = self._draft(budget, drafters)
        max_rows = self._pacer.config.max_step_tokens - sum(chunk.count for chunk in batch)
        lengths = budget.choose_lengths(drafts, max_rows) if drafts else {}
        gain = sum(sum(drafts[one].chances[:count]) for one, count in lengths.items())
        # After drafts, the next step must wait to learn where each reply goes on.
        self.needs_the_last_tokens = gain > budget.tokens_per_s * stall_s or budget.spent_s > 0
        if not self.needs_the_last_tokens:
            lengths, gain = {}, 0.0
        for sequence, count in lengths.items():
            sequence.add_drafts(chunks[sequence], drafts[sequence].tokens[:count])
        if not is_all_decoding:
            return 0.0
        verify_s = budget.verify_s(sum(lengths.values()))
        extra_s = budget.spent_s + verify_s
        self._tokens_with_drafts = (
            _DECAY_PER_STEP * self._tokens_with_drafts + 1 + gain / len(chunks)
        )
        self._tokens_without_drafts = (
            _DECAY_PER_STEP * self._tokens_without_drafts + 1 + extra_s / budget.step_s
        )
        return verify_s

    def _is_time_to_look(self, batch: Batch, stall_s: float) -> bool:
        """It never is if one draft for each request would make the step compute-bound."""
        cost = self._pacer.cost
        if len(batch) > 1 and 2 * len(batch) * cost.seconds.token > cost.seconds.step:
            return False
        self._num_overlapped += 1
        return self._num_overlapped % _PROBE_INTERVAL == 0 or 2 * stall_s <= cost.step_s(batch)

    def _budget(
        self, batch: Batch, sequences: list[Sequence], is_all_decoding: bool
    ) -> DraftBudget:
        """Values time at the recent throughput with drafts, which a weak draft must then beat."""
        limits = {s: min(self._max_tokens, s.max_length - s.num_launched - 1) for s in sequences}
        boost = max(1.0, self._tokens_with_drafts / self._tokens_without_drafts)
        budget = DraftBudget(self._pacer.cost, batch, boost, limits)
        if is_all_decoding:  # drafts may lengthen a step as far as a prompt may
            budget.slack_s = self._pacer.step_s(batch) - budget.step_s
        else:
            budget.slack_s = _SLACK_BESIDE_PREFILL * budget.step_s
        return budget

    @staticmethod
    def _best_drafters(
        budget: DraftBudget, drafters: list[Drafter]
    ) -> dict[Sequence, tuple[float, Drafter]]:
        """The most that a drafter expects to gain for each request, and that drafter."""
        if budget.least_chance > _MAX_BREAK_EVEN_CHANCE or budget.verify_s(1) > budget.slack_s:
            return {}
        best: dict[Sequence, tuple[float, Drafter]] = {}
        for drafter in drafters:
            for sequence, net_gain in drafter.expected_gains(budget).items():
                if sequence not in best or net_gain > best[sequence][0]:
                    best[sequence] = net_gain, drafter
        return best

    def _draft(self, budget: DraftBudget, drafters: list[Drafter]) -> dict[Sequence, Draft]:
        best = self._best_drafters(budget, drafters)
        jobs: dict[Drafter, list[Sequence]] = {drafter: [] for drafter in drafters}
        for sequence, limit in budget.limits.items():
            if sequence in best and (limit := self._reserve_drafts(sequence, limit)):
                budget.limits[sequence] = limit
                jobs[best[sequence][1]].append(sequence)
        drafts: dict[Sequence, Draft] = {}
        for drafter, sequences in jobs.items():
            drafts |= drafter.draft(sequences, budget)
        for sequence, (tokens, chances) in drafts.items():
            allowed = (constraint.num_allowed(tokens) for constraint in sequence.constraints)
            count = min([budget.limits[sequence], *allowed])
            drafts[sequence] = Draft(tokens[:count], chances[:count])
        return drafts
