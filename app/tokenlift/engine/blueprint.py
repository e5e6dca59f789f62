"""All that an engine is built from, as plain values.

The engine imports no settings, files or hub, so that it runs where only torch and Triton are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tokenlift.engine.policy import Policy
from tokenlift.models.architecture import Architecture
from tokenlift.models.parts import WeightSource
from tokenlift.models.shards import Shards


class Source(NamedTuple):
    spec: Architecture
    open_weights: Callable[[], WeightSource]


@dataclass(frozen=True)
class Blueprint:
    model: Source
    policy: Policy
    max_context: int
    max_step_tokens: int
    page_size: int
    num_pages: int | None  # None: as many as the GPU has room for
    ttft_s: float
    tpot_s: float
    prefix_cache: bool = True
    max_drafts: int = 0  # for one request in a step
    draft_model: Source | None = None  # it is whole, on the first shard
    shards: Shards | None = None

    @property
    def sources(self) -> list[Source]:
        return [self.model, self.draft_model] if self.draft_model else [self.model]
