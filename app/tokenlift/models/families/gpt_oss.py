"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, mixture, options
from tokenlift.models.spec import FloatsSpec, LayerSpec, ModelSpec, fused
from tokenlift_kernels.shapes import Clamp, Routing


def read(config: Any) -> ModelSpec:
    size = config.intermediate_size
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)
    plain = mixture.experts(config, routing, size, "silu", "mlp.router", module_names=None)
    stored: dict[str, Any] = {"has_bias": True, "is_transposed": True, "suffixes": ("", "_bias")}
    gates_and_values = fused("mlp.experts.gate_up_proj", (size, size), num_runs=size)  # in turn
    experts = replace(
        plain,
        router=replace(plain.router, has_bias=True),
        up=replace(plain.up, names=gates_and_values, **stored),
        down=replace(plain.down, names=("mlp.experts.down_proj",), **stored),
        clamp=Clamp(config.swiglu_limit, config.swiglu_alpha),
    )

    def layer(index: int) -> LayerSpec:
        attention = llama.attention(
            config,
            config.attention_bias,
            rope=options.rope(config),
            window=options.window(config, index),
            sinks=FloatsSpec("self_attn.sinks", (config.num_attention_heads,)),
        )
        return LayerSpec(attention, experts)

    return llama.model(config, layer)
