"""torch's own matmul for 4-bit weights, in steps of a few tokens.

Its matmul for FP8 isn't used. That one rounds the activations to FP8 too, which makes the error
in logprobs up to eight times as large, and so dependent on the size of the step.
"""

import torch
from torch import Tensor

from tokenlift_kernels.cuda.codes import Codes
from tokenlift_kernels.cuda.fused import activate
from tokenlift_kernels.cuda.matmul import TritonLinear
from tokenlift_kernels.cuda.matrix import Matrix
from tokenlift_kernels.weight_types import TILE_INPUTS

_MOST_ROWS = 8  # its time grows with each row


class TorchLinear(TritonLinear):
    """For bfloat16. What torch's op can't take goes to Triton."""

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not (isinstance(codes := matrix.weights, Codes) and _fits(x, codes)):
            return super().__call__(x, matrix)
        out = torch._weight_int4pack_mm(x.contiguous(), codes.data, codes.group, codes.factors)
        out = out if matrix.bias is None else out.add_(matrix.bias)
        return activate(out, matrix.gated, matrix.gelu) if matrix.gated or matrix.gelu else out


def _fits(x: Tensor, codes: Codes) -> bool:
    is_aligned = codes.shape[0] % 16 == 0 and codes.shape[1] % TILE_INPUTS == 0
    is_grouped_int4 = codes.code == "int4" and codes.group <= TILE_INPUTS
    return is_aligned and is_grouped_int4 and 0 < len(x) <= _MOST_ROWS
