"""Arranges messages' roles so that a template neither refuses them nor loses an instruction."""

import secrets
from collections.abc import Callable, Iterator

from tokenlift.text.template.traits import Message, Traits

SYSTEM_ROLES = ("system", "developer")


def arranged(
    messages: list[Message], traits: Traits, render: Callable[[list[Message]], str]
) -> list[Message]:
    """The messages in an arrangement that the template shows whole. `render` is empty on refusal.

    What a template does with a second or a later system message depends on where that stands. So
    each is marked, and the first arrangement is taken whose rendering has all the marks.
    """
    if not traits.knows_developer:
        messages = [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]
    positions = [index for index, message in enumerate(messages) if message["role"] in SYSTEM_ROLES]
    options = list(_arrangements(messages, traits))
    if not positions or (
        positions == [0] and messages[0]["role"] == "system" and traits.takes_system
    ):
        return options[0]
    nonce = secrets.randbelow(10**15)
    marks = {index: f" {nonce}{index:05}" for index in positions if messages[index]["content"]}
    marked = [
        {**message, "content": message["content"] + marks[index]} if index in marks else message
        for index, message in enumerate(messages)
    ]
    rendered = []
    for option, trial in zip(options, _arrangements(marked, traits), strict=True):
        if text := render(trial):
            if all(mark.strip() in text for mark in marks.values()):
                return option
            rendered.append(option)
    return (rendered or options)[0]


def _arrangements(messages: list[Message], traits: Traits) -> Iterator[list[Message]]:
    """Yields three arrangements, from the least changed to the most.

    The first keeps every role. The second joins the leading system messages, and gives later ones
    to the user. The third gives them all to the user.
    """
    yield _joined(messages, [False] * len(messages), traits)
    num_first = next(
        (i for i, m in enumerate(messages) if m["role"] not in SYSTEM_ROLES), len(messages)
    )
    for num_kept in (num_first, 0):
        recast, must_join = [], []
        for index, message in enumerate(messages):
            is_instruction = message["role"] in SYSTEM_ROLES
            role = "system" if index < num_kept else "user"
            recast.append({**message, "role": role} if is_instruction else message)
            must_join.append(is_instruction or messages[index - 1]["role"] in SYSTEM_ROLES)
        yield _joined(recast, must_join, traits)


def _joined(messages: list[Message], must_join: list[bool], traits: Traits) -> list[Message]:
    """Joins neighbouring messages of one role, where `must_join` or alternation requires it."""
    found: list[Message] = []
    for message, is_forced in zip(messages, must_join, strict=True):
        last = found[-1] if found else {}
        is_text = message["role"] != "tool" and not any(
            m.get("tool_calls") for m in (last, message)
        )
        if (
            (is_forced or traits.needs_alternation)
            and last.get("role") == message["role"]
            and is_text
        ):
            texts = filter(None, [last["content"], message["content"]])
            found[-1] = {**last, **message, "content": "\n\n".join(texts)}
        else:
            found.append(message)
    return found
