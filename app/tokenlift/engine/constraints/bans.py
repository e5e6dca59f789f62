"""Masks each token that would complete a banned phrase, or a banned run of tokens."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokenlift_kernels._native import Cursor, Masker


@dataclass
class Bans:
    masker: Masker
    bytes_of: Sequence[bytes]
    cursor: Cursor
    is_satisfied = is_complete = False  # a ban never ends a reply in good order
    is_ready = may_overlap = True

    def masks(self, drafts: list[int]) -> Iterator[bytes]:
        return map(self.masker.mask, self._cursors(drafts))

    def num_allowed(self, drafts: list[int]) -> int:
        return len(self._cursors(drafts)) - 1

    def forced(self) -> list[int]:
        return []

    def advance(self, token: int) -> None:
        if not (cursor := self.cursor.after(self.bytes_of[token])):
            raise ValueError("the reply has a banned phrase")
        self.cursor = cursor

    def _cursors(self, drafts: list[int]) -> list[Cursor]:
        cursors = [self.cursor]
        for token in drafts:
            if not (cursor := cursors[-1].after(self.bytes_of[token])):
                break
            cursors.append(cursor)
        return cursors


class TokenBans:
    """As transformers' `bad_words_ids`: a run may begin in the prompt."""

    is_satisfied = is_complete = False
    is_ready = may_overlap = True

    def __init__(
        self, runs: Iterable[tuple[int, ...]], vocab_size: int, tokens: Sequence[int]
    ) -> None:
        self._banned_after = defaultdict[tuple[int, ...], list[int]](list)
        for *start, last in runs:
            self._banned_after[tuple(start)].append(last)
        allowed = np.ones(-(-vocab_size // 32) * 32, bool)
        allowed[self._banned_after.pop((), [])] = False
        self._usual_mask = np.packbits(allowed, bitorder="little").tobytes()
        self._lengths = {len(start) for start in self._banned_after}
        self._num_kept = max(self._lengths, default=1)
        self._latest = tuple(tokens[-self._num_kept :])

    def masks(self, drafts: list[int]) -> Iterator[bytes]:
        return (self._mask((*self._latest, *drafts[:count])) for count in range(len(drafts) + 1))

    def num_allowed(self, drafts: list[int]) -> int:
        for count, (token, mask) in enumerate(zip(drafts, self.masks(drafts), strict=False)):
            if not mask[token // 8] >> token % 8 & 1:
                return count
        return len(drafts)

    def forced(self) -> list[int]:
        return []

    def advance(self, token: int) -> None:
        self._latest = (*self._latest, token)[-self._num_kept :]

    def _mask(self, latest: tuple[int, ...]) -> bytes:
        mask = bytearray(self._usual_mask)
        for length in self._lengths:
            for token in self._banned_after.get(latest[-length:], ()):
                mask[token // 8] &= ~(1 << token % 8)
        return bytes(mask)
