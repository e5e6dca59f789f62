"""The processes that share one model, all on one machine. The first of them leads."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(days=3650)  # a server may idle, and a shard's death ends every wait for it
_FIRST_BYTES = 4096  # most messages fit, and then take one broadcast


class Shards:
    def __init__(self, rank: int, count: int, meeting: Path, device: torch.device) -> None:
        """Waits for the others, which name the same new file."""
        self.rank, self.count = rank, count
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # no port faces a network
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        backends = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backends, meeting.as_uri(), timeout=_PATIENCE, world_size=count, rank=rank
        )

    def close(self) -> None:
        distributed.destroy_process_group()

    def sum(self, own: Tensor) -> Tensor:
        if own.is_cuda:
            distributed.all_reduce(own)
            return own
        # gloo's own sum takes an order that depends on the row, which would break identical output.
        total, *others = self._of_each(own)
        for other in others:
            total += other
        return total

    def side_by_side(self, own: Tensor) -> Tensor:
        return torch.cat(self._of_each(own), dim=1)

    def leaders(self, own: Tensor) -> Tensor:
        distributed.broadcast(own := own.contiguous(), 0)
        return own

    def numbers(self, own: int) -> list[int]:
        return [int(one) for one in self._of_each(torch.tensor([own]))]

    def say(self, message: bytes = b"") -> bytes:
        """The leader's message, for which the others wait."""
        data = (len(message).to_bytes(8, "little") + message).ljust(_FIRST_BYTES)
        heard = self._leaders_bytes(data[:_FIRST_BYTES])
        if (end := 8 + int.from_bytes(heard[:8], "little")) > _FIRST_BYTES:
            heard += self._leaders_bytes(data.ljust(end)[_FIRST_BYTES:])
        return heard[8:end]

    def _leaders_bytes(self, own: bytes) -> bytes:
        return self.leaders(torch.frombuffer(bytearray(own), dtype=torch.uint8)).numpy().tobytes()

    def _of_each(self, own: Tensor) -> list[Tensor]:
        parts = [own.new_empty(own.shape) for _ in range(self.count)]
        distributed.all_gather(parts, own.contiguous())
        return parts
