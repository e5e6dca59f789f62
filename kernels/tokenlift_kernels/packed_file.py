"""A file of one model's matrices as the CPU back end has packed them, for later starts to map.

It has each matrix's panels and bias, then an index in JSON, and then a footer. The footer holds the
index's offset, and a digest of the index and of a stamp. The stamp names all that the matrices
depend on, so a file that is stale, cut short or foreign fails the same one check.
"""

import hashlib
import json
import logging
import mmap
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from tokenlift_kernels import _native
from tokenlift_kernels.memory import CACHE_LINE, ask_for_huge_pages

log = logging.getLogger("tokenlift.packed_file")  # the server shows only its own logger

Packed = _native.Matrix | list[_native.Matrix]
_FOOTER = struct.Struct("<Q32s")


class PackedFile:
    """Matrices have no names here: under one stamp, a model asks for them in one order."""

    def __init__(self, path: Path, stamp: str, processor: _native.Processor) -> None:
        self._path, self._stamp, self._processor = path, stamp, processor
        self._packed: list[Packed] = []
        self._mapped = iter(mapped) if (mapped := self._map()) else None

    def next(self, pack: Callable[[], Packed]) -> Packed:
        """The file's next entry or, without a good file, what `pack` gives."""
        if self._mapped:
            return next(self._mapped)
        self._packed.append(pack())
        return self._packed[-1]

    def save(self) -> None:
        """Writes what had to be packed. It only saves time, so a failure stops nothing."""
        if self._mapped:
            log.info("Mapped the packed weights in %s", self._path)
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._path.with_suffix(".lock"), blocking=False):
                self._replace()
            log.info("Saved the packed weights in %s", self._path)
        except Timeout:
            log.info("Another process is saving the packed weights in %s", self._path)
        except OSError as error:
            log.warning("Can't save the packed weights in %s: %s", self._path, error.strerror)

    def _replace(self) -> None:
        """A process that has mapped the old file keeps it, and none sees half of the new one."""
        partial = self._path.with_suffix(".partial")
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as out:
                index = json.dumps([_write(out, one) for one in self._packed]).encode()
                out.write(index + _FOOTER.pack(out.tell(), self._digest(index)))
                out.flush()
                os.fsync(out.fileno())
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)

    def _map(self) -> list[Packed] | None:
        try:
            with self._path.open("rb") as stream:
                region = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            ask_for_huge_pages(region)
            start, digest = _FOOTER.unpack(region[-_FOOTER.size :])
        except (OSError, ValueError, struct.error):  # it is missing, empty, or too short
            return None
        data = np.frombuffer(region, np.uint8)
        index = data[min(start, len(data)) : -_FOOTER.size].data
        if digest != self._digest(index):
            return None
        data[:: mmap.PAGESIZE].max()  # every page is read now, so that no request waits for it
        return [self._read(data, entry) for entry in json.loads(bytes(index))]

    def _read(self, data: NDArray[np.uint8], entry: Any) -> Any:
        if isinstance(entry, list):
            return [self._read(data, one) for one in entry]
        panels, layout = data[slice(*entry["panels"])], bytes.fromhex(entry["layout"])
        bias = data[slice(*entry["bias"])].view(np.float32) if entry["bias"] else None
        return _native.Matrix(self._processor, panels, layout, bias)

    def _digest(self, index: bytes | memoryview) -> bytes:
        digest = hashlib.sha256(self._stamp.encode())
        digest.update(index)
        return digest.digest()


def _write(out: BinaryIO, packed: Packed) -> Any:
    """Returns the index's entry."""
    if isinstance(packed, list):
        return [_write(out, one) for one in packed]

    def span(array: NDArray[Any]) -> tuple[int, int]:
        out.write(bytes(-out.tell() % CACHE_LINE))
        return out.tell(), out.tell() + out.write(array.data)

    bias = None if packed.bias is None else span(packed.bias)
    return {"panels": span(packed.panels), "bias": bias, "layout": packed.layout.hex()}
