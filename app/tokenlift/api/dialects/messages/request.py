"""The two routes: a body's neutral request, and the count of its prompt's tokens."""

from collections.abc import Iterator
from dataclasses import replace

from tokenlift.api.dialects.base import Context, Dialect, to_json
from tokenlift.api.dialects.messages.conversation import to_conversation, to_tool_choice
from tokenlift.api.dialects.messages.reply import MessageWriter
from tokenlift.api.dialects.messages.schemas import CountTokensBody, MessagesBody
from tokenlift.api.dialects.shared_request import shared_request
from tokenlift.api.errors import ApiError
from tokenlift.frontend.constraints import check_tools
from tokenlift.frontend.prompts import encode_conversation
from tokenlift.frontend.request import ConstraintSpec, GenerationRequest
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.request import Tenant


def read(body: MessagesBody, context: Context) -> tuple[GenerationRequest, MessageWriter]:
    conversation, constraint = to_conversation(body), _constraint_spec(body)
    if constraint and conversation.ending == "continued":
        message = f"{constraint.field} can't continue a last message of the assistant. Remove one."
        raise ApiError(message, constraint.field)
    request = shared_request(body, conversation)
    request = replace(
        request,
        max_tokens=body.max_tokens,
        stops=replace(request.stops, strings=[*body.stop_sequences, *body.stop]),
        constraint=constraint,
        tool_choice=to_tool_choice(body.tool_choice),
    )
    return request, MessageWriter(body, request.stops.strings, context.model)


def count_tokens(body: CountTokensBody, model: ServedModel, tenant: Tenant) -> Iterator[str]:
    """The length of the prompt that /v1/messages would make of this body."""
    model.check_name(body.model)
    conversation = to_conversation(body)
    check_tools(conversation.tools, to_tool_choice(body.tool_choice))
    tokens = encode_conversation(conversation, model, must_fit=False)
    return iter([to_json({"input_tokens": len(tokens)})])


def _constraint_spec(body: MessagesBody) -> ConstraintSpec | None:
    form, field = body.output_config.format, "output_config.format"
    if form and body.output_format:
        raise ApiError(f"Give only one of {field} and output_format.", "output_format")
    if body.output_format:
        form, field = body.output_format, "output_format"
    return ConstraintSpec("json", form.schema_, field) if form else None


MESSAGES = Dialect(
    "/v1/messages", "Reply to a conversation, as Anthropic's Messages does.", MessagesBody, read
)
