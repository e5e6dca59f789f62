"""The server's own grammars, over a made-up vocabulary. It needs llguidance and tokenizers."""

import itertools
import re
import string
from types import SimpleNamespace

import tokenizers
from llguidance import LLMatcher

from tokenlift.engine.constraints.grammar import Matchers
from tokenlift.engine.sequence import Constraint
from tokenlift.protocol.request import Request
from tokenlift.text.tokenizer import Tokenizer


class Grammars:
    """An engine's source of constraints. A request's `grammar` is a regular expression here."""

    def __init__(self, vocab_size: int) -> None:
        """The tokens are the 256 bytes, and then ever longer runs of letters."""
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        runs = (
            "".join(letters)
            for length in itertools.count(2)
            for letters in itertools.product(string.ascii_lowercase, repeat=length)
        )
        spellings = itertools.chain(sorted(byte_level.alphabet()), runs)
        vocabulary = dict(zip(spellings, range(vocab_size), strict=False))
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
        backend.pre_tokenizer = byte_level(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        self._tokenizer = Tokenizer(SimpleNamespace(backend_tokenizer=backend), vocab_size)
        self._matchers = Matchers(self._tokenizer, vocab_size)

    def is_needed(self, request: Request) -> bool:
        return bool(request.grammar)

    def make(self, request: Request) -> list[Constraint]:
        if not request.grammar:
            return []
        return [self._matchers.new(LLMatcher.grammar_from_regex(request.grammar), ())]

    def is_followed(self, request: Request, output: list[int]) -> bool:
        return bool(re.fullmatch(request.grammar, self._tokenizer.backend.decode(output)))
