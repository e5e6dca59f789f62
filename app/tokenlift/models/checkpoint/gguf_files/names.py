"""Gives a family's specs the tensors of a GGUF file, which names each by its role."""

from dataclasses import replace
from typing import TypeVar

from tokenlift.models.checkpoint.gguf_files.config import Metadata
from tokenlift.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    FloatsSpec,
    LayerSpec,
    MatrixSpec,
    ModelSpec,
    NormSpec,
    Piece,
    RecurrentSpec,
    Rope,
    fused,
)

_Norm = TypeVar("_Norm", NormSpec, NormSpec | None)


def as_in_gguf(spec: ModelSpec, get: Metadata) -> ModelSpec:
    names, extra = _Names(get, ""), spec.layer_embedding
    if extra:
        extra = replace(
            extra,
            table=names.matrix(extra.table, "per_layer_token_embd"),
            projection=names.matrix(extra.projection, "per_layer_model_proj"),
            norm=_norm(extra.norm, "per_layer_proj_norm"),
        )
    positions, layers = spec.position_embedding, list(enumerate(spec.layers))
    # Converters keep the layers that predict further tokens, and keys that no layer computes.
    unused = [f"blk.{index}." for index in range(len(layers), get("block_count"))]
    unused += [f"blk.{i}.attn_{p}" for i, _ in layers if spec.cache_owner(i) != i for p in "kv"]
    return replace(
        spec,
        layers=tuple(_Names(get, f"blk.{index}.").layer(layer) for index, layer in layers),
        layer_prefix="blk.{}.",
        embedding=names.matrix(spec.embedding, "token_embd"),
        position_embedding=positions and names.matrix(positions, "position_embd"),
        layer_embedding=extra,
        final_norm=_norm(spec.final_norm, "output_norm"),
        head=names.matrix(spec.head, "token_embd" if spec.tied_embeddings else "output"),
        unused_prefixes=tuple(unused),
    )


def _norm(spec: _Norm, name: str, suffix: str = ".weight") -> _Norm:
    """Where a family adds 1 to its gains, the converter has done so."""
    return spec and replace(spec, name=name, suffix=suffix, offset=0.0)


def _floats(spec: FloatsSpec | None, name: str) -> FloatsSpec | None:
    return spec and replace(spec, name=name)


class _Names:
    """For the tensors whose names begin with a prefix."""

    def __init__(self, get: Metadata, prefix: str) -> None:
        self._get, self._prefix = get, prefix

    def matrix(self, spec: MatrixSpec, *names: str | Piece) -> MatrixSpec:
        named = replace(spec, names=names, is_transposed=False, suffixes=(".weight", ".bias"))
        has_bias = self._has(named.pieces[0].name, ".bias") and not spec.is_gated
        return replace(named, has_bias=spec.has_bias or has_bias)

    def layer(self, spec: LayerSpec) -> LayerSpec:
        mixer, extra = spec.mixer, spec.layer_input
        mixer = (
            self._attention(mixer) if isinstance(mixer, AttentionSpec) else self._recurrent(mixer)
        )
        if extra:
            extra = replace(
                extra,
                gate=self.matrix(extra.gate, "inp_gate"),
                down=self.matrix(extra.down, "proj"),
                output_norm=_norm(extra.output_norm, "post_norm"),
            )
        block = spec.feed_forward
        before = "ffn_norm" if self._has("ffn_norm") else "post_attention_norm"
        block = replace(
            block,
            input_norm=_norm(block.input_norm, before),
            output_norm=_norm(block.output_norm, "post_ffw_norm"),
        )
        return LayerSpec(
            replace(
                mixer,
                input_norm=_norm(mixer.input_norm, "attn_norm"),
                output_norm=_norm(mixer.output_norm, "post_attention_norm"),
            ),
            self._experts(block) if isinstance(block, ExpertsSpec) else self._dense(block),
            extra,
            _floats(spec.scalar, "layer_output_scale.weight"),
        )

    def _has(self, name: str, suffix: str = ".weight") -> bool:
        return self._prefix + name + suffix in self._get.tensors

    def _attention(self, spec: AttentionSpec) -> AttentionSpec:
        names: list[str | Piece] = ["attn_q", "attn_k", "attn_v"][: len(spec.qkv.parts)]  # type: ignore[assignment]
        gate = spec.gate
        if self._has("attn_qkv"):
            names = list(fused("attn_qkv", spec.qkv.parts))
        elif gate:  # each head's queries are followed by its gates
            names[0] = spec.qkv.pieces[0]._replace(name="attn_q")
            gate = self.matrix(gate, gate.pieces[0]._replace(name="attn_q"))
        elif spec.kv_layer is None and spec.qkv.names[1] == spec.qkv.names[2]:
            names[2] = "attn_k"
        return replace(
            spec,
            qkv=self.matrix(spec.qkv, *names),
            gate=gate,
            output=self.matrix(spec.output, "attn_output"),
            query_norm=_norm(spec.query_norm, "attn_q_norm"),
            key_norm=_norm(spec.key_norm, "attn_k_norm"),
            sinks=_floats(spec.sinks, "attn_sinks.weight"),
            rope=spec.rope and self._rope(spec),
        )

    def _rope(self, spec: AttentionSpec) -> Rope:
        get, rope = self._get, dict(spec.rope)
        size = (int(spec.head_size * rope.get("partial_rotary_factor", 1)) // 2,)
        if "rope_freqs.weight" in get.tensors and not spec.window:
            rope["divisors"] = FloatsSpec("rope_freqs.weight", size)
        if "rope_factors_long.weight" in get.tensors:
            rope |= {
                "rope_type": "longrope",
                "original_max_position_embeddings": get("rope.scaling.original_context_length"),
                "attention_factor": get("rope.scaling.attn_factor", None),
                "short_factor": FloatsSpec("rope_factors_short.weight", size),
                "long_factor": FloatsSpec("rope_factors_long.weight", size),
            }
        return rope

    def _recurrent(self, spec: RecurrentSpec) -> RecurrentSpec:
        parts = spec.up.parts
        names: tuple[str | Piece, ...] = (*fused("attn_qkv", parts[:3]), "attn_gate")
        if self._has("attn_qkv_gate"):
            names = fused("attn_qkv_gate", parts[:4])
        elif self._has("ssm_in"):
            names = fused("ssm_in", parts[:4], spec.shape.num_key_heads)
        if self._has("ssm_ba"):
            names += fused("ssm_ba", parts[4:], spec.shape.num_key_heads)
        elif self._has("ssm_beta_alpha"):
            names += fused("ssm_beta_alpha", parts[4:])
        else:
            names += ("ssm_beta", "ssm_alpha")
        return replace(
            spec,
            up=self.matrix(spec.up, *names),
            taps=replace(spec.taps, name="ssm_conv1d.weight"),
            log_decay_rates=replace(spec.log_decay_rates, name="ssm_a"),
            decay_biases=replace(spec.decay_biases, name="ssm_dt.bias"),
            head_norm=_norm(spec.head_norm, "ssm_norm"),
            output=self.matrix(spec.output, "ssm_out"),
        )

    def _dense(self, spec: FeedForwardSpec, kind: str = "") -> FeedForwardSpec:
        up, down = self._up_and_down(spec, kind)
        return replace(spec, up=up, down=down)

    def _up_and_down(self, spec: FeedForwardSpec, kind: str) -> tuple[MatrixSpec, MatrixSpec]:
        names: tuple[str | Piece, ...] = (f"ffn_gate{kind}", f"ffn_up{kind}")
        if not self._has(f"ffn_gate{kind}"):
            name = f"ffn_gate_up{kind}" if self._has(f"ffn_gate_up{kind}") else f"ffn_up{kind}"
            names = fused(name, spec.up.parts)
        return self.matrix(spec.up, *names), self.matrix(spec.down, f"ffn_down{kind}")

    def _experts(self, spec: ExpertsSpec) -> ExpertsSpec:
        shared, before = spec.shared, spec.input_norm
        if shared and spec.routed_norm:  # Gemma 4's is the layer's usual feed-forward
            after = _norm(shared.output_norm, "post_ffw_norm_1")
            shared = replace(self._dense(shared), input_norm=before, output_norm=after)
            before = _norm(before, "pre_ffw_norm_2")
        elif shared:
            shared = self._dense(shared, "_shexp")
        up, down = self._up_and_down(spec, "_exps")
        return replace(
            spec,
            input_norm=before,
            up=up,
            down=down,
            router=self.matrix(spec.router, "ffn_gate_inp"),
            router_norm=_norm(spec.router_norm, "ffn_gate_inp", ".scale"),
            choice_bias=_floats(spec.choice_bias, "exp_probs_b.bias"),
            scales=_floats(spec.scales, "ffn_down_exps.scale"),
            routed_norm=_norm(spec.routed_norm, "post_ffw_norm_2"),
            shared=shared,
            shared_gate=spec.shared_gate and self.matrix(spec.shared_gate, "ffn_gate_inp_shexp"),
            module_names=None,
        )
