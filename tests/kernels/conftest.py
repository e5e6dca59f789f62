import numpy as np
import pytest

from tokenlift_kernels.cpu import CpuBackend, instruction_sets


def poisoned(num_bytes):
    """NaN in every float format, and an allocation of its own, whose ends ASan can watch."""
    return np.full(num_bytes, 0xFF, np.uint8)


@pytest.fixture(params=[name for name in instruction_sets() if "+" not in name])
def make_native(request):
    """The others differ only in their dot products, which test_dots.py has."""
    return lambda num_threads=3: CpuBackend(num_threads, request.param, poisoned)
