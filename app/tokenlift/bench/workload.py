"""What load to make: a built-in name or a YAML file, with flags on top."""

import math
import random
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, ValidationError, model_validator

from tokenlift.config.fields import (
    Amount,
    Count,
    Delay,
    Section,
    Text,
    Whole,
    Word,
    as_list,
    explain,
)
from tokenlift.config.files import parse_yaml, read_text
from tokenlift.config.settings import SloSettings, did_you_mean
from tokenlift.protocol.errors import SetupError

BUILT_IN = {
    file.name.removesuffix(".yaml"): file
    for file in sorted((resources.files(__package__) / "workloads").iterdir(), key=str)
}
MAX_TOKENS, MAX_REQUESTS = 10_000_000, 1_000_000
_P95_SIGMAS = 1.645
# Giving a key replaces these, where they come from a file or a built-in workload.
_REPLACES = {
    "concurrency": ["rate", "burst"],
    "rate": ["concurrency"],
    "trace": ["rate", "burst", "concurrency", "requests"],
    "requests": ["duration_s"],
    "duration_s": ["requests"],
}

_Tokens = Annotated[Count, Field(le=MAX_TOKENS)]


class Lengths(Section):
    """Uniform from `min` to `max`; log-normal with `median` and `p95`; or one of `choices`."""

    min: _Tokens = 1
    max: _Tokens | None = None
    median: _Tokens | None = None
    p95: _Tokens | None = None
    choices: tuple[_Tokens, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, value: object) -> object:
        if isinstance(value, str) and (ends := re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", value)):
            return {"min": ends[1], "max": ends[2]}
        return (
            value if isinstance(value, dict | Lengths) else {"choices": as_list(value) or [value]}
        )

    @model_validator(mode="after")
    def _is_one_form(self) -> Self:
        is_skewed = bool(self.median or self.p95)
        if bool(self.choices) == bool(is_skewed or self.max):
            raise ValueError("give a number, a list, MIN-MAX, or a median with a p95")
        if is_skewed and not (self.median and self.p95 and self.median <= self.p95):
            raise ValueError("needs a median, and a p95 that is no less")
        if self.max and self.max < self.min:
            raise ValueError("min is more than max")
        return self

    def draw(self, rng: random.Random) -> int:
        if self.choices:
            return rng.choice(self.choices)
        if not (self.median and self.p95):
            return rng.randint(self.min, self.max or self.min)
        sigma = math.log(self.p95 / self.median) / _P95_SIGMAS
        length = round(rng.lognormvariate(math.log(self.median), sigma))
        return min(max(length, self.min), self.max or MAX_TOKENS)


class Sender(Section):
    """A tenant. Its lengths replace the workload's."""

    name: Text
    share: Amount = 1
    api_key_env: Text | None = None
    prompt_tokens: Lengths | None = None
    output_tokens: Lengths | None = None

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise ValueError("api_key_env must be the name of a variable, not the key itself")
        return self


class Workload(Section):
    seed: Whole = 0
    concurrency: Annotated[Count, Field(le=65_536)] | None = None
    rate: Amount | None = None
    burst: Count = 1
    trace: Text | None = None
    speed: Amount = 1
    requests: Annotated[Count, Field(le=MAX_REQUESTS)] | None = None
    duration_s: Amount | None = None
    prompt_tokens: Lengths = Lengths(choices=(128,))
    output_tokens: Lengths = Lengths(choices=(128,))
    prefix_tokens: Annotated[Whole, Field(le=MAX_TOKENS)] = 0
    prefixes: Count = 1
    tenants: Annotated[tuple[Sender, ...], BeforeValidator(as_list)] = ()
    api: Annotated[Literal["completions", "chat"], Word] = "completions"
    temperature: Delay = 0
    ignore_eos: bool = True
    body: dict[str, JsonValue] = Field(default_factory=dict)
    give_up_s: Amount | None = None
    cache: Annotated[Literal["cold", "warm"], Word] = "cold"
    warm_up: bool = True
    slo: SloSettings = SloSettings()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.rate and self.concurrency:
            raise ValueError("give a rate or a concurrency, not both")
        if self.burst > 1 and not self.rate:
            raise ValueError("burst needs a rate")
        if self.speed != 1 and not self.trace:
            raise ValueError("speed needs a trace")
        if len({tenant.name for tenant in self.tenants}) < len(self.tenants):
            raise ValueError("two tenants have one name")
        return self


def load_workload(name: str | None, flags: Mapping[str, Any]) -> Workload:
    """A flag that is None was not given."""
    values, given = _read(name) if name else {}, {k: v for k, v in flags.items() if v is not None}
    for replaced in (other for key in given for other in _REPLACES.get(key, ())):
        values.pop(replaced, None)
    if slo := {key: given.pop(key) for key in SloSettings.model_fields if key in given}:
        given["slo"] = {**values["slo"], **slo} if isinstance(values.get("slo"), dict) else slo
    try:
        return Workload.model_validate(values | given)
    except ValidationError as error:
        lines = (
            explain(one, "workload", _hint).replace(".choices.0", "") for one in error.errors()
        )
        raise SetupError("\n".join(lines)) from None


def _read(name: str) -> dict[str, Any]:
    if name in BUILT_IN:
        return dict(parse_yaml(BUILT_IN[name].read_text(), name))
    if not (file := Path(name)).exists():
        raise SetupError(f"{name} is no file, and none of the workloads {', '.join(BUILT_IN)}.")
    if file.suffix.lower() in (".csv", ".tsv", ".jsonl"):
        return {"trace": name}
    if not isinstance(values := parse_yaml(read_text(file), name), dict):
        raise SetupError(f"{name} must hold keys and values, such as `concurrency: 8`.")
    if isinstance(trace := values.get("trace"), str) and not trace.startswith("~"):
        values["trace"] = str(file.parent / trace.replace("\\", "/"))
    return values


def _hint(path: list[str]) -> str:
    section: type[Section] = Workload if len(path) == 1 else Sender
    if len(path) > 1 and path[-2].endswith("_tokens"):
        section = Lengths
    return did_you_mean(path[-1], list((SloSettings if path[0] == "slo" else section).model_fields))
