"""Puts tools, calls and results into the words that a chat template has."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenlift.text.tools import GENERIC, LLAMA3, MISTRAL, CallFormat

Message = dict[str, Any]


def adapt_history(
    messages: list[Message],
    tools: Sequence[Mapping[str, Any]],
    form: CallFormat,
    takes_system: bool,
) -> list[Message]:
    if form is GENERIC:
        return _offering(list(_in_plain_words(messages)), tools, takes_system)
    if form is MISTRAL:
        return [_with_short_ids(message) for message in messages]
    return list(_one_call_a_turn(messages)) if form is LLAMA3 else messages


def _offering(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], takes_system: bool
) -> list[Message]:
    if not tools:
        return messages
    call = f"{GENERIC.marker} {GENERIC.head('<name>')}" + "{<arguments>}}"
    offer = "\n".join(
        [
            "You have these tools:",
            *(_json(tool["function"]) for tool in tools),
            f"If a tool helps with the request, reply with only this line: {call}",
            "Otherwise answer directly.",
        ]
    )
    first, *others = messages
    if first["role"] in ("system", "developer"):
        return [{**first, "content": f"{first['content']}\n\n{offer}"}, *others]
    if takes_system:  # offered by the user, a tool gets called whatever the question
        return [{"role": "system", "content": offer}, *messages]
    return [{**first, "content": f"{offer}\n\n{first['content']}"}, *others]


def _in_plain_words(messages: list[Message]) -> Iterator[Message]:
    """Small models don't answer from a result in tags, nor unless they are asked to."""
    names: dict[str | None, str] = {}
    results = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] == "tool":
            name = names.get(message.get("tool_call_id")) or message.get("name")
            results.append(
                f"The {f'tool {name}' if name else 'tool'} returned: {message['content']}"
            )
            if not following or following["role"] != "tool":
                request = "Use that to answer my question in plain words."
                yield {"role": "user", "content": "\n".join([*results, request])}
                results = []
        elif calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            lines = [f"{GENERIC.marker} {_json(call['function'])}" for call in calls]
            content = "\n".join(filter(None, [message["content"], "; ".join(lines)]))
            yield {"role": message["role"], "content": content}
        else:
            yield message


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(name: str) -> str:
        return hashlib.sha256(name.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in calls]}
    return message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Llama 3's templates refuse parallel calls. Each becomes a turn, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        is_result = message["role"] == "tool"
        ids = [turn["tool_calls"][0]["id"] for turn in waiting]
        if is_result and message.get("tool_call_id") in ids:
            yield waiting.pop(ids.index(message["tool_call_id"]))
        elif not is_result:
            yield from waiting
            waiting = [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())]
        if is_result or not waiting:
            yield message
    yield from waiting


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
