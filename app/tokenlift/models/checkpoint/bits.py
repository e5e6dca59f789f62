"""Unpacks the fields of a few bits in which quantized checkpoints keep their codes."""

import torch
from torch import Tensor


def bit_fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """A byte for each field of the last dimension's bytes, from the low bits up.

    With `run`, that many bytes give their first fields before any gives its second.
    """
    runs = data.unflatten(-1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-2).flatten(-3)
