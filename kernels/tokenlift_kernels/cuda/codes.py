"""Quantized weights as a GPU keeps them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.weight_types import TILE_INPUTS, Code, gpu_group
from tokenlift_kernels.weights import Quantized, levels

_TILE_OUTPUTS = 8


class Codes(NamedTuple):
    """A weight is its level times its group's first factor, plus any second.

    Codes of 4 bits lie as `torch._weight_int4pack_mm` takes them, and an int4's level is its code
    less 8. Each output has 16 words for each tile of inputs. Nibble n of word 4 * t + w holds input
    32 * w + 8 * (n % 4) + 2 * t + n // 4. Other codes are [outputs, inputs], and int8 is signed.
    """

    data: Tensor
    factors: Tensor  # [groups, outputs, 1 or 2], padded to whole tiles
    code: Code  # never int5 or int6, which are kept as int8
    group: int
    shape: tuple[int, int]

    def rows(self, indices: Tensor) -> Tensor:
        """Those outputs' weights, in fp32."""
        num_inputs = self.shape[1]
        if self.code.endswith("4"):
            by_output = self.data.unflatten(2, (_TILE_OUTPUTS, 4)).transpose(1, 2)
            words = by_output[indices // _TILE_OUTPUTS, indices % _TILE_OUTPUTS]
            nibbles = words[..., None] >> 4 * torch.arange(8, device=words.device) & 15
            codes = nibbles.unflatten(4, (2, 4)).permute(0, 1, 3, 5, 2, 4).flatten(1)
        else:
            codes = self.data.index_select(0, indices)
        wide = levels(self.code, codes[:, :num_inputs]) - 8 * (self.code == "int4")
        groups = torch.arange(num_inputs, device=wide.device) // self.group
        own = self.factors.index_select(1, indices).index_select(0, groups).transpose(0, 1)
        wide *= own[:, :, 0]
        return wide if own.shape[2] == 1 else wide.add_(own[:, :, 1])


def lay_out(weights: Quantized, dtype: torch.dtype) -> Codes:
    """On the weights' device. `dtype` is that of the activations."""
    (num_outputs, num_inputs), group = weights.shape, gpu_group(weights.group)
    spare_outputs, spare_inputs = -num_outputs % _TILE_OUTPUTS, -num_inputs % TILE_INPUTS
    scales, minimums = weights.factors(group)
    code, data, factors = weights.code, weights.codes, [scales]
    if code == "int4":
        factors.append(scales * (8 - weights.zero) - (0 if minimums is None else minimums))
    elif minimums is not None:
        factors.append(-minimums)
    if code.endswith("4"):
        data = _in_tiles(functional.pad(data, (0, spare_inputs, 0, spare_outputs)))
    elif code != "fp8":
        code, data = "int8", (data - weights.zero).view(torch.int8)
    spare_groups = -(-(num_inputs + spare_inputs) // group) - scales.shape[1]
    padded = functional.pad(torch.stack(factors), (0, spare_groups, 0, spare_outputs))
    # torch's kernel for int4 takes the activations' dtype. MXFP4's scales are powers of two.
    of_factors = {"int4": dtype, "fp4": torch.bfloat16}.get(code, torch.float32)
    laid_out = padded.permute(2, 1, 0).to(of_factors).contiguous()
    return Codes(data.contiguous(), laid_out, code, group, (num_outputs, num_inputs))


def _in_tiles(codes: Tensor) -> Tensor:
    split = codes.view(len(codes) // _TILE_OUTPUTS, _TILE_OUTPUTS, -1, 4, 4, 4, 2)
    nibbles = split.permute(0, 2, 1, 5, 3, 6, 4).flatten(2)
    words: Tensor = (nibbles[:, :, 0::2] | nibbles[:, :, 1::2] << 4).view(torch.int32)
    return words.view(*words.shape[:2], 32, 4)
