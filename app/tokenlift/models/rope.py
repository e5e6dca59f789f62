"""Rotary position embeddings."""

import math

import torch

from tokenlift.models.architecture import Architecture


def rotations(spec: Architecture, num_positions: int) -> torch.Tensor:
    """For each position, the cosines and then the sines of a head's angles.

    The arithmetic is fp32 on purpose: models were trained with its rounding.
    """
    rope = spec.rope
    exponents = torch.arange(0, spec.head_size, 2, dtype=torch.float32) / spec.head_size
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    if rope["rope_type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Slow waves are stretched, fast ones kept, and those between blended.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    angles = torch.arange(num_positions, dtype=torch.float32)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
