"""Speeds up the start of a process."""

import contextlib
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
