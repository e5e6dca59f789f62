"""The block of routed experts from which the families that have one start."""

from dataclasses import replace
from typing import Any

from tokenlift.models.families import llama
from tokenlift.models.spec import ExpertsSpec, MatrixSpec
from tokenlift_kernels.shapes import Routing


def experts(
    config: Any,
    routing: Routing,
    size: int,
    activation: str,
    router: str = "mlp.gate",
    **changes: Any,
) -> ExpertsSpec:
    """Each expert is stored as a Llama's feed-forward. `changes` are fields of the spec."""
    count, per_group = routing.num_experts, routing.num_experts // routing.num_groups
    if count % routing.num_groups or (routing.num_groups > 1 and per_group < 2):
        raise ValueError("its experts don't form equal groups of two or more")
    if not 0 < routing.num_chosen <= min(count, per_group * routing.num_kept_groups):
        raise ValueError(f"a token can't choose {routing.num_chosen} of its experts")
    each = llama.gated(config, "mlp.experts.{}", size, activation)
    spec = ExpertsSpec(
        input_norm=llama.norm(config, "post_attention_layernorm"),
        up=replace(each.up, num_experts=count),
        down=replace(each.down, num_experts=count),
        activation=each.activation,
        router=MatrixSpec((router,), (count,), config.hidden_size, may_quantize=False),
        routing=routing,
        module_names=("mlp.gate", "mlp.experts"),
    )
    return replace(spec, **changes)
