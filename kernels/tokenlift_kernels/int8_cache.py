"""Keys and values in int8, for the back ends that keep their cache in torch's tensors."""

from typing import Any

import torch
from torch import Tensor


class Int8Cache:
    """It is indexed like a tensor of floats, down to whole heads. Each head has a scale."""

    def __init__(self, levels: Tensor, scales: Tensor) -> None:
        self.levels, self.scales, self.shape = levels, scales, levels.shape

    def __getitem__(self, index: Any) -> Tensor:
        return self.levels[index] * self.scales[index].unsqueeze(-1)

    def __setitem__(self, index: Any, heads: Tensor) -> None:
        self.levels[index], self.scales[index] = round_heads(heads.to(self.levels.device))


KvCache = Tensor | Int8Cache  # one layer's keys, then values, of [pages, slots, heads, size]


def new_cache(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> KvCache:
    zeros = torch.zeros(size, dtype=dtype, device=device)
    if dtype == torch.int8:
        return Int8Cache(zeros, torch.zeros(size[:-1], device=device))
    return zeros


def round_heads(heads: Tensor) -> tuple[Tensor, Tensor]:
    """A head with a number that isn't finite gets a scale that isn't either."""
    scales = heads.float().abs().amax(-1).clamp_(min=1e-30) / 127
    return (heads / scales.unsqueeze(-1)).round_().nan_to_num_().to(torch.int8), scales


def levels_and_scales(cache: KvCache) -> tuple[Tensor, Tensor | None]:
    return (cache, None) if isinstance(cache, Tensor) else (cache.levels, cache.scales)


def copy_kv_page(cache: KvCache, source: int, target: int) -> None:
    for tensor in levels_and_scales(cache):
        if tensor is not None:
            tensor[:, target].copy_(tensor[:, source])


def keys_and_values(cache: KvCache) -> tuple[Tensor | None, ...]:
    """A kernel's arguments: those two, and then their scales or None."""
    stored, scales = levels_and_scales(cache)
    return stored[0], stored[1], *((None, None) if scales is None else (scales[0], scales[1]))
