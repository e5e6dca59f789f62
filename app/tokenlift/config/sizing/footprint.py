"""The memory that a Decoder takes, and the sizing rules that are the same on every device."""

from dataclasses import replace
from typing import NamedTuple, TypedDict

from tokenlift.config.cache_layout import CacheLayout, cache_groups, pages_per_state
from tokenlift.config.settings import Settings
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.state import GPU_PAGE_SIZE, GPU_STEP_TOKENS

CPU_PAGE_SIZE = 16
CPU_STEP_TOKENS = 512


class Sizes(TypedDict):
    """The fields of the config that sizing decides."""

    max_replicas: int
    threads: int
    max_context: int
    num_pages: int | None


class Footprint(NamedTuple):
    """A Decoder's model and draft model together: in the host's memory, or on its fullest GPU."""

    weight_bytes: int
    cache: CacheLayout
    target: ModelSpec

    @classmethod
    def of(cls, settings: Settings, target: ModelSpec, draft: ModelSpec | None) -> "Footprint":
        num_shards, is_gpu = settings.model.tensor_parallel, settings.engine.device == "cuda"
        if num_shards > 1:  # the first has the whole embedding, and each a slice of the head
            target = replace(target, tied_embeddings=False)
        if is_gpu:  # weights and caches all have the target's dtype
            dtype = target.weight_dtype
            target = replace(target, dtype=dtype, is_on_gpu=True)
            draft = draft and replace(draft, dtype=dtype, weight_dtype=dtype, is_on_gpu=True)
        first = target.shard(num_shards)
        weight_bytes = (first if is_gpu else target).weight_bytes
        page_size = GPU_PAGE_SIZE if is_gpu else CPU_PAGE_SIZE
        cache = CacheLayout(
            cache_groups(first, draft, num_copies=1 if is_gpu else num_shards),
            page_size,
            settings.engine.num_rows,
            step_tokens(settings),
            longest_request=target.max_positions,
            has_equal_pools=settings.engine.kv_cache_tokens != "auto",
            pages_per_state=pages_per_state(target, draft, page_size),
        )
        return cls(weight_bytes + (draft.weight_bytes if draft else 0), cache, target)


def context_within(settings: Settings, model: ModelSpec, cache_tokens: int) -> int:
    """The longest request."""
    asked = settings.model.max_context
    if asked == "auto":
        return min(model.auto_context, cache_tokens)
    if asked > model.max_positions:
        raise SetupError(
            f"model.max_context ({asked}) is more than the {model.max_positions} positions "
            "that the model was made for: lower it."
        )
    if asked > cache_tokens:
        raise SetupError(
            f"engine.kv_cache_tokens ({cache_tokens}) can't hold one request of "
            f"model.max_context ({asked}): raise the first or lower the second."
        )
    return asked


def step_tokens(settings: Settings) -> int:
    default = GPU_STEP_TOKENS if settings.engine.device == "cuda" else CPU_STEP_TOKENS
    asked = settings.engine.max_step_tokens
    return max(default, 2 * settings.engine.num_rows) if asked == "auto" else asked


def gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
