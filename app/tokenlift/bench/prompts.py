"""Prompts of a wanted length, for a server whose tokenizer is not at hand."""

import random
import secrets
from typing import NamedTuple

from tokenlift.bench.schedule import Call

# After a space, each is one token in the usual vocabularies.
_WORDS = """
able air area art back bad bank bed best big black blue boat body book box boy bring build call car
care case cat child city class clear close cold color come cost cup cut dark day deep dog door draw
dream drive dry early earth east eat end eye face fact fall family farm fast father field find fire
fish five floor fly food foot form four free friend full game garden girl give glass gold good great
green ground group grow half hand happy hard head hear heart heavy help high hill hold home hope
horse hot hour house ice idea iron island job keep key kind king lake land large late law learn
leave left letter life light line list live long look love low machine make man map mark market mind
money month moon morning mother move music name near need new night north note number office oil old
open order page paper park part party pass people picture piece place plan plant play point power
rain read red rest rich right ring river road rock room round rule run salt school sea season seat
ship shop short show side sign size sky sleep slow small snow soft song sound south space stand star
start stone stop story street strong summer sun table talk team test time town train tree true turn
voice walk wall warm watch water way week west white wide wind window winter wood word work world
""".split()  # noqa: SIM905
_NUM_SALTED_WORDS = 4  # a prompt's first words differ in each run, whatever the seed


class Ruler(NamedTuple):
    """How many tokens the server makes of our words, as measured with two probes."""

    tokens_per_word: float = 1.0
    num_added: float = 0.0  # tokens that a chat template or a BOS adds

    def num_words(self, num_tokens: float) -> int:
        return max(1, round(num_tokens / self.tokens_per_word))


def words(count: int, seed: object) -> list[str]:
    return random.Random(str(seed)).choices(_WORDS, k=count)


def spell(some: list[str]) -> str:
    return "".join(f" {word}" for word in some)


class Prompts:
    """One run's prompts. They share no prefix with another run's, so the cache starts cold."""

    def __init__(self, ruler: Ruler, prefix_tokens: int = 0) -> None:
        self._ruler, self._prefix_tokens = ruler, prefix_tokens
        self._salt = secrets.token_hex(8)

    def of(self, call: Call) -> str:
        ruler = self._ruler
        count = ruler.num_words(call.prompt_tokens - ruler.num_added)
        if call.prefix is None:
            return call.text or self._salted(count, call.seed)
        shared = self._salted(ruler.num_words(self._prefix_tokens), f"prefix {call.prefix}")
        return shared + (f"\n\n{call.text}" if call.text else spell(words(count, call.seed)))

    def _salted(self, count: int, seed: object) -> str:
        return spell(
            [*words(_NUM_SALTED_WORDS, f"{self._salt} {seed}"), *words(count, seed)][:count]
        )
