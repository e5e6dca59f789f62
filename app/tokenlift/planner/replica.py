"""One Decoder on paper: its memory, and the time of a step."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokenlift.config.cache_layout import CacheGroup, CacheLayout, cache_groups, pages_per_state
from tokenlift.config.sizing.footprint import CPU_PAGE_SIZE, CPU_STEP_TOKENS
from tokenlift.engine.cost import Terms
from tokenlift.models.spec import ModelSpec
from tokenlift.planner.devices import Device
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.state import GPU_PAGE_SIZE, GPU_STEP_TOKENS

_BANDWIDTH_SHARE, _COMPUTE_SHARE, _MEMORY_SHARE = 0.8, 0.6, 0.9
_OVERHEAD_S = 0.0002
_OVERLAP = 2


class Fit(NamedTuple):
    """Seconds for one of each kind of work, as a real server was seen to take them."""

    step: float
    token: float
    logit_row: float  # with the token's way to its client, where that shares the device
    key: float
    pair: float
    request: float  # outside the engine

    def step_s(self, work: Terms) -> float:
        weights_s, arithmetic_s = work.step * self.step, work.token * self.token
        layers_s: float = (weights_s**_OVERLAP + arithmetic_s**_OVERLAP) ** (1 / _OVERLAP)
        return (
            layers_s + work.logit_row * self.logit_row + work.key * self.key + work.pair * self.pair
        )


@dataclass(frozen=True)
class Replica:
    model: ModelSpec
    device: Device
    num_shards: int = 1
    fit: Fit | None = None  # in place of the roofline

    def __post_init__(self) -> None:
        attention, count = self.model.attentions[0], self.num_shards
        if not all(layer.mixer.splits_into(count) for layer in self.model.layers):
            raise SetupError(
                f"--tensor-parallel {count} doesn't divide the model's {attention.num_heads} "
                f"heads, and its {attention.num_kv_heads} for keys and values."
            )

    @property
    def weight_bytes(self) -> float:
        return self.model.weight_bytes

    @cached_property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        """For all shards together. With more shards than KV heads, those heads are repeated."""
        return cache_groups(self.model.shard(self.num_shards), num_copies=self.num_shards)

    @property
    def page_size(self) -> int:
        return GPU_PAGE_SIZE if self.device.is_gpu else CPU_PAGE_SIZE

    @cached_property
    def cache_bytes_per_token(self) -> int:
        return self.cache_bytes(1)

    def cache_bytes(self, context: int) -> int:
        """The keys and values that a request of that length holds, and reads in each step."""
        groups = (group for group in self.cache_groups if not group.bytes_per_state)
        return sum(min(context, one.window or context) * one.bytes_per_token for one in groups)

    def pool_bytes(self, batch: int, context: int) -> int:
        """The smallest cache in which a server, sized for that batch, would hold it."""
        step_tokens = GPU_STEP_TOKENS if self.device.is_gpu else CPU_STEP_TOKENS
        # A recurrent layer's page has a fixed part, so its size matters. Otherwise it doesn't.
        size = self.page_size if self.model.recurrents else 1
        groups, ratio = self.cache_groups, pages_per_state(self.model, None, size)
        layout = CacheLayout(
            groups, size, batch, step_tokens, self.model.max_positions, False, ratio
        )
        held = min(context, groups[0].window or context)
        num_pages = layout.pages_for(max(context, batch * held))
        return layout.num_bytes(max(num_pages, layout.pages_for_states(batch + 1)))

    @property
    def usable_bytes(self) -> float:
        return _MEMORY_SHARE * self.device.num_bytes * self.num_shards

    @cached_property
    def roofline(self) -> Terms:
        """Seconds for one of each kind of work."""
        model = self.model
        byte_s = 1 / (_BANDWIDTH_SHARE * self.device.bytes_per_s * self.num_shards)
        product_s = 2 / (_COMPUTE_SHARE * self.device.flops_per_s * self.num_shards)
        return Terms(
            step=model.one_row_bytes * byte_s,
            token=model.num_layer_products * product_s,
            logit_row=model.head.num_weights * product_s,
            key=self.cache_bytes_per_token * byte_s,
            pair=model.num_attention_products * product_s,
            state=model.state_bytes * byte_s,
        )

    @property
    def first_estimates(self) -> Terms:
        """What its engine believes at first: it times a step and a token, and infers the rest."""
        if not self.fit:
            return self.roofline
        step, token, logit_row, key, pair, state = self.roofline
        memory, compute = self.fit.step / step, self.fit.token / token
        return Terms(
            self.fit.step,
            self.fit.token,
            compute * logit_row,
            memory * key,
            compute * pair,
            memory * state,
        )

    def step_s(self, work: Terms) -> float:
        step, token, logit_row, key, pair, state = self.roofline
        # More tokens read more experts. A state is read from the same memory as keys are.
        work = work._replace(
            step=self.model.weight_reads.factor(work.token), key=work.key + work.state * state / key
        )
        if self.fit:
            return self.fit.step_s(work)
        compute_s = work.token * token + work.logit_row * logit_row + work.pair * pair
        return max(work.step * step + work.key * key, compute_s) + _OVERHEAD_S
