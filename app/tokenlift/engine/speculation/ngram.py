"""The `ngram` drafter: the tokens that a grammar forces, or else what followed the last time that
the text ended this way."""

import math
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from tokenlift.engine.sequence import Chunk, Sequence
from tokenlift.engine.speculation.draft_budget import AcceptanceRate, Draft, DraftBudget

_MAX_INDEXED_PER_STEP = 512  # tokens, which take about a millisecond
_MAX_MATCH_LENGTH = 64  # a longer match is no better evidence


def _log_odds(match_length: int) -> float:
    """One chance in five after one matching token, even odds after three, and 9 to 1 after 18."""
    return 1.25 * math.log(min(match_length, _MAX_MATCH_LENGTH)) - 1.4


class _Text:
    def __init__(self) -> None:
        self.suffixes = SuffixAutomaton()
        self._acceptance = AcceptanceRate()

    def index(self, sequence: Sequence, end: int) -> None:
        """Each output token shows whether a guess would have been right, drafted or not."""
        tokens, first_output = sequence.tokens, len(sequence.request.prompt)
        for position in range(self.suffixes.num_tokens, end):
            if position >= first_output:
                length, source = self.suffixes.match()
                if length:
                    self._acceptance.learn(_log_odds(length), tokens[source] == tokens[position])
            self.suffixes.add(tokens[position])

    def guess(self, tokens: list[int], limit: int, least_chance: float) -> Draft:
        (length, source), draft, chance = self.suffixes.match(), Draft([], []), 1.0
        for index in range(limit if length else 0):
            chance *= self._acceptance.chance(_log_odds(length + index))
            if chance < least_chance:
                break
            draft.tokens.append(tokens[source + index % (len(tokens) - source)])  # a loop repeats
            draft.chances.append(chance)
        return draft


def _beginning_with(forced: list[int], guess: Draft) -> Draft:
    """Forced tokens are certain. A guess that agrees with them may go further."""
    count = len(forced)
    if not count:
        return guess
    if guess.tokens[:count] != forced:
        return Draft(forced, [1.0] * count)
    later = [chance / guess.chances[count - 1] for chance in guess.chances[count:]]
    return Draft(guess.tokens, [1.0] * count + later)


def _num_before_drafts(chunk: Chunk, guess: list[int]) -> int:
    """How much of a guess the step in flight will turn into tokens, if the guess is right."""
    if not chunk.num_unseen:
        return 0
    pairs = enumerate(zip(chunk.unverified, guess, strict=False))
    return 1 + next((i for i, (draft, token) in pairs if draft != token), len(chunk.unverified))


class NgramDrafter:
    """It takes no time to speak of, and can guess past the tokens that a step is still choosing."""

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Sequence, _Text] = WeakKeyDictionary()

    def draft(self, chunks: Iterable[Chunk], budget: DraftBudget) -> dict[Sequence, Draft]:
        num_to_index, drafts = _MAX_INDEXED_PER_STEP, {}
        for chunk in chunks:
            sequence = chunk.sequence
            text = self._texts.get(sequence) or self._texts.setdefault(sequence, _Text())
            start, tokens, limit = (
                text.suffixes.num_tokens,
                sequence.tokens,
                budget.limits[sequence],
            )
            # What a step can have added is always indexed, so that a long prompt starves no other.
            end = min(len(tokens), start + max(num_to_index, limit + 1))
            text.index(sequence, end)
            num_to_index -= end - start
            length = chunk.num_unseen + limit
            guess = text.guess(tokens, length if end == len(tokens) else 0, budget.least_chance)
            for constraint in sequence.constraints:
                guess = _beginning_with(constraint.forced()[:length], guess)
            if guess.tokens:
                first = _num_before_drafts(chunk, guess.tokens)
                if chances := guess.chances[first:]:
                    drafts[sequence] = Draft(guess.tokens, chances)
        return drafts


class SuffixAutomaton:
    """Finds the longest suffix of a growing text that has occurred in it before.

    It takes constant time a token on average, and at most two states a token.

    A state is the substrings with the same end positions. Its suffix link points to their longest
    suffix that ends at more positions.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self._next: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._length = [0]  # of the state's longest substring
        self._end = [0]  # just past one of its occurrences
        self._last = 0

    def match(self) -> tuple[int, int]:
        """The length of the longest repeated suffix, and the index of the token after it."""
        state = max(self._link[self._last], 0)
        return self._length[state], self._end[state]

    def add(self, token: int) -> None:
        nexts, link, state = self._next, self._link, self._last
        self._end[max(link[state], 0)] = self.num_tokens  # the latest occurrence predicts best
        self.num_tokens += 1
        self._last = new = self._new_state({}, 0, self.num_tokens, self.num_tokens)
        while state >= 0 and token not in nexts[state]:
            nexts[state][token] = new
            state = link[state]
        if state >= 0:
            link[new] = self._split(state, token)

    def _split(self, state: int, token: int) -> int:
        """The state whose longest substring is that of `state` followed by the token."""
        nexts, link = self._next, self._link
        old, length = nexts[state][token], self._length[state] + 1
        if self._length[old] == length:
            return old
        link[old] = part = self._new_state(nexts[old].copy(), link[old], length, self._end[old])
        while state >= 0 and nexts[state][token] == old:
            nexts[state][token] = part
            state = link[state]
        return part

    def _new_state(self, nexts: dict[int, int], link: int, length: int, end: int) -> int:
        self._next.append(nexts)
        self._link.append(link)
        self._length.append(length)
        self._end.append(end)
        return len(self._next) - 1
