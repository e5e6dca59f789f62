"""A histogram whose percentiles are within 4% of the true ones, at any size of value.

It has two sets of bucket edges. The few that a series publishes are the `le` buckets of /metrics.
A fine geometric grid subdivides those. A value is counted under the nearest edge of either kind
above it, so histograms add up exactly across processes, and so do the published buckets.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

_RATIO = 1.08  # the middle of a bucket is then within 0.08 / 2.08 of any value in it
_GRID = (0.0, *(round(_RATIO**power, 15) for power in range(-270, 271)), math.inf)  # 1e-9 to 1e9


def edge_of(value: float, edges: Sequence[float]) -> float:
    """The upper edge of the value's bucket. `edges` are the published ones, and end in infinity."""
    fine, published = _GRID[bisect_left(_GRID, value)], edges[bisect_left(edges, value)]
    return fine if fine < published else published


class Histogram:
    def __init__(self, edges: Sequence[float], is_integer: bool = False) -> None:
        """`is_integer` says that every value is a whole number."""
        self.edges, self._is_integer = edges, is_integer
        self.counts: defaultdict[float, float] = defaultdict(float)  # by upper edge
        self.sum = 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self.counts[edge_of(value, self.edges)] += count
        self.sum += value * count

    @property
    def count(self) -> float:
        return sum(self.counts.values())

    @property
    def mean(self) -> float:
        return self.sum / max(1, self.count)

    def published_counts(self) -> list[float]:
        """A count for each of `edges`. A bucket left by an earlier SLO joins the next one up."""
        counts = [0.0] * len(self.edges)
        for edge, count in self.counts.items():
            counts[bisect_left(self.edges, edge)] += count
        return counts

    def quantile(self, share: float) -> float:
        """The least value that this share of all values doesn't exceed. 0 if there are none."""
        rank = round(share * self.count, 6)  # in floats, 0.07 * 100 is more than 7
        if self.count == 1 and edge_of(self.sum, self.edges) in self.counts:
            return self.sum
        for edge in sorted(self.counts):
            if (rank := rank - self.counts[edge]) <= 0:
                return self._middle(edge)
        return 0.0

    def _middle(self, upper: float) -> float:
        """The harmonic mean of a bucket's ends, which has the same relative error from both."""
        if upper == 0:
            return 0.0
        lower = _GRID[bisect_left(_GRID, upper) - 1]
        if index := bisect_left(self.edges, upper):
            lower = max(lower, self.edges[index - 1])
        if upper == math.inf:
            return lower
        if self._is_integer:
            lower, upper = math.floor(lower) + 1, math.floor(upper)
        return 2 * lower * upper / (lower + upper)
