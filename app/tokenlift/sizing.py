"""Settles every `auto` against the model and the machine, or says what doesn't fit."""

import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

from tokenlift.config import Settings, SetupError
from tokenlift.draft_model import describe_draft_model
from tokenlift.machine import Machine, this_machine
from tokenlift.models.spec import ModelSpec, describe_model
from tokenlift.protocol import Build
from tokenlift.text.chat import read_template_setting

PAGE_SIZE = 16
_STEP_TOKENS = 512
_CACHE_SHARE = 0.25  # of the available memory, between a machine's Decoders
_RAY_BYTES = 1536 << 20  # Ray's own processes, the Ingress and the Scheduler
_DECODER_BYTES = 512 << 20  # a Decoder's process, without weights and cache


class _Size(NamedTuple):
    """Of a Decoder's model, together with its draft model."""

    weight_bytes: int
    cache_bytes_per_token: int
    max_positions: int

    @classmethod
    def of(cls, target: ModelSpec, draft: ModelSpec | None) -> "_Size":
        models = [target, draft] if draft else [target]
        return cls(
            sum(model.weight_bytes for model in models),
            sum(model.cache_bytes_per_token for model in models),
            target.max_positions,
        )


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
    num_pages: int
    chat_template: str | None = None  # in place of the model's own
    page_size: int = PAGE_SIZE
    draft_model: ModelSpec | None = None

    @property
    def served_name(self) -> str:
        return self.settings.model.served_name or self.settings.model.id

    def summary(self) -> str:
        cache_tokens = self.num_pages * self.page_size
        counts = dict.fromkeys([self.settings.autoscaling.min_replicas, self.max_replicas])
        size = _Size.of(self.model, self.draft_model)
        return (
            f"{self.settings.model.id}: {_gib(size.weight_bytes)} of weights, a context of "
            f"{self.max_context:,} tokens; {' to '.join(map(str, counts))} Decoder(s) "
            f"with {self.threads} thread(s) and a cache of {cache_tokens:,} tokens "
            f"(up to {_gib(cache_tokens * size.cache_bytes_per_token)})"
        )


def make_plan(settings: Settings, machine: Machine | None = None, num_machines: int = 1) -> Plan:
    """Size the Decoders for `num_machines` like `machine`, which is this one by default.

    With none, as when a cluster has yet to start its workers, the settings must give the sizes.
    """
    machine = (machine or this_machine()) if num_machines else _machine_as_asked(settings)
    model = describe_model(settings.model)
    draft_model = describe_draft_model(settings, model)
    size = _Size.of(model, draft_model)
    threads, max_replicas, num_decoders = _count_decoders(
        settings, size, machine, num_machines or 1
    )
    max_context, cache_tokens = _size_cache(settings, size, machine, num_decoders)
    step_tokens = settings.engine.max_step_tokens
    if step_tokens == "auto":
        step_tokens = max(_STEP_TOKENS, 2 * settings.engine.num_places)
    return Plan(
        settings,
        model,
        Build(f"{model.files_identity}/{model.dtype}", time.time(), max_context),
        max_replicas,
        threads,
        max_context,
        step_tokens,
        num_pages=_pages_for(cache_tokens),
        chat_template=read_template_setting(settings.model.chat_template),
        draft_model=draft_model,
    )


def _machine_as_asked(settings: Settings) -> Machine:
    engine = settings.engine
    if "auto" in (engine.threads, engine.kv_cache_tokens, settings.autoscaling.max_replicas):
        raise SetupError(
            "No node of this cluster can hold a Decoder yet, so there is nothing to size one by. "
            "Give numbers for engine.threads, engine.kv_cache_tokens and autoscaling.max_replicas."
        )
    return Machine(num_cores=sys.maxsize, num_cpus=sys.maxsize, available_bytes=sys.maxsize)


def _count_decoders(
    settings: Settings, model: _Size, machine: Machine, num_machines: int
) -> tuple[int, int, int]:
    """A Decoder's threads, the most Decoders, and the most that one machine gets."""

    def on_each(num_replicas: int) -> int:
        return max(1, -(-num_replicas // num_machines))

    fewest, most = settings.autoscaling.min_replicas, settings.autoscaling.max_replicas
    threads, cache_tokens = settings.engine.threads, settings.engine.kv_cache_tokens
    if threads == "auto":
        threads = max(1, machine.num_cores // on_each(fewest if most == "auto" else most))
    if threads * on_each(fewest) > machine.num_cpus:
        raise SetupError(
            f"{on_each(fewest)} Decoder(s) with {threads} thread(s) each need more than this "
            f"machine's {machine.num_cpus} CPUs: lower engine.threads or autoscaling.min_replicas."
        )
    if most == "auto":
        cache_tokens = model.max_positions if cache_tokens == "auto" else cache_tokens
        each_bytes = (
            _DECODER_BYTES + model.weight_bytes + cache_tokens * model.cache_bytes_per_token
        )
        held = min(
            machine.num_cores // threads, (machine.available_bytes - _RAY_BYTES) // each_bytes
        )
        most = max(1, fewest, held * num_machines)
    return threads, most, min(on_each(most), machine.num_cpus // threads)


def _size_cache(
    settings: Settings, model: _Size, machine: Machine, num_decoders: int
) -> tuple[int, int]:
    """The longest request, and the tokens that one Decoder's cache holds."""
    needed = _RAY_BYTES + num_decoders * (_DECODER_BYTES + model.weight_bytes)
    token_bytes = num_decoders * model.cache_bytes_per_token
    room = (machine.available_bytes - needed) // token_bytes // PAGE_SIZE * PAGE_SIZE
    if room <= 0:
        raise SetupError(
            f"{settings.model.id} doesn't fit: {num_decoders} Decoder(s) with "
            f"{_gib(model.weight_bytes)} of weights each need {_gib(needed)} with Ray, and "
            f"{_gib(machine.available_bytes)} of memory is available. Choose a smaller model.id, "
            "a 16-bit model.dtype, or fewer autoscaling.min_replicas or max_replicas."
        )

    asked = settings.model.max_context
    max_context = model.max_positions if asked == "auto" else asked
    if max_context > model.max_positions:
        raise SetupError(
            f"model.max_context ({max_context}) is more than the {model.max_positions} positions "
            "that the model was made for: lower it."
        )

    cache_tokens = settings.engine.kv_cache_tokens
    if cache_tokens == "auto":
        share = int(machine.available_bytes * _CACHE_SHARE) // token_bytes // PAGE_SIZE * PAGE_SIZE
        useful = settings.engine.num_places * _pages_for(model.max_positions) * PAGE_SIZE
        cache_tokens = max(PAGE_SIZE, min(share, room, useful))
    elif cache_tokens > room:
        raise SetupError(
            f"engine.kv_cache_tokens ({cache_tokens}) takes {_gib(cache_tokens * token_bytes)}, "
            f"and the memory left beside the weights holds {room} tokens: lower it."
        )

    if asked != "auto" and cache_tokens < max_context:
        raise SetupError(
            f"engine.kv_cache_tokens ({cache_tokens}) can't hold one request of "
            f"model.max_context ({max_context}): raise the first or lower the second."
        )
    return min(max_context, cache_tokens), cache_tokens


def _pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
