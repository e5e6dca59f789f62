"""A checkpoint of random weights, for the selftest and the benchmarks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenlift.models.checkpoint.base import Checkpoint, Index, Tensors
from tokenlift.models.spec import ModelSpec

if TYPE_CHECKING:
    import torch


class RandomCheckpoint(Checkpoint):
    def open_tensors(self, device: "torch.device") -> Tensors:
        return _RandomTensors(self.spec, device)


@dataclass
class _RandomTensors:
    spec: ModelSpec
    device: "torch.device"

    def read(self, name: str, shape: tuple[int, ...], index: Index) -> "torch.Tensor":
        import torch

        size = torch.empty(shape, device="meta")[index].shape
        if len(size) == 1:
            return torch.ones(size)
        dtype = getattr(torch, self.spec.weight_dtype)
        return torch.empty(size, dtype=dtype, device=self.device).normal_(std=0.02)

    def has(self, name: str) -> bool:
        return False  # so the specs keep their names

    def has_own_head(self) -> bool:
        return not self.spec.tied_embeddings
