"""Memory for the CPU back end, on huge pages and spread over NUMA nodes where there are any."""

import contextlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenlift_kernels import _native

_HUGE_PAGE = 2 << 20
_REGION = 256 << 20
_CACHE_LINE = 64


class Arena:
    """Hands out zeroed memory that counts against the process only once it is touched.

    Most matrices are smaller than a huge page, so they are cut from shared regions. A region is
    unmapped when the last array in it is dropped.

    Any thread may take any task, so no node is the right one for a matrix. Its pages are
    interleaved over the nodes that the threads run on, so that a step reads from all their memory
    channels at once. Left alone, they would lie wherever the thread that first touched them ran.
    """

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)
        affinity = getattr(os, "sched_getaffinity", None)
        self._nodes = numa_nodes(affinity(0)) if affinity else []

    def __call__(self, num_bytes: int) -> NDArray[np.uint8]:
        if num_bytes > len(self._rest):
            self._rest = _map(max(num_bytes, _REGION), self._nodes)
        taken = self._rest[:num_bytes]
        self._rest = self._rest[num_bytes + -num_bytes % _CACHE_LINE :]
        return taken


def numa_nodes(cpus: Iterable[int], folder: Path = Path("/sys/devices/system/cpu")) -> list[int]:
    """The nodes that these CPUs belong to."""
    links = (link for cpu in cpus for link in (folder / f"cpu{cpu}").glob("node[0-9]*"))
    return sorted({int(link.name.removeprefix("node")) for link in links})


def _map(num_bytes: int, nodes: list[int]) -> NDArray[np.uint8]:
    region = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(advice)
    array = np.frombuffer(region, np.uint8)
    if len(nodes) > 1:
        _native.interleave(array, nodes)
    return array[-array.ctypes.data % _HUGE_PAGE :]
