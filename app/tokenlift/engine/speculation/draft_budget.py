"""Weighs the tokens that drafts should gain against the time that checking them adds to a step."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from tokenlift.engine.cost import StepCost, work_of
from tokenlift.engine.sequence import Batch, Sequence

# Even a row that hides behind the reading of the weights is looked up, sampled and rolled back.
_LEAST_ROW_SHARE = 0.1


class Draft(NamedTuple):
    tokens: list[int]  # from the last that the host has seen; none, if only the device has them
    # For each of its last tokens, which can be drafts: that it and all before it are right.
    chances: list[float]


class DraftBudget:
    """One step's budget for drafts. `tokens_per_s` turns time into the tokens that it costs."""

    def __init__(
        self, cost: StepCost, batch: Batch, boost: float, limits: dict[Sequence, int]
    ) -> None:
        self.limits = limits  # the requests that may draft, and how far
        self.slack_s = 0.0  # how much longer the step may yet get
        self.spent_s = 0.0  # on making drafts
        work = work_of(batch)
        self.step_s = cost.work_s(work)
        self.tokens_per_s = boost * len(limits) / self.step_s
        length = sum(len(sequence.tokens) for sequence in limits) / len(limits)
        least_s = _LEAST_ROW_SHARE * cost.seconds.token

        @cache
        def verify_s(count: int) -> float:
            return max(cost.work_s(work.with_rows(count, length)) - self.step_s, count * least_s)

        self.verify_s = verify_s
        most = max(1, *limits.values())
        # A token that is less likely than this is not worth its row.
        self.least_chance = self.tokens_per_s * min(verify_s(n) / n for n in (1, most))

    def spend(self, seconds: float) -> None:
        self.spent_s += seconds
        self.slack_s -= seconds

    def net_gain(self, chances: Iterable[float], each_s: float = 0.0) -> float:
        """Expected accepted tokens less their cost, at the best length, if all draft that many."""
        num_requests, best, gain = len(self.limits), 0.0, 0.0
        for count, chance in enumerate(chances, 1):
            gain += chance
            seconds = self.verify_s(count * num_requests) / num_requests + count * each_s
            best = max(best, gain - self.tokens_per_s * seconds)
        return best

    def choose_lengths(
        self, chances: dict[Sequence, list[float]], max_rows: int
    ) -> Counter[Sequence]:
        """How much of each draft to check: the likeliest tokens, as many as gain the most."""
        offers = [(chance, one) for one, own in chances.items() for chance in own]
        offers.sort(key=lambda offer: -offer[0])
        counts = range(1, min(len(offers), max_rows) + 1)
        num_affordable = bisect.bisect_right(counts, self.slack_s, key=self.verify_s)
        best, num_chosen, gain = 0.0, 0, 0.0
        for count, (chance, _) in enumerate(offers[:num_affordable], 1):
            gain += chance
            if (net_gain := gain - self.tokens_per_s * self.verify_s(count)) > best:
                best, num_chosen = net_gain, count
        return Counter(sequence for _, sequence in offers[:num_chosen])


_LEARNING_RATE = 0.3
_MAX_BIAS = 5.0


class AcceptanceRate:
    """The chance that one request's next drafted token is accepted.

    It is the drafter's evidence, in log odds, shifted by how its guesses have fared in this text.
    """

    def __init__(self) -> None:
        self._bias = 0.0

    def chance(self, evidence: float) -> float:
        return 1 / (1 + math.exp(-evidence - self._bias))

    def learn(self, evidence: float, is_hit: bool) -> None:
        bias = self._bias + _LEARNING_RATE * (is_hit - self.chance(evidence))
        self._bias = min(max(bias, -_MAX_BIAS), _MAX_BIAS)
