"""Turns a Responses body into a neutral request."""

from collections.abc import Iterable
from dataclasses import replace

from tokenlift.api.dialects.base import Context, Dialect
from tokenlift.api.dialects.blocks import decode_thinking, joined_turn
from tokenlift.api.dialects.fields import MAX_MESSAGES
from tokenlift.api.dialects.responses import schemas
from tokenlift.api.dialects.responses.reply import ResponseWriter
from tokenlift.api.dialects.responses.schemas import BuiltIn, Item, ResponsesBody
from tokenlift.api.dialects.responses.stored import recalled_items
from tokenlift.api.dialects.responses.tools import CUSTOM_ARGUMENT, Toolbox, function_name
from tokenlift.api.dialects.shared_request import ANY_OBJECT, parsed_arguments, shared_request
from tokenlift.api.errors import ApiError
from tokenlift.frontend.request import (
    ConstraintSpec,
    Conversation,
    GenerationRequest,
    Message,
    ReasoningEffort,
    ToolCall,
)


def read(body: ResponsesBody, context: Context) -> tuple[GenerationRequest, ResponseWriter]:
    if "message.output_text.logprobs" in body.include:
        message = "include can't ask for logprobs. Use /v1/chat/completions."
        raise ApiError(message, "include", code="unsupported_parameter")
    items = recalled_items(body, context)
    if len(items) > MAX_MESSAGES:
        raise ApiError(f"With the previous response, input has over {MAX_MESSAGES} items.", "input")
    toolbox, effort = Toolbox(body.tools), body.reasoning.effort
    pieces = (_piece_of_turn(item, toolbox) for item in items)
    if not (messages := _messages(body.instructions, filter(None, pieces))):
        raise ApiError("input is required.", "input", code="missing_required_parameter")
    conversation = Conversation(
        messages,
        toolbox.functions if body.tool_choice != "none" else (),
        template_variables=body.chat_template_kwargs,
        reasoning_effort=ReasoningEffort(effort, "reasoning.effort") if effort else None,
        messages_field="input",
    )
    request = replace(
        shared_request(body, conversation),
        max_tokens=body.max_output_tokens,
        constraint=_constraint_spec(body.text.format),
        tool_choice=toolbox.choice(body.tool_choice, body.parallel_tool_calls),
    )
    return request, ResponseWriter(body, items, toolbox, context)


def _messages(instructions: str | None, pieces: Iterable[Message]) -> list[Message]:
    """An assistant's turn comes as several items: its thinking, its text and each call.

    Text ends a turn unless calls follow it. A turn with calls lasts until their results.
    """
    turns = [[Message("system", instructions)]] if instructions else []
    has_text = has_calls = False  # the last turn
    for piece in pieces:
        is_open = not has_text or has_calls or piece.tool_calls
        if not (turns and turns[-1][0].role == piece.role == "assistant" and is_open):
            turns.append([])
            has_text = has_calls = False
        turns[-1].append(piece)
        has_text |= piece.content is not None
        has_calls |= bool(piece.tool_calls)
    return [joined_turn(turn) if len(turn) > 1 else turn[0] for turn in turns]


def _piece_of_turn(item: Item | BuiltIn, toolbox: Toolbox) -> Message | None:
    if isinstance(item, schemas.ToolsItem):
        return Message("developer", text) if (text := toolbox.add(item.tools)) else None
    if isinstance(item, schemas.MessageItem):
        return Message(item.role, item.content)
    if isinstance(item, schemas.OutputItem):
        return Message("tool", item.output, tool_call_id=item.call_id)
    if isinstance(item, schemas.ReasoningItem):
        thinking = item.content or decode_thinking(item.encrypted_content) or item.summary
        return Message("assistant", reasoning=thinking) if thinking else None
    if isinstance(item, schemas.FunctionCallItem):
        arguments = parsed_arguments(item.arguments, ("input",))
    elif isinstance(item, schemas.CustomCallItem):
        arguments = {CUSTOM_ARGUMENT: item.input}
    else:
        return None
    call = ToolCall(item.call_id, function_name(item.name, item.namespace), arguments)
    return Message("assistant", tool_calls=[call])


def _constraint_spec(form: schemas.PlainFormat | schemas.SchemaFormat) -> ConstraintSpec | None:
    if form.type == "text":
        return None
    schema = form.schema_ if isinstance(form, schemas.SchemaFormat) else ANY_OBJECT
    return ConstraintSpec("json", schema, "text.format")


RESPONSES = Dialect(
    "/v1/responses", "Reply to a conversation, as OpenAI's Responses does.", ResponsesBody, read
)
