"""The Llama decoder, written once against the ops that every back end offers."""

import logging
import time
from dataclasses import dataclass
from typing import Protocol

import torch

from tokenlift.models.architecture import Architecture
from tokenlift.models.rope import rotations
from tokenlift_kernels.ops import Backend, Cache, CacheShape, Matrix, Ops, Rows, Shape

log = logging.getLogger(__name__)


class WeightSource(Protocol):
    def vector(self, name: str, size: int) -> torch.Tensor: ...

    def matrix(self, num_inputs: int, parts: dict[str, int]) -> torch.Tensor: ...


def shape_of(spec: Architecture, vocab_size: int) -> Shape:
    heads = spec.num_heads, spec.num_kv_heads, spec.head_size
    return Shape(spec.hidden_size, spec.mlp_size, vocab_size, *heads)


@dataclass(frozen=True)
class _Layer:
    attention_norm: torch.Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(
        self,
        spec: Architecture,
        weights: WeightSource,
        backend: Backend,
        max_context: int,
        vocab_size: int,
    ) -> None:
        """`vocab_size` is the target's: a draft model's tables are padded or cut to match."""
        self.spec, self.shape = spec, shape_of(spec, vocab_size)
        self._backend = backend

        def table(name: str) -> Matrix:
            rows = weights.matrix(spec.hidden_size, {name: spec.vocab_size})[:vocab_size]
            if num_missing := vocab_size - len(rows):
                rows = torch.cat([rows, rows.new_zeros(num_missing, spec.hidden_size)])
            return backend.matrix(rows)

        self._embedding = table("model.embed_tokens.weight")
        self._output = self._embedding if spec.tied_embeddings else table("lm_head.weight")
        self._final_norm = backend.constant(weights.vector("model.norm.weight", spec.hidden_size))
        self._rotations = backend.constant(rotations(spec, max_context))
        self._layers: list[_Layer] = []
        logged_at = time.monotonic()
        for index in range(spec.num_layers):
            self._layers.append(self._load_layer(weights, f"model.layers.{index}"))
            if index + 1 == spec.num_layers or time.monotonic() - logged_at > 2:
                logged_at = time.monotonic()
                log.info("Loaded %d of %d layers", index + 1, spec.num_layers)

    def forward(self, ops: Ops, caches: list[Cache]) -> Rows:
        epsilon = self.spec.norm_epsilon
        hidden = ops.embed(self._embedding)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = ops.rms_norm(hidden, layer.attention_norm, epsilon)
            x = ops.attention(ops.linear(x, layer.qkv), self._rotations, cache)
            hidden = ops.linear(x, layer.attention_out, add_to=hidden)
            x = ops.rms_norm(hidden, layer.mlp_norm, epsilon)
            hidden = ops.linear(ops.linear(x, layer.gate_up), layer.down, add_to=hidden)
        x = ops.rms_norm(ops.select_logit_rows(hidden), self._final_norm, epsilon)
        return ops.linear(x, self._output)

    def new_caches(self, num_pages: int, page_size: int) -> list[Cache]:
        spec = self.spec
        dtype = getattr(torch, spec.cache_dtype)
        return self._backend.caches(
            CacheShape(
                spec.num_layers, num_pages, page_size, spec.num_kv_heads, spec.head_size, dtype
            )
        )

    def _load_layer(self, weights: WeightSource, layer: str) -> _Layer:
        spec = self.spec
        hidden, mlp = spec.hidden_size, spec.mlp_size
        queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size

        def matrix(block: str, num_inputs: int, gated: bool = False, **outputs: int) -> Matrix:
            parts = {f"{layer}.{block}.{name}.weight": size for name, size in outputs.items()}
            return self._backend.matrix(weights.matrix(num_inputs, parts), gated)

        def norm(name: str) -> torch.Tensor:
            return self._backend.constant(weights.vector(f"{layer}.{name}.weight", hidden))

        return _Layer(
            attention_norm=norm("input_layernorm"),
            qkv=matrix("self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys),
            attention_out=matrix("self_attn", queries, o_proj=hidden),
            mlp_norm=norm("post_attention_layernorm"),
            gate_up=matrix("mlp", hidden, gated=True, gate_proj=mlp, up_proj=mlp),
            down=matrix("mlp", mlp, down_proj=hidden),
        )
