"""Rewrites a conversation into a form that its chat template can render.

A template that takes the messages as they are gets them unchanged. What one would refuse or lose is
written as the model itself writes it, or else in plain words.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenlift.text.reply.format import Call, ReplyFormat
from tokenlift.text.reply.known_formats import GENERIC_CALLS
from tokenlift.text.reply.scanner import compiled, one_of
from tokenlift.text.template.roles import SYSTEM_ROLES
from tokenlift.text.template.traits import Message, Traits


class History:
    """Render `messages`, and pass the text through `completed`."""

    def __init__(
        self,
        messages: list[Message],
        traits: Traits,
        form: ReplyFormat,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self._traits, self._form = traits, form
        self._nonce = f"n{secrets.token_hex(8)}n"
        self._texts: list[str] = []  # texts before calls, which the template would lose
        messages = list(_with_ids_and_names(messages, traits))
        if traits.shows_calls and not traits.shows_parallel_calls:
            messages = list(_one_call_a_turn(messages))
        asked_at = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=-1)
        messages = [
            self._reply(message, index > asked_at) if message["role"] == "assistant" else message
            for index, message in enumerate(messages)
        ]
        if not traits.shows_results:
            messages = list(_results_in_plain_words(messages))
        if tools and not traits.tools_variable:
            messages = _offering(messages, tools, form)
        self.messages = messages

    def completed(self, prompt: str) -> str:
        """Writes each lost text before its calls, which the nonce in a name has marked."""
        if not self._texts or not (calls := self._form.calls):
            return prompt
        before_name = one_of([calls.layouts[0].head.partition("$name")[0]], {})
        marked = f"( ?{one_of(calls.openings, {})})({before_name}){self._nonce}([0-9]+)n"

        def with_text(match: Any) -> str:
            opening = match[1] if calls.after_text[0] == calls.openings[0] else calls.after_text[0]
            start = "".join(self._form.answer_openings[-1:])
            return f"{start}{self._texts[int(match[3])]}{opening}{match[2]}"

        return re.sub(f"{self._nonce}[0-9]+n", "", compiled(marked).sub(with_text, prompt))

    def _reply(self, message: Message, is_current: bool) -> Message:
        """Adapts an assistant's message. Lost thinking is restored only after the last question."""
        traits, thought = self._traits, self._form.thought
        text, reasoning = message["content"] or "", message.get("reasoning_content")
        has_calls = bool(message.get("tool_calls"))
        takes_both = traits.takes_text_beside_reasoning or not traits.shows_text_beside_calls
        if has_calls and reasoning and text and not takes_both:
            reasoning, text = f"{reasoning}\n\n{text}", ""
        if reasoning or traits.needs_reasoning:
            message = {**message, traits.reasoning_field or "reasoning_content": reasoning or ""}
        if not has_calls:
            return {**message, "content": text}
        is_reasoning_lost = reasoning and not (traits.reasoning_field or traits.closes_thoughts)
        if is_current and thought and is_reasoning_lost:
            text = f"{thought.opening}\n{reasoning}\n{thought.closing}{thought.gap}{text}"
        return self._with_calls(message, text)

    def _with_calls(self, message: Message, text: str) -> Message:
        traits, form = self._traits, self._form.calls or GENERIC_CALLS
        calls = [{**call, "function": dict(call["function"])} for call in message["tool_calls"]]
        functions = [call["function"] for call in calls]
        if not traits.shows_calls:
            written = form.write([Call(one["name"], one["arguments"]) for one in functions])
            gap = "\n" if text and not text[-1].isspace() else ""
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            return {**others, "content": text + gap + written}
        if text and not traits.shows_text_beside_calls and form.after_text:
            functions[0]["name"] = f"{self._nonce}{len(self._texts)}n{functions[0]['name']}"
            self._texts.append(text)
            text = ""
        for function in functions:
            if traits.takes_arguments_as_text and not isinstance(function["arguments"], str):
                function["arguments"] = _json(function["arguments"])
        no_text = {"as_sent": message["content"] and "", "empty": "", "null": None}
        return {**message, "content": text or no_text[traits.content_of_calls], "tool_calls": calls}


def _with_ids_and_names(messages: list[Message], traits: Traits) -> Iterator[Message]:
    latest: dict[str, Message] = {}  # the call that each id stands for; clients reuse ids
    num_calls = 0

    def shaped(given: str, name: str) -> str:
        if traits.call_ids == "name_and_index":
            return f"functions.{name}:{num_calls}"
        if traits.call_ids == "nine_characters" and not re.fullmatch("[A-Za-z0-9]{9}", given):
            return hashlib.sha256(given.encode()).hexdigest()[:9]
        return given

    for message in messages:
        if message.get("tool_calls"):
            calls = []
            for call in message["tool_calls"]:
                given = call.get("id", "")
                calls.append({**call, "id": shaped(given, call["function"]["name"])})
                latest[given], num_calls = calls[-1], num_calls + 1
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            given = message.get("tool_call_id", "")
            call = latest.get(given)
            name = call["function"]["name"] if call else ""
            if traits.call_ids != "as_sent":
                message = {**message, "tool_call_id": call["id"] if call else shaped(given, name)}
            if traits.needs_result_names or not traits.shows_results:
                message = {**message, "name": name or message.get("name", "")}
        yield message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Gives each of several parallel calls its own turn, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        is_result = message["role"] == "tool"
        ids = [turn["tool_calls"][0]["id"] for turn in waiting]
        if is_result and message.get("tool_call_id") in ids:
            yield waiting.pop(ids.index(message["tool_call_id"]))
        elif not is_result:
            yield from waiting
            waiting = [
                {**({"role": "assistant", "content": None} if i else message), "tool_calls": [call]}
                for i, call in enumerate(message.get("tool_calls", ()))
            ]
        if is_result or not waiting:
            yield message
    yield from waiting


def _results_in_plain_words(messages: list[Message]) -> Iterator[Message]:
    """Turns results into a user's message. Small models use one only if plainly asked to."""
    results = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] != "tool":
            yield message
            continue
        results.append(f"The {('tool ' + message['name']).strip()} returned: {message['content']}")
        if not following or following["role"] != "tool":
            request = "Use that to answer my question in plain words."
            yield {"role": "user", "content": "\n".join([*results, request])}
            results = []


def _offering(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], form: ReplyFormat
) -> list[Message]:
    assert form.calls
    is_object = form.calls.arguments == "object"
    call = form.calls.write([Call("<name>", "{<arguments>}" if is_object else {"key": "value"})])
    offer = "\n".join(
        [
            "You have these tools:",
            *(_json(tool["function"]) for tool in tools),
            f"If a tool helps with the request, reply with only this line: {call}",
            "Otherwise answer directly.",
        ]
    )
    first, *others = messages
    if first["role"] in SYSTEM_ROLES:
        return [{**first, "content": f"{first['content']}\n\n{offer}"}, *others]
    # The offer is a system message. In a user's message, it makes models call on any question.
    return [{"role": "system", "content": offer}, *messages]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
