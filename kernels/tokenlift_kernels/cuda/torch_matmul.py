"""torch's own matmuls for 4-bit and FP8 weights, in the steps that each is made for."""

import torch
from torch import Tensor

from tokenlift_kernels.cuda.codes import Codes
from tokenlift_kernels.cuda.fused import activate
from tokenlift_kernels.cuda.matmul import MOST_TRITON_ROWS, TritonLinear
from tokenlift_kernels.cuda.matrix import Matrix
from tokenlift_kernels.weight_types import LARGEST_FP8, TILE_INPUTS, WHOLE_OUTPUT

_MOST_INT4_ROWS = 16  # it reads the weights again for every 16


class TorchLinear(TritonLinear):
    """For bfloat16. What torch's ops can't take goes to Triton."""

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(codes := matrix.weights, Codes) or (out := _product(x, codes)) is None:
            return super().__call__(x, matrix)
        out = out if matrix.bias is None else out.add_(matrix.bias)
        return activate(out, matrix.gated, matrix.gelu) if matrix.gated or matrix.gelu else out


def _product(x: Tensor, codes: Codes) -> Tensor | None:
    if codes.shape[0] % 16 or codes.shape[1] % TILE_INPUTS:
        return None
    if codes.code == "int4" and codes.group <= TILE_INPUTS and 0 < len(x) <= _MOST_INT4_ROWS:
        return torch._weight_int4pack_mm(x.contiguous(), codes.data, codes.group, codes.factors)
    if codes.code == "fp8" and codes.group == WHOLE_OUTPUT and len(x) > MOST_TRITON_ROWS:
        # Tensor cores multiply FP8 only by FP8, so each row is rounded too.
        scales = x.abs().amax(1, keepdim=True).float().clamp_(min=1e-30) / LARGEST_FP8
        rounded = (x / scales).to(torch.float8_e4m3fn).contiguous()
        weights, own_scales = codes.data.view(torch.float8_e4m3fn).T, codes.factors[:, :, 0]
        return torch._scaled_mm(rounded, weights, scales, own_scales, out_dtype=x.dtype)
    return None
