"""The spec of a whole model, and the sums over its layers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from tokenlift.models.spec.blocks import (
    AttentionSpec,
    BlockSpec,
    ExpertsSpec,
    FeedForwardSpec,
    LayerInputSpec,
    RecurrentSpec,
)
from tokenlift.models.spec.tensors import (
    Composite,
    FloatsSpec,
    MatrixSpec,
    NormSpec,
    StoredAs,
    TensorShapes,
)
from tokenlift_kernels.weight_types import (
    BLOCK_INPUTS,
    INT8,
    MADE_AT_LOAD,
    WHOLE_OUTPUT,
    WeightType,
)


@dataclass(frozen=True)
class LayerSpec(Composite):
    mixer: AttentionSpec | RecurrentSpec
    feed_forward: FeedForwardSpec
    layer_input: LayerInputSpec | None = None
    scalar: FloatsSpec | None = None  # multiplies the residual stream, after the blocks

    @property
    def blocks(self) -> list[BlockSpec]:
        return [one for one in (self.mixer, self.feed_forward, self.layer_input) if one]

    def splits_into(self, count: int) -> bool:
        return self.mixer.splits_into(count) and self.feed_forward.splits_into(count)

    def shard(self, count: int) -> Self:
        mixer, feed_forward = self.mixer.shard(count), self.feed_forward.shard(count)
        return replace(self, mixer=mixer, feed_forward=feed_forward)


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingSpec(Composite):
    """A token's embeddings for each layer: `scale * table[token] + norm(projection(embedding))`."""

    table: MatrixSpec
    scale: float
    projection: MatrixSpec
    norm: NormSpec  # of each layer's part


class Widened(NamedTuple):
    """The quantized tensors that are kept dense."""

    type_names: tuple[str, ...]
    num_weights: int
    stored_bytes: int


class WeightReads(NamedTuple):
    """How the weights that a step reads grow with its tokens, if they choose experts evenly."""

    idle_bytes: float = 0.0  # that one token doesn't read, over those that it does
    idle_share: float = 0.0  # the chance that a token doesn't choose a given expert

    def factor(self, num_tokens: float) -> float:
        """The bytes for that many tokens, over those for one."""
        return 1 + self.idle_bytes * float(1 - self.idle_share ** max(0, num_tokens - 1))


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Composite):
    layers: tuple[LayerSpec, ...]
    layer_prefix: str = "layers.{}."  # of the names in a layer, with its index
    embedding: MatrixSpec
    embedding_scale: float = 1.0
    position_embedding: MatrixSpec | None = None  # a learned table, in place of RoPE
    layer_embedding: LayerEmbeddingSpec | None = None
    final_norm: NormSpec
    head: MatrixSpec
    tied_embeddings: bool  # the head is the embedding
    logit_softcap: float = 0.0
    max_positions: int
    overflows_float16: bool = False  # its activations pass 65,504
    unused_prefixes: tuple[str, ...] = ()  # of tensors that its makers store, and no pass uses
    why_fallback: str = ""  # if set, the layers give only sizes, and transformers computes them
    dtype: str = "auto"  # as the settings have it; on a CPU, auto keeps each tensor as stored
    weight_dtype: str = "bfloat16"  # that, with auto read from the model's config
    stored_quantization: str = ""  # the commonest type, if the checkpoint is quantized
    widened: Widened | None = None
    has_int8_cache: bool = False
    is_on_gpu: bool = False  # where quantized weights take other room

    @property
    def vocab_size(self) -> int:
        return self.embedding.num_outputs

    @property
    def hidden_size(self) -> int:
        return self.embedding.num_inputs

    @cached_property
    def attentions(self) -> list[AttentionSpec]:
        return [one.mixer for one in self.layers if isinstance(one.mixer, AttentionSpec)]

    @cached_property
    def recurrents(self) -> list[RecurrentSpec]:
        return [one.mixer for one in self.layers if isinstance(one.mixer, RecurrentSpec)]

    @cached_property
    def mixtures(self) -> list[ExpertsSpec]:
        blocks = (layer.feed_forward for layer in self.layers)
        return [one for one in blocks if isinstance(one, ExpertsSpec)]

    def cache_owner(self, index: int) -> int:
        """The layer that fills the cache which this layer reads."""
        mixer = self.layers[index].mixer
        if isinstance(mixer, AttentionSpec) and mixer.kv_layer is not None:
            return mixer.kv_layer
        return index

    def tensors(self) -> TensorShapes:
        """The name and shape of each tensor that a checkpoint must have."""
        yield from super().tensors()
        for index, layer in enumerate(self.layers):
            prefix = self.layer_prefix.format(index)
            yield from ((prefix + name, shape) for name, shape in layer.tensors())

    def as_stored(self, has_tensor: Callable[[str], bool]) -> Self:
        """A checkpoint names its experts as its makers do, or as transformers' modules do."""

        def layer(index: int, spec: LayerSpec) -> LayerSpec:
            if isinstance(spec.feed_forward, ExpertsSpec):
                other = spec.feed_forward.as_in_transformers()
                if has_tensor(self.layer_prefix.format(index) + other.up.weight_name):
                    return replace(spec, feed_forward=other)
            return spec

        return replace(self, layers=tuple(layer(*pair) for pair in enumerate(self.layers)))

    def named_matrices(self) -> Iterator[tuple[str, MatrixSpec]]:
        """Each matrix, after the prefix of its names."""
        yield from (("", matrix) for matrix in self.matrices())
        for index, layer in enumerate(self.layers):
            yield from ((self.layer_prefix.format(index), one) for one in layer.matrices())

    def with_stored_types(self, stored: Mapping[str, StoredAs]) -> Self:
        """`stored` has the checkpoint's quantized tensors."""

        def change(prefix: str) -> Callable[[MatrixSpec], MatrixSpec]:
            return lambda matrix: matrix.with_stored_types(lambda name: stored.get(prefix + name))

        layers = tuple(
            layer.with_matrices(change(self.layer_prefix.format(index)))
            for index, layer in enumerate(self.layers)
        )
        typed = replace(self.with_matrices(change("")), layers=layers)
        widened = {
            prefix + name: matrix.num_inputs
            * piece.num_stored
            * (matrix.num_experts if matrix.is_stacked else 1)
            for prefix, matrix in typed.named_matrices()
            for piece, kind in zip(matrix.pieces, matrix.part_types, strict=True)
            for name in matrix.weight_names(piece)
            if not kind and prefix + name in stored
        }
        own = [stored[name] for name in widened]
        names, num_bytes = sorted({one.name for one in own}), sum(one.num_bytes for one in own)
        return replace(
            typed,
            stored_quantization=_commonest((one.name, one.num_bytes) for one in stored.values()),
            widened=Widened(tuple(names), sum(widened.values()), num_bytes) if widened else None,
        )

    def quantized(self, quantization: str) -> Self:
        """`quantization` is as the setting has it. The tables lose most by it, and keep 8 bits."""

        def to(kind: WeightType) -> Callable[[MatrixSpec], MatrixSpec]:
            return lambda one: replace(
                one, weight_types=(kind,) * len(one.parts) * one.may_quantize
            )

        if quantization == "none":
            return self
        layers = tuple(layer.with_matrices(to(MADE_AT_LOAD[quantization])) for layer in self.layers)
        return replace(self.with_matrices(to(INT8)), layers=layers)

    @cached_property
    def quantization(self) -> str:
        """The setting's value, or the type that holds most of a quantized checkpoint."""
        kinds = (kind for matrix in self._layer_matrices for kind in matrix.weight_types if kind)
        return self.stored_quantization or next((kind.name for kind in kinds), "none")

    def keeps_groups_whole(self, count: int) -> bool:
        """Whether shards would cut quantized weights only between the kernels' blocks."""
        pairs = zip(self._layer_matrices, self.shard(count)._layer_matrices, strict=True)
        return all(
            own.num_inputs == whole.num_inputs or own.num_inputs % BLOCK_INPUTS == 0
            for whole, own in pairs
            if self.stored_quantization
            and any(k and k.group < WHOLE_OUTPUT for k in whole.weight_types)
        )

    def splits_into(self, count: int) -> bool:
        return all(layer.splits_into(count) for layer in self.layers)

    def shard(self, count: int) -> Self:
        """The part of each layer that one of `count` shards holds under tensor parallelism."""
        return replace(self, layers=tuple(layer.shard(count) for layer in self.layers))

    @property
    def auto_context(self) -> int:
        """With a longer context, `longrope` would give even short requests its long factors."""
        ropes = (attention.rope for attention in self.attentions)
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
        tables += self.layer_embedding.matrices() if self.layer_embedding else ()
        return round(self._bytes_of(*self._layer_matrices, *tables))

    @cached_property
    def one_row_bytes(self) -> float:
        """The weights, less the experts and the layers' embeddings that one token leaves unread."""
        tables = [self.layer_embedding.table] if self.layer_embedding else []
        return self.weight_bytes - self._idle_expert_bytes - self._bytes_of(*tables)

    @cached_property
    def weight_reads(self) -> WeightReads:
        idle_share = self.mixtures[0].idle_share if self.mixtures else 0.0
        return WeightReads(self._idle_expert_bytes / self.one_row_bytes, idle_share)

    @cached_property
    def num_layer_products(self) -> int:
        """The multiplications that the layers take for each token, wherever it stands."""
        shared = self.layer_embedding.projection.num_weights if self.layer_embedding else 0
        return shared + sum(block.num_products for layer in self.layers for block in layer.blocks)

    @cached_property
    def num_attention_products(self) -> int:
        """The multiplications for one token that attends to one position, in all layers."""
        return sum(2 * attention.qkv.parts[0] for attention in self.attentions)

    @property
    def cache_dtype(self) -> str:
        return "float32" if self.dtype == "float32" else "float16"

    @property
    def bytes_per_cached_value(self) -> int:
        return 4 if self.cache_dtype == "float32" else 2

    @cached_property
    def cache_bytes_per_token(self) -> int:
        """Of keys and values, while the token is within every layer's window."""
        return sum(map(self.cached_bytes, self.attentions))

    def cached_bytes(self, layer: AttentionSpec) -> int:
        """For each token. In int8, each head's key and value have a scale."""
        if self.has_int8_cache:
            return layer.num_cached_values + 2 * 4 * layer.num_kv_heads
        return self.bytes_per_cached_value * layer.num_cached_values

    @cached_property
    def state_bytes(self) -> int:
        """What a request reads of its recurrent layers' states in each step."""
        size = self.bytes_per_cached_value
        return sum(one.shape.bytes_per_state(size) for one in self.recurrents)

    @property
    def _layer_matrices(self) -> Iterator[MatrixSpec]:
        return (matrix for layer in self.layers for matrix in layer.matrices())

    @property
    def _idle_expert_bytes(self) -> float:
        return sum(one.idle_share * self._bytes_of(one.up, one.down) for one in self.mixtures)

    def _bytes_of(self, *matrices: MatrixSpec) -> float:
        return sum(matrix.num_bytes(self.bytes_per_float, self.is_on_gpu) for matrix in matrices)


def _commonest(sizes: Iterable[tuple[str, int]]) -> str:
    totals = Counter[str]()
    for name, size in sizes:
        totals[name] += size
    return max(totals, key=totals.__getitem__, default="")
