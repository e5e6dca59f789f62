"""Programmatic dependent launch: from the H100 on, a kernel may start before the last has ended.

A decode step has hundreds of short kernels, and the memory would idle between each two. A kernel
that is launched with `launch_pdl=starts_early()` must keep to these rules:

- Before `wait_for_previous`, it writes nothing, and reads only weights and the step's tables.
- At least one of its programs waits. The next kernel relies on that for all the kernels before.
"""

from functools import cache

import triton
import triton.language as tl  # noqa: F401 (the interpreter looks for it beside each function)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


@triton.constexpr_function
def _is_supported() -> bool:
    return not triton.knobs.runtime.interpret and cuda_capability_geq(9)


@cache
def starts_early() -> bool:
    return bool(_is_supported())


@triton.jit
def let_next_start() -> None:
    """The next kernel starts once every program of this one has come here, or has ended."""
    if _is_supported():
        gdc_launch_dependents()


@triton.jit
def wait_for_previous() -> None:
    if _is_supported():
        gdc_wait()


@triton.jit
def follow_previous() -> None:
    """The first line of a kernel that has nothing to do before its inputs are there."""
    if _is_supported():
        gdc_launch_dependents()
        gdc_wait()
