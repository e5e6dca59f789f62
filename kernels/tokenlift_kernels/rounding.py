"""Quantizes dense weights as they are loaded."""

import torch
from torch import Tensor

from tokenlift_kernels.weight_types import INT8, LARGEST_FP8, WeightType
from tokenlift_kernels.weights import Plane, Quantized, fp32_chunks

_TINY = 1e-30


def quantize(weights: Tensor, kind: WeightType = INT8) -> Quantized:
    """A group with a weight that isn't finite gets a scale that isn't either."""
    (num_outputs, num_inputs), group = weights.shape, min(kind.group, weights.shape[1])
    round_groups, zero, dtype = _ROUNDINGS[kind.code]
    codes = weights.new_empty(weights.shape, dtype=torch.uint8)
    scales = weights.new_empty(num_outputs, -(-num_inputs // group), dtype=dtype)
    for own, wide in fp32_chunks(weights, group):
        own_codes, own_scales = round_groups(wide)
        codes[own], scales[own] = own_codes.flatten(1)[:, :num_inputs], own_scales[:, :, 0]
    return Quantized(kind.code, codes, zero, Plane(scales, kind.group))


def _scales(groups: Tensor, largest_level: float) -> Tensor:
    # A GPU divides by a plain number through its reciprocal, and would round other than a CPU.
    return groups.abs().amax(2, keepdim=True).clamp_(min=_TINY) / groups.new_full((), largest_level)


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _scales(groups, 127)
    return groups.div_(scales).round_().add_(128), scales


def _to_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = _scales(groups, LARGEST_FP8)
    return groups.div_(scales).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _to_int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Levels run from -8 to 7, so a scale's sign gives the extra level to the larger side.

    The scale is then fitted to the levels by least squares.
    """

    def levels(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-8, 7)

    highest, lowest = groups.amax(2, keepdim=True), groups.amin(2, keepdim=True)
    peaks = highest.maximum(-lowest).clamp_(min=_TINY)
    first = levels(peaks.copysign(-highest - lowest) / 8)
    fitted = (groups * first).sum(2, keepdim=True) / first.square_().sum(2, keepdim=True).add_(
        _TINY
    )
    scales = fitted.masked_fill_(fitted.abs() < _TINY, _TINY).bfloat16()
    return levels(scales.float()).add_(8).nan_to_num_(), scales


# For each code: how groups are rounded, its zero, and the dtype of its scales.
_ROUNDINGS = {
    "int8": (_to_int8, 128, torch.float32),
    "int4": (_to_int4, 8, torch.bfloat16),
    "fp8": (_to_fp8, 0, torch.float32),
}
