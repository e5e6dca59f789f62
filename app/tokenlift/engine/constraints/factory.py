"""Builds a request's constraints from its plain data, as they stand after its output so far."""

from functools import lru_cache

from tokenlift.engine.constraints.bans import Bans, TokenBans
from tokenlift.engine.constraints.grammar import Matchers
from tokenlift.engine.sequence import Constraint
from tokenlift.protocol.request import Ban, Request
from tokenlift.text.phrases import compile_ban, cursor_after
from tokenlift.text.tokenizer import Tokenizer
from tokenlift_kernels._native import Masker, Phrases, TokenTree


class ConstraintFactory:
    """Safe to use from several threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, operators_ban: Ban | None) -> None:
        self._vocabulary, self._vocab_size = tokenizer.vocabulary, vocab_size
        self._tree = TokenTree(self._vocabulary.bytes_of[:vocab_size])
        self._matchers = Matchers(tokenizer, vocab_size)
        self._masker_of = lru_cache(maxsize=8)(self._new_masker)
        self._for_all = [self._new_masker(operators_ban)] if operators_ban else []
        compile_ban(Ban(()))  # the first fills Unicode's tables, which would hold up the steps

    def is_needed(self, request: Request) -> bool:
        return bool(self._for_all or request.ban or request.banned_tokens or request.grammar)

    def make(self, request: Request) -> list[Constraint]:
        maskers = [*self._for_all, *([self._masker_of(request.ban)] if request.ban else [])]
        vocabulary = self._vocabulary
        constraints: list[Constraint] = [
            Bans(masker, vocabulary.bytes_of, cursor_after(phrases, request.prompt, vocabulary))
            for phrases, masker in maskers
        ]
        for constraint in constraints:
            for token in request.output:
                constraint.advance(token)
        if request.banned_tokens:
            tokens = [*request.prompt, *request.output]
            constraints.append(TokenBans(request.banned_tokens, self._vocab_size, tokens))
        if request.grammar:
            stop_tokens = request.sampling.stop_tokens
            constraints.append(self._matchers.new(request.grammar, stop_tokens, request.output))
        return constraints

    def _new_masker(self, ban: Ban) -> tuple[Phrases, Masker]:
        phrases = compile_ban(ban)
        return phrases, Masker(phrases, self._tree)
