"""Settles every `auto` against the model and the machine, or says what doesn't fit."""

import hashlib
import time
from dataclasses import dataclass

from tokenlift.config.draft_model import describe_draft_model
from tokenlift.config.machine import Machine, this_machine
from tokenlift.config.settings import Settings
from tokenlift.config.sizing.cpu import size_for_cpus
from tokenlift.config.sizing.gpu import size_for_gpus
from tokenlift.config.sizing.sizes import Footprint, gib
from tokenlift.config.text_files import operators_ban, read_template_setting
from tokenlift.models.spec import ModelSpec, describe_model
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Ban
from tokenlift.protocol.scheduling import Build


@dataclass(frozen=True)
class Plan:
    """The settings with nothing left open. Every process of a server works from the same one."""

    settings: Settings
    model: ModelSpec
    build: Build
    max_replicas: int
    threads: int
    max_context: int
    max_step_tokens: int
    page_size: int
    num_pages: int | None  # None: each Decoder takes what its GPU has left
    chat_template: str | None = None  # in place of the model's own
    draft_model: ModelSpec | None = None
    ban: Ban | None = None

    @property
    def served_name(self) -> str:
        return self.settings.model.served_name or self.settings.model.id

    @property
    def num_shards(self) -> int:
        return self.settings.model.tensor_parallel

    def summary(self) -> str:
        counts = dict.fromkeys([self.settings.autoscaling.min_replicas, self.max_replicas])
        size = Footprint.of(
            self.model, self.draft_model, device := self.settings.engine.device, self.num_shards
        )
        cache = "its free memory"
        if num_tokens := (self.num_pages or 0) * self.page_size:
            cache = f"{num_tokens:,} tokens (up to {gib(num_tokens * size.cache_bytes_per_token)})"
        each = "a GPU" if device == "cuda" else f"{self.threads} thread(s)"
        each = f"{self.num_shards} shards, each with {each}," if self.num_shards > 1 else each
        where = " on a GPU at most" if device == "cuda" and self.num_shards > 1 else ""
        why, kind = self.model.why_fallback, "int8 " * self.model.is_int8 + "weights"
        ignored = ", ".join(self.model.generation.ignored_keys)
        return (
            f"{self.settings.model.id}: {gib(size.weight_bytes)} of {kind}{where}, a context of "
            f"{self.max_context:,} tokens; {' to '.join(map(str, counts))} Decoder(s) "
            f"with {each} and a cache of {cache}"
            + (f"; {len(self.ban.phrases):,} banned phrase(s)" if self.ban else "")
            + (f". It runs on transformers' own modules, the slower path: {why}" if why else "")
            + (f". Its generation config sets {ignored}, which won't apply" if ignored else "")
        )


def wants_gpus(settings: Settings, are_there_any: bool) -> bool:
    device = settings.engine.device
    return device == "cuda" or (device == "auto" and are_there_any)


def make_plan(settings: Settings, machine: Machine | None = None, num_machines: int = 1) -> Plan:
    """Size the Decoders for `num_machines` like `machine`, which is this one by default.

    With none, as when a cluster has yet to start its workers, the settings must give the sizes.
    """
    machine = (machine or this_machine()) if num_machines else None
    device = "cuda" if wants_gpus(settings, bool(machine and machine.num_gpus)) else "cpu"
    if device == "cuda" and machine and machine.gpu_fault:
        raise SetupError(
            f"This machine's GPU can't be used: {machine.gpu_fault}. To serve on the CPU, set "
            "engine.device: cpu."
        )
    engine = settings.engine.model_copy(update={"device": device})
    settings = settings.model_copy(update={"engine": engine})
    model = describe_model(settings.model)
    _check_shards(model, num_shards := settings.model.tensor_parallel)
    draft_model = describe_draft_model(settings, model)
    if device == "cuda" and model.weight_dtype == "float16":
        for one in (model, draft_model):
            if one and one.family.overflows_float16:
                name = settings.model.id if one is model else settings.speculation.draft_model
                raise SetupError(f"{name} overflows float16 on a GPU: set model.dtype to bfloat16.")
    size = size_for_gpus if device == "cuda" else size_for_cpus
    sizes = size(
        settings, Footprint.of(model, draft_model, device, num_shards), machine, num_machines
    )
    identity = f"{model.files_identity}/{model.dtype}" + f"/{num_shards} shards" * (num_shards > 1)
    identity += "/int8" * model.is_int8 + "/long" * model.takes_long_factors(sizes.max_context)
    if ban := operators_ban(settings.safety):  # in a redeploy, no request may meet an older list
        identity += f"/{hashlib.sha256(repr(ban).encode()).hexdigest()[:16]}"
    return Plan(
        settings,
        model,
        Build(identity, time.time(), sizes.max_context),
        *sizes,
        chat_template=read_template_setting(settings.model.chat_template),
        draft_model=draft_model,
        ban=ban,
    )


def _check_shards(model: ModelSpec, count: int) -> None:
    if count > 1 and model.why_fallback:
        raise SetupError(
            f"model.tensor_parallel is for the native families, and {model.why_fallback}: "
            "set it to 1."
        )
    if not model.splits_into(count):
        counts = (str(one) for one in range(1, model.num_heads + 1) if model.splits_into(one))
        raise SetupError(
            f"model.tensor_parallel ({count}) doesn't divide the model's {model.num_heads} heads, "
            f"{model.num_kv_heads} heads of keys and MLP of {model.mlp_size}. "
            f"Choose one of {', '.join(counts)}."
        )
