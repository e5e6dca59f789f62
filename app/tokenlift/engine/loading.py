"""Puts the models on the device, sizes their caches, and records their passes."""

import contextlib
import logging
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tokenlift.engine.blueprint import Blueprint, Source
from tokenlift.models.architecture import FALLBACK
from tokenlift.models.model import Model
from tokenlift.models.shards import Shards
from tokenlift.models.transformer import Transformer
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.device import is_out_of_memory
from tokenlift_kernels.ops import Backend, Cache, Forward, Pass
from tokenlift_kernels.state import State

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    state: State
    num_pages: int
    copy_page: Callable[[int, int], None]  # of the target's cache
    target_pass: Pass
    draft_pass: Pass | None = None


def load(plan: Blueprint, backend: Backend) -> Loaded:
    """Every shard runs this at once, and the same trial steps in it."""
    if (
        plan.shards
        and len(set(plan.shards.numbers(zlib.crc32(repr(backend.fallbacks).encode())))) > 1
    ):
        raise SetupError(
            "The shards' GPUs differ in the kernels that passed the check: see each log."
        )
    with out_of_memory(
        "loading the weights",
        "Choose a smaller model.id, model.quantization: int8, or more model.tensor_parallel.",
    ):
        models = [_model(plan, plan.model, backend, plan.shards)]
        models += [_model(plan, plan.draft_model, backend, None)] if plan.draft_model else []
    with out_of_memory(
        "trying the largest step", "Lower engine.max_step_tokens or engine.max_batch_size."
    ):
        state = backend.state(plan.policy.num_rows, plan.max_context, plan.page_size)
        num_pages = plan.num_pages
        if isinstance(backend, CudaBackend):
            num_pages = _fit_cache(plan, backend, models, state)
    assert num_pages
    advice = f"Set engine.kv_cache_tokens below {num_pages * plan.page_size}."
    with out_of_memory("making the cache and the graphs", advice):
        caches = [model.new_caches(num_pages, plan.page_size) for model in models]
        passes = [
            backend.record(_forward(model, own), state, plan.max_step_tokens, model.shape)
            for model, own in zip(models, caches, strict=True)
        ]

    def copy_page(source: int, target: int) -> None:
        for cache in caches[0]:
            backend.copy_page(cache, source, target)

    return Loaded(state, num_pages, copy_page, *passes)


@contextlib.contextmanager
def out_of_memory(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SetupError(f"The GPU ran out of memory while {doing}. {advice}") from None


def _model(plan: Blueprint, source: Source, backend: Backend, shards: Shards | None) -> Model:
    given = (
        source.spec,
        source.open_weights(),
        backend,
        plan.max_context,
        plan.model.spec.vocab_size,
    )
    if source.spec.family_name != FALLBACK:
        return Transformer(*given, shards)
    from tokenlift.models.fallback import Fallback  # it imports transformers

    return Fallback(*given)


def _forward(model: Model, caches: list[Cache]) -> Forward:
    return partial(model.forward, caches=caches)


def _fit_cache(plan: Blueprint, backend: CudaBackend, models: list[Model], state: State) -> int:
    trials = [(_forward(m, m.new_caches(0, plan.page_size)), m.shape) for m in models]
    token_bytes = sum(model.spec.num_cached_values for model in models) * backend.dtype.itemsize
    room = max(0, backend.cache_room(trials, state, plan.max_step_tokens))
    num_fitting = room // (token_bytes * plan.page_size)
    num_fitting = min(plan.shards.numbers(num_fitting)) if plan.shards else num_fitting
    num_needed = -(-plan.max_context // plan.page_size)
    if num_fitting < (plan.num_pages or num_needed):
        asked = "engine.kv_cache_tokens" if num_fitting >= num_needed else "model.max_context"
        raise SetupError(
            f"Beside the weights and the largest step, the GPU has room for a cache of "
            f"{num_fitting * plan.page_size} tokens. Lower {asked} to that, or make room with a "
            "lower engine.max_step_tokens or a smaller model.id."
        )
    num_pages = plan.num_pages or min(num_fitting, plan.policy.num_rows * num_needed)
    num_tokens = num_pages * plan.page_size
    log.info("The cache holds %d tokens (%.1f GiB)", num_tokens, num_tokens * token_bytes / 2**30)
    return num_pages
