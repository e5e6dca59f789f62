"""The settings: one frozen tree, in which unknown keys and conflicts are errors."""

import difflib
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from tokenlift.config.fields import (
    Amount,
    Count,
    CountOrAuto,
    Delay,
    PathText,
    Section,
    Text,
    Texts,
    Whole,
    Word,
    as_list,
    count_or,
    expand_home,
    explain,
    not_bool,
)
from tokenlift.protocol.errors import SetupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _phrases_or_file(value: object) -> object:
    if isinstance(value, str):
        return expand_home(value)
    if not isinstance(value or (), list | tuple):
        raise ValueError("must be a list of phrases, or the name of a file")
    phrases = tuple(value) if isinstance(value, list | tuple) else ()
    for number, phrase in enumerate(phrases, 1):
        # YAML reads no and 0123 as other things than they spell.
        if not (isinstance(phrase, str) and phrase.strip()):
            raise ValueError(f"entry {number} must be text that isn't blank: put it in quotes")
    return phrases


class ModelSettings(Section):
    id: PathText = DEFAULT_MODEL
    revision: Text | None = None
    served_name: Text | None = None
    aliases: Texts = ()
    chat_template: PathText | None = None
    reply_format: Annotated[
        Literal["auto", "generic", "granite", "harmony", "hermes", "lfm", "llama3", "mistral"], Word
    ] = "auto"
    max_context: CountOrAuto = "auto"
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Word] = "auto"
    quantization: Annotated[Literal["none", "int8", "int4", "fp8"], Word] = "none"
    tensor_parallel: Count = 1
    trust_remote_code: bool = False


class EngineSettings(Section):
    device: Annotated[Literal["auto", "cpu", "cuda"], Word] = "auto"
    threads: CountOrAuto = "auto"
    kv_cache_tokens: CountOrAuto = "auto"
    kv_cache_dtype: Annotated[Literal["auto", "int8"], Word] = "auto"
    prefix_cache: bool = True
    max_batch_size: Annotated[Count | Literal["slo"], count_or("slo")] | None = None
    max_step_tokens: CountOrAuto = "auto"
    packed_weights_folder: PathText | None = None
    gpu_kernels: Annotated[Literal["triton", "xformers", "torch"], Word] = "triton"
    strict_kernels: bool = False

    @property
    def num_rows(self) -> int:
        """The most that a Decoder ever runs at once."""
        if self.max_batch_size is None and self.device == "cuda":
            return 256 if self.max_step_tokens == "auto" else min(256, self.max_step_tokens)
        return 256 if self.max_batch_size == "slo" else self.max_batch_size or 64

    @model_validator(mode="after")
    def _every_row_can_decode(self) -> Self:
        if self.max_step_tokens != "auto" and self.max_step_tokens < self.num_rows:
            raise ValueError(
                f"max_step_tokens ({self.max_step_tokens}) can't give a token to each request of "
                f"max_batch_size ({self.num_rows}): raise the first or lower the second"
            )
        return self


class IngressSettings(Section):
    replicas: Count = 1
    node_resource: Text | None = None
    cors_origins: Texts = ()
    allowed_hosts: Texts = ()
    gateway_checks_keys: bool = False
    keep_alive_s: Delay = 15
    client_timeout_s: Amount = 30


class SchedulingSettings(Section):
    batching: Annotated[Literal["continuous", "dynamic", "static"], Word] = "continuous"
    max_queue_delay_ms: Delay = 0
    preferred_batch_sizes: Annotated[tuple[Count, ...], BeforeValidator(as_list)] = ()
    max_queue_wait_s: Amount = 60
    max_queued: Count = 1024
    ageing_s: Amount = 10

    @model_validator(mode="after")
    def _continuous_never_waits(self) -> Self:
        if self.batching == "continuous" and (
            self.max_queue_delay_ms or self.preferred_batch_sizes
        ):
            raise ValueError(
                "max_queue_delay_ms and preferred_batch_sizes need dynamic or static batching"
            )
        return self


class SpeculationSettings(Section):
    method: Annotated[Literal["ngram", "draft", "none"], Word] = "ngram"
    draft_model: PathText | None = None
    max_tokens: Annotated[Count, Field(le=64)] = 8

    @model_validator(mode="after")
    def _draft_goes_with_a_model(self) -> Self:
        if self.method == "draft" and not self.draft_model:
            raise ValueError("method draft needs a draft_model")
        if self.method == "ngram" and self.draft_model:
            raise ValueError("draft_model is used only by method draft: set that, or remove it")
        return self


class LimitSettings(Section):
    max_output_tokens: Count = 4096
    max_body_bytes: Count = 8 << 20
    max_memory_bytes: CountOrAuto = "auto"
    max_beam_width: Annotated[Whole, Field(le=16)] = 0

    @property
    def memory_bytes(self) -> int:
        is_auto = self.max_memory_bytes == "auto"
        return max(256 << 20, 32 * self.max_body_bytes) if is_auto else int(self.max_memory_bytes)

    @model_validator(mode="after")
    def _memory_holds_a_body(self) -> Self:
        if self.memory_bytes < 8 * self.max_body_bytes:
            raise ValueError("max_memory_bytes must be at least 8 times max_body_bytes")
        return self


class StoredResponsesSettings(Section):
    max_bytes: Whole = 256 << 20
    max_age_s: Amount = 86400


class SafetySettings(Section):
    banned_phrases: Annotated[tuple[str, ...] | str, BeforeValidator(_phrases_or_file)] = ()
    whole_words: bool = False


class SloSettings(Section):
    ttft_ms: Amount = 400
    tpot_ms: Amount = 50

    @property
    def seconds(self) -> tuple[float, float]:
        return self.ttft_ms / 1000, self.tpot_ms / 1000


class BreakerSettings(Section):
    enabled: bool = True
    threshold: Annotated[Amount, Field(lt=1)] = 0.85
    delay_s: Delay = 10
    signal: Annotated[Literal["weighted", "raw"], Word] = "weighted"
    action: Annotated[Literal["greedy", "lower_temperature"], Word] = "greedy"
    temperature: Annotated[float, Field(ge=0.01, le=2)] = 0.3

    @property
    def degraded_temperature(self) -> float:
        return 0.0 if self.action == "greedy" else self.temperature


class AutoscalingSettings(Section):
    min_replicas: Whole = 1
    max_replicas: CountOrAuto = "auto"
    target_queue_depth: Amount = 4
    upscale_delay_s: Delay = 5
    downscale_delay_s: Delay = 300
    start_timeout_s: Amount = 600
    drain_timeout_s: Amount = 600

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.max_replicas != "auto" and self.max_replicas < self.min_replicas:
            raise ValueError(
                f"min_replicas ({self.min_replicas}) is more than max_replicas "
                f"({self.max_replicas}): lower the first or raise the second"
            )
        return self


class FailoverSettings(Section):
    silence_timeout_s: Annotated[Amount, Field(ge=2)] = 5
    step_timeout_s: Annotated[Amount, Field(ge=1)] = 30


class MetricsSettings(Section):
    require_key: bool = True


class RequestLogSettings(Section):
    folder: PathText | None = None
    max_bytes: Annotated[Count, Field(ge=1024)] = 64 << 20
    num_backups: Annotated[Count, Field(le=1000)] | None = None


class TenantSettings(Section):
    name: Text
    api_key_env: Text | None = None
    api_key_file: PathText | None = None
    weight: Annotated[float, Field(ge=1e-3, le=1e6), BeforeValidator(not_bool)] = 1
    priority: Annotated[int, BeforeValidator(not_bool)] = 0
    max_concurrent_requests: Count | None = None
    tokens_per_minute: Count | None = None
    max_queue_wait_s: Amount | None = None
    breaker_exempt: bool = False
    operator: bool = False

    @model_validator(mode="after")
    def _has_keys(self) -> Self:
        if not (self.api_key_env or self.api_key_file):
            raise ValueError(f"{self.name} needs an api_key_env or an api_key_file")
        if self.api_key_env and not self.api_key_env.isidentifier():
            raise ValueError("api_key_env must be the name of a variable, not the key itself")
        return self


class Settings(Section):
    model: ModelSettings = ModelSettings()
    engine: EngineSettings = EngineSettings()
    ingress: IngressSettings = IngressSettings()
    scheduling: SchedulingSettings = SchedulingSettings()
    speculation: SpeculationSettings = SpeculationSettings()
    limits: LimitSettings = LimitSettings()
    stored_responses: StoredResponsesSettings = StoredResponsesSettings()
    safety: SafetySettings = SafetySettings()
    slo: SloSettings = SloSettings()
    breaker: BreakerSettings = BreakerSettings()
    autoscaling: AutoscalingSettings = AutoscalingSettings()
    failover: FailoverSettings = FailoverSettings()
    metrics: MetricsSettings = MetricsSettings()
    request_log: RequestLogSettings = RequestLogSettings()
    tenants: Annotated[tuple[TenantSettings, ...], BeforeValidator(as_list)] = ()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        names = [tenant.name for tenant in self.tenants]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two tenants have the name {twice}")
        if max(self.scheduling.preferred_batch_sizes, default=0) > self.engine.num_rows:
            raise ValueError(
                "scheduling.preferred_batch_sizes can't be more than engine.max_batch_size "
                f"({self.engine.num_rows})"
            )
        if self.limits.max_beam_width > self.engine.num_rows:
            raise ValueError(
                "limits.max_beam_width can't be more than engine.max_batch_size "
                f"({self.engine.num_rows})"
            )
        return self


def parse_settings(args: object) -> Settings:
    try:
        return Settings.model_validate(args)
    except ValidationError as error:
        raise SetupError("\n".join(explain(one, "args", _hint) for one in error.errors())) from None


def did_you_mean(word: str, known: list[str]) -> str:
    """A hint for a key that isn't one of `known`."""
    if matches := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {matches[0]}?"
    return f"Known keys: {', '.join(known)}."


def _hint(path: list[str]) -> str:
    if path[0] == "tenants":
        return did_you_mean(path[-1], list(TenantSettings.model_fields))
    sections: dict[str, dict[str, object]] = Settings().model_dump()
    for section, keys in sections.items():
        if path[-1] in keys:
            return f"Did you mean {section}.{path[-1]}?"
    return did_you_mean(path[-1], list(sections[path[0]] if len(path) > 1 else sections))
