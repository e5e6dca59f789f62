"""Finds a template's traits, by seeing which samples it refuses and which words it loses."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

from tokenlift.text.template.samples import (
    ANSWER,
    ASKING,
    CALLS,
    DESCRIPTION,
    IDS,
    NAMES,
    QUESTION,
    REASONING,
    RESULT,
    VALUES,
    Sampler,
    reply,
    result,
)
from tokenlift.text.template.traits import Message, Traits

# Each variable that switches thinking, with its values for on and for off.
_SWITCHES: list[tuple[str, Any, Any]] = [
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
]
_LONG_ID = "call_0123456789abcdef"


def find_traits(sampler: Sampler, source: str) -> Traits:
    return _Prober(sampler, source).traits


class _Prober:
    def __init__(self, sampler: Sampler, source: str) -> None:
        self._sampler, self._source = sampler, source
        self.traits = Traits(tools_variable=None, knows_developer="developer" in source)
        self._probe_tools()
        self._probe_roles()
        self._probe_switch()
        self._probe_calls()
        self._probe_reasoning()
        if self.traits.shows_calls:
            self._probe_turns_with_calls()
        self._probe_results()

    def _probe_tools(self) -> None:
        names = ["tools", *sorted(set(re.findall(r"\b(?:\w+_tools|functions)\b", self._source)))]
        names.sort(key=lambda name: "python" in name or "builtin" in name)  # try these last
        options = [
            {"tools_variable": name, "takes_tools_as_text": as_text}
            for name, as_text in product(names, (False, True))
        ]
        self._adopt(options, ASKING, DESCRIPTION)

        def shows(key: str) -> bool:
            documents = {"documents": [{"title": "A title", key: RESULT}]}
            return RESULT in self._sampler.text(ASKING, self.traits, documents, True)

        self._note(shows_documents=shows("text"), shows_whole_documents=shows("content"))

    def _probe_roles(self) -> None:
        """A template that refuses even one question is not adapted, so its own error shows."""
        if not self._shows(ASKING, QUESTION):
            return
        system = {"role": "system", "content": RESULT}
        self._adopt([{"needs_reasoning": one} for one in (False, True)], [*ASKING, reply(ANSWER)])
        self._note(
            takes_system=self._shows([system, *ASKING], RESULT),
            needs_alternation=not self._shows([{**system, "role": "user"}, *ASKING], RESULT),
        )

    def _probe_switch(self) -> None:
        for name, on, off in _SWITCHES:
            if name in self._source and (name != "reasoning_effort" or off in self._source):
                texts = [
                    self._sampler.text(ASKING, self.traits, {name: v}, True) for v in (on, off)
                ]
                if all(texts) and texts[0] != texts[1]:
                    self._note(thinking_on={name: on}, thinking_off={name: off})
                    return

    def _probe_calls(self) -> None:
        message = reply(calls=CALLS[:1], ids=[_LONG_ID])
        for as_text, content, ids in product(
            (False, True), ("as_sent", "empty"), ("as_sent", "nine_characters", "name_and_index")
        ):
            option: Any = {
                "takes_arguments_as_text": as_text,
                "content_of_calls": content,
                "call_ids": ids,
            }
            turn = self._sampler.turn(message, traits := replace(self.traits, **option))
            if NAMES[0] in turn and VALUES[0] in turn and not re.search(r"\bNone\b", turn):
                self.traits = traits
                break
        else:
            self._note(shows_calls=False)
            return
        if not self._shows([*ASKING, reply("", CALLS[:1])], VALUES[0]):
            self._note(content_of_calls="null")
        elif not self._shows([*ASKING, message, result(_LONG_ID)]):
            self._adopt([{"content_of_calls": "empty"}], [*ASKING, message, result(_LONG_ID)])
        # Kimi's templates make such an id for a call, and show the client's with its result.
        if f"functions.{NAMES[0]}:0" in turn:
            self._note(call_ids="name_and_index")

    def _probe_reasoning(self) -> None:
        options = [
            {"reasoning_field": one} for one in ("reasoning_content", "reasoning", "tool_plan")
        ]
        for message in (reply(ANSWER, reasoning=REASONING), reply(None, CALLS[:1], REASONING)):
            if self._adopt(options, [*ASKING, message], REASONING):
                return
        turn = self._sampler.turn(reply(ANSWER, CALLS[:1]), self.traits)
        self._note(reasoning_field=None, closes_thoughts="</think>" in turn)

    def _probe_turns_with_calls(self) -> None:
        def shows(message: Message, *words: str) -> bool:
            return self._shows([*ASKING, message, result()], *words, needs_result_names=True)

        self._note(
            shows_parallel_calls=shows(reply(calls=CALLS), *VALUES),
            shows_text_beside_calls=shows(reply(ANSWER, CALLS[:1]), ANSWER, VALUES[0]),
        )
        self._note(takes_text_beside_reasoning=shows(reply(ANSWER, CALLS[:1], REASONING)))

    def _probe_results(self) -> None:
        """If the template knows no tools, its model won't know the `tool` role, even if shown."""
        messages = [*ASKING, reply(calls=CALLS[:1]), result(IDS[0])]
        knows_tools = self.traits.tools_variable or self.traits.shows_calls
        options = [{"needs_result_names": one} for one in (False, True)]
        if not (knows_tools and self._adopt(options, messages, RESULT)):
            self._note(shows_results=False)
        # Mistral Nemo's template shows the system message only if the last message is the user's.
        instructed = [{"role": "system", "content": ANSWER}, *messages]
        if self._shows(messages) and not self._shows(instructed, ANSWER):
            self._note(takes_system=False)

    def _shows(self, messages: list[Message], *words: str, **changes: Any) -> bool:
        is_prompt = messages[-1]["role"] != "assistant"
        text = self._sampler.text(messages, replace(self.traits, **changes), None, is_prompt)
        return bool(text) and all(word.lower() in text.lower() for word in words)

    def _adopt(
        self, options: Iterable[dict[str, Any]], messages: list[Message], *words: str
    ) -> bool:
        """Applies the first option with which the template shows the words, if there is one."""
        for changes in options:
            if self._shows(messages, *words, **changes):
                self._note(**changes)
                return True
        return False

    def _note(self, **changes: Any) -> None:
        self.traits = replace(self.traits, **changes)
