"""Adds to each step the drafts that give the most tokens a second."""

from collections.abc import Callable

from tokenlift.engine.budget import Pace
from tokenlift.engine.sequence import Batch, Sequence
from tokenlift.engine.speculation.market import Draft, Drafter, Market

_HOPELESS = 0.95  # where a row needs a token this likely, the batch is compute-bound
_SLACK_BESIDE_PREFILL = 0.02  # of the step: a resumed stream stands still until it is read
_KEPT_A_STEP = 0.85
_LOOK_PERIOD = 8  # steps, where the host has no time to spare for a look at each


class Speculator:
    """The first drafter takes no time to speak of, and is the only one asked beside prefill.

    A step that overlaps the one before has no drafts, since the host lacks its last tokens. The
    drafters then look at the tokens that it has, while the device works. The next step gives up
    the overlap only if they promise more than the device would compute in that stall.
    """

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
        self._num_overlapped = 0
        # Whether the next step should wait for the one in flight, so that it can have drafts.
        self.needs_the_last_tokens = False

    def extend(self, batch: Batch, stall_s: float = 0.0) -> float:
        """Returns the time that the drafts add to the step, unless prefill is part of it.

        `stall_s` is how long the device stands idle before a step that doesn't overlap.
        """
        self.needs_the_last_tokens = False
        is_overlapped = any(chunk.sequence.num_awaited > 1 for chunk in batch)
        if not self._drafters or (is_overlapped and not self._is_time_to_look(batch, stall_s)):
            return 0.0
        if any(chunk.is_before_first_token for chunk in batch):
            return 0.0
        if not (chunks := {chunk.sequence: chunk for chunk in batch if chunk.may_draft}):
            return 0.0
        is_all_decoding = len(chunks) == len(batch)
        drafters = self._drafters if is_all_decoding else self._drafters[:1]
        market = self._market(batch, list(chunks), is_all_decoding)
        if is_overlapped:
            profit = sum(profit for profit, _ in self._promises(market, drafters).values())
            self.needs_the_last_tokens = profit > market.tokens_per_s * stall_s
            return 0.0

        drafts = self._draft(market, drafters)
        max_rows = self._pace.max_step_tokens - sum(chunk.count for chunk in batch)
        lengths = market.buy(drafts, max_rows) if drafts else {}
        gain = sum(sum(drafts[one].chances[:count]) for one, count in lengths.items())
        # After drafts, the next step must wait to learn where each reply goes on.
        self.needs_the_last_tokens = gain > market.tokens_per_s * stall_s or market.spent_s > 0
        if not self.needs_the_last_tokens:
            lengths, gain = {}, 0.0
        for sequence, count in lengths.items():
            sequence.add_drafts(chunks[sequence], drafts[sequence].tokens[:count])
        if not is_all_decoding:
            return 0.0
        rows_s = market.rows_s(sum(lengths.values()))
        extra_s = market.spent_s + rows_s
        self._num_with = _KEPT_A_STEP * self._num_with + 1 + gain / len(chunks)
        self._num_without = _KEPT_A_STEP * self._num_without + 1 + extra_s / market.step_s
        return rows_s

    def _is_time_to_look(self, batch: Batch, stall_s: float) -> bool:
        """Never where one draft for each request would make the step compute-bound."""
        cost = self._pace.cost
        if len(batch) > 1 and 2 * len(batch) * cost.seconds.token > cost.seconds.step:
            return False
        self._num_overlapped += 1
        return self._num_overlapped % _LOOK_PERIOD == 0 or 2 * stall_s <= cost.step_s(batch)

    def _market(self, batch: Batch, sequences: list[Sequence], is_all_decoding: bool) -> Market:
        """Time is priced at the recent rate with drafts: that is what a poor draft displaces."""
        limits = {s: min(self._max_tokens, s.max_length - s.num_launched - 1) for s in sequences}
        boost = max(1.0, self._num_with / self._num_without)
        market = Market(self._pace.cost, batch, boost, limits)
        if is_all_decoding:  # drafts may lengthen a step as far as a prompt may
            market.slack_s = self._pace.step_s(batch) - market.step_s
        else:
            market.slack_s = _SLACK_BESIDE_PREFILL * market.step_s
        return market

    @staticmethod
    def _promises(market: Market, drafters: list[Drafter]) -> dict[Sequence, tuple[float, Drafter]]:
        """The most that a drafter expects to gain for each request, and that drafter."""
        if market.least_chance > _HOPELESS or market.rows_s(1) > market.slack_s:
            return {}
        best: dict[Sequence, tuple[float, Drafter]] = {}
        for drafter in drafters:
            for sequence, profit in drafter.promises(market).items():
                if sequence not in best or profit > best[sequence][0]:
                    best[sequence] = profit, drafter
        return best

    def _draft(self, market: Market, drafters: list[Drafter]) -> dict[Sequence, Draft]:
        promises = self._promises(market, drafters)
        jobs: dict[Drafter, list[Sequence]] = {drafter: [] for drafter in drafters}
        for sequence, limit in market.limits.items():
            if sequence in promises and (limit := self._make_room(sequence, limit)):
                market.limits[sequence] = limit
                jobs[promises[sequence][1]].append(sequence)
        drafts: dict[Sequence, Draft] = {}
        for drafter, sequences in jobs.items():
            drafts |= drafter.draft(sequences, market)
        for sequence, (tokens, chances) in drafts.items():
            allowed = (constraint.num_allowed(tokens) for constraint in sequence.constraints)
            count = min([market.limits[sequence], *allowed])
            drafts[sequence] = Draft(tokens[:count], chances[:count])
        return drafts
