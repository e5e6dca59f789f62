"""Cuts a step's attention into items of work for the Triton kernel."""

import math
from typing import NamedTuple

import numpy as np

from tokenlift_kernels.cuda.step import PAGE_SIZE, Table, padded, spread
from tokenlift_kernels.state import ForwardBatch


class Tiling(NamedTuple):
    """An item is a tile of one chunk's tokens, against a range of that request's keys.

    A tile with more than its share of the step's keys is split into parts, which are merged
    afterwards. So a small batch still fills the device, and one long context doesn't hold up a
    batch of short ones.
    """

    tile_tokens: int
    num_shares: int  # the items that fill the device
    least_count: int = 1  # it takes only the chunks whose tokens lie in this range
    most_count: float = math.inf
    least_share: int = 128  # a tile with up to this many keys is never split

    @property
    def max_parts(self) -> int:
        return 2 * self.num_shares

    def tables(self, batch: ForwardBatch, graph_tokens: int | None) -> list[Table]:
        """Items and merges, padded with zeros.

        An item is (first token, tokens, row, first key, end of keys, part or -1).
        A merge is (token, its index in the tile, first part, parts).
        """
        rows, starts, counts = batch.rows, batch.starts, batch.counts
        is_own = (self.least_count <= counts) & (counts <= self.most_count)
        chunk, index = spread(_ceil_div(counts, self.tile_tokens) * is_own)
        skipped = index * self.tile_tokens
        firsts = (np.cumsum(counts) - counts)[chunk] + skipped
        sizes = np.minimum(counts[chunk] - skipped, self.tile_tokens)
        lengths = starts[chunk] + skipped + sizes

        share = max(self.least_share, -(-int(lengths.sum()) // self.num_shares))
        part_keys = _ceil_div(lengths, _ceil_div(lengths, share) * PAGE_SIZE) * PAGE_SIZE
        num_parts = _ceil_div(lengths, part_keys)
        num_stored = np.where(num_parts > 1, num_parts, 0)
        first_parts = np.cumsum(num_stored) - num_stored

        tile, part = spread(num_parts)
        begins = part * part_keys[tile]
        ends = np.minimum(begins + part_keys[tile], lengths[tile])
        parts = np.where(num_stored[tile], first_parts[tile] + part, -1)
        items = np.stack([firsts[tile], sizes[tile], rows[chunk[tile]], begins, ends, parts], 1)
        tile, index = spread(np.where(num_stored, sizes, 0))
        merges = np.stack([firsts[tile] + index, index, first_parts[tile], num_parts[tile]], 1)

        num_items, num_merges = len(items), len(merges)
        if graph_tokens:
            # No chunk has more tiles for each of its tokens than this many.
            density = min(1, 1 / self.least_count + 1 / self.tile_tokens)
            num_items = math.ceil(graph_tokens * density) + self.num_shares
            num_merges = min(graph_tokens, self.num_shares * self.tile_tokens)
        longest_first = items[np.argsort(begins - ends)]
        return [padded(longest_first, num_items), padded(merges, num_merges)]


def _ceil_div(a: Table, b: Table | int) -> Table:
    return -(-a // b)
