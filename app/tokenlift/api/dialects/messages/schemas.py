"""What clients may send to /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenlift.api.dialects import unsupported as unsupported_fields
from tokenlift.api.dialects.fields import (
    MAX_MESSAGES,
    Addressed,
    Effort,
    Object,
    SamplingBody,
    StopStrings,
    ToolName,
    by_type,
    joined_text,
)

MAX_DECLARED_TOOLS = 4096  # with the deferred ones


def _as_blocks(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


_OrText = BeforeValidator(_as_blocks, json_schema_input_type=str | list[Any])


class Text(Object):
    text: str


class Thinking(Object):
    thinking: str = ""
    signature: str = ""


class ToolUse(Object):
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolReference(Object):
    tool_name: str


_ResultBlock = Annotated[
    Text | ToolReference, by_type({"text": Text, "tool_reference": ToolReference})
]


class ToolResult(Object):
    tool_use_id: str
    content: Annotated[list[_ResultBlock], Field(fail_fast=True), _OrText] = []
    is_error: bool = False


Block = Annotated[
    Text | Thinking | ToolUse | ToolResult,
    by_type(
        {
            "text": Text,
            "thinking": Thinking,
            "redacted_thinking": Thinking,  # only Anthropic can read it, so it is empty here
            "tool_use": ToolUse,
            "tool_result": ToolResult,
        }
    ),
]


class Message(Object):
    unsupported = unsupported_fields.OF_CHAT_MESSAGE

    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], Field(fail_fast=True), _OrText]


class Tool(Object):
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] = []
    strict: bool = False
    defer_loading: bool = False


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Object):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = ""


class OutputFormat(Object):
    type: Literal["json_schema"] = "json_schema"
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(Object):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Addressed):
    unsupported = unsupported_fields.MESSAGES

    system: Annotated[str, joined_text({"text": "text"})] = ""
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[
        list[Annotated[Tool, by_type({None: Tool, "custom": Tool})]],
        Field(max_length=MAX_DECLARED_TOOLS, fail_fast=True),
    ] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = {}


class MessagesBody(CountTokensBody, SamplingBody):
    max_tokens: Annotated[int, Field(ge=0)]
    stop_sequences: StopStrings = []
    output_format: OutputFormat | None = None  # the beta's name for output_config.format
