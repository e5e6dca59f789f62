"""Memory for the CPU back end, on huge pages where there are any."""

import contextlib
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenlift_kernels import _native

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_REGION = 256 << 20


class Arena:
    """Hands out zeroed memory that counts against the process only once it is touched.

    Most matrices are smaller than a huge page, so they are cut from shared regions. A region is
    unmapped when the last array in it is dropped.

    With several NUMA `nodes`, pages come from each in turn. Otherwise a page lies on the node of
    the thread that first touches it.
    """

    def __init__(self, nodes: Sequence[int] = ()) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._nodes = nodes

    def __call__(self, num_bytes: int) -> NDArray[np.uint8]:
        if num_bytes > len(self._rest):
            self._rest = _map(max(num_bytes, _REGION), self._nodes)
        taken = self._rest[:num_bytes]
        self._rest = self._rest[num_bytes + -num_bytes % CACHE_LINE :]
        return taken


def ask_for_huge_pages(region: mmap.mmap) -> None:
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(advice)


def _map(num_bytes: int, nodes: Sequence[int]) -> NDArray[np.uint8]:
    region = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    ask_for_huge_pages(region)
    array = np.frombuffer(region, np.uint8)
    if len(nodes) > 1:
        _native.interleave(array, nodes)
    return array[-array.ctypes.data % _HUGE_PAGE :]
