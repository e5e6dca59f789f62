"""Puts the models on the device, sizes their caches, and records their passes."""

import contextlib
import logging
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tokenlift.config.cache_layout import (
    cache_groups,
    group_of_each_draft_layer,
    group_of_each_layer,
)
from tokenlift.config.engine_config import EngineConfig
from tokenlift.config.packed_weights import packed_path, stamp_of
from tokenlift.models.checkpoint.base import Checkpoint
from tokenlift.models.model import LayerCache, Model
from tokenlift.models.shards import Shards
from tokenlift.models.transformer import Transformer
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.device import is_out_of_memory
from tokenlift_kernels.ops import Backend, Forward, Pass
from tokenlift_kernels.state import State

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    state: State
    num_pages: int
    copy_page: Callable[[int, int, int], None]  # in a group of the target's cache: source, target
    target_pass: Pass
    draft_pass: Pass | None = None


def load(config: EngineConfig, backend: Backend, shards: Shards | None = None) -> Loaded:
    """Every shard calls this at the same time, since its trial steps have collectives."""
    if shards and len(set(shards.gather_numbers(zlib.crc32(repr(backend.fallbacks).encode())))) > 1:
        raise SetupError(
            "The shards' GPUs differ in the kernels that passed the check: see each log."
        )
    with out_of_memory(
        "loading the weights",
        "Choose a smaller model.id, a model.quantization, or more model.tensor_parallel.",
    ):
        models = [_model(config, config.checkpoint, backend, shards)]
        if config.draft_checkpoint and not (shards and shards.rank):
            models.append(_model(config, config.draft_checkpoint, backend, None))
    with out_of_memory(
        "trying the largest step", "Lower engine.max_step_tokens or engine.max_batch_size."
    ):
        num_groups, num_pages = len(config.cache_layout.groups), config.num_pages
        state = backend.state(config.num_rows, config.max_context, config.page_size, num_groups)
        if isinstance(backend, CudaBackend):
            num_pages = _fit_cache(config, backend, models, state, shards)
    assert num_pages
    advice = f"Set engine.kv_cache_tokens below {num_pages * config.page_size}."
    with out_of_memory("making the cache and the graphs", advice):
        caches = _new_caches(config, models, config.cache_layout.pool_sizes(num_pages))
        passes = [
            backend.record(_forward(model, own), state, config.max_step_tokens, model.shape)
            for model, own in zip(models, caches, strict=True)
        ]

    def copy_page(group: int, source: int, target: int) -> None:
        for layer in caches[0]:
            if layer.group == group:
                backend.copy_page(layer.cache, source, target)

    return Loaded(state, num_pages, copy_page, *passes)


@contextlib.contextmanager
def out_of_memory(doing: str, advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise SetupError(f"The GPU ran out of memory while {doing}. {advice}") from None


def _model(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend, shards: Shards | None
) -> Model:
    given = checkpoint, backend, config.max_context, config.model.vocab_size
    if not checkpoint.spec.why_fallback:
        with _packed_weights(config, checkpoint, backend, shards):
            return Transformer(*given, shards)
    from tokenlift.models.fallback.model import Fallback  # it imports transformers

    return Fallback(*given)


def _packed_weights(
    config: EngineConfig, checkpoint: Checkpoint, backend: Backend, shards: Shards | None
) -> contextlib.AbstractContextManager[None]:
    path = packed_path(config, checkpoint, *((shards.rank, shards.count) if shards else ()))
    if not path:
        return contextlib.nullcontext()
    from tokenlift_kernels.cpu import CpuBackend  # a GPU's machine may lack the native kernels

    assert isinstance(backend, CpuBackend)
    if not all(file.exists() for file in checkpoint.weight_files()):
        checkpoint.open_tensors(backend.torch_device)  # downloads them, for the stamp
    return backend.packed_in(path, stamp_of(config, checkpoint))


def _new_caches(
    config: EngineConfig, models: list[Model], sizes: list[int]
) -> list[list[LayerCache]]:
    """For the target, then for the draft model."""
    target, *drafts = models
    return [
        target.new_caches(group_of_each_layer(target.spec), sizes, config.page_size),
        *(
            one.new_caches(group_of_each_draft_layer(one.spec, len(sizes)), sizes, config.page_size)
            for one in drafts
        ),
    ]


def _forward(model: Model, caches: list[LayerCache]) -> Forward:
    return partial(model.forward, caches=caches)


def _fit_cache(
    config: EngineConfig,
    backend: CudaBackend,
    models: list[Model],
    state: State,
    shards: Shards | None,
) -> int:
    """The cache's pages, from the memory that the GPU has left after its largest step."""
    empty = zip(
        models, _new_caches(config, models, [0] * len(config.cache_layout.groups)), strict=True
    )
    trials = [(_forward(model, caches), model.shape) for model, caches in empty]
    dtype = str(backend.dtype).removeprefix("torch.")
    target, *drafts = (replace(model.spec, dtype=dtype) for model in models)
    layout = replace(config.cache_layout, groups=cache_groups(target, next(iter(drafts), None)))
    num_fitting = layout.pages_within(backend.cache_room(trials, state, config.max_step_tokens))
    num_fitting = min(shards.gather_numbers(num_fitting)) if shards else num_fitting
    num_needed = layout.pages_for(config.max_context)
    if num_fitting < (config.num_pages or num_needed):
        asked = "engine.kv_cache_tokens" if num_fitting >= num_needed else "model.max_context"
        raise SetupError(
            f"Beside the weights and the largest step, the GPU has room for a cache of "
            f"{num_fitting * config.page_size} tokens. Lower {asked} to that, or make room with a "
            "lower engine.max_step_tokens or a smaller model.id."
        )
    num_pages = config.num_pages or min(num_fitting, layout.most_useful_pages(config.max_context))
    num_tokens, num_bytes = num_pages * config.page_size, layout.num_bytes(num_pages)
    states = f" and {layout.num_states(num_pages)} states" if config.model.recurrents else ""
    log.info("The cache holds %d tokens%s (%.1f GiB)", num_tokens, states, num_bytes / 2**30)
    return num_pages
