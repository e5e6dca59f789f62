"""What the trials of the start-up check share: random inputs, and the measure of agreement."""

import torch
from torch import Tensor

from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.step import PAGE_SIZE
from tokenlift_kernels.ops import Shape

# Of a row's distance from the reference's, over that one's length: a few roundings.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}
LENGTH = 40 * PAGE_SIZE


class Mismatch(Exception):
    pass


class Bench:
    def __init__(self, device: Device, dtype: torch.dtype, shape: Shape) -> None:
        self._device, self._dtype, self._shape = device, dtype, shape
        self._dice = torch.Generator().manual_seed(0)

    def _rotations(self) -> Tensor:
        angles = self._random(LENGTH, self._shape.head_size // 2, scale=3)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _random(self, *size: int, scale: float = 1.0) -> Tensor:
        """In fp32, with values that the device's dtype holds exactly."""
        return (scale * torch.randn(size, generator=self._dice)).to(self._dtype).float()

    def _there(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return values.to(self._device.torch_device, dtype or self._dtype, copy=True)

    def _compare(self, what: str, found: Tensor, expected: Tensor) -> None:
        found, tolerance = found.cpu().float(), _TOLERANCE[self._dtype] * found.is_floating_point()
        lengths = expected.float().norm(dim=-1).clamp(min=1e-6)
        error = float(((found - expected).norm(dim=-1) / lengths).max())
        if not error <= tolerance:
            raise Mismatch(f"{what} is off by {error:.2g} of the reference, past {tolerance:g}")
