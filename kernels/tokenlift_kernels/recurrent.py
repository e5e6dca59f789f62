"""The gated delta rule with its convolution: its weights, its cache, and its reference.

For each head and token, the state decays and then learns the token's value under its key:

    state = decay * state
    update = strength * (value - key @ state)
    state = state + outer(key, update)
    output = query @ state

A state is never changed in place. A page of the cache holds the state at the page's first position,
and a log of each of its tokens' key, update and decay. That gives the state after any of those
tokens. So a token needs only the page of the token before it, and a position can be computed again,
as after rejected drafts. A chunk writes nothing for a page whose entry in the table is NO_PAGE.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.shapes import NO_PAGE, RecurrentShape

KEY_EPSILON = 1e-6  # under the root, where queries and keys are brought to length 1


class Recurrent(NamedTuple):
    """Its tensors are a back end's constants."""

    shape: RecurrentShape
    taps: Tensor  # [conv_width, channels], the last for the token itself
    # For each value head. The log of a decay is `-rate * softplus(input + bias)`.
    decay_rates: Tensor
    decay_biases: Tensor
    norm: Tensor  # the gains of the RMS norm of each head's output
    epsilon: float


class StateCache(NamedTuple):
    """One layer's pages, as the reference and the CUDA back end lay them out."""

    states: Tensor  # [pages, value heads, key size, value size], in fp32
    inputs: Tensor  # of the convolution: [pages, conv_width - 1 earlier ones + slots, channels]
    keys: Tensor  # [pages, value heads, slots, key size]
    updates: Tensor  # [pages, value heads, slots, value size]
    log_decays: Tensor  # [pages, value heads, slots], in fp32

    @classmethod
    def zeros(
        cls,
        shape: RecurrentShape,
        num_pages: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> "StateCache":
        def new(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.zeros(num_pages, *size, dtype=dtype, device=device)

        _, num_heads, key_size, value_size, conv_width = shape
        return cls(
            new(torch.float32, num_heads, key_size, value_size),
            new(dtype, conv_width - 1 + page_size, shape.num_channels),
            new(dtype, num_heads, page_size, key_size),
            new(dtype, num_heads, page_size, value_size),
            new(torch.float32, num_heads, page_size),
        )

    def copy_page(self, source: int, target: int) -> None:
        for tensor in self:
            tensor[target].copy_(tensor[source])


def run_chunk(
    x: Tensor, layer: Recurrent, cache: StateCache, pages: list[int], start: int
) -> Tensor:
    """One request's tokens from position `start` on, one at a time, in fp32."""
    shape, page_size, num_earlier = layer.shape, cache.keys.shape[2], layer.shape.conv_width - 1
    state, earlier = _resume(cache, pages, start)
    inputs = torch.cat([earlier, x[:, : shape.num_channels].float()])
    mixed = functional.silu((inputs.unfold(0, shape.conv_width, 1) * layer.taps.T).sum(-1))
    queries, keys, values = mixed.split(list(shape.parts[:3]), dim=1)
    gates, strengths, decays = x[:, shape.num_channels :].float().split(list(shape.parts[3:]), 1)
    queries, keys = _unit_heads(queries, shape) / shape.key_size**0.5, _unit_heads(keys, shape)
    values, strengths = values.unflatten(1, (shape.num_value_heads, -1)), strengths.sigmoid()
    log_decays = -layer.decay_rates * functional.softplus(decays + layer.decay_biases)

    outputs = torch.empty_like(values)
    for index, key in enumerate(keys):
        page, slot = pages[(start + index) // page_size], (start + index) % page_size
        if page != NO_PAGE and slot == 0:
            cache.states[page] = state
            cache.inputs[page, :num_earlier] = inputs[index : index + num_earlier]
        state = state * log_decays[index, :, None, None].exp()
        update = strengths[index, :, None] * (values[index] - _recall(key, state))
        state = state + key.unsqueeze(2) * update.unsqueeze(1)
        outputs[index] = _recall(queries[index], state)
        if page != NO_PAGE:
            cache.inputs[page, num_earlier + slot] = inputs[num_earlier + index]
            cache.keys[page, :, slot], cache.updates[page, :, slot] = key, update
            cache.log_decays[page, :, slot] = log_decays[index]
    normed = functional.rms_norm(outputs, layer.norm.shape, layer.norm, layer.epsilon)
    return normed.flatten(1) * functional.silu(gates)


def _resume(cache: StateCache, pages: list[int], start: int) -> tuple[Tensor, Tensor]:
    """The state before position `start`, and the convolution's last inputs before it."""
    page_size = cache.keys.shape[2]
    num_earlier = cache.inputs.shape[1] - page_size
    if start == 0:
        state, earlier = cache.states[0], cache.inputs[0, :num_earlier]
        return torch.zeros_like(state), torch.zeros_like(earlier, dtype=torch.float32)
    page, num_logged = pages[(start - 1) // page_size], (start - 1) % page_size + 1
    state = cache.states[page]
    for slot in range(num_logged):
        key, update = cache.keys[page, :, slot].float(), cache.updates[page, :, slot].float()
        state = state * cache.log_decays[page, :, slot, None, None].exp()
        state = state + key.unsqueeze(2) * update.unsqueeze(1)
    return state, cache.inputs[page, num_logged : num_logged + num_earlier].float()


def _unit_heads(rows: Tensor, shape: RecurrentShape) -> Tensor:
    """[tokens, value heads, key size], each of length 1."""
    heads: Tensor = rows.unflatten(1, (shape.num_key_heads, -1))
    heads = heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + KEY_EPSILON)
    return heads.repeat_interleave(shape.num_value_heads // shape.num_key_heads, dim=1)


def _recall(keys: Tensor, state: Tensor) -> Tensor:
    return (keys.unsqueeze(2) * state).sum(1)
