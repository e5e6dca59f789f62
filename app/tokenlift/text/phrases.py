"""Compiles banned phrases, and holds back the end of a reply that may still become one."""

import bisect
import re
import unicodedata
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from tokenlift.protocol.request import Ban
from tokenlift.text.vocabulary import Vocabulary
from tokenlift_kernels._native import Alphabet, Cursor, Phrases

WordBan = tuple[Phrases, Cursor]  # a ban's automaton, and its state after the prompt

_WORD_OR_SIGN = re.compile(r"[^\W_]+|\S")
_NUM_LISTED = 0x20000  # later characters have no case, and their letters are ideographs
# These scripts put no spaces between words, so each of their characters stands alone.
_UNSPACED = [
    (0x0E00, 0x0F00),
    (0x1000, 0x10A0),
    (0x1780, 0x1800),
    (0x3005, 0xA000),
    (0xF900, 0xFB00),
]


@cache
def _alphabet() -> Alphabet:
    characters = [chr(code) for code in range(_NUM_LISTED)]
    folds = np.array([" " if c.isspace() else c.casefold() for c in characters], "U3")
    folds[[0x130, 0x131]] = "i"  # Turkish cases dotted and dotless i differently, so fold both
    are_in_words = np.array([unicodedata.category(c)[0] in "LMN" for c in characters])
    for start, end in _UNSPACED:
        are_in_words[start:end] = False
    return Alphabet(folds.view(np.uint32).reshape(-1, 3), are_in_words)


@lru_cache(maxsize=32)
def compile_ban(ban: Ban) -> Phrases:
    return Phrases(_alphabet(), list(ban.phrases), ban.whole_words)


def cursor_after(phrases: Phrases, prompt: Sequence[int], vocabulary: Vocabulary) -> Cursor:
    """A phrase may begin in the prompt, though not before a control token."""
    start = len(prompt)
    while start and prompt[start - 1] not in vocabulary.control_tokens:
        start -= 1
    return Cursor(phrases, b"".join(vocabulary.bytes_of[token] for token in prompt[start:]))


class Holdback:
    """Enforces a ban of whole words. A mask can't, since only later text shows a word's end."""

    def __init__(self, phrases: Phrases, cursor: Cursor) -> None:
        self.has_dropped = False
        self._phrases = phrases
        self._cursor = cursor
        self._held = b""

    def push(self, text: str, is_last: bool) -> str:
        """The text that is safe to send. Once a match has been dropped, the reply must end."""
        data = text.encode()
        count = self._cursor.num_settled(data)
        safe, self._held = (self._held + data[:count], b"") if count else (b"", self._held)
        self._held += data[count:]
        cursor = self._cursor.after(data)
        if cursor is None or (is_last and cursor.after(b" ") is None):
            self.has_dropped = True
            return safe.decode() + (self._before_the_match() if cursor else "")
        self._cursor = cursor
        return (safe + self._held if is_last else safe).decode()

    def _before_the_match(self) -> str:
        held, fresh = self._held.decode(), Cursor(self._phrases, b"")
        starts = [match.start() for match in _WORD_OR_SIGN.finditer(held)]
        # The text from a start on contains the match exactly if that start is not past the
        # match's own. So a binary search finds where the match begins.
        count = bisect.bisect(
            starts, False, key=lambda at: bool(fresh.after(f"{held[at:]} ".encode()))
        )
        return held[: starts[count - 1]] if count else ""
