"""What a model would write for a message: its turn as rendered, less the header and the end."""

import re
from collections.abc import Collection
from itertools import takewhile

from tokenlift.text.reply.format import TAG
from tokenlift.text.template.samples import (
    ANSWER,
    ASKING,
    CALLS,
    QUESTION,
    REASONING,
    Sampler,
    reply,
)
from tokenlift.text.template.traits import Message, Traits

_UNIT = re.compile(rf"{TAG.pattern}|\s|(?:(?!{TAG.pattern})\S)+")


class Turns:
    def __init__(
        self, sampler: Sampler, traits: Traits, tokens: Collection[str], eos: Collection[str]
    ) -> None:
        """`tokens` are the tokenizer's added ones, and `eos` those that the model stops at."""
        self._sampler, self._traits, self._eos = sampler, traits, set(eos)
        prompts = [
            sampler.text(ASKING, traits, switch, is_prompt=True).rpartition(QUESTION)[2]
            for switch in (traits.thinking_on, traits.thinking_off)
        ]
        self.prompt = prompts[0]  # all that follows the question, with thinking on
        messages = [reply(ANSWER), reply(ANSWER, reasoning=REASONING), reply(calls=CALLS[:1])]
        turns = [sampler.turn(one, traits) for one in messages]
        if not TAG.search(common_start(*prompts)):  # the switch is a word after the question
            del prompts[1]
        self.header = common_start(*filter(None, [*prompts, *turns]))

        # Unless the model stops at one of its tokens, a turn's last token is its end. That can't
        # be one which also stands inside a turn, as between the thinking and the answer.
        self.ends: tuple[str, ...] = ()
        after_answer = turns[0].partition(ANSWER)[2].rstrip()
        last = max((one for one in tokens if after_answer.endswith(one)), key=len, default="")
        is_inside = any(last in turn[len(self.header) :].rstrip()[:-1] for turn in turns)
        if last and not is_inside and not any(one in after_answer for one in eos):
            self.ends = (last,)
            self._eos.add(last)

    def written(self, message: Message) -> str:
        """The text that a model would generate for the message. Empty if the template refuses."""
        turn = self._sampler.turn(message, self._traits)
        turn = turn[len(self.header) :] if turn.startswith(self.header) else ""
        return turn[: min((at for one in self._eos if (at := turn.find(one)) >= 0), default=None)]


def common_start(*texts: str) -> str:
    """The texts' longest common prefix that ends with a whole tag or word of one of them."""
    length = len(list(takewhile(lambda one: len(set(one)) == 1, zip(*texts, strict=False))))
    ends = (unit.end() for text in texts for unit in _UNIT.finditer(text))
    return texts[0][: max((end for end in ends if end <= length), default=0)] if texts else ""
