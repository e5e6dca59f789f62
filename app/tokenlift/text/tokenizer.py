"""Text to token ids."""

from functools import cached_property
from typing import Any

import tokenizers

from tokenlift.protocol.errors import SetupError
from tokenlift.text import pieces
from tokenlift.text.vocabulary import Vocabulary


class TooLong(Exception):
    """A text that can't fit, known before all of it has been tokenized."""


def encode_with(
    backend: tokenizers.Tokenizer, text: str, max_tokens: int | None, adds_special_tokens: bool
) -> list[int]:
    if len(text) <= pieces.PIECE_LENGTH:
        return list(
            backend.encode_batch_fast([text], add_special_tokens=adds_special_tokens)[0].ids
        )
    tokens: list[int] = []
    shared: dict[int, int] = {}  # one object for each id, in place of 32 bytes for each token
    for stretch in pieces.encode_in_pieces(backend, text):
        tokens += map(shared.setdefault, stretch, stretch)
        if max_tokens and len(tokens) > max_tokens:
            raise TooLong
    before, after = _added_around(backend) if adds_special_tokens else ([], [])
    tokens[:0] = before
    tokens += after
    return tokens


def _added_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that the tokenizer puts before a text, such as a BOS, and those after it."""
    sample = backend.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return sample.ids[: own[0]], sample.ids[own[-1] + 1 :]


class Tokenizer:
    """Safe to use from several threads. Encoding releases the GIL."""

    def __init__(self, pretrained: Any, vocab_size: int) -> None:
        """`pretrained` is transformers' tokenizer, as a Checkpoint loads it."""
        self.pretrained = pretrained
        self.backend: tokenizers.Tokenizer = pretrained.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.vocabulary = Vocabulary(self.backend, vocab_size)

    def encode(self, text: str, max_tokens: int | None = None, add_bos: bool = True) -> list[int]:
        """A raw prompt: control tokens in it count as such, and it gets one BOS if any."""
        self.check_length(len(text), max_tokens)
        bos = self.pretrained.bos_token
        add_bos = add_bos and not (bos and text.startswith(bos))
        return encode_with(self.backend, text, max_tokens, add_bos)

    def encode_exactly(self, data: bytes) -> list[int]:
        """Tokens that print just these bytes in mid-reply: the tokenizer's own, if those do."""
        bytes_of, text = self.vocabulary.bytes_of, data.decode(errors="replace")
        for lead in ("", "\n"):  # SentencePiece puts a space before the start of a text
            tokens = self.backend.encode(lead + text, add_special_tokens=False).ids
            while lead and sum(len(bytes_of[token]) for token in tokens) > len(data):
                tokens = tokens[1:]
            parts = [bytes_of[token] for token in tokens]
            if all(parts) and b"".join(parts) == data:
                return list(tokens)
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]

    def check_fit(self, vocab_size: int, sample_prompt: list[int]) -> None:
        """Refuses the tokenizer of another model. Either may have spare tokens at its end."""
        size = self.backend.get_vocab_size()
        added = self.backend.get_added_tokens_decoder()
        needed = {*sample_prompt, *self.encode(""), self.pretrained.eos_token_id}
        beyond = [
            (token, spelling)
            for spelling, token in self.backend.get_vocab().items()
            if token >= vocab_size and (token not in added or token in needed)
        ]
        if beyond or 2 * size < vocab_size:
            example = " {1!r} is token {0:,}.".format(*min(beyond)) if beyond else ""
            raise SetupError(
                f"model.id: its tokenizer has {size:,} tokens, and its vocab_size is "
                f"{vocab_size:,}.{example} Use the tokenizer that the model was trained with."
            )

    @cached_property
    def start_tokens(self) -> list[int]:
        return _added_around(self.backend)[0]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        parts = enumerate(self.vocabulary.bytes_of)
        return {data[0]: token for token, data in parts if len(data) == 1}

    def check_length(self, num_characters: int, max_tokens: int | None) -> None:
        if max_tokens and num_characters > max_tokens * self.vocabulary.longest_spelling:
            raise TooLong
