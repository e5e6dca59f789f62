"""All that the back end asks of CUDA itself: pinned memory, events, graphs and free memory."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Work = Callable[[], None]


class Device:
    """The CPU in a GPU's place, for Triton's interpreter. It does its work as it is asked."""

    name = "Triton's interpreter"
    uuid: str | None = None
    torch_device = torch.device("cpu")
    num_processors = 2
    generation = 9  # the major number of the compute capability

    def staging(self, *size: int, dtype: torch.dtype) -> Tensor:
        """Host memory for one copy that doesn't block."""
        return torch.empty(size, dtype=dtype)

    def mark(self) -> Any:
        """The moment at which the work queued so far ends."""
        return time.perf_counter()

    def wait_s(self, start: Any, end: Any) -> float:
        """Wait for the second mark, and return the time between the two."""
        return float(end - start)

    def capture(self, work: Work) -> Work:
        """The result repeats the launches of `work`, on the same addresses."""
        return work

    def free_bytes(self) -> int:
        """Memory that torch keeps for reuse is not free."""
        return 5 << 28

    def release_unused(self) -> None:
        pass


class Gpu(Device):
    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.torch_device)
        self.name = properties.name
        self.uuid = str(properties.uuid)
        self.num_processors = properties.multi_processor_count
        self.generation = properties.major
        # Graphs share their memory, since one runs at a time and none keeps a result there.
        self._pool = torch.cuda.graph_pool_handle()
        # None is dropped: torch can't go on with a pool whose last graph has gone.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def staging(self, *size: int, dtype: torch.dtype) -> Tensor:
        # torch keeps pinned blocks, and hands one out again only after its copy has ended.
        return torch.empty(size, dtype=dtype, pin_memory=True)

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wait_s(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def capture(self, work: Work) -> Work:
        work()  # Triton compiles and cuBLAS sets itself up, which neither may do under capture
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._graphs.append(graph)
        try:
            with torch.cuda.stream(stream), torch.cuda.graph(graph, pool=self._pool):
                work()
        except Exception:
            # A broken capture leaves its own stream current, and the allocator in its pool.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.torch_device.index, self._pool)
            raise
        return graph.replay

    def free_bytes(self) -> int:
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]

    def release_unused(self) -> None:
        torch.cuda.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    """The driver and cuBLAS say so in errors of no class of their own."""
    signs = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def find_device() -> Device | None:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Device()
    return Gpu() if torch.cuda.is_available() else None
