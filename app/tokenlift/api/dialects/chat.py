"""OpenAI's Chat Completions."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from tokenlift.api.dialects import schemas
from tokenlift.api.dialects.base import Context, Dialect, Json
from tokenlift.api.dialects.openai_reply import OpenAIWriter
from tokenlift.api.dialects.openai_request import choices_request
from tokenlift.api.dialects.schemas import ChatBody, Rendering
from tokenlift.api.dialects.shared_request import parsed_arguments
from tokenlift.api.errors import ApiError
from tokenlift.frontend.events import Delta, ScoredToken
from tokenlift.frontend.request import (
    Conversation,
    GenerationRequest,
    Message,
    ReasoningEffort,
    ToolCall,
    ToolChoice,
    ToolDefinition,
)
from tokenlift.frontend.served import ServedModel
from tokenlift.text.chat import Ending
from tokenlift.text.reply.parser import CallPiece


def read(body: ChatBody, context: Context) -> tuple[GenerationRequest, "ChatWriter"]:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs set to true.", "top_logprobs")
    request = replace(
        choices_request(body, to_conversation(body.messages, body)),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        num_logprobs=body.top_logprobs if body.logprobs else None,
        tool_choice=_tool_choice(body),
    )
    return request, ChatWriter(body, context.model)


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice, is_parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):  # with "none", the schema has dropped the tools
        return ToolChoice(choice == "required", is_parallel=is_parallel)
    if isinstance(choice, schemas.NamedTool):
        return ToolChoice.one_call_of(choice.function.name)
    names = [tool.function.name for tool in choice.allowed_tools.tools]
    is_required = choice.allowed_tools.mode == "required"
    return ToolChoice(is_required, is_parallel=is_parallel, allowed=names)


def to_conversation(messages: list[schemas.Message], rendering: Rendering) -> Conversation:
    effort = rendering.reasoning_effort
    return Conversation(
        ending=_ending(rendering),
        messages=[_message(message, index) for index, message in enumerate(messages)],
        tools=[_tool(tool) for tool in rendering.tools],
        documents=rendering.documents,
        template_variables=rendering.chat_template_kwargs,
        reasoning_effort=ReasoningEffort(effort, "reasoning_effort") if effort else None,
    )


def _ending(rendering: Rendering) -> Ending:
    if not rendering.continue_final_message:
        return "closed" if rendering.add_generation_prompt is False else "new_turn"
    if rendering.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt can't both be true."
        raise ApiError(message, "continue_final_message")
    return "continued"


def _message(sent: schemas.Message, index: int) -> Message:
    calls = [_earlier_call(call, index) for call in sent.tool_calls]
    reasoning = sent.reasoning_content
    return Message(sent.role, sent.content, sent.name, reasoning, calls, sent.tool_call_id)


def _earlier_call(call: schemas.ToolCall, message_index: int) -> ToolCall:
    arguments = parsed_arguments(call.function.arguments, ("messages", message_index, "tool_calls"))
    return ToolCall(call.id, call.function.name, arguments)


def _tool(tool: schemas.ToolSpec) -> ToolDefinition:
    function = tool.function
    return ToolDefinition(function.name, function.parameters, function.strict, tool.as_sent())


class ChatWriter(OpenAIWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel) -> None:
        super().__init__(body, model, has_logprobs=body.logprobs)
        self._num_opened = 0  # choices whose role has been sent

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
        # of an opening chunk twice. So empty chunks open any earlier choices, and this one too
        # if it has logprobs.
        first, self._num_opened = self._num_opened, delta.index + 1
        empty = range(first, delta.index + self._has_logprobs)
        opening = {"role": "assistant", "content": ""}
        role = {} if self._has_logprobs else opening
        return [
            *(self._choice(Delta(index), delta=opening) for index in empty),
            self._choice(delta, delta={**role, **parts}),
        ]

    def _logprobs(self, scored: Sequence[ScoredToken]) -> Json:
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


CHAT = Dialect(
    "/v1/chat/completions",
    "Reply to a conversation, as OpenAI's Chat Completions does.",
    ChatBody,
    read,
)
