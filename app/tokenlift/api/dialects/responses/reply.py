"""Writes a Response and the events of its stream, and stores it."""

import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring_ascii
from typing import NamedTuple

import pydantic_core

from tokenlift.api.dialects.base import Context, Json, to_json
from tokenlift.api.dialects.blocks import Block, BlockWriter, encode_thinking
from tokenlift.api.dialects.responses import stored
from tokenlift.api.dialects.responses.schemas import BuiltIn, Item, ResponsesBody
from tokenlift.api.dialects.responses.tools import CustomInput, Toolbox
from tokenlift.api.errors import ApiError, openai_error_fields
from tokenlift.api.sse import event_frame
from tokenlift.protocol.errors import Unavailable


class _ItemKind(NamedTuple):
    type: str
    id_prefix: str
    event: str  # its text comes in the events response.EVENT.delta and response.EVENT.done
    key: str  # of its text


_REASONING = _ItemKind("reasoning", "rs", "reasoning_text", "text")
_MESSAGE = _ItemKind("message", "msg", "output_text", "text")
_FUNCTION_CALL = _ItemKind("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_CALL = _ItemKind("custom_tool_call", "ctc", "custom_tool_call_input", "input")
_NUM_HEAD_COPIES = 3  # the writer's own, and those in a stream's first two events
# The fields of a body that its response repeats.
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "temperature", "top_p"),
}


class ResponseWriter(BlockWriter):
    def __init__(
        self,
        body: ResponsesBody,
        items: Sequence[Item | BuiltIn],
        toolbox: Toolbox,
        context: Context,
    ) -> None:
        super().__init__(body.stream)
        self.id = stored.new_response_id()
        self._responses, self._tenant = context.responses, context.tenant
        self._callees = toolbox.callees
        self._encodes_thinking = "reasoning.encrypted_content" in body.include
        self._stores = body.store and context.model.config.settings.stored_responses.max_bytes > 0
        self._stored_input = stored.dump_input(items) if self._stores else b""
        self._head = _head(self.id, body, items, toolbox, context.model.names[0])
        self.num_kept_bytes = _NUM_HEAD_COPIES * len(self._head) + len(self._stored_input)
        self._num_events = 0
        self._output: dict[str, str] = {}  # the JSON of each closed item, by its id
        self._final = ""  # the JSON of the response that has ended
        # The open item: its kind, its fields that don't change, and those that locate its events.
        self._kind, self._item, self._place = _MESSAGE, Json(), Json()
        self._delta_event = self._delta_fields = ""
        self._custom_input = CustomInput()

    def error_frames(self, error: ApiError) -> str:
        """The SDK raises at an event with the key `error`, and Codex reads `response.failed`."""
        fields = openai_error_fields(error)
        self._emit("error", code=error.code, message=str(error), param=error.param, error=fields)
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        code = "rate_limit_exceeded" if error.status == 429 else code
        self._stores = False
        failed = self._response("failed", error={"code": code, "message": str(error)})
        self._emit_json("response.failed", f'"response":{failed}')
        return self._take_frames()

    async def finish(self) -> str:
        """Stores the response first, so that the next request finds it through any Ingress."""
        is_cut_short, finish = self._is_cut_short, self._last_delta.finish
        status = "incomplete" if is_cut_short else "completed"
        reason = "max_output_tokens" if finish == "length" else finish
        ending = {
            "incomplete_details": {"reason": reason} if is_cut_short else None,
            "completed_at": None if is_cut_short else int(time.time()),
            "usage": self._usage_fields(),
        }
        self._final = self._response(status, **ending)
        if self._stores and not await self._save():
            self._stores = False
            self._final = self._response(status, **ending)
        self._emit_json(f"response.{status}", f'"response":{self._final}')
        return self._take_frames()

    def body(self) -> Iterator[str]:
        yield self._final

    async def _save(self) -> bool:
        parts = stored.parts_of(self._final, self._stored_input, self._output)
        with contextlib.suppress(Unavailable):  # the reply is still good, and says `store: false`
            return await self._responses.save(self._tenant, self.id, parts)
        return False

    def _on_admitted(self) -> None:
        if self.is_streamed:
            fields = f'"response":{self._response("in_progress")}'
            self._emit_json("response.created", fields)
            self._emit_json("response.in_progress", fields)

    def _open(self, block: Block) -> None:
        self._kind, own = self._kind_and_fields(block)
        item_id = stored.item_id(self._kind.id_prefix, self.id, block.index)
        self._item = {"id": item_id, "type": self._kind.type, **own}
        self._custom_input = CustomInput()
        self._place = {"item_id": item_id, "output_index": block.index}
        empty: Json = {self._kind.key: ""} if block.kind == "call" else {"content": []}
        item = {**self._item, "status": "in_progress", **empty}
        self._emit("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            self._place["content_index"] = 0
            self._emit("response.content_part.added", **self._place, part=self._part(""))
        self._delta_event = f"response.{self._kind.event}.delta"
        self._delta_fields = to_json(self._text_event_fields())[1:-1]

    def _text_of(self, piece: str) -> str:
        return self._custom_input.push(piece) if self._kind is _CUSTOM_CALL else piece

    def _emit_piece(self, block: Block, piece: str) -> None:
        fields = f'{self._delta_fields},"delta":{encode_basestring_ascii(piece)}'
        self._emit_json(self._delta_event, fields)

    def _close(self, block: Block, is_whole: bool) -> None:
        kind, text = self._kind, block.text
        name = {"name": self._item["name"]} if kind is _FUNCTION_CALL else {}
        fields = {**self._text_event_fields(), **name, kind.key: text}
        self._emit(f"response.{kind.event}.done", **fields)
        item = {**self._item, "status": "completed" if is_whole else "incomplete"}
        if block.kind == "call":
            item[kind.key] = text
        else:
            item["content"] = [part := self._part(text)]
            self._emit("response.content_part.done", **self._place, part=part)
        if kind is _REASONING and self._encodes_thinking:
            item["encrypted_content"] = encode_thinking(text)
        self._output[item["id"]] = to_json(item)
        self._emit("response.output_item.done", output_index=block.index, item=item)

    def _kind_and_fields(self, block: Block) -> tuple[_ItemKind, Json]:
        if block.kind == "thinking":
            return _REASONING, {"summary": []}
        if block.kind == "text":
            return _MESSAGE, {"role": "assistant"}
        name, namespace, is_custom = self._callees[block.tool_name]
        fields = {"call_id": f"call_{secrets.token_hex(12)}", "name": name}
        fields |= {"namespace": namespace} if namespace else {}
        return _CUSTOM_CALL if is_custom else _FUNCTION_CALL, fields

    def _part(self, text: str) -> Json:
        more: Json = {"annotations": [], "logprobs": []} if self._kind is _MESSAGE else {}
        return {"type": self._kind.event, "text": text, **more}

    def _text_event_fields(self) -> Json:
        return {**self._place, "logprobs": []} if self._kind is _MESSAGE else self._place

    def _emit(self, event: str, /, **fields: object) -> None:
        if self.is_streamed:
            self._emit_json(event, to_json(fields)[1:-1])

    def _emit_json(self, event: str, fields: str) -> None:
        if self.is_streamed:
            data = f'{{"type":"{event}","sequence_number":{self._num_events},{fields}}}'
            self._frames.append(event_frame(event, data))
            self._num_events += 1

    def _response(self, status: str, **ending: object) -> str:
        unset = dict.fromkeys(["error", "incomplete_details", "usage"])
        state = {"status": status, "store": self._stores, **unset, **ending, **self._extensions}
        return f'{self._head},"output":[{",".join(self._output.values())}],{to_json(state)[1:]}'

    def _usage_fields(self) -> Json:
        usage = self._usage
        cache = {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": usage.num_prompt_tokens,
            "input_tokens_details": cache,
            "output_tokens": usage.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_thinking_tokens},
            "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
        }


def _head(
    response_id: str,
    body: ResponsesBody,
    items: Sequence[Item | BuiltIn],
    toolbox: Toolbox,
    model: str,
) -> str:
    """The start of the response's JSON, which is the same in every event that holds one."""
    left_out = dict.fromkeys(item.type for item in items if isinstance(item, BuiltIn))
    warnings = [f"Items of the type {kind} were left out of the prompt." for kind in left_out]
    if body.text.verbosity != "medium":
        warnings.append("text.verbosity was not applied. Ask for the length in instructions.")
    if body.truncation != "disabled":
        warnings.append("truncation was not applied: a prompt that is too long is refused.")
    head = {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        **{name: getattr(body, name) for name in sorted(_ECHOED)},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": {"format": body.text.format, "verbosity": "medium"},
        "tool_choice": body.tool_choice,
        "tools": [tool for tool in body.tools if not isinstance(tool, BuiltIn)],
        "truncation": "disabled",
        "background": False,
        "warnings": [*toolbox.warnings, *warnings],
    }
    written = pydantic_core.to_json(head, ensure_ascii=True, inf_nan_mode="null")
    return written.decode().removesuffix("}")
