"""Adds to each step the drafts that give the most tokens a second."""

from collections.abc import Callable

from tokenlift.engine.budget import Pace
from tokenlift.engine.sequence import Batch, Sequence
from tokenlift.engine.speculation.market import Draft, Drafter, Market

_HOPELESS = 0.95  # where a row needs a token this likely, the batch is compute-bound
_SLACK_BESIDE_PREFILL = 0.02  # of the step: a resumed stream stands still until it is read
_KEPT_A_STEP = 0.85
# Steps that overlap can't have drafts. After some without gain, they overlap until the next look.
_LOOK_STEPS, _LOOK_PERIOD = 4, 20


class Speculator:
    """The first drafter takes no time to speak of, and is the only one asked beside prefill."""

    def __init__(
        self,
        drafters: list[Drafter],
        pace: Pace,
        max_tokens: int,
        make_room: Callable[[Sequence, int], int],
    ) -> None:
        self._drafters = drafters
        self._pace = pace
        self._max_tokens = max_tokens
        self._make_room = make_room
        # Recent steps' expected tokens, and those that their time would have given undrafted.
        self._num_with = self._num_without = 1.0
        self._num_dry_steps = 0

    @property
    def needs_the_last_tokens(self) -> bool:
        """Whether the next step should wait for the one in flight, so that it can have drafts."""
        return bool(self._drafters) and self._num_dry_steps % _LOOK_PERIOD < _LOOK_STEPS

    def extend(self, batch: Batch, stall_s: float = 0.0) -> float:
        """Returns the time that the drafts add to the step, unless prefill is part of it."""
        self._num_dry_steps += 1
        if all(chunk.start < len(chunk.sequence.request.prompt) for chunk in batch):
            self._num_dry_steps = 0  # what missed in earlier replies says nothing of these
        chunks = {chunk.sequence: chunk for chunk in batch if chunk.may_draft}
        if not (self._drafters and chunks) or any(chunk.is_before_first_token for chunk in batch):
            return 0.0
        is_all_decoding = len(chunks) == len(batch)
        market = self._market(batch, list(chunks), is_all_decoding)
        drafts = self._draft(market, self._drafters if is_all_decoding else self._drafters[:1])
        max_rows = self._pace.max_step_tokens - sum(chunk.count for chunk in batch)
        lengths = market.buy(drafts, max_rows) if drafts else {}
        for sequence, count in lengths.items():
            sequence.add_drafts(chunks[sequence], drafts[sequence].tokens[:count])
        gain = sum(sum(drafts[one].chances[:count]) for one, count in lengths.items())
        # The next step waits for this one if that pays, or while the draft model is at work.
        if gain > market.tokens_per_s * stall_s or market.spent_s:
            self._num_dry_steps = 0
        if not is_all_decoding:
            return 0.0
        rows_s = market.rows_s(sum(lengths.values()))
        extra_s = market.spent_s + rows_s
        self._num_with = _KEPT_A_STEP * self._num_with + 1 + gain / len(chunks)
        self._num_without = _KEPT_A_STEP * self._num_without + 1 + extra_s / market.step_s
        return rows_s

    def _market(self, batch: Batch, sequences: list[Sequence], is_all_decoding: bool) -> Market:
        """Time is priced at the recent rate with drafts: that is what a poor draft displaces."""
        limits = {s: min(self._max_tokens, s.max_length - len(s.tokens) - 1) for s in sequences}
        boost = max(1.0, self._num_with / self._num_without)
        market = Market(self._pace.cost, batch, boost, limits)
        if is_all_decoding:  # drafts may lengthen a step as far as a prompt may
            market.slack_s = self._pace.step_s(batch) - market.step_s
        else:
            market.slack_s = _SLACK_BESIDE_PREFILL * market.step_s
        return market

    def _draft(self, market: Market, drafters: list[Drafter]) -> dict[Sequence, Draft]:
        if market.least_chance > _HOPELESS:
            self._num_dry_steps = _LOOK_STEPS  # this look is over
            return {}
        if market.rows_s(1) > market.slack_s:
            return {}
        promises = [drafter.promises(market) for drafter in drafters]
        jobs: list[list[Sequence]] = [[] for _ in drafters]
        for sequence, limit in market.limits.items():
            profits = [promised.get(sequence, -1.0) for promised in promises]
            if max(profits) >= 0 and (limit := self._make_room(sequence, limit)):
                market.limits[sequence] = limit
                jobs[profits.index(max(profits))].append(sequence)
        drafts: dict[Sequence, Draft] = {}
        for drafter, sequences in zip(drafters, jobs, strict=True):
            drafts |= drafter.draft(sequences, market)
        for sequence, (tokens, chances) in drafts.items():
            allowed = (constraint.num_allowed(tokens) for constraint in sequence.constraints)
            count = min([market.limits[sequence], *allowed])
            drafts[sequence] = Draft(tokens[:count], chances[:count])
        return drafts
