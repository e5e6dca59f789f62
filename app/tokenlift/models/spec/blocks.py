"""The specs of a layer's blocks: a mixer, which looks at earlier tokens, and a feed-forward."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from tokenlift.models.spec.tensors import Composite, FloatsSpec, MatrixSpec, NormSpec, fused
from tokenlift_kernels.shapes import Clamp, ExpertsShape, RecurrentShape, Routing

Rope = Mapping[str, Any]  # as transformers' `rope_parameters`; empty for no RoPE
Activation = Literal["silu", "gelu"]  # GELU in its form with tanh


@dataclass(frozen=True, kw_only=True)
class BlockSpec(Composite):
    """It adds `output_norm(block(input_norm(x)))` to the residual stream `x`."""

    input_norm: NormSpec | None
    output_norm: NormSpec | None = None

    @property
    def num_products(self) -> int:
        """The multiplications for each token, apart from those with cached keys and values."""
        return sum(matrix.num_weights for matrix in self.matrices())


class QueryGrowth(NamedTuple):
    """A query is multiplied by `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    qkv: MatrixSpec
    output: MatrixSpec
    head_size: int
    rope: Rope = field(default_factory=dict)
    window: int = 0  # the keys that a query sees, its own included; 0 for all
    softcap: float = 0.0  # of the scores; 0 for none
    query_scale: float = 1.0  # beyond one over the root of the head size
    query_growth: QueryGrowth | None = None
    # Of the queries and of the keys. Each is of one head's size, or spans all heads.
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    normalizes_values: bool = False  # as it does the keys, but with no gains
    sinks: FloatsSpec | None = None  # for each head, the score of a key whose value is zero
    gate: MatrixSpec | None = None  # its sigmoids multiply the heads' outputs
    # The earlier layer whose keys and values it reads. `qkv` then has queries alone.
    kv_layer: int | None = None

    @property
    def num_heads(self) -> int:
        return self.qkv.parts[0] // self.head_size

    @property
    def num_kv_heads(self) -> int:
        """Those that it computes itself."""
        return self.qkv.parts[1] // self.head_size if self.kv_layer is None else 0

    @property
    def has_norms_across_heads(self) -> bool:
        return self.query_norm is not None and self.query_norm.size > self.head_size

    @property
    def num_cached_values(self) -> int:
        """For each token."""
        return 2 * self.num_kv_heads * self.head_size

    def splits_into(self, count: int) -> bool:
        has_whole_groups = self.num_kv_heads % count == 0 or count % self.num_kv_heads == 0
        return has_whole_groups and self.num_heads % count == 0

    def shard(self, count: int) -> Self:
        """With more shards than KV heads, those heads are repeated."""
        queries = self.qkv.parts[0] // count
        keys = max(1, self.num_kv_heads // count) * self.head_size
        return replace(
            self,
            qkv=replace(self.qkv, parts=(queries, keys, keys)[: len(self.qkv.parts)]),
            output=self.output.split_inputs(count),
            gate=self.gate and self.gate.split_outputs(count),
        )


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(BlockSpec):
    """The gated delta rule, as `recurrent.py` of the kernels defines it."""

    shape: RecurrentShape
    up: MatrixSpec  # with the parts of `shape`
    taps: FloatsSpec  # [channels, 1, conv_width]
    log_decay_rates: FloatsSpec
    decay_biases: FloatsSpec
    head_norm: NormSpec
    output: MatrixSpec

    @property
    def num_products(self) -> int:
        """The state is multiplied by a token's key and by its query, and takes in its update."""
        return super().num_products + 3 * self.shape.num_state_values

    def splits_into(self, count: int) -> bool:
        return self.shape.num_key_heads % count == 0

    def shard(self, count: int) -> Self:
        key_heads, value_heads, *sizes = self.shape
        shape = RecurrentShape(key_heads // count, value_heads // count, *sizes)
        up, output = self.up.split_outputs(count), self.output.split_inputs(count)
        return replace(self, shape=shape, up=up, output=output)


@dataclass(frozen=True, kw_only=True)
class FeedForwardSpec(BlockSpec):
    up: MatrixSpec
    down: MatrixSpec
    activation: Activation = "silu"

    @property
    def size(self) -> int:
        return self.down.num_inputs

    @property
    def is_gated(self) -> bool:
        return self.up.is_gated

    def splits_into(self, count: int) -> bool:
        return self.size % count == 0

    def shard(self, count: int) -> Self:
        return replace(self, up=self.up.split_outputs(count), down=self.down.split_inputs(count))


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(FeedForwardSpec):
    """Routed experts: many gated feed-forwards, of which each token runs a few.

    Every shard has a slice of every expert.
    """

    router: MatrixSpec
    routing: Routing
    router_norm: NormSpec | None = None  # of the router's input, in place of `input_norm`
    choice_bias: FloatsSpec | None = None  # counts in choosing an expert, and not in weighing it
    scale: float = 1.0  # of all experts' weights
    scales: FloatsSpec | None = None  # of each one's
    clamp: Clamp | None = None
    routed_norm: NormSpec | None = None  # of the experts' sum, before the shared one is added
    # An expert that every token runs. Without an input norm, it takes the others' input.
    shared: FeedForwardSpec | None = None
    shared_gate: MatrixSpec | None = None  # its sigmoid multiplies the shared expert's output
    # transformers' own modules of the router and the experts, if the makers' names differ.
    module_names: tuple[str, str] | None = None

    @property
    def shape(self) -> ExpertsShape:
        is_gelu = self.activation == "gelu"
        return ExpertsShape(self.routing, self.size, is_gelu, self.clamp, self.up.has_bias)

    @property
    def idle_share(self) -> float:
        """Of the experts, for one token."""
        return 1 - self.routing.num_chosen / self.routing.num_experts

    @property
    def num_products(self) -> int:
        num_idle = round(self.idle_share * (self.up.num_weights + self.down.num_weights))
        return super().num_products - num_idle

    def as_in_transformers(self) -> Self:
        """With the tensors of transformers' modules, which some checkpoints have kept."""
        if not self.module_names:
            return self
        (router, experts), suffixes = self.module_names, ("", "_bias")
        up = fused(f"{experts}.gate_up_proj", self.up.parts)
        return replace(
            self,
            router=replace(self.router, names=(router,)),
            up=replace(self.up, names=up, suffixes=suffixes),
            down=replace(self.down, names=(f"{experts}.down_proj",), suffixes=suffixes),
        )

    def splits_into(self, count: int) -> bool:
        return super().splits_into(count) and (not self.shared or self.shared.splits_into(count))

    def shard(self, count: int) -> Self:
        return replace(super().shard(count), shared=self.shared and self.shared.shard(count))


@dataclass(frozen=True, kw_only=True)
class LayerInputSpec(BlockSpec):
    """Gemma 4's third block: `down(gelu(gate(x)) * the token's embedding for this layer)`.

    It is small, so every shard has all of it.
    """

    gate: MatrixSpec
    down: MatrixSpec
