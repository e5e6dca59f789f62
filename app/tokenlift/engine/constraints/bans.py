"""Masks each token that would complete a banned phrase."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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
