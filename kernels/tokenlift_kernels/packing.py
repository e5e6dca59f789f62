"""Puts weights in the forms from which the native kernels pack their panels."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels import _native
from tokenlift_kernels.weight_types import BLOCK_INPUTS, TILE_INPUTS
from tokenlift_kernels.weights import Quantized, in_groups

FORMATS = {
    torch.float32: _native.Format.float32,
    torch.float16: _native.Format.float16,
    torch.bfloat16: _native.Format.bfloat16,
    torch.int8: _native.Format.int8,
}
_NO_PLANE, _NO_CODING = np.empty((0, 0), np.uint8), _native.Coding()


class Columns(NamedTuple):
    """A row of bytes for each output. kernels.h describes each format."""

    format: _native.Format
    weights: NDArray[np.uint8]
    coding: _native.Coding = _NO_CODING
    planes: tuple[NDArray[np.uint8], ...] = (_NO_PLANE,) * 4
    given: _native.Format | None = None  # that of the bytes, if packing rounds them to `format`


def as_stored(weights: Tensor) -> Columns:
    return Columns(FORMATS[weights.dtype], _as_bytes(weights))


def in_pairs(weights: Tensor) -> Columns:
    if num_missing := -weights.shape[1] % BLOCK_INPUTS:
        weights = functional.pad(weights, (0, num_missing))
    return Columns(_native.Format.bfloat16_pairs, _as_bytes(weights))


def in_int16(weights: Tensor, may_compact: bool) -> Columns:
    """fp16 has too many significant bits to be compact."""
    is_compact = may_compact and weights.dtype == torch.bfloat16
    kind = _native.Format.compact_int16 if is_compact else _native.Format.int16
    return Columns(kind, _as_bytes(weights), given=FORMATS[weights.dtype])


def as_quantized(weights: Quantized) -> Columns:
    """Plain int8 in long groups has a faster kernel of its own."""
    is_plain = (weights.code, weights.zero, weights.minimums) == ("int8", 128, None)
    if is_plain and weights.group % TILE_INPUTS == 0:
        return _in_int8(weights)
    planes, arrays = [], []
    for plane in weights.planes.values():
        if not plane:
            planes.append(_native.Plane(_native.Number.none, _native.SPAN_INPUTS))
            arrays.append(_NO_PLANE)
            continue
        group = math.gcd(plane.group, _native.SPAN_INPUTS)
        is_as_given = group == plane.group
        values = plane.values if is_as_given else plane.at(torch.arange(0, weights.shape[1], group))
        planes.append(
            _native.Plane(_native.Number[str(values.dtype).removeprefix("torch.")], group)
        )
        arrays.append(_as_bytes(values))
    kind = _native.Format.float_codes if weights.code == "fp8" else _native.Format.integer_codes
    coding = _native.Coding(_native.Code[weights.code], weights.zero, planes)
    return Columns(kind, _as_bytes(weights.codes), coding, tuple(arrays))


def _in_int8(weights: Quantized) -> Columns:
    scales, _ = weights.factors(TILE_INPUTS)
    groups = scales.unsqueeze(2).view(torch.uint8), in_groups(weights.codes, TILE_INPUTS)
    columns = torch.cat(groups, dim=2).flatten(1)
    num_missing = -weights.shape[1] % TILE_INPUTS
    columns[:, columns.shape[1] - num_missing :] = weights.zero
    end = columns.shape[1] - num_missing // BLOCK_INPUTS * BLOCK_INPUTS
    return Columns(_native.Format.int8, _as_bytes(columns[:, :end]))


def _as_bytes(values: Tensor) -> NDArray[np.uint8]:
    return values.contiguous().view(-1).view(torch.uint8).view(len(values), -1).numpy()
