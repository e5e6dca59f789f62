"""Runs a model of transformers' on one flat batch, with another attention in place of its own."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "tokenlift"


class Call(NamedTuple):
    """One layer's call of attention. The tensors are [tokens, heads, size], after RoPE."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    window: int
    is_causal: bool
    options: Mapping[str, Any]


class _Mask(NamedTuple):
    """Some models tell only their mask of a window, and then hand that mask to the attention."""

    window: int


_attend: ContextVar[Callable[[Call], Tensor]] = ContextVar("attend")


@torch.no_grad()
def run(
    model: torch.nn.Module,
    tokens: Tensor,
    positions: Tensor,
    wanted: Tensor,
    attend: Callable[[Call], Tensor],
) -> Tensor:
    """The logits of the tokens at the indices `wanted`."""
    can_select = "logits_to_keep" in inspect.signature(model.forward).parameters
    before = _attend.set(attend)
    try:
        logits: Tensor = model(
            input_ids=tokens.long()[None],
            position_ids=positions[None],
            # Without a mask, transformers would search the positions for the requests' ends.
            attention_mask=torch.ones_like(positions[None]),
            use_cache=False,
            **({"logits_to_keep": wanted} if can_select else {}),
        ).logits[0]
    finally:
        _attend.reset(before)
    return logits if can_select else logits[wanted]


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask | None):
        raise TypeError("it makes a mask of its own")
    window = attention_mask.window if attention_mask else options.get("sliding_window") or 0
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    queries, keys, values = (one[0].transpose(0, 1) for one in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    call = Call(queries, keys, values, scale, window, bool(is_causal), options)
    return _attend.get()(call)[None], None


def _mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Mask:
    if use_vmap:
        raise TypeError("it makes a mask of its own")
    return _Mask(local_size or 0)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
