"""The kinds of value in settings and workloads, and how a wrong one is explained."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def count_or(word: str) -> WrapValidator:
    def check(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(_lower(value))
        except ValidationError:
            raise ValueError(f"must be a whole number above 0, or {word}") from None

    return WrapValidator(check)


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | dict) else value or ()


def expand_home(value: object) -> object:
    if isinstance(value, str) and value.startswith("~"):
        return os.path.expanduser(value)  # noqa: PTH111 (pathlib raises for an unknown user)
    return value


Word = BeforeValidator(_lower)
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Count = Annotated[int, Field(gt=0), BeforeValidator(not_bool)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(not_bool)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(not_bool)]
Delay = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(not_bool)]
PathText = Annotated[Text, BeforeValidator(expand_home)]
CountOrAuto = Annotated[Count | Literal["auto"], count_or("auto")]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: object) -> object:
        return {} if value is None else value


def explain(error: Mapping[str, Any], root: str, hint: Callable[[list[str]], str]) -> str:
    """One of pydantic's errors. `hint` suggests a key for the path of an unknown one."""
    path = [str(part) for part in error["loc"]]
    name = ".".join(path) or root
    if error["type"] == "extra_forbidden":
        return f"{name} is not a setting. {hint(path)}"
    if error["type"] == "model_type":
        given = "" if path[:1] == ["tenants"] else f", not {error['input']!r}"  # it may be a key
        return f"{name} must be a section of keys and values{given}."
    reason = error["msg"].removeprefix("Value error, ")
    if isinstance(error["input"], dict) or name == "safety.banned_phrases":
        return f"{name}: {reason}."
    return f"{name}: {reason} (got {error['input']!r})."
