"""The pieces that every dialect's body is made of.

Null means omitted, and a field that no known server reads is ignored.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WrapValidator,
    model_validator,
)

from tokenlift.api.dialects import unsupported as unsupported_fields
from tokenlift.api.errors import ApiError

MAX_MESSAGES = 8192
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


def _not_blank(value: str) -> str:
    if not value.strip():
        raise ValueError("must not be blank")
    return value


def joined_text(key_of_type: Mapping[str, str]) -> PlainValidator:
    """Takes a string or a list of parts, as one string. Each type of part has its text in a key."""

    def validate(value: Any) -> str:
        if isinstance(value, str):
            return value
        if not isinstance(value, list) or not all(isinstance(part, dict) for part in value):
            raise ValueError("must be a string or a list of parts")
        texts = []
        for part in value:
            kind = part.get("type", "text")
            if not (key := isinstance(kind, str) and key_of_type.get(kind)):
                raise ValueError(f"only text is supported, not a part of type {str(kind)[:40]!r}")
            if not isinstance(part.get(key), str):
                raise ValueError(f"a {kind} part needs a string in {key!r}")
            texts.append(part[key])
        return "\n".join(texts)

    return PlainValidator(validate, json_schema_input_type=str | list[Any])


def by_type(
    models: Mapping[str | None, type[BaseModel]],
    other: type[BaseModel] | None = None,
    words: Sequence[str] = (),
) -> WrapValidator:
    """Takes one of `words`, or an object that fits the model for its `type`, or else `other`.

    pydantic's own tagged union would put the type's name into the path of each error.
    """

    def validate(value: Any, _: object) -> BaseModel | str:
        if isinstance(value, str) and value in words:
            return value
        if not isinstance(value, dict):
            raise ValueError(f"must be {' or '.join([*words, 'an object'])}")
        kind = value.get("type")
        if model := isinstance(kind, str | None) and (models.get(kind) or other):
            return model.model_validate(value)
        known = ", ".join(filter(None, models))
        raise ValueError(f"the type {str(kind)[:40]!r} is not supported. Use one of: {known}")

    return WrapValidator(validate)


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern="^[a-zA-Z0-9_.:-]{1,128}$")]
_Phrase = Annotated[str, Field(max_length=MAX_BAD_WORD_LENGTH), AfterValidator(_not_blank)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_stops, json_schema_input_type=str | list[str]),
]


class Object(BaseModel):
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
                if without_nulls(value) not in entry.neutral_values:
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


def without_nulls(value: Any) -> Any:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class Addressed(Object):
    model: str = ""


class SamplingBody(Addressed):
    """The fields that every dialect takes, even where its own API lacks them."""

    stream: bool = False
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: StopStrings = []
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
