"""The settings: one frozen tree, in which unknown keys and conflicts are errors."""

import difflib
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from tokenlift.errors import SetupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _count_or(word: str) -> WrapValidator:
    def check(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(_lower(value))
        except ValidationError:
            raise ValueError(f"must be a whole number above 0, or {word}") from None

    return WrapValidator(check)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | dict) else value or ()


def _expand_home(value: object) -> object:
    if isinstance(value, str) and value.startswith("~"):
        return os.path.expanduser(value)  # noqa: PTH111 (pathlib raises for an unknown user)
    return value


def _phrases_or_file(value: object) -> object:
    if isinstance(value, str):
        return _expand_home(value)
    if not isinstance(value or (), list | tuple):
        raise ValueError("must be a list of phrases, or the name of a file")
    phrases = tuple(value) if isinstance(value, list | tuple) else ()
    for number, phrase in enumerate(phrases, 1):
        # YAML reads no and 0123 as other things than they spell.
        if not (isinstance(phrase, str) and phrase.strip()):
            raise ValueError(f"entry {number} must be text that isn't blank: put it in quotes")
    return phrases


_Word = BeforeValidator(_lower)
_Text = Annotated[str, Field(min_length=1)]
_Texts = Annotated[tuple[_Text, ...], BeforeValidator(_as_list)]
_Count = Annotated[int, Field(gt=0), BeforeValidator(_not_bool)]
_Amount = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
_Delay = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
_Path = Annotated[_Text, BeforeValidator(_expand_home)]
_CountOrAuto = Annotated[_Count | Literal["auto"], _count_or("auto")]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: object) -> object:
        return {} if value is None else value


class ModelSettings(_Section):
    id: _Path = DEFAULT_MODEL
    revision: _Text | None = None
    served_name: _Text | None = None
    aliases: _Texts = ()
    chat_template: _Path | None = None
    max_context: _CountOrAuto = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], _Word] = "auto"


class EngineSettings(_Section):
    device: Annotated[Literal["auto", "cpu", "cuda"], _Word] = "auto"
    threads: _CountOrAuto = "auto"
    kv_cache_tokens: _CountOrAuto = "auto"
    prefix_cache: bool = True
    max_batch_size: Annotated[_Count | Literal["slo"], _count_or("slo")] | None = None
    max_step_tokens: _CountOrAuto = "auto"
    gpu_kernels: Annotated[Literal["triton", "xformers", "torch"], _Word] = "triton"
    strict_kernels: bool = False

    @property
    def num_places(self) -> int:
        """The most that a Decoder ever runs at once."""
        if self.max_batch_size is None and self.device == "cuda":
            return 256 if self.max_step_tokens == "auto" else min(256, self.max_step_tokens)
        return 256 if self.max_batch_size == "slo" else self.max_batch_size or 64

    @model_validator(mode="after")
    def _every_place_can_decode(self) -> Self:
        if self.max_step_tokens != "auto" and self.max_step_tokens < self.num_places:
            raise ValueError(
                f"max_step_tokens ({self.max_step_tokens}) can't give a token to each request of "
                f"max_batch_size ({self.num_places}): raise the first or lower the second"
            )
        return self


class IngressSettings(_Section):
    replicas: _Count = 1
    cors_origins: _Texts = ()
    keep_alive_s: _Delay = 15
    client_timeout_s: _Amount = 30


class SchedulingSettings(_Section):
    batching: Annotated[Literal["continuous", "dynamic", "static"], _Word] = "continuous"
    max_queue_delay_ms: _Delay = 0
    preferred_batch_sizes: Annotated[tuple[_Count, ...], BeforeValidator(_as_list)] = ()
    max_queue_wait_s: _Amount = 60
    max_queued: _Count = 1024
    ageing_s: _Amount = 10

    @model_validator(mode="after")
    def _continuous_never_waits(self) -> Self:
        if self.batching == "continuous" and (
            self.max_queue_delay_ms or self.preferred_batch_sizes
        ):
            raise ValueError(
                "max_queue_delay_ms and preferred_batch_sizes need dynamic or static batching"
            )
        return self


class SpeculationSettings(_Section):
    method: Annotated[Literal["ngram", "draft", "none"], _Word] = "ngram"
    draft_model: _Path | None = None
    max_tokens: Annotated[_Count, Field(le=64)] = 8

    @model_validator(mode="after")
    def _draft_goes_with_a_model(self) -> Self:
        if self.method == "draft" and not self.draft_model:
            raise ValueError("method draft needs a draft_model")
        if self.method == "ngram" and self.draft_model:
            raise ValueError("draft_model is used only by method draft: set that, or remove it")
        return self


class LimitSettings(_Section):
    max_output_tokens: _Count = 4096
    max_body_bytes: _Count = 8 << 20
    max_beam_width: Annotated[int, Field(ge=0, le=16), BeforeValidator(_not_bool)] = 0


class SafetySettings(_Section):
    banned_phrases: Annotated[tuple[str, ...] | str, PlainValidator(_phrases_or_file)] = ()
    whole_words: bool = False


class SloSettings(_Section):
    ttft_ms: _Amount = 400
    tpot_ms: _Amount = 50

    @property
    def seconds(self) -> tuple[float, float]:
        return self.ttft_ms / 1000, self.tpot_ms / 1000


class BreakerSettings(_Section):
    enabled: bool = True
    threshold: Annotated[_Amount, Field(lt=1)] = 0.85
    signal: Annotated[Literal["weighted", "raw"], _Word] = "weighted"
    action: Annotated[Literal["greedy", "lower_temperature"], _Word] = "greedy"
    temperature: Annotated[float, Field(ge=0.01, le=2)] = 0.3

    @property
    def degraded_temperature(self) -> float:
        return 0.0 if self.action == "greedy" else self.temperature


class AutoscalingSettings(_Section):
    min_replicas: Annotated[int, Field(ge=0), BeforeValidator(_not_bool)] = 1
    max_replicas: _CountOrAuto = "auto"
    target_queue_depth: _Amount = 4
    upscale_delay_s: _Delay = 5
    downscale_delay_s: _Delay = 300
    start_timeout_s: _Amount = 600
    drain_timeout_s: _Amount = 600

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.max_replicas != "auto" and self.max_replicas < self.min_replicas:
            raise ValueError(
                f"min_replicas ({self.min_replicas}) is more than max_replicas "
                f"({self.max_replicas}): lower the first or raise the second"
            )
        return self


class FailoverSettings(_Section):
    silence_timeout_s: Annotated[_Amount, Field(ge=2)] = 5
    step_timeout_s: Annotated[_Amount, Field(ge=1)] = 30


class MetricsSettings(_Section):
    require_key: bool = True


class RequestLogSettings(_Section):
    folder: _Path | None = None
    max_bytes: Annotated[_Count, Field(ge=1024)] = 64 << 20
    num_backups: Annotated[_Count, Field(le=1000)] = 10


class TenantSettings(_Section):
    name: _Text
    api_key_env: _Text | None = None
    api_key_file: _Path | None = None
    weight: Annotated[float, Field(ge=1e-3, le=1e6), BeforeValidator(_not_bool)] = 1
    priority: Annotated[int, BeforeValidator(_not_bool)] = 0
    max_concurrent_requests: _Count | None = None
    tokens_per_minute: _Count | None = None
    max_queue_wait_s: _Amount | None = None
    breaker_exempt: bool = False
    operator: bool = False

    @model_validator(mode="after")
    def _has_keys(self) -> Self:
        if not (self.api_key_env or self.api_key_file):
            raise ValueError(f"{self.name} needs an api_key_env or an api_key_file")
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise ValueError("api_key_env must be the name of a variable, not the key itself")
        return self


class Settings(_Section):
    model: ModelSettings = ModelSettings()
    engine: EngineSettings = EngineSettings()
    ingress: IngressSettings = IngressSettings()
    scheduling: SchedulingSettings = SchedulingSettings()
    speculation: SpeculationSettings = SpeculationSettings()
    limits: LimitSettings = LimitSettings()
    safety: SafetySettings = SafetySettings()
    slo: SloSettings = SloSettings()
    breaker: BreakerSettings = BreakerSettings()
    autoscaling: AutoscalingSettings = AutoscalingSettings()
    failover: FailoverSettings = FailoverSettings()
    metrics: MetricsSettings = MetricsSettings()
    request_log: RequestLogSettings = RequestLogSettings()
    tenants: Annotated[tuple[TenantSettings, ...], BeforeValidator(_as_list)] = ()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        names = [tenant.name for tenant in self.tenants]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two tenants have the name {twice}")
        if max(self.scheduling.preferred_batch_sizes, default=0) > self.engine.num_places:
            raise ValueError(
                "scheduling.preferred_batch_sizes can't be more than engine.max_batch_size "
                f"({self.engine.num_places})"
            )
        if self.limits.max_beam_width > self.engine.num_places:
            raise ValueError(
                "limits.max_beam_width can't be more than engine.max_batch_size "
                f"({self.engine.num_places})"
            )
        return self


def parse_settings(args: object) -> Settings:
    try:
        return Settings.model_validate(args)
    except ValidationError as error:
        raise SetupError("\n".join(map(_explain, error.errors()))) from None


def did_you_mean(word: str, known: list[str]) -> str:
    """A hint for a key that isn't one of `known`."""
    if matches := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {matches[0]}?"
    return f"Known keys: {', '.join(known)}."


def _explain(error: Mapping[str, Any]) -> str:
    path = [str(part) for part in error["loc"]]
    name = ".".join(path) or "args"
    if error["type"] == "extra_forbidden":
        return f"{name} is not a setting. {_hint(path)}"
    if error["type"] == "model_type":
        given = "" if path[:1] == ["tenants"] else f", not {error['input']!r}"  # it may be a key
        return f"{name} must be a section of keys and values{given}."
    reason = error["msg"].removeprefix("Value error, ")
    if isinstance(error["input"], dict) or name == "safety.banned_phrases":
        return f"{name}: {reason}."
    return f"{name}: {reason} (got {error['input']!r})."


def _hint(path: list[str]) -> str:
    if path[0] == "tenants":
        return did_you_mean(path[-1], list(TenantSettings.model_fields))
    sections: dict[str, dict[str, object]] = Settings().model_dump()
    for section, keys in sections.items():
        if path[-1] in keys:
            return f"Did you mean {section}.{path[-1]}?"
    return did_you_mean(path[-1], list(sections[path[0]] if len(path) > 1 else sections))
