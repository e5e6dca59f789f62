"""Collectives between the shards of one model, all on one machine. The first shard leads."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, distributed

from tokenlift.protocol.errors import SetupError

_T = TypeVar("_T")
_PATIENCE = timedelta(days=3650)  # a server may idle, and a shard's death ends every wait for it
_TRIAL_S = 120.0  # for a first collective, which sets up the links between the GPUs
_FIRST_BYTES = 4096  # most messages fit, and then take one broadcast
_ADVICE = "Start with NCCL_DEBUG=INFO to see why, and try NCCL_P2P_DISABLE=1."


def within_deadline(collective: Callable[[], _T]) -> _T:
    """For trials at start-up. NCCL can hang where no timeout of torch's reaches it."""
    outcome = Future[_T]()

    def run() -> None:
        try:
            outcome.set_result(collective())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="trial", daemon=True).start()
    try:
        return outcome.result(_TRIAL_S)
    except TimeoutError:
        raise SetupError(
            f"A trial sum over the shards hung for {_TRIAL_S:g} s. {_ADVICE}"
        ) from None
    except RuntimeError as error:
        raise SetupError(f"A trial sum over the shards failed: {error} {_ADVICE}") from None


class Shards:
    def __init__(self, rank: int, count: int, rendezvous: Path, device: torch.device) -> None:
        """Waits for the other shards. All name the same new file as their `rendezvous`."""
        self.rank, self.count, self.device = rank, count, device
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # no port faces a network
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        # Between GPUs without peer access, NCCL's newer way to share host memory can crash.
        os.environ.setdefault("NCCL_CUMEM_HOST_ENABLE", "0")
        backends = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backends, rendezvous.as_uri(), timeout=_PATIENCE, world_size=count, rank=rank
        )
        self.gather_numbers(0)  # all have met, so none is late for the trial
        total = within_deadline(lambda: float(self.sum(torch.tensor([1.0 + rank], device=device))))
        if total != count * (count + 1) / 2:
            raise SetupError(f"A trial sum over the shards came out wrong. {_ADVICE}")

    def close(self) -> None:
        distributed.destroy_process_group()

    def sum(self, own: Tensor) -> Tensor:
        if own.is_cuda:
            distributed.all_reduce(own)
            return own
        # gloo's own sum takes an order that depends on the row, which would break identical output.
        total, *others = self._all_gather(own)
        for other in others:
            total += other
        return total

    def concatenate(self, own: Tensor) -> Tensor:
        return torch.cat(self._all_gather(own), dim=1)

    def broadcast(self, own: Tensor) -> Tensor:
        distributed.broadcast(own := own.contiguous(), 0)
        return own

    def gather_numbers(self, own: int) -> list[int]:
        return [int(one) for one in self._all_gather(torch.tensor([own]))]

    def broadcast_message(self, message: bytes = b"") -> bytes:
        """The leader's message, for which the others wait."""
        data = (len(message).to_bytes(8, "little") + message).ljust(_FIRST_BYTES)
        heard = self._broadcast_bytes(data[:_FIRST_BYTES])
        if (end := 8 + int.from_bytes(heard[:8], "little")) > _FIRST_BYTES:
            heard += self._broadcast_bytes(data.ljust(end)[_FIRST_BYTES:])
        return heard[8:end]

    def _broadcast_bytes(self, own: bytes) -> bytes:
        return self.broadcast(torch.frombuffer(bytearray(own), dtype=torch.uint8)).numpy().tobytes()

    def _all_gather(self, own: Tensor) -> list[Tensor]:
        parts = [own.new_empty(own.shape) for _ in range(self.count)]
        distributed.all_gather(parts, own.contiguous())
        return parts
