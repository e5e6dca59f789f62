"""OpenAI's two reply formats, whole and in chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from tokenlift.api.choice import Delta, Scored
from tokenlift.api.served import ServedModel
from tokenlift.text.reply.parser import CallPiece

Json = dict[str, Any]

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Format(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, has_logprobs: bool, is_streamed: bool) -> None:
        self._vocabulary = model.vocabulary
        self._has_logprobs = has_logprobs
        self.id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        head = {
            "id": self.id,
            "object": self.chunk_object if is_streamed else self.whole_object,
            "created": int(time.time()),
            "model": model.names[0],
        }
        self._head = to_json(head).removesuffix("}")  # the same in every chunk

    def add_to_head(self, key: str, value: str) -> None:
        self._head += f',"{key}":{to_json(value)}'

    def envelope(self, choices: str, usage: Json | None = None, timings: Json | None = None) -> str:
        tail = f',"usage":{to_json(usage)}' if usage else ""
        tail += f',"timings":{to_json(timings)}' if timings else ""
        return f'{self._head},"choices":[{choices}]{tail}}}'

    @abstractmethod
    def whole_choice(self, delta: Delta) -> str: ...

    def streamed_choices(self, delta: Delta) -> list[str]:
        """One for each chunk that the delta becomes."""
        return [self.whole_choice(delta)]

    def _choice(self, delta: Delta, /, **text: object) -> str:
        logprobs = self._logprobs(delta.scored) if self._has_logprobs else None
        return to_json(
            {"index": delta.index, **text, "logprobs": logprobs, "finish_reason": delta.finish}
        )

    @abstractmethod
    def _logprobs(self, scored: list[Scored]) -> Json: ...


class ChatFormat(Format):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    _num_opened = 0  # choices whose role has been sent

    def whole_choice(self, delta: Delta) -> str:
        message = {"role": "assistant", **_parts(delta), "refusal": None}
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [_call(piece) for piece in delta.calls]
        return self._choice(delta, message=message)

    def streamed_choices(self, delta: Delta) -> list[str]:
        parts = _parts(delta)
        if delta.calls:
            parts["tool_calls"] = [{"index": piece.number, **_call(piece)} for piece in delta.calls]
        if delta.index < self._num_opened:
            return [self._choice(delta, delta=parts)]
        # The openai SDK's stream helper needs choices to open in order, and counts the logprobs
        # of an opening chunk twice. Empty chunks, sent along with this one, open those.
        first, self._num_opened = self._num_opened, delta.index + 1
        empty = range(first, delta.index + self._has_logprobs)
        opening = {"role": "assistant", "content": ""}
        role = {} if self._has_logprobs else opening
        return [
            *(self._choice(Delta(index), delta=opening) for index in empty),
            self._choice(delta, delta={**role, **parts}),
        ]

    def _logprobs(self, scored: list[Scored]) -> Json:
        content = [
            {
                **self._entry(token, logprobs.chosen),
                "top_logprobs": [self._entry(*alternative) for alternative in logprobs.top],
            }
            for token, logprobs, _ in scored
            if logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        name, data = self._vocabulary.name_of(token), self._vocabulary.bytes_of[token]
        return {"token": name, "logprob": logprob, "bytes": list(data)}


def _parts(delta: Delta) -> Json:
    return {"content": delta.text} | (
        {"reasoning_content": delta.reasoning} if delta.reasoning else {}
    )


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


class CompletionFormat(Format):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole_choice(self, delta: Delta) -> str:
        return self._choice(delta, text=delta.text)

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._vocabulary.name_of(entry.token) for entry in scored],
            "token_logprobs": [entry.logprobs and entry.logprobs.chosen for entry in scored],
            "top_logprobs": [self._top(entry) for entry in scored],
            "text_offset": [entry.text_offset for entry in scored],
        }

    def _top(self, entry: Scored) -> dict[str, float] | None:
        if entry.logprobs is None:
            return None
        top: dict[str, float] = {}
        # The chosen token is always listed. Of two that are shown alike, the likelier stays.
        for token, logprob in [*entry.logprobs.top, (entry.token, entry.logprobs.chosen)]:
            top.setdefault(self._vocabulary.name_of(token), logprob)
        return top
