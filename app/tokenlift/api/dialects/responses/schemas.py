"""What clients may send to /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenlift.api.dialects import unsupported as unsupported_fields
from tokenlift.api.dialects.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Effort,
    Object,
    SamplingBody,
    ToolName,
    by_type,
    joined_text,
    without_nulls,
)

_TEXT_PARTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
_Text = Annotated[str, joined_text({**dict.fromkeys(_TEXT_PARTS, "text"), "refusal": "refusal"})]
_Metadata = Annotated[  # with OpenAI's limits
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]
_Id = Annotated[str, Field(max_length=256)]


class FunctionTool(Object):
    type: Literal["function"] = "function"
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FreeText(Object):
    type: Literal["text"] = "text"


class Grammar(Object):
    type: Literal["grammar"] = "grammar"
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Object):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    format: Annotated[FreeText | Grammar, by_type({"text": FreeText, "grammar": Grammar})] = (
        FreeText()
    )


_CALLABLE: dict[str | None, type[Object]] = {"function": FunctionTool, "custom": CustomTool}


class Namespace(Object):
    type: Literal["namespace"] = "namespace"
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, by_type(_CALLABLE)]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ]


class BuiltIn(Object):
    """A tool that only OpenAI's service runs or defines, or the record of a call of one."""

    type: Annotated[str, Field(max_length=64)]


Tool = Annotated[
    FunctionTool | CustomTool | Namespace | BuiltIn,
    by_type({**_CALLABLE, "namespace": Namespace}, other=BuiltIn),
]
_Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class MessageItem(Object):
    unsupported = unsupported_fields.OF_CHAT_MESSAGE

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Text


class ReasoningItem(Object):
    type: Literal["reasoning"]
    content: _Text = ""
    summary: _Text = ""
    encrypted_content: str = ""


class _CallItem(Object):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str = "{}"


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str = ""


class OutputItem(Object):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Text


class ToolsItem(Object):
    type: Literal["additional_tools"]
    tools: _Tools


class ItemReference(Object):
    id: _Id


_BUILT_IN_CALLS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_list_tools", "mcp_call"),
)
Item = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | OutputItem | ToolsItem
_BY_ITEM_TYPE = by_type(
    {
        None: MessageItem,
        "message": MessageItem,
        "reasoning": ReasoningItem,
        "function_call": FunctionCallItem,
        "function_call_output": OutputItem,
        "custom_tool_call": CustomCallItem,
        "custom_tool_call_output": OutputItem,
        "additional_tools": ToolsItem,
        "item_reference": ItemReference,
        **dict.fromkeys(_BUILT_IN_CALLS, BuiltIn),
    }
)


def _typed_reference(value: object) -> object:
    """A reference may leave out its type, as a message may."""
    if isinstance(value, dict) and without_nulls(value).keys() == {"id"}:
        return {"type": "item_reference", "id": value["id"]}
    return value


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


InputItem = Annotated[
    Item | BuiltIn | ItemReference, _BY_ITEM_TYPE, BeforeValidator(_typed_reference)
]


class NamedTool(Object):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


_NAMED: dict[str | None, type[Object]] = {"function": NamedTool, "custom": NamedTool}


class AllowedNamespace(Object):
    type: Literal["namespace"]
    name: str


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[
        list[
            Annotated[
                NamedTool | AllowedNamespace | BuiltIn,
                by_type({**_NAMED, "namespace": AllowedNamespace}, other=BuiltIn),
            ]
        ],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ]


ToolChoice = Annotated[
    str | NamedTool | AllowedTools,
    by_type({**_NAMED, "allowed_tools": AllowedTools}, words=("auto", "none", "required")),
]


class PlainFormat(Object):
    closed_as = "text.format"

    type: Literal["text", "json_object"] = "text"


class SchemaFormat(Object):
    closed_as = "text.format"

    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    schema_: Annotated[dict[str, Any], Field(alias="schema")]
    strict: bool | None = None


class TextConfig(Object):
    format: Annotated[
        PlainFormat | SchemaFormat,
        by_type({"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat}),
    ] = PlainFormat()
    verbosity: str = "medium"


class Reasoning(Object):
    effort: Effort | None = None


class ResponsesBody(SamplingBody):
    unsupported = unsupported_fields.RESPONSES

    instructions: str | None = None
    input: Annotated[
        list[InputItem],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem]),
    ] = []
    previous_response_id: _Id | None = None
    store: bool = True
    truncation: str = "disabled"
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: _Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], Field(fail_fast=True)] = []
    metadata: _Metadata = {}
    chat_template_kwargs: dict[str, Any] = {}
