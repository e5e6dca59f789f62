"""What clients may send. Null means omitted, and a field that no known server reads is ignored."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    model_validator,
)

from tokenlift.api.dialects import unsupported as unsupported_fields
from tokenlift.api.errors import ApiError
from tokenlift.frontend.request import MAX_TOP_LOGPROBS, Prompt

MAX_MESSAGES = 8192
MAX_PROMPTS = 256
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 128
MAX_BIASES = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_TOOLS = 128
MAX_SALT_LENGTH = 1024


def _whole(value: object) -> object:
    """Some clients write every number as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _stops(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _seed(value: int | None) -> int | None:
    """llama.cpp and vLLM read -1 as no seed."""
    return None if value == -1 else value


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


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
        raise ValueError("must be a string or a list of parts")
    texts = []
    for part in value:
        kind = part.get("type", "text")
        if kind not in ("text", "refusal"):
            raise ValueError(f"only text is supported, not a part of type {str(kind)[:40]!r}")
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a {kind} part needs a string in {kind!r}")
        texts.append(part[kind])
    return "\n".join(texts)


def _not_blank(value: str) -> str:
    if not value.strip():
        raise ValueError("must not be blank")
    return value


def _tool_choice(value: Any) -> "str | NamedTool":
    if isinstance(value, dict):
        return NamedTool.model_validate(value)
    if value not in ("auto", "none", "required"):
        raise ValueError("must be auto, none, required, or name a function")
    return str(value)


_Phrase = Annotated[str, Field(max_length=MAX_BAD_WORD_LENGTH), AfterValidator(_not_blank)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Content = Annotated[str, PlainValidator(_content, json_schema_input_type=str | list[Any])]
_Prompts = Annotated[
    list[Prompt], PlainValidator(_prompts, json_schema_input_type=Prompt | list[Prompt])
]
_Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_stops, json_schema_input_type=str | list[str]),
]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)
    unsupported: ClassVar[unsupported_fields.Table] = {}
    # Set on an object whose every key changes the reply. An unknown key in it is refused, not
    # ignored, and the error calls the object by this name.
    closed_as: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = {key: _whole(value) for key, value in data.items() if value is not None}
        for key, value in given.items():
            if entry := cls.unsupported.get(key):
                if _without_nulls(value) not in entry.neutral_values:
                    raise cls._refusal(key, entry.advice)
            elif cls.closed_as:
                known = [field.alias or name for name, field in cls.model_fields.items()]
                if key not in known:
                    raise cls._refusal(key[:64], f"Use one of: {', '.join(known)}.")
        return given

    @classmethod
    def _refusal(cls, key: str, advice: str) -> ApiError:
        name = f"{cls.closed_as}.{key}" if cls.closed_as else key
        return ApiError(f"{name} is not supported. {advice}", name, code="unsupported_parameter")


def _without_nulls(value: Any) -> Any:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class Addressed(_Object):
    model: str = ""


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_progress: bool = False


class JsonSchema(_Object):
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class ResponseFormat(_Object):
    closed_as = "response_format"

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: JsonSchema | None = None
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None  # as llama.cpp has it
    name: str = ""
    description: str = ""
    strict: bool = True


class StructuredOutputs(_Object):
    unsupported = unsupported_fields.STRUCTURED_OUTPUTS
    closed_as = "structured_outputs"

    json_: Annotated[Any, Field(alias="json")] = None
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None


class GenerationBody(Addressed):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    best_of: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: _Stops = []
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for include_stop_str_in_output
    skip_special_tokens: bool | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] = ""
    seed: Annotated[int | None, AfterValidator(_seed)] = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repeat_last_n: int = -1  # llama.cpp's window for the penalties: -1 for all, 0 for none
    logit_bias: Annotated[
        dict[
            Annotated[str, Field(pattern="^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]
        ],
        Field(max_length=MAX_BIASES),
    ] = {}
    bad_words: Annotated[list[_Phrase], Field(max_length=MAX_BAD_WORDS, fail_fast=True)] = []
    bad_words_whole: bool = False
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # llama.cpp's and SGLang's fields for structured output.
    json_schema: dict[str, Any] | str = ""
    grammar: str = ""
    ebnf: str = ""
    regex: str = ""
    use_beam_search: bool = False
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1


class FunctionSpec(_Object):
    unsupported = unsupported_fields.TOOL

    name: Annotated[str, Field(pattern="^[a-zA-Z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ToolSpec(_Object):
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
        function = _without_nulls(self._sent["function"])
        sent: dict[str, Any] = _without_nulls({**self._sent, "function": function})
        return sent if "type" in sent else {"type": self.type, **sent}


class NamedTool(_Object):
    function: FunctionSpec


_Tools = Annotated[list[ToolSpec], Field(max_length=MAX_TOOLS, fail_fast=True)]


class Function(_Object):
    name: str
    arguments: str = "{}"


class ToolCall(_Object):
    id: str = ""
    function: Function


class Message(_Object):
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


class Rendering(_Object):
    """How the chat template turns messages into a prompt."""

    tools: _Tools = []
    documents: Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )


class ChatBody(GenerationBody, Rendering):
    unsupported = unsupported_fields.CHAT

    messages: Messages
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    tool_choice: Annotated[
        str | NamedTool, PlainValidator(_tool_choice, json_schema_input_type=str | NamedTool)
    ] = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="before")
    @classmethod
    def _unused_tools_may_be_of_any_kind(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("tool_choice") == "none":
            return {**data, "tools": []}
        return data


class CompletionBody(GenerationBody):
    unsupported = unsupported_fields.COMPLETION

    prompt: _Prompts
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
