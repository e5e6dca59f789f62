"""Resolves every `auto` against the model and the machine, or says what doesn't fit."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenlift.config.checkpoints import find_draft, find_target
from tokenlift.config.engine_config import EngineConfig
from tokenlift.config.machine import Machine, this_machine
from tokenlift.config.settings import Settings
from tokenlift.config.sizing.cpu import size_for_cpus
from tokenlift.config.sizing.footprint import Footprint, gib, step_tokens
from tokenlift.config.sizing.gpu import size_for_gpus
from tokenlift.config.text_files import operators_ban, read_template_setting
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Ban
from tokenlift.protocol.scheduling import Build


@dataclass(frozen=True, kw_only=True)
class ServerConfig(EngineConfig):
    """The engine's config, and what the rest of a server needs. Every process has the same one."""

    settings: Settings
    build: Build
    max_replicas: int
    threads: int
    chat_template: str | None = None  # in place of the model's own
    ban: Ban | None = None

    @property
    def served_name(self) -> str:
        return self.settings.model.served_name or self.settings.model.id

    @property
    def num_shards(self) -> int:
        return self.settings.model.tensor_parallel

    def summary(self) -> str:
        counts = dict.fromkeys([self.settings.autoscaling.min_replicas, self.max_replicas])
        size = Footprint.of(self.settings, self.model, self.draft_model)
        cache, device = "its free memory", self.settings.engine.device
        if self.num_pages:
            num_bytes = size.cache.num_bytes(self.num_pages)
            cache = f"{self.num_pages * self.page_size:,} tokens"
            cache += " in int8" * self.model.has_int8_cache
            if self.model.recurrents:
                cache += f" and {size.cache.num_states(self.num_pages):,} recurrent states"
            cache += f" (up to {gib(num_bytes)})"
        each = "a GPU" if device == "cuda" else f"{self.threads} thread(s)"
        each = f"{self.num_shards} shards, each with {each}," if self.num_shards > 1 else each
        where = " on a GPU at most" if device == "cuda" and self.num_shards > 1 else ""
        kind = f"{self.model.quantization} weights".removeprefix("none ")
        ignored = ", ".join(self.checkpoint.generation.ignored_keys)
        return (
            f"{self.settings.model.id}: {gib(size.weight_bytes)} of {kind}{where}, a context of "
            f"{self.max_context:,} tokens; {' to '.join(map(str, counts))} Decoder(s) "
            f"with {each} and a cache of {cache}"
            + (f"; {len(self.ban.phrases):,} banned phrase(s)" if self.ban else "")
            + f". {_path_of(self.model)}"
            + "".join(map(_cost_of_widening, filter(None, [self.model, self.draft_model])))
            + (f". Its generation config sets {ignored}, which won't apply" if ignored else "")
        )


def _path_of(model: ModelSpec) -> str:
    if model.why_fallback:
        return f"It runs on transformers' own modules, the slower path: {model.why_fallback}"
    path = "It runs on Tokenlift's own kernels, the fast path"
    if model.mixtures:
        count, num_chosen, *_ = model.mixtures[0].routing
        path += f"; each token uses {num_chosen} of {count} experts"
    if model.recurrents:
        path += f"; {len(model.recurrents)} of its {len(model.layers)} layers are recurrent"
    return path


def _cost_of_widening(model: ModelSpec) -> str:
    if not model.widened:
        return ""
    names, num_weights, stored_bytes = model.widened
    return (
        f". Some {', '.join(names)} tensors have no kernel and are widened to "
        f"{8 * model.bytes_per_float} bits: they take {gib(num_weights * model.bytes_per_float)} "
        f"in place of {gib(stored_bytes)}, and as much longer to read for each token"
    )


def wants_gpus(settings: Settings, are_there_any: bool) -> bool:
    device = settings.engine.device
    return device == "cuda" or (device == "auto" and are_there_any)


def resolve_config(
    settings: Settings, machine: Machine | None = None, num_machines: int = 1
) -> ServerConfig:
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
    checkpoint = find_target(settings.model, engine.kv_cache_dtype)
    _check_shards(model := checkpoint.spec, num_shards := settings.model.tensor_parallel)
    draft = find_draft(settings, checkpoint)
    if device == "cuda" and model.weight_dtype == "float16":
        for one in (checkpoint, draft):
            if one and one.spec.overflows_float16:
                name = settings.model.id if one is checkpoint else settings.speculation.draft_model
                raise SetupError(f"{name} overflows float16 on a GPU: set model.dtype to bfloat16.")
    size = size_for_gpus if device == "cuda" else size_for_cpus
    footprint = Footprint.of(settings, model, draft.spec if draft else None)
    sizes = size(settings, footprint, machine, num_machines)
    max_context = sizes["max_context"]
    identity = f"{checkpoint.identity}/{model.dtype}" + f"/{num_shards} shards" * (num_shards > 1)
    identity += f"/{settings.model.quantization}".removesuffix("/none")
    identity += "/int8 cache" * model.has_int8_cache + "/long" * model.takes_long_factors(
        max_context
    )
    if ban := operators_ban(settings.safety):  # in a redeploy, no request may meet an older list
        identity += f"/{hashlib.sha256(repr(ban).encode()).hexdigest()[:16]}"
    packed = engine.packed_weights_folder
    return ServerConfig(
        settings=settings,
        checkpoint=checkpoint,
        draft_checkpoint=draft,
        build=Build(identity, time.time(), max_context),
        page_size=footprint.cache.page_size,
        chat_template=read_template_setting(settings.model.chat_template),
        ban=ban,
        packed_weights_folder=Path(packed) if packed and device == "cpu" else None,
        **sizes,
        **batching_fields(settings),
    )


def batching_fields(settings: Settings) -> dict[str, Any]:
    """The fields of EngineConfig that depend on neither the model nor the machine's size."""
    engine, scheduling, speculation = settings.engine, settings.scheduling, settings.speculation
    ttft_s, tpot_s = settings.slo.seconds
    return {
        "has_equal_pools": engine.kv_cache_tokens != "auto",
        "prefix_cache": engine.prefix_cache,
        "num_rows": engine.num_rows,
        "max_step_tokens": step_tokens(settings),
        "max_drafts": 0 if speculation.method == "none" else speculation.max_tokens,
        "ttft_s": ttft_s,
        "tpot_s": tpot_s,
        "follows_slo": engine.max_batch_size == "slo",
        "is_static": scheduling.batching == "static",
        "max_queue_delay_s": scheduling.max_queue_delay_ms / 1000,
        "preferred_batch_sizes": scheduling.preferred_batch_sizes,
        "ageing_s": scheduling.ageing_s,
    }


def _check_shards(model: ModelSpec, count: int) -> None:
    if count > 1 and model.why_fallback:
        raise SetupError(
            f"model.tensor_parallel is for the native families, and {model.why_fallback}: "
            "set it to 1."
        )
    attention, feed_forward = model.attentions[0], model.layers[-1].feed_forward
    if count > 1 and attention.has_norms_across_heads:
        raise SetupError(
            "model.tensor_parallel splits a model by its heads, and this one normalizes all of "
            "its heads together: set it to 1."
        )
    if not model.splits_into(count):
        counts = (str(one) for one in range(1, attention.num_heads + 1) if model.splits_into(one))
        recurrent = [f"{one.shape.num_key_heads} recurrent heads, " for one in model.recurrents[:1]]
        raise SetupError(
            f"model.tensor_parallel ({count}) doesn't divide the model's {attention.num_heads} "
            f"heads, {''.join(recurrent)}{attention.num_kv_heads} heads of keys and MLP of "
            f"{feed_forward.size}. "
            f"Choose one of {', '.join(counts)}."
        )
    if not model.keeps_groups_whole(count):
        fitting = (
            n for n in range(1, count) if model.splits_into(n) and model.keeps_groups_whole(n)
        )
        raise SetupError(
            f"model.tensor_parallel ({count}) would cut through the groups in which the model's "
            f"weights are quantized. Choose one of {', '.join(map(str, fitting))}."
        )
