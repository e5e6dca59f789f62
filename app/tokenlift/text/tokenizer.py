"""Text to token ids."""

import os
import re
import secrets
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tokenlift.errors import SetupError
from tokenlift.text.vocabulary import Vocabulary
from tokenlift.torchless import torch_hidden


class TooLong(Exception):
    """A text that can't fit, known from its length alone."""


class Tokenizer:
    """Safe to use from several threads. Encoding releases the GIL."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the model's
        with torch_hidden():
            from transformers import AutoTokenizer

            try:
                self.pretrained: Any = AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False
                )
                self._backend: tokenizers.Tokenizer = self.pretrained.backend_tokenizer
            except Exception as error:  # each tokenizer class raises its own kinds
                raise SetupError(f"The tokenizer in {folder} doesn't load: {error}") from None
        # Without its files, transformers makes a tokenizer of the special tokens alone.
        if self._backend.get_vocab_size() <= len(self._backend.get_added_tokens_decoder()):
            raise SetupError(f"model.id: {folder} has no tokenizer.json.")
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocabulary = Vocabulary(self._backend, vocab_size)

        controls = self.vocabulary.control_tokens
        longest_first = sorted(controls.values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._token_of = {spelling: token for token, spelling in controls.items()}
        # Letters and digits pass through a template's filters unchanged.
        self._mark = f"q{secrets.token_hex(12)}q"
        self._escaped = re.compile(f"{self._mark}([0-9]+){self._mark}")

    def encode(self, text: str, max_tokens: int | None = None, add_bos: bool = True) -> list[int]:
        """A raw prompt: control tokens in it count as such, and it gets one BOS if any."""
        self._check_length(len(text), max_tokens)
        bos = self.pretrained.bos_token
        add_bos = add_bos and not (bos and text.startswith(bos))
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_bos)[0].ids)

    def encode_exactly(self, data: bytes) -> list[int]:
        """Tokens that print just these bytes in mid-reply: the tokenizer's own, if those do."""
        bytes_of, text = self.vocabulary.bytes_of, data.decode(errors="replace")
        for lead in ("", "\n"):  # SentencePiece puts a space before the start of a text
            tokens = self._backend.encode(lead + text, add_special_tokens=False).ids
            while lead and sum(len(bytes_of[token]) for token in tokens) > len(data):
                tokens = tokens[1:]
            pieces = [bytes_of[token] for token in tokens]
            if all(pieces) and b"".join(pieces) == data:
                return list(tokens)
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]

    def escape(self, text: str) -> str:
        """Disguise the control tokens in a user's text, for `encode_escaped` to read as text."""
        return self._control.sub(lambda m: f"{self._mark}{self._token_of[m[0]]}{self._mark}", text)

    def unescape(self, text: str) -> str:
        controls = self.vocabulary.control_tokens
        return self._escaped.sub(lambda match: str(controls[int(match[1])]), text)

    def encode_escaped(self, text: str, max_tokens: int | None = None) -> list[int]:
        """A rendered template, in which only the control tokens left undisguised count as such."""
        if self._mark not in text:
            return self.encode(text, max_tokens, add_bos=False)
        self._check_length(len(self.unescape(text)), max_tokens)
        tokens, start = [], 0
        for match in self._control.finditer(text):
            tokens += [*self._encode_as_text(text[start : match.start()]), self._token_of[match[0]]]
            start = match.end()
        return tokens + self._encode_as_text(text[start:])

    def _encode_as_text(self, escaped: str) -> list[int]:
        texts = [self.unescape(escaped)]
        return list(self._text_only.encode_batch_fast(texts, add_special_tokens=False)[0].ids)

    @cached_property
    def _text_only(self) -> tokenizers.Tokenizer:
        copy = tokenizers.Tokenizer.from_str(self._backend.to_str())
        copy.encode_special_tokens = True
        return copy

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        pieces = enumerate(self.vocabulary.bytes_of)
        return {data[0]: token for token, data in pieces if len(data) == 1}

    def _check_length(self, num_characters: int, max_tokens: int | None) -> None:
        if max_tokens and num_characters > max_tokens * self.vocabulary.longest_spelling:
            raise TooLong
