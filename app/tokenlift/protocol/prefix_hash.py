"""The prefix hash, by which the KV cache shares pages and the Scheduler places requests."""

import copy
import hashlib
from array import array
from collections.abc import Sequence
from typing import Self


class PrefixHashes:
    """For each whole block of a request's tokens, a hash of all its tokens up to that block's end.

    A hash depends on those tokens and on the request's `cache_scope` alone. So it is the same in
    every process, and for every size of block.
    """

    def __init__(self, scope: str, block_size: int) -> None:
        self._block_size = block_size
        self._digest = hashlib.blake2b(hashlib.blake2b(scope.encode()).digest(), digest_size=16)
        self._hashes: list[bytes] = []

    def of_block(self, index: int, tokens: Sequence[int]) -> bytes:
        """`tokens` may grow between calls, but those of a hashed block must not change."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * self._block_size
            self._digest.update(array("i", tokens[start : start + self._block_size]))
            self._hashes.append(self._digest.digest())
        return self._hashes[index]

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._digest, twin._hashes = self._digest.copy(), list(self._hashes)
        return twin
