"""A guess at what a Decoder has cached, from the prompts that it was granted."""

from collections import OrderedDict
from collections.abc import Sequence

from tokenlift.protocol.prefix_hash import PrefixHashes

BLOCK_TOKENS = 64


def prefix_hashes(tokens: Sequence[int], scope: str) -> tuple[bytes, ...]:
    """One for each whole block before the last token, which a Decoder always computes."""
    hashes, num_blocks = PrefixHashes(scope, BLOCK_TOKENS), (len(tokens) - 1) // BLOCK_TOKENS
    return tuple(hashes.of_block(index, tokens) for index in range(num_blocks))


class Prefixes:
    def __init__(self, num_cache_tokens: int) -> None:
        self._max_blocks = num_cache_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[bytes, None] = OrderedDict()  # least recently used first

    def num_cached_tokens(self, hashes: Sequence[bytes]) -> int:
        missing = (index for index, block in enumerate(hashes) if block not in self._blocks)
        return next(missing, len(hashes)) * BLOCK_TOKENS

    def add(self, hashes: Sequence[bytes]) -> None:
        for block in reversed(hashes):  # the cache too drops a prefix from its end
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)
