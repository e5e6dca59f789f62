"""How a model's KV cache divides into groups, and how many pages the pool of each group gets."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from tokenlift.models.spec import ModelSpec


class CacheGroup(NamedTuple):
    """The layers that see equally far back. They share a pool of pages and a page table."""

    window: int  # a request keeps the keys of this many tokens; 0 for all
    bytes_per_token: int


def group_of_each_layer(spec: ModelSpec) -> list[int]:
    """Group 0 has the layers that see the furthest."""
    windows = [layer.attention.window for layer in spec.layers]
    widest_first = sorted(set(windows), key=lambda window: (window > 0, -window))
    return [widest_first.index(window) for window in windows]


def cache_groups(
    target: ModelSpec, draft: ModelSpec | None = None, num_copies: int = 1
) -> tuple[CacheGroup, ...]:
    """The bytes count `num_copies` of the target, for shards that share one machine's memory.

    A draft model has KV tensors of its own, and uses the page tables of group 0. It may start on a
    request at any time, from the first token, so that group then frees nothing.
    """
    groups: dict[int, CacheGroup] = {}
    for layer, group in zip(target.layers, group_of_each_layer(target), strict=True):
        before = groups[group].bytes_per_token if group in groups else 0
        num_bytes = before + num_copies * target.cache_bytes_of(layer)
        groups[group] = CacheGroup(layer.attention.window, num_bytes)
    if draft:
        groups[0] = CacheGroup(0, groups[0].bytes_per_token + draft.cache_bytes_per_token)
    return tuple(groups[index] for index in range(len(groups)))


@dataclass(frozen=True)
class CacheLayout:
    """A cache's size is given as `num_pages`, the pages of group 0. The other pools follow it."""

    groups: tuple[CacheGroup, ...]
    page_size: int
    num_rows: int
    max_step_tokens: int
    longest_request: int  # that the model could take, in tokens
    has_equal_pools: bool  # as when the settings give the cache's size in tokens

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def pool_sizes(self, num_pages: int) -> list[int]:
        """A narrower group gets what a full batch can use there, or more for cached prefixes.

        A prefix hit needs pages in every group. So once group 0 can hold the longest request, each
        two pages that it has beyond that give the narrower groups one.
        """
        if self.has_equal_pools:
            return [num_pages] * len(self.groups)
        sizes, for_prefixes = [num_pages], (num_pages - self.pages_for(self.longest_request)) // 2
        for group in self.groups[1:]:
            # A window straddles one more page, and the batcher keeps a spare one for each request.
            in_use = self.num_rows * (self.pages_for(group.window) + 2)
            in_use += 2 * self.pages_for(self.max_step_tokens)  # two steps may be in flight
            sizes.append(min(num_pages, max(in_use, for_prefixes)))
        return sizes

    def num_bytes(self, num_pages: int) -> int:
        pools = zip(self.groups, self.pool_sizes(num_pages), strict=True)
        return self.page_size * sum(size * group.bytes_per_token for group, size in pools)

    def pages_within(self, num_bytes: int) -> int:
        """The largest `num_pages` whose pools fit in that memory."""
        most = num_bytes // (self.page_size * self.groups[0].bytes_per_token)
        return bisect.bisect_right(range(1, most + 1), num_bytes, key=self.num_bytes)
