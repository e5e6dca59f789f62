"""What clients may send to Chat Completions, Completions, /tokenize and /detokenize."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    model_validator,
)

from tokenlift.api.dialects import unsupported as unsupported_fields
from tokenlift.api.dialects.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Addressed,
    Effort,
    Object,
    SamplingBody,
    ToolName,
    by_type,
    joined_text,
    without_nulls,
)
from tokenlift.frontend.request import MAX_TOP_LOGPROBS, Prompt

MAX_PROMPTS = 256
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _prompts(value: Any) -> list[Prompt]:
    if isinstance(value, str) or _is_ids(value):
        return [value]
    if isinstance(value, list) and len(value) > MAX_PROMPTS:
        raise ValueError(f"a batch holds at most {MAX_PROMPTS} prompts")
    if isinstance(value, list) and all(isinstance(item, str) or _is_ids(item) for item in value):
        return value
    raise ValueError("must be a string, token ids, or a list of either")


_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Content = Annotated[str, joined_text({"text": "text", "refusal": "refusal"})]
_Prompts = Annotated[
    list[Prompt], PlainValidator(_prompts, json_schema_input_type=Prompt | list[Prompt])
]


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_progress: bool = False


class JsonSchema(Object):
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class ResponseFormat(Object):
    closed_as = "response_format"

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: JsonSchema | None = None
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None  # as llama.cpp has it
    name: str = ""
    description: str = ""
    strict: bool = True


class StructuredOutputs(Object):
    unsupported = unsupported_fields.STRUCTURED_OUTPUTS
    closed_as = "structured_outputs"

    json_: Annotated[Any, Field(alias="json")] = None
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None


class GenerationBody(SamplingBody):
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: Annotated[int, Field(ge=1)] | None = None
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # llama.cpp's and SGLang's fields for structured output.
    json_schema: dict[str, Any] | str = ""
    grammar: str = ""
    ebnf: str = ""
    regex: str = ""
    use_beam_search: bool = False
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1


class FunctionSpec(Object):
    unsupported = unsupported_fields.TOOL

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ToolSpec(Object):
    unsupported = unsupported_fields.TOOL

    type: Literal["function"] = "function"
    function: FunctionSpec
    _sent: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_what_was_sent(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        tool = validate(data)
        tool._sent = data
        return tool

    def as_sent(self) -> dict[str, Any]:
        """Templates print a tool whole, so its keys and their order are part of the prompt."""
        function = without_nulls(self._sent["function"])
        sent: dict[str, Any] = without_nulls({**self._sent, "function": function})
        return sent if "type" in sent else {"type": self.type, **sent}


class NamedTool(Object):
    function: FunctionSpec


class AllowedTools(Object):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)]


class AllowedToolsChoice(Object):
    allowed_tools: AllowedTools


_ToolChoice = Annotated[
    str | NamedTool | AllowedToolsChoice,
    by_type(
        {"allowed_tools": AllowedToolsChoice},
        other=NamedTool,
        words=("auto", "none", "required"),
    ),
]
_Tools = Annotated[list[ToolSpec], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Function(Object):
    name: str
    arguments: str = "{}"


class ToolCall(Object):
    id: str = ""
    function: Function


class Message(Object):
    unsupported = unsupported_fields.MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _Content | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning_content: Annotated[
        str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))
    ] = None


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class Rendering(Object):
    """How the chat template turns messages into a prompt."""

    tools: _Tools = []
    documents: Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None


class ChatBody(GenerationBody, Rendering):
    unsupported = unsupported_fields.CHAT

    messages: Messages
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="before")
    @classmethod
    def _unused_tools_may_be_of_any_kind(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("tool_choice") == "none":
            return {**data, "tools": []}
        return data


class CompletionBody(GenerationBody):
    unsupported = unsupported_fields.GENERATION

    prompt: _Prompts
    suffix: str = ""
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: _Top | None = None
    echo: bool = False
    add_special_tokens: bool = True


class TokenizeBody(Addressed, Rendering):
    unsupported = unsupported_fields.TOKENIZE

    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default true for a prompt, false for messages
    messages: Messages | None = None


class DetokenizeBody(Addressed):
    tokens: Annotated[list[int], Field(fail_fast=True)]
    skip_special_tokens: bool = False
