"""Masks each token that a grammar doesn't allow, with llguidance."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import accumulate

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenlift.engine.sequence import GrammarTooComplex, SharedLexerFailed
from tokenlift.text.tokenizer import Tokenizer
from tokenlift.text.vocabulary import Vocabulary

# After a slower mask the next ones are built in the background, while the request sits out steps.
# That lasts for this many tokens, times the square of how much slower it was.
_SLOW_MASK_S, _NUM_BACKGROUND_MASKS = 0.003, 32
_BACKGROUND = ThreadPoolExecutor(1, "masks")
# Sets of tokens that llguidance allows in one go. The short ones serve strings near a maxLength.
_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (4, 6, 8, 10, 12, 16, 30, "")]
_MAX_FORCED_BYTES = 1024  # more than one step can take as drafts
_PARSER_AT_LIMIT = re.compile("parser error: (too many items|current row has)", re.IGNORECASE)


class MarkerStarts:
    """Two markers may begin alike, so that a grammar forces the text up to where they differ.

    llguidance would then spell that text in small tokens. A model knows a marker as one token.
    """

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.bytes_of = vocabulary.bytes_of
        self.tokens_of: dict[bytes, list[int]] = {}
        for token in vocabulary.added_token_of.values():
            marker = self.bytes_of[token] if token < vocab_size else b""
            for end in range(1, len(marker)) if not marker.isspace() else ():
                self.tokens_of.setdefault(marker[:end], []).append(token)
        self._longest = max(map(len, self.tokens_of), default=0)

    def first_in(self, text: bytes) -> int:
        """Where the text ends in the start of a marker; its length, if it doesn't."""
        starts = range(max(0, len(text) - self._longest), len(text))
        return next((start for start in starts if text[start:] in self.tokens_of), len(text))


class Grammar:
    def __init__(
        self,
        matcher: LLMatcher,
        markers: MarkerStarts,
        stop_tokens: Sequence[int],
        output: Sequence[int],
        stop_sharing: Callable[[], None] | None,
    ) -> None:
        """`matcher` keeps its position. `stop_sharing` is given if other requests use it too."""
        self._stop_sharing = stop_sharing
        self._pristine, self._matcher = matcher, matcher.deep_copy()
        self._drafts: list[int] = []  # that have masks, and have been neither chosen nor rejected
        self._since_choice = list(output)  # the tokens since the last mask that forced no text
        self._has_had_choice = False
        self._markers = markers
        self._stop_tokens = stop_tokens
        self._num_in_background = 0
        self._next_mask: Future[bytes] | None = None  # until it is done, it owns the matcher
        for token in output:
            self._consume(token)
        self.is_complete = False
        self._mask()  # to see if it is slow

    @property
    def is_ready(self) -> bool:
        """Reading this starts a slow mask. Starting it in `advance` would race with drafts."""
        if self._num_in_background and not self._next_mask:
            self._next_mask = _BACKGROUND.submit(self._mask)
        return self._next_mask is None or self._next_mask.done()

    @property
    def may_overlap(self) -> bool:
        return self._num_in_background == 0

    @property
    def is_satisfied(self) -> bool:
        return self._matcher.is_accepting()

    def masks(self, drafts: list[int]) -> Iterator[bytes]:
        masks = [self._next_mask.result() if self._next_mask else self._mask()]
        drafts = drafts and drafts[: self._matcher.validate_tokens(drafts)]
        for token in drafts:
            self._consume(token)
            masks.append(self._mask())
        if drafts:
            self._matcher.rollback(len(drafts))
        self._drafts = list(drafts)
        return iter(masks)

    def num_allowed(self, drafts: list[int]) -> int:
        """0 while masks are slow, since each draft would need one too."""
        return 0 if self._num_in_background else self._matcher.validate_tokens(drafts)

    def forced(self) -> list[int]:
        if self._num_in_background or not (text := self._matcher.compute_ff_bytes()):
            return []
        tokens, length = self._matcher.compute_ff_tokens(), self._markers.first_in(text)
        ends = accumulate(len(self._markers.bytes_of[token]) for token in tokens)
        return [token for token, end in zip(tokens, ends, strict=True) if end <= length]

    def advance(self, token: int) -> None:
        if not self._matcher.compute_ff_bytes():
            self._since_choice, self._has_had_choice = [], True
        if self._drafts and self._drafts.pop(0) != token:
            self._forget_drafts()
        self._since_choice.append(token)
        self._consume(token)
        self.is_complete = self._matcher.is_stopped()
        self._num_in_background, self._next_mask = max(0, self._num_in_background - 1), None

    def _forget_drafts(self) -> None:
        """Works around llguidance's cache of its last mask, which survives a rollback.

        That mask could be given for another text of the same length. Only a mask that forces no
        text replaces it, so this goes back to the last such position, and replays the tokens.
        """
        self._drafts = []
        if self._has_had_choice:
            self._matcher.rollback(len(self._since_choice))
            self._matcher.compute_bitmask()
        else:
            self._matcher = self._pristine.deep_copy()
        for token in self._since_choice:
            self._consume(token)

    def _consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher, self._stop_sharing)

    def _mask(self) -> bytes:
        if self._drafts:  # their step was abandoned
            self._forget_drafts()
        started = time.thread_time()
        mask = bytearray(self._matcher.compute_bitmask())
        if (slowness := (time.thread_time() - started) / _SLOW_MASK_S) > 1:
            self._num_in_background = max(
                self._num_in_background, round(_NUM_BACKGROUND_MASKS * slowness**2)
            )
        _check(self._matcher, self._stop_sharing)
        for token in self._markers.tokens_of.get(self._matcher.compute_ff_bytes(), ()):
            mask[token // 8] |= self._matcher.validate_tokens([token]) << token % 8
        may_stop = self._matcher.is_accepting()
        for token in self._stop_tokens:
            mask[token // 8] = mask[token // 8] & ~(1 << token % 8) | may_stop << token % 8
        return bytes(mask)


class Matchers:
    """Compiles grammars against the bytes that the Ingress prints, and keeps the latest.

    The copies of a matcher share its lexer, whose states are built at first use. That makes masks
    fast, but a lexer that reaches a limit fails for all of them. From then on, each request with
    that grammar compiles its own.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._markers = MarkerStarts(tokenizer.vocabulary, vocab_size)
        spelling = TokenizerWrapper(_TokenizerAdapter(tokenizer, vocab_size, self._markers))
        self._tokenizer = LLTokenizer(spelling, slices=_SLICES)
        self._compiled = lru_cache(maxsize=32)(self._compile)
        self._unshared_hashes = deque[int](maxlen=1024)

    def new(self, grammar: str, stop_tokens: Sequence[int], output: Sequence[int] = ()) -> Grammar:
        if hash(grammar) in self._unshared_hashes:
            return Grammar(self._compile(grammar), self._markers, stop_tokens, output, None)
        stop_sharing = partial(self._unshared_hashes.append, hash(grammar))
        return Grammar(self._compiled(grammar), self._markers, stop_tokens, output, stop_sharing)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest
        _check(matcher)
        return matcher


class _TokenizerAdapter:
    """llguidance's view of a tokenizer. Its end token is one that the model doesn't have."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, markers: MarkerStarts) -> None:
        self.tokens = [*tokenizer.vocabulary.bytes_of[:vocab_size], b"<end>"]
        self.eos_token_id, self.special_token_ids = vocab_size, [vocab_size]
        self._tokenizer, self._markers = tokenizer, markers

    def __call__(self, text: bytes) -> list[int]:
        """Where the grammar leaves no choice of text, the mask allows only these tokens."""
        text = text[:_MAX_FORCED_BYTES]
        end = self._markers.first_in(text)
        parts = filter(None, (text[:end], text[end:]))
        return [token for part in parts for token in self._tokenizer.encode_exactly(part)]


def _check(matcher: LLMatcher, stop_sharing: Callable[[], None] | None = None) -> None:
    """Only llguidance's message tells a limit on its work from any other error."""
    if not matcher.is_error():
        return
    reason = matcher.get_error().splitlines()[0][:200]
    is_lexer_at_limit = reason.startswith("lexer error")
    if is_lexer_at_limit and stop_sharing:
        stop_sharing()
        raise SharedLexerFailed(reason)
    if is_lexer_at_limit or _PARSER_AT_LIMIT.match(reason):
        raise GrammarTooComplex(reason)
    raise ValueError(f"its grammar failed ({reason})")
