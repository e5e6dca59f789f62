"""A Decoder for each GPU. It sizes its own cache, so only a request's length is settled here."""

from tokenlift.config.machine import Machine
from tokenlift.config.settings import Settings
from tokenlift.config.sizing.footprint import Footprint, Sizes, context_within, gib
from tokenlift.protocol.errors import SetupError

# More than a Decoder is expected to need beside its weights and cache.
_BESIDE_BYTES = 3 << 30
_LOGIT_BYTES = 8


def size_for_gpus(
    settings: Settings, model: Footprint, machine: Machine | None, num_machines: int
) -> Sizes:
    engine, cache, target = settings.engine, model.cache, model.target
    num_shards = settings.model.tensor_parallel
    if machine and 0 < machine.num_gpus < num_shards:
        raise SetupError(
            f"model.tensor_parallel ({num_shards}) needs as many GPUs on one machine, which has "
            f"{machine.num_gpus}: lower it."
        )
    num_gpus = num_machines * (machine.num_gpus // num_shards * num_shards) if machine else 0
    max_replicas = _count_decoders(settings, num_gpus)
    num_pages = None
    if engine.kv_cache_tokens != "auto":
        num_pages = cache.pages_for(engine.kv_cache_tokens)
    cache_tokens = (
        engine.kv_cache_tokens if engine.kv_cache_tokens != "auto" else target.max_positions
    )
    if machine and machine.gpu_bytes:
        beside = _BESIDE_BYTES + _LOGIT_BYTES * cache.max_step_tokens * target.vocab_size
        room = cache.pages_within(machine.gpu_bytes - model.weight_bytes - beside)
        if num_pages is None and settings.model.max_context == "auto":
            cache_tokens = min(cache_tokens, room * cache.page_size)
        if cache_tokens <= 0 or model.weight_bytes > machine.gpu_bytes:
            raise SetupError(
                f"{settings.model.id} doesn't fit: it has {gib(model.weight_bytes)} of weights and "
                f"needs up to {gib(beside)} beside them, and the GPU has {gib(machine.gpu_bytes)}. "
                "Choose a smaller model.id, a model.quantization, more model.tensor_parallel, "
                "or engine.device: cpu."
            )
    threads = 1 if engine.threads == "auto" else engine.threads
    max_context = context_within(settings, target, cache_tokens)
    return Sizes(
        max_replicas=max_replicas, threads=threads, max_context=max_context, num_pages=num_pages
    )


def _count_decoders(settings: Settings, num_gpus: int) -> int:
    fewest, most = settings.autoscaling.min_replicas, settings.autoscaling.max_replicas
    if most != "auto":
        return most
    num_shards = settings.model.tensor_parallel
    if num_gpus < max(1, fewest) * num_shards:
        each = "a GPU" if num_shards == 1 else f"{num_shards} GPUs"
        raise SetupError(
            f"{max(1, fewest)} Decoder(s) need {each} each, and {num_gpus} were found. Lower "
            "autoscaling.min_replicas, or set engine.device: cpu. For a cluster that will add "
            "GPUs, give a number for autoscaling.max_replicas."
        )
    return num_gpus // num_shards
