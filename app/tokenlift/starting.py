"""Keeps the start of a process short, and its memory small."""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Iterator
from pathlib import Path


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


def read_ahead(files: list[Path], available_bytes: int) -> threading.Thread:
    """Brings files into the system's cache in the background, for a process that has yet to start.

    It stops at half of the memory, since the weights that are loaded from them need the rest.
    """

    def read() -> None:
        buffer, num_left = bytearray(1 << 20), available_bytes // 2
        for file in files:
            # One that isn't downloaded yet, or can't be read, is left to the loader.
            with contextlib.suppress(OSError), file.open("rb", buffering=0) as stream:
                while num_left > 0 and (count := stream.readinto(buffer)):
                    num_left -= count

    (thread := threading.Thread(target=read, name="read-ahead", daemon=True)).start()
    return thread


def release_freed_memory() -> None:
    """Returns what loading has freed to the system. glibc would keep it, in case it is needed."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
