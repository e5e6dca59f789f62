"""What sizing settles, and the part of it that is the same on every device."""

from dataclasses import replace
from typing import NamedTuple

from tokenlift.config.settings import Settings
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError


class Sizes(NamedTuple):
    max_replicas: int
    threads: int
    max_context: int
    max_step_tokens: int
    page_size: int
    num_pages: int | None  # None: each Decoder takes what its GPU has left


class Footprint(NamedTuple):
    """Of a Decoder's model, together with its draft model: in the host, or on its fullest GPU."""

    weight_bytes: int
    cache_bytes_per_token: int
    max_positions: int
    vocab_size: int
    auto_context: int

    @classmethod
    def of(
        cls, target: ModelSpec, draft: ModelSpec | None, device: str, num_shards: int = 1
    ) -> "Footprint":
        if num_shards > 1:  # the first has all embeddings, and each a slice of the output layer
            target = replace(target, tied_embeddings=False)
        first = target.shard(num_shards)
        models = [first if device == "cuda" else target, *filter(None, [draft])]
        repeats = (
            0
            if device == "cuda"
            else num_shards * first.cache_bytes_per_token - target.cache_bytes_per_token
        )
        if device == "cuda":  # everything is in the target's dtype
            models = [
                replace(m, weight_dtype=target.weight_dtype, dtype=target.weight_dtype)
                for m in models
            ]
        return cls(
            sum(model.weight_bytes for model in models),
            sum(model.cache_bytes_per_token for model in models) + repeats,
            target.max_positions,
            target.vocab_size,
            target.auto_context,
        )


def context_within(settings: Settings, model: Footprint, cache_tokens: int) -> int:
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


def step_tokens(settings: Settings, default: int) -> int:
    asked = settings.engine.max_step_tokens
    return max(default, 2 * settings.engine.num_rows) if asked == "auto" else asked


def gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
