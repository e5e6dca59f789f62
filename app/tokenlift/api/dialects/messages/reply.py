"""Writes a Message, and the events of its stream."""

import secrets
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring_ascii

import pydantic_core

from tokenlift.api.dialects.base import Json, to_json
from tokenlift.api.dialects.blocks import Block, BlockWriter, encode_thinking
from tokenlift.api.dialects.messages.schemas import MessagesBody
from tokenlift.api.errors import ApiError, anthropic_error
from tokenlift.api.sse import event_frame
from tokenlift.frontend.served import ServedModel

_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}
# For each kind of block, the type of its deltas and the key of their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    keep_alive_frame = event_frame("ping", '{"type":"ping"}')

    def __init__(self, body: MessagesBody, stops: Sequence[str], model: ServedModel) -> None:
        super().__init__(body.stream)
        self.id = f"msg_{secrets.token_hex(12)}"
        self._model, self._max_tokens, self._stops = model, body.max_tokens, stops
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._opening: Json = {}  # of the open block
        self._before_piece = ""  # in each of its deltas
        self._content: list[str] = []  # the JSON of each closed block

    def error_frames(self, error: ApiError) -> str:
        return event_frame("error", anthropic_error(error))

    async def finish(self) -> str:
        usage = self._usage_fields()
        self._emit("message_delta", delta=self._stop_fields(), usage=usage, **self._extensions)
        self._emit("message_stop")
        return self._take_frames()

    def body(self) -> Iterator[str]:
        head = to_json({**self._head(), **self._stop_fields()}).removesuffix("}")
        yield f'{head},"content":[{",".join(self._content)}]}}'

    def _on_first_token(self) -> None:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        self._emit("message_start", message={**self._head(), **unfinished})

    def _open(self, block: Block) -> None:
        if block.kind == "call":
            call_id = f"toolu_{secrets.token_hex(12)}"
            self._opening = {
                "type": "tool_use",
                "id": call_id,
                "name": block.tool_name,
                "input": {},
            }
        elif block.kind == "thinking":
            self._opening = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            self._opening = {"type": "text", "text": ""}
        self._emit("content_block_start", index=block.index, content_block=self._opening)
        kind, key = _DELTAS[block.kind]
        self._before_piece = (
            f'{{"type":"content_block_delta","index":{block.index},'
            f'"delta":{{"type":"{kind}","{key}":'
        )

    def _emit_piece(self, block: Block, piece: str) -> None:
        if not (block.kind == "thinking" and self._hides_thinking):
            data = f"{self._before_piece}{encode_basestring_ascii(piece)}}}}}"
            self._frames.append(event_frame("content_block_delta", data))

    def _close(self, block: Block, is_whole: bool) -> None:
        if block.kind == "call":
            arguments = block.text if is_whole else _whole_members(block.text)
            written = f"{to_json(self._opening).removesuffix('{}}')}{arguments}}}"
        elif block.kind == "thinking":
            # Clients send a block back only if it has a signature, which holds what isn't shown.
            shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
            signature = encode_thinking(hidden)
            delta = {"type": "signature_delta", "signature": signature}
            self._emit("content_block_delta", index=block.index, delta=delta)
            written = to_json({**self._opening, "thinking": shown, "signature": signature})
        else:
            written = to_json({**self._opening, "text": block.text})
        self._content.append(written)
        self._emit("content_block_stop", index=block.index)

    def _emit(self, name: str, **fields: object) -> None:
        if self.is_streamed:
            self._frames.append(event_frame(name, to_json({"type": name, **fields})))

    def _head(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model.names[0],
            "usage": self._usage_fields(),
            **self._extensions,
        }

    def _stop_fields(self) -> Json:
        last, usage = self._last_delta, self._usage
        if last.stop_string in self._stops:  # and not one of the model's own
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        reason = _STOP_REASONS[last.finish or "stop"]
        room = self._model.config.max_context - usage.num_prompt_tokens
        if reason == "max_tokens" and room == usage.num_output_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage_fields(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
            "cache_read_input_tokens": usage.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.num_output_tokens,
            "output_tokens_details": {"thinking_tokens": self._num_thinking_tokens},
        }


def _whole_members(arguments: str) -> str:
    """The JSON of as much as can be read of arguments that were cut short, as the SDK reads it."""
    try:
        members = pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:
        return "{}"
    return pydantic_core.to_json(members, inf_nan_mode="null").decode()
