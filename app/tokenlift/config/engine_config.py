"""All that an engine is built from, with every `auto` resolved.

It is a plain dataclass, so that the selftest runs where only torch and Triton are installed.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from tokenlift.config.cache_layout import CacheLayout, cache_groups, pages_per_state
from tokenlift.models.checkpoint.base import Checkpoint
from tokenlift.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    checkpoint: Checkpoint
    draft_checkpoint: Checkpoint | None = None  # it is whole, on the first shard
    max_context: int
    packed_weights_folder: Path | None = None

    # The KV cache.
    page_size: int
    num_pages: int | None  # None: as many as the GPU has room for
    has_equal_pools: bool = False  # layers with a window get `num_pages` too
    prefix_cache: bool = True

    # Batching.
    num_rows: int  # the most requests that run at once
    max_step_tokens: int
    max_drafts: int = 0  # for one request in a step
    ttft_s: float = 0.4
    tpot_s: float = 0.05
    follows_slo: bool = False  # it uses only as many rows as meet tpot_s
    is_static: bool = False  # once a batch decodes, nothing joins it
    max_queue_delay_s: float = 0.0  # that an idle engine waits for a batch of a preferred size
    preferred_batch_sizes: tuple[int, ...] = ()
    ageing_s: float = math.inf  # after which a request behind higher priorities is requeued

    @property
    def model(self) -> ModelSpec:
        return self.checkpoint.spec

    @property
    def draft_model(self) -> ModelSpec | None:
        return self.draft_checkpoint.spec if self.draft_checkpoint else None

    @property
    def cache_layout(self) -> CacheLayout:
        groups = cache_groups(self.model, self.draft_model)
        sizes = self.page_size, self.num_rows, self.max_step_tokens
        ratio = pages_per_state(self.model, self.draft_model, self.page_size)
        return CacheLayout(groups, *sizes, self.model.max_positions, self.has_equal_pools, ratio)
