"""Masks each token that a grammar doesn't allow, with llguidance."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenlift.protocol import Thinking
from tokenlift.text.thinking import follow
from tokenlift.text.tokenizer import Tokenizer

# After a slower mask the next ones are built aside, while the request sits out steps. That lasts
# for this many tokens, times the square of how much slower it was.
_SLOW_MASK_S, _NUM_ASIDE = 0.003, 32
_ASIDE = ThreadPoolExecutor(1, "masks")
# Sets of tokens that llguidance allows in one go. The short ones serve strings near a maxLength.
_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (4, 6, 8, 10, 12, 16, 30, "")]
_MAX_FORCED_BYTES = 1024  # only the first token of forced text is used


class Grammar:
    """It holds for the answer. Thinking is free, but can't end the reply."""

    def __init__(
        self,
        matcher: LLMatcher,
        stop_tokens: Sequence[int],
        thinking: Thinking | None,
        output: Sequence[int],
    ) -> None:
        self._matcher = matcher
        self._stop_tokens = stop_tokens
        self._thinking = thinking
        self._num_aside = 0
        self._next_mask: Future[bytes] | None = None  # until it is done, it owns the matcher
        for token in output:
            self._follow(token)
        self.is_complete = False
        self._mask(self._thinking)  # to see if it is slow

    @property
    def is_ready(self) -> bool:
        """Asking starts a slow mask. Any sooner, and accepted drafts could meet it at work."""
        if self._num_aside and not self._next_mask:
            self._next_mask = _ASIDE.submit(self._mask, self._thinking)
        return self._next_mask is None or self._next_mask.done()

    @property
    def may_overlap(self) -> bool:
        return self._num_aside == 0

    @property
    def is_satisfied(self) -> bool:
        return self._thinking is None and self._matcher.is_accepting()

    def masks(self, drafts: list[int]) -> Iterator[bytes]:
        thinking, num_consumed = self._thinking, 0
        masks = [self._next_mask.result() if self._next_mask else self._mask(thinking)]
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
        """Drafts stop short of a change of part, and of the end. Each would need a mask too."""
        if self._num_aside:
            return 0
        if self._thinking is None:
            return self._matcher.validate_tokens(drafts)
        parts = [follow(self._thinking, token)[0] for token in drafts]
        return next((i for i, part in enumerate(parts) if part != "thought"), len(parts))

    def advance(self, token: int) -> None:
        self._follow(token)
        self.is_complete = self._thinking is None and self._matcher.is_stopped()
        self._num_aside, self._next_mask = max(0, self._num_aside - 1), None

    def _follow(self, token: int) -> None:
        part, self._thinking = follow(self._thinking, token)
        if part == "answer":
            self._consume(token)

    def _consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher)

    def _mask(self, thinking: Thinking | None) -> bytes:
        started = time.thread_time()
        mask = bytearray(self._matcher.compute_bitmask())
        if (slowness := (time.thread_time() - started) / _SLOW_MASK_S) > 1:
            self._num_aside = max(self._num_aside, round(_NUM_ASIDE * slowness**2))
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
        spelling = TokenizerWrapper(_Spelling(tokenizer, vocab_size))
        self._tokenizer = LLTokenizer(spelling, slices=_SLICES)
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
        return self._tokenizer.encode_exactly(text[:_MAX_FORCED_BYTES])


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ValueError(f"its grammar failed ({matcher.get_error().splitlines()[0][:200]})")
