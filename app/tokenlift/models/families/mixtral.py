"""Mixtral: Mistral with routed experts."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama, mixture, options
from tokenlift.models.spec import LayerSpec, ModelSpec
from tokenlift_kernels.shapes import Routing


def read(config: Any) -> ModelSpec:
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)
    experts = mixture.experts(
        config, routing, config.intermediate_size, config.hidden_act, "block_sparse_moe.gate"
    )
    gate, down, up = (f"block_sparse_moe.experts.{{}}.w{number}" for number in (1, 2, 3))
    layer = LayerSpec(
        llama.attention(config, rope=options.rope(config), window=config.sliding_window or 0),
        replace(
            experts,
            up=replace(experts.up, names=(gate, up)),
            down=replace(experts.down, names=(down,)),
        ),
    )
    return llama.model(config, lambda _: layer)
