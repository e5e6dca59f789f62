"""Shares machines' cores and memory between Decoders."""

import sys

from tokenlift.config.machine import Machine
from tokenlift.config.settings import Settings
from tokenlift.config.sizing.footprint import Footprint, Sizes, context_within, gib
from tokenlift.protocol.errors import SetupError

_CACHE_SHARE = 0.25  # of the available memory, between a machine's Decoders
_RAY_BYTES = 1536 << 20  # Ray's own processes, the Ingress and the Scheduler
_DECODER_BYTES = 512 << 20  # a shard's process, without weights and cache


def size_for_cpus(
    settings: Settings, model: Footprint, machine: Machine | None, num_machines: int
) -> Sizes:
    machine = machine or _machine_as_asked(settings)
    threads, max_replicas, num_decoders = _count_decoders(
        settings, model, machine, num_machines or 1
    )
    cache_tokens = _size_cache(settings, model, machine, num_decoders)
    return Sizes(
        max_replicas=max_replicas,
        threads=threads,
        max_context=context_within(settings, model.target, cache_tokens),
        num_pages=model.cache.pages_for(cache_tokens),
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
    settings: Settings, model: Footprint, machine: Machine, num_machines: int
) -> tuple[int, int, int]:
    """A shard's threads, the most Decoders, and the most that one machine gets."""

    def on_each(num_replicas: int) -> int:
        return max(1, -(-num_replicas // num_machines))

    fewest, most = settings.autoscaling.min_replicas, settings.autoscaling.max_replicas
    threads, cache_tokens = settings.engine.threads, settings.engine.kv_cache_tokens
    num_shards = settings.model.tensor_parallel
    if threads == "auto":
        threads = max(
            1, machine.num_cores // num_shards // on_each(fewest if most == "auto" else most)
        )
    if (cpus := threads * num_shards) * on_each(fewest) > machine.num_cpus:
        raise SetupError(
            f"{on_each(fewest)} Decoder(s) with {cpus} thread(s) each need more than this "
            f"machine's {machine.num_cpus} CPUs: lower engine.threads"
            f"{', model.tensor_parallel' * (num_shards > 1)} or autoscaling.min_replicas."
        )
    if most == "auto":
        cache_tokens = model.target.max_positions if cache_tokens == "auto" else cache_tokens
        cache_bytes = model.cache.num_bytes(model.cache.pages_for(cache_tokens))
        each_bytes = num_shards * _DECODER_BYTES + model.weight_bytes + cache_bytes
        held = min(machine.num_cores // cpus, (machine.available_bytes - _RAY_BYTES) // each_bytes)
        most = max(1, fewest, held * num_machines)
    return threads, most, min(on_each(most), machine.num_cpus // cpus)


def _size_cache(settings: Settings, model: Footprint, machine: Machine, num_decoders: int) -> int:
    """The tokens that one Decoder's cache holds."""
    processes_bytes = settings.model.tensor_parallel * _DECODER_BYTES
    needed = _RAY_BYTES + num_decoders * (processes_bytes + model.weight_bytes)
    cache = model.cache

    def tokens_within(num_bytes: int) -> int:
        return cache.pages_within(num_bytes // num_decoders) * cache.page_size

    room = tokens_within(machine.available_bytes - needed)
    if room <= 0:
        raise SetupError(
            f"{settings.model.id} doesn't fit: {num_decoders} Decoder(s) with "
            f"{gib(model.weight_bytes)} of weights each need {gib(needed)} with Ray, and "
            f"{gib(machine.available_bytes)} of memory is available. Choose a smaller model.id, "
            "a model.quantization, or fewer autoscaling.min_replicas or max_replicas."
        )

    cache_tokens = settings.engine.kv_cache_tokens
    if cache_tokens == "auto":
        share = tokens_within(int(machine.available_bytes * _CACHE_SHARE))
        useful = cache.most_useful_pages(model.target.max_positions) * cache.page_size
        cache_tokens = max(cache.page_size, min(share, room, useful))
    elif cache_tokens > room:
        cache_bytes = num_decoders * cache.num_bytes(cache.pages_for(cache_tokens))
        raise SetupError(
            f"engine.kv_cache_tokens ({cache_tokens}) takes {gib(cache_bytes)}, "
            f"and the memory left beside the weights holds {room} tokens: lower it."
        )

    return cache_tokens
