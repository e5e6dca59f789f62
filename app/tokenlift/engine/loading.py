"""Puts the models on the device, sizes their caches, and records their passes."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tokenlift.engine.blueprint import Blueprint
from tokenlift.errors import SetupError
from tokenlift.models.llama import Llama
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
    with out_of_memory(
        "loading the weights", "Choose a smaller model.id, or a 16-bit model.dtype."
    ):
        models = [
            Llama(spec, open_weights(), backend, plan.max_context, plan.model.spec.vocab_size)
            for spec, open_weights in plan.sources
        ]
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


def _forward(model: Llama, caches: list[Cache]) -> Forward:
    return partial(model.forward, caches=caches)


def _fit_cache(plan: Blueprint, backend: CudaBackend, models: list[Llama], state: State) -> int:
    trials = [(_forward(m, m.new_caches(0, plan.page_size)), m.shape) for m in models]
    token_bytes = sum(model.spec.num_cached_values for model in models) * backend.dtype.itemsize
    room = max(0, backend.cache_room(trials, state, plan.max_step_tokens))
    num_fitting = room // (token_bytes * plan.page_size)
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
