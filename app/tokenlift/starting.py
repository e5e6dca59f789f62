"""Keeps the start of a process short, and its memory small."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def long_lived_objects() -> Iterator[None]:
    """For large imports, which spend a quarter of their time in the garbage collector.

    What the block makes is kept for good, so that no later collection walks through it.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release_freed_memory() -> None:
    """Returns what loading has freed to the system. glibc would keep it, in case it is needed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
