"""Tells a model's thinking from its answer, by token, alike in the Ingress and the engine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from tokenlift.protocol import Thinking
from tokenlift.text.vocabulary import Vocabulary

Part = Literal["thought", "answer", "tag"]
_GAPS = (b"\n", b"\n\n")


def find_thinking(vocabulary: Vocabulary, template: str) -> Thinking | None:
    """For a template that knows the tags, in a vocabulary that has a token for each."""
    bytes_of = vocabulary.bytes_of
    if "think>" not in template or not (b"<think>" in bytes_of and b"</think>" in bytes_of):
        return None
    gaps = tuple(token for token, data in enumerate(bytes_of) if data in _GAPS)
    return Thinking(bytes_of.index(b"<think>"), bytes_of.index(b"</think>"), gaps)


def thinking_after(prompt: Sequence[int], thinking: Thinking) -> Thinking | None:
    """A template may open the thinking itself, or close it at once to switch it off."""
    last = next((token for token in reversed(prompt) if token not in thinking.gaps), None)
    if last == thinking.closing:
        return None
    return replace(thinking, phase="open") if last == thinking.opening else thinking


def follow(thinking: Thinking | None, token: int | None) -> tuple[Part, Thinking | None]:
    """Which part a token belongs to, and the state after it: none, once the answer has begun."""
    if thinking is None:
        return "answer", None
    if thinking.phase == "open":
        is_over = token == thinking.closing
        return ("tag", replace(thinking, phase="closed")) if is_over else ("thought", thinking)
    if token not in thinking.next_tags:
        return "answer", None
    return "tag", replace(thinking, phase="open") if thinking.phase == "possible" else None


def thinking_within(
    prompt: Sequence[int], thinking: Thinking, vocabulary: Vocabulary
) -> Thinking | None:
    """For a prompt that ends inside a reply. Unless that is in a thought, its answer has begun."""
    for token in reversed(prompt):
        if token == thinking.opening:
            return replace(thinking, phase="open")
        if token == thinking.closing or token in vocabulary.control_tokens:
            break
    return None
