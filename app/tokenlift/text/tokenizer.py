"""Text to token ids."""

from functools import cached_property
from typing import Any

import tokenizers

from tokenlift.protocol.errors import SetupError
from tokenlift.text.vocabulary import Vocabulary


class TooLong(Exception):
    """A text that can't fit, known from its length alone."""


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
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_bos)[0].ids)

    def encode_exactly(self, data: bytes) -> list[int]:
        """Tokens that print just these bytes in mid-reply: the tokenizer's own, if those do."""
        bytes_of, text = self.vocabulary.bytes_of, data.decode(errors="replace")
        for lead in ("", "\n"):  # SentencePiece puts a space before the start of a text
            tokens = self.backend.encode(lead + text, add_special_tokens=False).ids
            while lead and sum(len(bytes_of[token]) for token in tokens) > len(data):
                tokens = tokens[1:]
            pieces = [bytes_of[token] for token in tokens]
            if all(pieces) and b"".join(pieces) == data:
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
    def _byte_tokens(self) -> dict[int, int]:
        pieces = enumerate(self.vocabulary.bytes_of)
        return {data[0]: token for token, data in pieces if len(data) == 1}

    def check_length(self, num_characters: int, max_tokens: int | None) -> None:
        if max_tokens and num_characters > max_tokens * self.vocabulary.longest_spelling:
            raise TooLong
