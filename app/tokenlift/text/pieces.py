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


class Unsplittable(Exception):
    """A text that would have to be tokenized in a piece of more than twice the usual length."""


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

    def start_of_word_at(self, position: int) -> int:
        word = self._encoding.token_to_word(self.index_at(position))
        span = None if word is None else self._encoding.word_to_chars(word)
        return self.start + (span[0] if span else 0)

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
        if joint := _following(backend, text, piece):
            following, seam = joint
            yield piece.ids[piece.index_at(done) : piece.index_at(seam)]
            piece, done = following, seam
        elif piece.end - piece.start < 2 * PIECE_LENGTH:
            piece = _Piece(backend, text, piece.start, piece.end + PIECE_LENGTH // 4)
        else:
            raise Unsplittable(
                f"has a stretch of over {PIECE_LENGTH} characters that the tokenizer can't split, "
                "such as one endless word. Break it up with spaces or new lines."
            )
    yield piece.ids[piece.index_at(done) :]


def _following(
    backend: tokenizers.Tokenizer, text: str, piece: _Piece
) -> tuple[_Piece, int] | None:
    """A next piece that agrees with this one for half an overlap, and where to join the two.

    In a long run of digits or of one character, the tokens depend on where the piece starts. So
    starts are tried until one is in step.
    """
    stretch = piece.end - _OVERLAP * 3 // 4, piece.end - _OVERLAP // 4
    if not (expected := piece.between(*stretch)):
        return None
    seam = next((position for _, position, begins_word in expected if begins_word), None)
    if seam is None:
        seam, word_start = stretch[0], piece.start_of_word_at(stretch[0])
        if not _can_join_within(backend, text[word_start : piece.end]):
            is_progress = word_start > piece.start + 2 * _OVERLAP
            return _from_word(backend, text, word_start) if is_progress else None
    first = min(stretch[0], piece.position_of(piece.index_at(piece.end - _OVERLAP)))
    for start in range(first, first - _MAX_SHIFT, -1):
        if _Piece(backend, text, start, piece.end).between(*stretch) == expected:
            following = _Piece(backend, text, start, start + PIECE_LENGTH)
            return (following, seam) if following.between(*stretch) == expected else None
    return None


def _from_word(backend: tokenizers.Tokenizer, text: str, seam: int) -> tuple[_Piece, int] | None:
    """A next piece in which a word begins at `seam` too. Words are tokenized one by one."""
    start = seam - _OVERLAP // 4
    following = _Piece(backend, text, start, start + PIECE_LENGTH)
    has_word = any(begins_word for _, _, begins_word in following.between(seam, seam + 1))
    return (following, seam) if has_word else None


def _can_join_within(backend: tokenizers.Tokenizer, word: str) -> bool:
    """Only BPE can be joined within a word. With Unigram, a word's end can change all its tokens.

    BPE may drop a character that it has no token for. The word's later tokens then have wrong
    positions, at which two pieces could seem to agree.
    """
    if not isinstance(model := backend.model, tokenizers.models.BPE):
        return False
    if model.byte_fallback or model.unk_token:
        return True
    symbols = "".join(set(word))
    if backend.normalizer:
        symbols = backend.normalizer.normalize_str(symbols)
    if backend.pre_tokenizer:
        symbols = "".join(part for part, _ in backend.pre_tokenizer.pre_tokenize_str(symbols))
    return all(backend.token_to_id(symbol) is not None for symbol in symbols)
