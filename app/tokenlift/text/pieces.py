"""Tokenizes a long text piece by piece, with the same result as in one call.

The tokenizers library needs some 300 bytes for each character that it is given, and can't be
stopped early. So a long text is cut into pieces that overlap. A cut changes the tokens near it, so
two pieces are joined in the middle of their overlap, and only if they agree there.
"""

from bisect import bisect_left
from collections.abc import Iterator

import tokenizers

PIECE_LENGTH = 128 << 10  # in characters, as are the next two
_OVERLAP = 4096
_MAX_SHIFT = 64


class _Piece:
    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, end
        # Unlike `encode`, this releases the GIL.
        (self._encoding,) = backend.encode_batch([text[start:end]], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def position_of(self, index: int) -> int:
        """Where a token starts in the whole text."""
        span = self._encoding.token_to_chars(index)
        return self.start + span[0] if span else self.end

    def index_at(self, position: int) -> int:
        """The first token that starts there or later."""
        return bisect_left(range(len(self.ids)), position, key=self.position_of)

    def between(self, start: int, end: int) -> list[tuple[int, int, bool]]:
        """Each token that starts there: its id, its position, and whether it begins a word."""
        word_of = self._encoding.token_to_word
        return [
            (self.ids[i], self.position_of(i), i == 0 or word_of(i) != word_of(i - 1))
            for i in range(self.index_at(start), self.index_at(end))
        ]


def encode_in_pieces(backend: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """The text's tokens, a stretch at a time, without those that the tokenizer adds around it."""
    piece, done = _Piece(backend, text, 0, PIECE_LENGTH), 0
    while piece.end < len(text):
        seam = piece.end - _OVERLAP * 3 // 4
        if following := _following(backend, text, piece, seam):
            yield piece.ids[piece.index_at(done) : piece.index_at(seam)]
            piece, done = following, seam
        else:
            piece = _Piece(backend, text, piece.start, 2 * piece.end - piece.start)
    yield piece.ids[piece.index_at(done) :]


def _following(backend: tokenizers.Tokenizer, text: str, piece: _Piece, seam: int) -> _Piece | None:
    """A next piece that agrees with this one for half an overlap from `seam` on, if there is one.

    In a long run of digits or of one character, the tokens depend on where the piece starts. So
    starts are tried until one is in step.
    """
    stretch = seam, seam + _OVERLAP // 2
    expected = piece.between(*stretch)
    # BPE can be joined within a word. With Unigram, a word's end can change all its tokens.
    is_bpe = isinstance(backend.model, tokenizers.models.BPE)
    if not any(is_bpe or begins_word for _, _, begins_word in expected):
        return None
    first = min(seam, piece.position_of(piece.index_at(piece.end - _OVERLAP)))
    for start in range(first, first - _MAX_SHIFT, -1):
        if _Piece(backend, text, start, piece.end).between(*stretch) == expected:
            following = _Piece(backend, text, start, start + PIECE_LENGTH)
            return following if following.between(*stretch) == expected else None
    return None
