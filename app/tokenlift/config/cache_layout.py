"""How a model's KV cache divides into groups, and how many pages the pool of each group gets."""

import bisect
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenlift.models.spec import AttentionSpec, ModelSpec

_STATE_WINDOW = 2  # a recurrent layer needs only the page of the token before
# One request's page, its next one, and those at which its next turn may resume.
_LEAST_STATE_PAGES = 6
_TOKENS_PER_STATE = 512


class CacheGroup(NamedTuple):
    """The layers that see equally far back. They share a pool of pages and a page table."""

    window: int  # a request keeps the keys of this many tokens; 0 for all
    bytes_per_token: int
    bytes_per_state: int = 0  # of recurrent layers, which have a state in each page
    is_for_draft: bool = False

    def page_bytes(self, page_size: int) -> int:
        return self.bytes_per_state + page_size * self.bytes_per_token


def group_of_each_layer(spec: ModelSpec) -> list[int]:
    """Group 0 has the attention layers that see the furthest. Recurrent layers come last."""
    windows = _windows(spec)
    return [
        windows.index(one.mixer.window) if isinstance(one.mixer, AttentionSpec) else len(windows)
        for one in spec.layers
    ]


def group_of_each_draft_layer(draft: ModelSpec, num_groups: int) -> list[int]:
    return [0 if isinstance(one.mixer, AttentionSpec) else num_groups - 1 for one in draft.layers]


def cache_groups(
    target: ModelSpec, draft: ModelSpec | None = None, num_copies: int = 1
) -> tuple[CacheGroup, ...]:
    """The bytes count `num_copies` of the target, for shards that share one machine's memory.

    A draft model has KV tensors of its own, and uses the page tables of group 0. It may start on a
    request at any time, from the first token, so that group then frees nothing. Its recurrent
    layers get a group of their own.
    """
    groups = []
    for window in _windows(target):
        size = sum(target.cached_bytes(one) for one in target.attentions if one.window == window)
        groups.append(CacheGroup(window, num_copies * size))
    if target.recurrents:
        groups.append(_state_group(target, num_copies))
    if draft:
        groups[0] = CacheGroup(0, groups[0].bytes_per_token + draft.cache_bytes_per_token)
    if draft and draft.recurrents:
        groups.append(_state_group(draft, 1)._replace(is_for_draft=True))
    return tuple(groups)


def pages_per_state(target: ModelSpec, draft: ModelSpec | None, page_size: int) -> float:
    """The ratio that gives the recurrent groups as much memory as group 0, or 0 if there are none.

    Every process must arrive at the same pools, so it is that of the whole models in 16 bits.
    """
    groups = cache_groups(replace(target, dtype="auto"), draft and replace(draft, dtype="auto"))
    state_bytes = sum(group.page_bytes(page_size) for group in groups if group.bytes_per_state)
    return state_bytes / groups[0].page_bytes(page_size)


def _windows(spec: ModelSpec) -> list[int]:
    """The widest first."""
    return sorted({one.window for one in spec.attentions}, key=lambda size: (size > 0, -size))


def _state_group(spec: ModelSpec, num_copies: int) -> CacheGroup:
    size = spec.bytes_per_cached_value
    bytes_per_token = sum(one.shape.bytes_per_token(size) for one in spec.recurrents)
    return CacheGroup(_STATE_WINDOW, num_copies * bytes_per_token, num_copies * spec.state_bytes)


@dataclass(frozen=True)
class CacheLayout:
    """A cache's size is given as `num_pages`, the pages of group 0. The other pools follow it."""

    groups: tuple[CacheGroup, ...]
    page_size: int
    num_rows: int
    max_step_tokens: int
    longest_request: int  # that the model could take, in tokens
    has_equal_pools: bool  # as when the settings give the cache's size in tokens
    pages_per_state: float = 0  # of group 0, for each page of a recurrent group

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def pool_sizes(self, num_pages: int) -> list[int]:
        """A narrower group gets what a full batch can use there, or more for cached prefixes.

        A prefix hit needs pages in every group. So once group 0 can hold the longest request, each
        two pages that it has beyond that give the narrower groups one.
        """
        sizes, for_prefixes = [num_pages], (num_pages - self.pages_for(self.longest_request)) // 2
        for group in self.groups[1:]:
            if group.bytes_per_state:
                sizes.append(self.num_states(num_pages))
            elif self.has_equal_pools:
                sizes.append(num_pages)
            else:
                # A window straddles one more page, and the batcher keeps a spare for each request.
                in_use = self.num_rows * (self.pages_for(group.window) + 2)
                in_use += 2 * self.pages_for(self.max_step_tokens)  # two steps may be in flight
                sizes.append(min(num_pages, max(in_use, for_prefixes)))
        return sizes

    def num_states(self, num_pages: int) -> int:
        """The pages of each recurrent group.

        A cache whose size the settings give may be small, and should still run several requests.
        """
        by_memory = int(num_pages / self.pages_per_state)
        for_batch = min(2 * self.num_rows, num_pages * self.page_size // _TOKENS_PER_STATE)
        return max(_LEAST_STATE_PAGES, by_memory, for_batch * self.has_equal_pools)

    def pages_for_states(self, count: int) -> int:
        """The least `num_pages` that gives any recurrent group that many pages."""
        if not self.pages_per_state:
            return 0
        return bisect.bisect_left(range(1 << 40), count, key=self.num_states)

    def most_useful_pages(self, max_context: int) -> int:
        """Room for a full batch of the longest requests, and for the states that each leaves."""
        return max(
            self.num_rows * self.pages_for(max_context), self.pages_for_states(4 * self.num_rows)
        )

    def num_bytes(self, num_pages: int) -> int:
        pools = zip(self.groups, self.pool_sizes(num_pages), strict=True)
        return sum(size * group.page_bytes(self.page_size) for group, size in pools)

    def pages_within(self, num_bytes: int) -> int:
        """The largest `num_pages` whose pools fit in that memory."""
        most = num_bytes // (self.page_size * self.groups[0].bytes_per_token)
        return bisect.bisect_right(range(1, most + 1), num_bytes, key=self.num_bytes)
