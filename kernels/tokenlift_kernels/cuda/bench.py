"""What the trials of the start-up check share: random inputs, and the measure of agreement."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.matrix import Matrix
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import PAGE_SIZE, Attention, Size, Step, new_step
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.recurrent import Recurrent
from tokenlift_kernels.reference import activate
from tokenlift_kernels.state import ForwardBatch
from tokenlift_kernels.weight_types import WeightType
from tokenlift_kernels.weights import Plane, Quantized, Weights, levels

# Of a row's distance from the reference's, over that one's length: a few roundings.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}
_INT8_CACHE_TOLERANCE = 3e-2  # a last bit can round a key to the next level
LENGTH = 40 * PAGE_SIZE


class Mismatch(Exception):
    pass


class Bench:
    def __init__(self, device: Device, dtype: torch.dtype, shape: Shape) -> None:
        self._device, self._dtype, self._shape = device, dtype, shape
        self._dice = torch.Generator().manual_seed(0)

    def _step(self, state: DeviceState, batch: ForwardBatch, attention: Attention) -> Step:
        state.send_changes()
        size = Size(batch.num_tokens, batch.num_logits)
        return new_step(self._device, state, batch, size, attention)

    def _recurrent_weights(self, constant: Callable[[Tensor], Tensor]) -> Recurrent:
        """Some heads forget within a few tokens, and some remember hundreds."""
        shape = self._shape.recurrent
        assert shape
        taps = self._random(shape.conv_width, shape.num_channels, scale=0.5)
        rates = torch.logspace(-2.5, 0, shape.num_value_heads)
        biases, norm = self._random(shape.num_value_heads), self._random(shape.value_size)
        return Recurrent(
            shape, constant(taps), constant(rates), constant(biases), constant(norm), 1e-4
        )

    def _rotations(self, head_size: int) -> Tensor:
        angles = self._random(LENGTH, head_size // 2, scale=3)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _random(self, *size: int, scale: float = 1.0) -> Tensor:
        """In fp32, with values that the device's dtype holds exactly."""
        return (scale * torch.randn(size, generator=self._dice)).to(self._dtype).float()

    def _random_there(self) -> Callable[..., Tensor]:
        """A source of tensors that are too large to draw on the host, in the device's dtype."""
        there = self._device.torch_device
        dice = torch.Generator(there).manual_seed(0)
        return lambda *size: torch.randn(size, generator=dice, device=there, dtype=self._dtype)

    def _there(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return values.to(self._device.torch_device, dtype or self._dtype, copy=True)

    def _compare(
        self,
        what: str,
        found: Tensor,
        expected: Tensor,
        *,
        least_length: float = 1e-6,
        is_cached: bool = False,
    ) -> None:
        """`is_cached` is for what has been through the KV cache."""
        is_coarse = is_cached and self._shape.has_int8_cache
        tolerance = _TOLERANCE[self._dtype] + _INT8_CACHE_TOLERANCE * is_coarse
        found, tolerance = found.cpu().float(), tolerance * found.is_floating_point()
        lengths = expected.float().norm(dim=-1).clamp(min=least_length)
        error = float(((found - expected).norm(dim=-1) / lengths).max())
        if not error <= tolerance:
            raise Mismatch(f"{what} is off by {error:.2g} of the reference, past {tolerance:g}")


def coded_like(weights: Tensor, kind: WeightType | None) -> Weights:
    """Random weights of that type, about as large as the given ones, and the same for the same."""
    if not kind:
        return weights
    bits, device = int(kind.code[-1]), weights.device
    dice = torch.Generator(device).manual_seed(int(weights[0, :8].float().abs().sum() * 1e6))
    num_groups = -(-weights.shape[1] // kind.group)
    codes = torch.randint(
        1 << bits, weights.shape, generator=dice, device=device, dtype=torch.uint8
    )
    zero = 1 << bits - 1 if kind.code.startswith("int") else 0
    if kind.code == "fp8":
        codes &= 0xBF  # none is NaN
    spread = (levels(kind.code, codes[:64]) - zero).square().mean().sqrt()
    # Powers of two, which every dtype holds.
    size = (weights[:64].float().square().mean().sqrt() / spread).log2().round()
    powers, signs = torch.randint(2, (2, len(weights), num_groups), generator=dice, device=device)
    scales = (size - powers).exp2()
    minimums = Plane(scales * (1 - 2 * signs), kind.group) if kind.has_offsets else None
    return Quantized(kind.code, codes, zero, Plane(scales, kind.group), minimums=minimums)


def in_fp32(x: Tensor, matrix: Matrix) -> Tensor:
    """A linear layer on the device, with no rounding."""
    indices = torch.arange(matrix.weights.shape[0], device=x.device)
    exact = matrix._replace(dtype=torch.float32)
    out = torch.cat([x.float() @ exact.rows(own).float().T for own in indices.split(4096)], dim=1)
    out = out if matrix.bias is None else out + matrix.bias
    return activate(out, matrix.gated, matrix.gelu) if matrix.gated or matrix.gelu else out
