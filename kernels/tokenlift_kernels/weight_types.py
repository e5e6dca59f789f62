"""The types of quantized weights, without their tensors. Specs and sizing use them too."""

import math
from typing import Literal, NamedTuple

# An integer code is unsigned. The floats are OCP's E2M1, as in MXFP4, and E4M3.
Code = Literal["int4", "int5", "int6", "int8", "fp4", "fp8"]

BLOCK_INPUTS = 32  # the kernels take groups of whole blocks, or of half blocks in int6
TILE_INPUTS = 128  # that a GPU multiplies at once, and that share a scale in our own int8
LARGEST_FP8 = 448
WHOLE_OUTPUT = 1 << 30  # as the size of a group: all inputs share one scale


class WeightType(NamedTuple):
    name: str  # as its users know it
    code: Code
    group: int  # the inputs that share a scale
    has_offsets: bool  # a group also has a number that is added to its weights
    scale_bits: float  # of scales and offsets, for each weight, as a CPU keeps them

    def bytes_per_weight(self, is_on_gpu: bool = False) -> float:
        """A GPU keeps codes of 5 and 6 bits in bytes, and a group's numbers multiplied out."""
        bits = int(self.code[-1])
        if not is_on_gpu:
            return (bits + self.scale_bits) / 8
        group_bytes = {"int4": 4, "fp4": 2}.get(self.code, 4 + 4 * self.has_offsets)
        return (0.5 if bits == 4 else 1) + group_bytes / gpu_group(self.group)

    def for_inputs(self, count: int) -> "WeightType":
        """Of a shard with that many inputs, which may have only a part of a group."""
        return (
            self if count % BLOCK_INPUTS else self._replace(group=group_within(self.group, count))
        )


def group_within(group: int, num_inputs: int) -> int:
    return group if group == WHOLE_OUTPUT else math.gcd(group, num_inputs)


def gpu_group(group: int) -> int:
    return group_within(group, TILE_INPUTS)


# Those that `model.quantization` makes. In int8, one scale for a whole output doubles the error.
INT8 = WeightType("int8", "int8", TILE_INPUTS, False, 32 / TILE_INPUTS)
INT4 = WeightType("int4", "int4", BLOCK_INPUTS, False, 16 / BLOCK_INPUTS)
FP8 = WeightType("fp8", "fp8", WHOLE_OUTPUT, False, 32 / 256)
MADE_AT_LOAD = {one.name: one for one in (INT8, INT4, FP8)}
MXFP4 = WeightType("MXFP4", "fp4", BLOCK_INPUTS, False, 8 / BLOCK_INPUTS)
