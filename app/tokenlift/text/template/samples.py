"""Renders sample conversations. Their words are made up, so they are easy to find in the text."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenlift.text.reply.format import Call, ReplyFormat
from tokenlift.text.template.history import History
from tokenlift.text.template.traits import Message, Traits, Variables

# Takes messages, variables and whether to add the generation prompt, and may raise anything.
Render = Callable[[list[Message], Variables, bool], str]

QUESTION, ANSWER, REASONING, RESULT = "Qzquestion", "Qzanswer", "Qzreasoning", "Qzresult"
NAMES, KEYS, VALUES = ("qzfirst", "qzsecond"), ("qzka", "qzkb"), ("Qzva", "Qzvb")
IDS = ("qzidaaaaa", "qzidbbbbb")
DESCRIPTION = "Qzdescription"
OF_EACH_TYPE: dict[str, Any] = {
    "string": VALUES[0],
    "integer": 731,
    "number": 7.25,
    "boolean": True,
    "null": None,
    "array": [VALUES[1], 731],
    "object": {KEYS[1]: [VALUES[1], False]},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A key."} for key in KEYS},
    "required": [KEYS[0]],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": DESCRIPTION, "parameters": PARAMETERS},
    }
    for name in NAMES
]
CALLS = [Call(name, {KEYS[0]: value}) for name, value in zip(NAMES, VALUES, strict=True)]
ASKING: list[Message] = [{"role": "user", "content": QUESTION}]


def reply(
    text: str | None = None,
    calls: Sequence[Call] = (),
    reasoning: str | None = None,
    ids: Sequence[str] = IDS,
) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": one, "type": "function", "function": call._asdict()}
            for call, one in zip(calls, ids, strict=False)
        ]
    return message


def result(call_id: str = IDS[0]) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": RESULT}


def tool_variables(traits: Traits, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    if not (tools and traits.tools_variable):
        return {}
    as_text = traits.takes_tools_as_text and json.dumps(tools, indent=4, ensure_ascii=False)
    return {traits.tools_variable: as_text or list(tools)}


class Sampler:
    def __init__(self, render: Render) -> None:
        self._render = render

    def text(
        self,
        messages: list[Message],
        traits: Traits,
        variables: Variables | None = None,
        is_prompt: bool = False,
    ) -> str:
        """Renders with the sample tools, and with thinking on. Empty if the template refuses."""
        given = {**tool_variables(traits, TOOLS), **traits.thinking_on, **(variables or {})}
        try:
            return self._render(History(messages, traits, ReplyFormat()).messages, given, is_prompt)
        except Exception:
            return ""

    def turn(self, message: Message, traits: Traits) -> str:
        """Renders the message as a reply, and gives all the text after the sample question."""
        return self.text([*ASKING, message], traits).rpartition(QUESTION)[2]
