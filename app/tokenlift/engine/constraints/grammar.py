"""Masks each token that a grammar doesn't allow, with llguidance."""

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenlift.protocol import Thinking
from tokenlift.text.thinking import follow
from tokenlift.text.tokenizer import Tokenizer

_SLOW_MASK_S = 0.001  # after one, the request isn't drafted: each draft needs a mask too


class Grammar:
    """It holds for the answer. Thinking is free, but can't end the reply."""

    def __init__(
        self, matcher: LLMatcher, stop_tokens: Sequence[int], thinking: Thinking | None
    ) -> None:
        self._matcher = matcher
        self._stop_tokens = stop_tokens
        self._thinking = thinking
        self._mask_s = 0.0

    @property
    def is_satisfied(self) -> bool:
        return self._thinking is None and self._matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self._thinking is None and self._matcher.is_stopped()

    def masks(self, drafts: list[int]) -> Iterator[bytes]:
        thinking, num_consumed = self._thinking, 0
        masks = [self._mask(thinking)]
        for token in drafts:
            part, thinking = follow(thinking, token)
            if part == "answer":
                self._consume(token)
                num_consumed += 1
            masks.append(self._mask(thinking))
        if num_consumed:
            self._matcher.rollback(num_consumed)
        return iter(masks)

    def num_allowed(self, drafts: list[int]) -> int:
        """Drafts stop short of a change of part, and of the end."""
        if self._mask_s > _SLOW_MASK_S:
            return 0
        if self._thinking is None:
            return self._matcher.validate_tokens(drafts)
        parts = [follow(self._thinking, token)[0] for token in drafts]
        return next((i for i, part in enumerate(parts) if part != "thought"), len(parts))

    def advance(self, token: int) -> None:
        part, self._thinking = follow(self._thinking, token)
        if part == "answer":
            self._consume(token)

    def _consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher)

    def _mask(self, thinking: Thinking | None) -> bytes:
        started = time.thread_time()
        mask = bytearray(self._matcher.compute_bitmask())
        self._mask_s = time.thread_time() - started
        _check(self._matcher)
        is_free = thinking and thinking.phase == "open"
        if is_free:
            mask[:] = b"\xff" * len(mask)
        for token in thinking.next_tags if thinking else ():
            mask[token // 8] |= 1 << token % 8
        may_stop = not is_free and self._matcher.is_accepting()
        for token in self._stop_tokens:
            mask[token // 8] = mask[token // 8] & ~(1 << token % 8) | may_stop << token % 8
        return bytes(mask)


class Matchers:
    """Compiles grammars against the bytes that the Ingress prints, and keeps the latest."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Spelling(tokenizer, vocab_size)))
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def new(self, grammar: str) -> LLMatcher:
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest
        _check(matcher)
        return matcher


class _Spelling:
    """llguidance's view of a tokenizer. Its end token is one that the model doesn't have."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokens = [*tokenizer.vocabulary.bytes_of[:vocab_size], b"<end>"]
        self.eos_token_id, self.special_token_ids = vocab_size, [vocab_size]
        self._tokenizer = tokenizer

    def __call__(self, text: bytes) -> list[int]:
        """Where the grammar leaves no choice of text, the mask allows only these tokens."""
        return self._tokenizer.encode_exactly(text)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ValueError(f"its grammar failed ({matcher.get_error().splitlines()[0][:200]})")
