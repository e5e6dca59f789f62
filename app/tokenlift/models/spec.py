"""A model as a list of layer specs: plain data, which needs neither torch nor weights.

A family builds the specs from a config. Everything else reads them: the loader takes tensor names
and shapes, sizing and the planner take bytes, and the cost model takes arithmetic.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

WeightType = Literal["dense", "int8"]  # dense weights have the model's dtype
Rope = Mapping[str, Any]  # as transformers' `rope_parameters`; empty for no RoPE
TensorShapes = Iterator[tuple[str, tuple[int, ...]]]

_BYTES_PER_INT8 = 1 + 4 / 128  # with its share of a scale


@dataclass(frozen=True)
class MatrixSpec:
    """Parts with the same inputs, such as Q, K and V, are stacked into one matrix."""

    names: tuple[str, ...]  # without `.weight`: one for each part, or one for a fused tensor
    parts: tuple[int, ...]  # the outputs of each
    num_inputs: int
    has_bias: bool = False
    is_transposed: bool = False  # it is stored as [inputs, outputs]
    weight_type: WeightType = "dense"
    may_quantize: bool = True

    @property
    def num_outputs(self) -> int:
        return sum(self.parts)

    @property
    def num_weights(self) -> int:
        return self.num_outputs * self.num_inputs

    def num_bytes(self, bytes_per_float: int) -> float:
        return self.num_weights * (
            _BYTES_PER_INT8 if self.weight_type == "int8" else bytes_per_float
        )

    def tensors(self) -> TensorShapes:
        sizes = [self.num_outputs] if len(self.names) == 1 else self.parts
        for name, num_outputs in zip(self.names, sizes, strict=True):
            shape = num_outputs, self.num_inputs
            yield f"{name}.weight", shape[::-1] if self.is_transposed else shape
            if self.has_bias:
                yield f"{name}.bias", (num_outputs,)


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm or, with a bias, a layer norm. Its gains are `(stored + offset) * scale`."""

    name: str
    size: int
    epsilon: float
    has_bias: bool = False
    offset: float = 0.0
    scale: float = 1.0

    def tensors(self) -> TensorShapes:
        for kind in ("weight", "bias") if self.has_bias else ("weight",):
            yield f"{self.name}.{kind}", (self.size,)


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """Half of a layer. It adds `output_norm(block(input_norm(x)))` to the residual stream `x`."""

    input_norm: NormSpec | None
    output_norm: NormSpec | None = None

    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        return {key: one for key, one in vars(self).items() if isinstance(one, MatrixSpec)}

    def tensors(self) -> TensorShapes:
        for one in vars(self).values():
            if isinstance(one, MatrixSpec | NormSpec):
                yield from one.tensors()

    def with_matrices(self, change: Callable[[MatrixSpec], MatrixSpec]) -> Self:
        changed: dict[str, Any] = {key: change(one) for key, one in self.matrices.items()}
        return replace(self, **changed)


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

    @property
    def num_heads(self) -> int:
        return self.qkv.parts[0] // self.head_size

    @property
    def num_kv_heads(self) -> int:
        return self.qkv.parts[1] // self.head_size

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
        qkv = replace(self.qkv, parts=(queries, keys, keys))
        return replace(self, qkv=qkv, output=replace(self.output, num_inputs=queries))


@dataclass(frozen=True, kw_only=True)
class FeedForwardSpec(BlockSpec):
    up: MatrixSpec  # with two parts, the first is a gate
    down: MatrixSpec
    activation: Literal["silu", "gelu"] = "silu"  # GELU in its form with tanh

    @property
    def size(self) -> int:
        return self.down.num_inputs

    @property
    def is_gated(self) -> bool:
        return len(self.up.parts) == 2

    def splits_into(self, count: int) -> bool:
        return self.size % count == 0

    def shard(self, count: int) -> Self:
        up = replace(self.up, parts=tuple(part // count for part in self.up.parts))
        return replace(self, up=up, down=replace(self.down, num_inputs=self.size // count))


class LayerSpec(NamedTuple):
    attention: AttentionSpec
    feed_forward: FeedForwardSpec


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]
    layer_prefix: str = "layers.{}."  # of the names in a layer, with its index
    embedding: MatrixSpec
    embedding_scale: float = 1.0
    position_embedding: MatrixSpec | None = None  # a learned table, in place of RoPE
    final_norm: NormSpec
    head: MatrixSpec
    tied_embeddings: bool  # the head is the embedding
    logit_softcap: float = 0.0
    max_positions: int
    overflows_float16: bool = False  # its activations pass 65,504
    why_fallback: str = ""  # if set, the layers give only sizes, and transformers computes them
    dtype: str = "auto"  # as the settings have it; on a CPU, auto keeps each tensor as stored
    weight_dtype: str = "bfloat16"  # that, with auto read from the model's config

    @property
    def vocab_size(self) -> int:
        return self.embedding.num_outputs

    @property
    def hidden_size(self) -> int:
        return self.embedding.num_inputs

    def tensors(self) -> TensorShapes:
        """The name and shape of each tensor that a checkpoint must have."""
        for one in (self.embedding, self.head, self.position_embedding, self.final_norm):
            yield from one.tensors() if one else ()
        for index, layer in enumerate(self.layers):
            prefix = self.layer_prefix.format(index)
            yield from ((prefix + name, size) for block in layer for name, size in block.tensors())

    def quantized(self, quantization: str) -> Self:
        """`quantization` is as the setting has it."""

        def change(matrix: MatrixSpec) -> MatrixSpec:
            is_int8 = quantization == "int8" and matrix.may_quantize
            return replace(matrix, weight_type="int8" if is_int8 else "dense")

        layers = (
            LayerSpec(a.with_matrices(change), b.with_matrices(change)) for a, b in self.layers
        )
        return replace(
            self,
            layers=tuple(layers),
            embedding=change(self.embedding),
            position_embedding=self.position_embedding and change(self.position_embedding),
            head=change(self.head),
        )

    @property
    def is_int8(self) -> bool:
        return any(matrix.weight_type == "int8" for matrix in self._layer_matrices)

    @property
    def quantization(self) -> str:
        return "int8" if self.is_int8 else "none"

    def splits_into(self, count: int) -> bool:
        return all(block.splits_into(count) for layer in self.layers for block in layer)

    def shard(self, count: int) -> Self:
        """The part of each layer that one of `count` shards holds under tensor parallelism."""
        layers = (LayerSpec(a.shard(count), b.shard(count)) for a, b in self.layers)
        return replace(self, layers=tuple(layers))

    @property
    def auto_context(self) -> int:
        """With a longer context, `longrope` would give even short requests its long factors."""
        ropes = (layer.attention.rope for layer in self.layers)
        originals = [
            int(rope.get("original_max_position_embeddings", self.max_positions))
            for rope in ropes
            if rope.get("rope_type") == "longrope"
        ]
        return min([self.max_positions, *originals])

    def takes_long_factors(self, max_context: int) -> bool:
        """Whether `longrope` rotates every key by its second set of factors."""
        return self.auto_context < min(max_context, self.max_positions)

    @property
    def bytes_per_float(self) -> int:
        return 4 if self.weight_dtype == "float32" else 2

    @cached_property
    def weight_bytes(self) -> int:
        tables = [self.embedding] if self.tied_embeddings else [self.embedding, self.head]
        matrices = [*self._layer_matrices, *tables]
        return round(sum(matrix.num_bytes(self.bytes_per_float) for matrix in matrices))

    @cached_property
    def num_layer_weights(self) -> int:
        """Also the multiplications that the layers' matrices take for each token."""
        return sum(matrix.num_weights for matrix in self._layer_matrices)

    @cached_property
    def num_attention_products(self) -> int:
        """The multiplications for one token that attends to one position, in all layers."""
        return sum(2 * layer.attention.qkv.parts[0] for layer in self.layers)

    @property
    def cache_dtype(self) -> str:
        return "float32" if self.dtype == "float32" else "float16"

    def cache_bytes_of(self, layer: LayerSpec) -> int:
        """For each token."""
        return layer.attention.num_cached_values * (4 if self.cache_dtype == "float32" else 2)

    @cached_property
    def cache_bytes_per_token(self) -> int:
        """While the token is within every layer's window."""
        return sum(map(self.cache_bytes_of, self.layers))

    @property
    def _layer_matrices(self) -> Iterator[MatrixSpec]:
        return (one for layer in self.layers for block in layer for one in block.matrices.values())
