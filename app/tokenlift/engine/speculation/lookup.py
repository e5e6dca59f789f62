"""The `ngram` drafter: the tokens that a grammar forces, or else what followed the last time that
the text ended this way."""

import math
from weakref import WeakKeyDictionary

from tokenlift.engine.sequence import Sequence
from tokenlift.engine.speculation.market import Draft, Market
from tokenlift.engine.speculation.odds import Odds
from tokenlift.engine.speculation.suffixes import Suffixes

_INDEXED_A_STEP = 512  # tokens, which take about a millisecond
_LONGEST_TELLING = 64  # a longer match is no better evidence


def _evidence(match_length: int) -> float:
    """One chance in five after one matching token, even odds after three, and 9 to 1 after 18."""
    return 1.25 * math.log(min(match_length, _LONGEST_TELLING)) - 1.4


class _Text:
    def __init__(self) -> None:
        self.suffixes = Suffixes()
        self.draft = Draft([], [])  # its latest
        self._odds = Odds()

    def read(self, sequence: Sequence, end: int) -> None:
        """Each output token shows whether a guess would have been right, drafted or not."""
        tokens, first_output = sequence.tokens, len(sequence.request.prompt)
        for position in range(self.suffixes.num_tokens, end):
            if position >= first_output:
                length, source = self.suffixes.match()
                if length:
                    self._odds.learn(_evidence(length), tokens[source] == tokens[position])
            self.suffixes.add(tokens[position])

    def guess(self, tokens: list[int], limit: int, least_chance: float) -> Draft:
        (length, source), draft, chance = self.suffixes.match(), Draft([], []), 1.0
        for index in range(limit if length else 0):
            chance *= self._odds.chance(_evidence(length + index))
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


class LookupDrafter:
    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Sequence, _Text] = WeakKeyDictionary()

    def promises(self, market: Market) -> dict[Sequence, float]:
        budget, profits = _INDEXED_A_STEP, {}
        for sequence, limit in market.limits.items():
            text = self._texts.get(sequence) or self._texts.setdefault(sequence, _Text())
            start, tokens = text.suffixes.num_tokens, sequence.tokens
            # What a step can have added is always read, so that a long prompt starves no other.
            end = min(len(tokens), start + max(budget, limit + 1))
            text.read(sequence, end)
            budget -= end - start
            draft = text.guess(tokens, limit if end == len(tokens) else 0, market.least_chance)
            for constraint in sequence.constraints:
                draft = _beginning_with(constraint.forced()[:limit], draft)
            if draft.tokens:
                text.draft = draft
                profits[sequence] = market.profit(draft.chances)
        return profits

    def draft(self, sequences: list[Sequence], market: Market) -> dict[Sequence, Draft]:
        return {sequence: self._texts[sequence].draft for sequence in sequences}
