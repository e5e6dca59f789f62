"""Reads the options that several families spell alike, and refuses what the kernels lack."""

from typing import Any, Literal

from tokenlift.models.spec import ModelSpec, Rope
from tokenlift_kernels.shapes import MAX_EXPERTS, MAX_STATE_SIZE

# Dynamic scaling only acts past the model's own context, which is never served.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")
_MAX_HEAD_SIZE = 512


class NotNative(Exception):
    """Says why a model must run on the fallback."""


def require(config: Any, **values: object) -> None:
    """Each of these options must be absent, or as true or false as its value here."""
    for key, value in values.items():
        if bool(getattr(config, key, value)) != bool(value):
            raise NotNative(f"its {key} is {getattr(config, key)}")


def require_sizes(spec: ModelSpec) -> None:
    head_sizes = [attention.head_size for attention in spec.attentions]
    state_sizes = [n for one in spec.recurrents for n in (one.shape.key_size, one.shape.value_size)]
    if not head_sizes:
        raise NotNative("it has no attention layer")
    if any(size % 16 for size in (spec.hidden_size, *head_sizes, *state_sizes)):
        raise NotNative("its hidden or head size is no multiple of 16")
    if max(head_sizes) > _MAX_HEAD_SIZE or max(state_sizes, default=0) > MAX_STATE_SIZE:
        raise NotNative(f"its heads pass {_MAX_HEAD_SIZE}, or its recurrent ones {MAX_STATE_SIZE}")
    if any(one.routing.num_experts > MAX_EXPERTS for one in spec.mixtures):
        raise NotNative(f"it has more than {MAX_EXPERTS} experts in a layer")


def activation(name: str) -> Literal["silu", "gelu"]:
    if name in ("gelu_new", "gelu_pytorch_tanh"):
        return "gelu"
    if name != "silu":
        raise NotNative(f"its activation is {name}")
    return "silu"


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def layer_type(config: Any, index: int) -> str:
    """A config that lists no types gives its window, if it has one, to every layer."""
    types = getattr(config, "layer_types", None)
    return str(types[index]) if types else "sliding_attention"


def window(config: Any, index: int) -> int:
    is_sliding = layer_type(config, index) == "sliding_attention"
    return int(config.sliding_window or 0) if is_sliding else 0


def rope(config: Any, index: int = 0, may_be_partial: bool = False) -> Rope:
    """A config has one set of RoPE parameters, or one for each type of layer."""
    given = dict(config.rope_parameters.get(layer_type(config, index), config.rope_parameters))
    share = given.get("partial_rotary_factor", 1)
    if given["rope_type"] not in _ROPE_TYPES:
        raise NotNative(f"its RoPE scaling is {given['rope_type']}")
    if share != 1 and not may_be_partial and given["rope_type"] != "proportional":
        raise NotNative("it rotates only a part of each head")
    num_pairs = int(head_size(config) * share) // 2
    for key in ("short_factor", "long_factor") if given["rope_type"] == "longrope" else ():
        if len(given[key]) != num_pairs:
            raise ValueError(f"{key} must have {num_pairs} numbers")
    return given


def max_positions(config: Any) -> int:
    """Qwen's configs give their context without the stretch that YaRN adds."""
    given = config.rope_parameters.get("full_attention", config.rope_parameters)
    factor = given.get("rope_type") == "yarn" and given.get("factor")
    stretched = factor * given["original_max_position_embeddings"] if factor else 0
    return int(max(config.max_position_embeddings, stretched))
