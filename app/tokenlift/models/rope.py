"""Rotary position embeddings.

The kernels rotate pairs: each dimension in a head's first half, with its twin in the second.
"""

import math

import torch
from torch import Tensor

from tokenlift.models.spec import Rope


def rope_table(rope: Rope, head_size: int, num_positions: int, max_positions: int) -> Tensor:
    """For each position, the cosines and then the sines of a head's angles.

    The arithmetic is fp32 on purpose: models were trained with its rounding.
    """
    table = torch.zeros(num_positions, 2, head_size // 2)
    table[:, 0] = 1
    if rope:
        size = _num_rotated(rope, head_size)
        frequencies, gain = _frequencies(rope, size, num_positions, max_positions)
        angles = torch.arange(num_positions, dtype=torch.float32)[:, None] * frequencies
        table[:, :, : size // 2] = gain * torch.stack([angles.cos(), angles.sin()], dim=1)
    return table.flatten(1)


def order_of_dimensions(rope: Rope, head_size: int) -> Tensor | None:
    """For partial RoPE, an order of a head's dimensions that puts each opposite its twin.

    Queries and keys are both put in it, which leaves their products as they were.
    """
    if (size := _num_rotated(rope, head_size)) == head_size:
        return None
    rotated, still = torch.arange(size), torch.arange(size, head_size)
    return torch.cat([rotated.view(2, -1), still.view(2, -1)], dim=1).flatten()


def _num_rotated(rope: Rope, head_size: int) -> int:
    if rope.get("rope_type") == "proportional":  # its still pairs are those with no frequency
        return head_size
    return int(head_size * rope.get("partial_rotary_factor", 1))


def _frequencies(
    rope: Rope, size: int, num_positions: int, max_positions: int
) -> tuple[Tensor, float]:
    """Each pair's angle for one position, and the factor by which queries and keys grow."""
    kind, trained = rope["rope_type"], rope.get("original_max_position_embeddings", max_positions)
    factor = rope.get("factor") or max_positions / trained
    periods = rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if "divisors" in rope:  # a GGUF file gives some scalings as one for each pair
        periods *= torch.tensor(rope["divisors"])
    plain, gain = 1.0 / periods, 1.0
    if kind == "linear":
        return plain / factor, gain
    if kind == "proportional":
        plain[int(rope.get("partial_rotary_factor", 1) * size // 2) :] = 0
        return plain / rope.get("factor", 1.0), gain
    if kind == "longrope":
        # A cached key can't be rotated again when its request grows, so max_context decides.
        stretch = torch.tensor(rope["long_factor" if num_positions > trained else "short_factor"])
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
        return 1.0 / (stretch * periods), rope.get("attention_factor") or gain
    # These two stretch slow waves, keep fast ones, and blend those between.
    if kind == "llama3":
        num_cycles = trained / (2 * math.pi / plain)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((num_cycles - low) / (high - low)).clamp(0, 1)
    elif kind == "yarn":
        kept, gain = _kept_by_yarn(rope, size, trained), _gain_of_yarn(rope, factor)
    else:
        return plain, gain
    return (1 - kept) * plain / factor + kept * plain, gain


def _kept_by_yarn(rope: Rope, size: int, trained: int) -> Tensor:
    def pair_that_cycles(times: float) -> float:
        return size / 2 * math.log(trained / (2 * math.pi * times), rope["rope_theta"])

    fast = pair_that_cycles(rope.get("beta_fast") or 32)
    slow = pair_that_cycles(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    return 1 - ((torch.arange(size // 2) - fast) / (slow - fast or 1e-3)).clamp(0, 1)


def _gain_of_yarn(rope: Rope, factor: float) -> float:
    above, below = rope.get("mscale") or 0, rope.get("mscale_all_dim") or 0
    above, below = (above, below) if above and below else (1, 0)
    growth = 0.1 * math.log(max(factor, 1))
    return float(rope.get("attention_factor") or (1 + above * growth) / (1 + below * growth))
