"""Reads the start of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package's reader makes arrays for every string. It takes tens of seconds over a large
vocabulary, in each process, and needs the whole file on this machine.
"""

import math
import struct
from typing import IO, Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tokenlift.protocol.errors import SetupError

_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_MOST_BYTES = 64 << 20  # of a header; those of the largest vocabularies have about 16 MB
_OTHER_FILES = {
    b"vers": "a Git LFS pointer: run `git lfs pull`",
    b"<!do": "a web page: download the file itself",
    b"<htm": "a web page: download the file itself",
    **dict.fromkeys([b"lmgg", b"fmgg", b"tjgg"], "in the older GGML format: get a GGUF file"),
}


class TensorInfo(NamedTuple):
    file: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order
    start: int

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_weights * block_bytes

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(stream: IO[bytes], file: str) -> Header:
    """Also checks that the file holds all of every tensor. `file` is its name."""
    size = stream.seek(0, 2)
    stream.seek(0)
    if (magic := stream.read(4)) != b"GGUF":
        what = _OTHER_FILES.get(magic.lower(), "no GGUF file" if size else "empty: fetch it again")
        raise SetupError(f"model.id: {file} is {what}.")
    try:
        header = _Parser(stream, file, size).header()
    except EOFError:
        raise SetupError(f"model.id: {file} is cut short in its header: fetch it again.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise SetupError(f"model.id: {file} is damaged ({error}): fetch it again.") from None
    needed = max((one.start + one.num_bytes for one in header.tensors.values()), default=0)
    if needed > size:
        raise SetupError(
            f"model.id: {file} is cut short. It has {size:,} bytes, and its tensors end at "
            f"{needed:,}: fetch it again."
        )
    return header


class _Parser:
    def __init__(self, stream: IO[bytes], file: str, size: int) -> None:
        self._stream, self._file, self._size, self._position = stream, file, size, 4

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian" if version % 0x10000 == 0 else f"of GGUF version {version}"
            raise SetupError(
                f"model.id: {self._file} is {kind}. Little-endian versions 2 and 3 are read."
            )
        num_tensors, num_keys = self._numbers("Q", 2)
        metadata = {self._string(): self._value(self._number("I")) for _ in range(num_keys)}
        tensors = dict(self._tensor() for _ in range(num_tensors))
        if (alignment := metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)) < 1:
            raise ValueError(f"its alignment is {alignment}")
        start = self._position + -self._position % alignment
        return Header(metadata, {k: v._replace(start=start + v.start) for k, v in tensors.items()})

    def _tensor(self) -> tuple[str, TensorInfo]:
        name, shape = self._string(), self._numbers("Q", self._number("I"))[::-1]
        if (number := self._number("I")) not in GGML_QUANT_SIZES:
            raise SetupError(
                f"model.id: {name} of {self._file} has ggml's type {number}, which this version of "
                "the gguf package doesn't know. Choose another quantization, such as Q4_K_M."
            )
        if not shape or shape[-1] % GGML_QUANT_SIZES[number][0]:
            raise ValueError(f"the rows of {name} are no whole blocks")
        return name, TensorInfo(self._file, GGMLQuantizationType(number), shape, self._number("Q"))

    def _value(self, number: int) -> Any:
        if (kind := GGUFValueType(number)) in _FORMATS:
            return self._number(_FORMATS[kind])
        if kind == GGUFValueType.STRING:
            return self._string()
        kind, count = GGUFValueType(self._number("I")), self._number("Q")
        if kind in _FORMATS:
            return list(self._numbers(_FORMATS[kind], count))
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _number(self, kind: str) -> Any:
        return self._numbers(kind, 1)[0]

    def _numbers(self, kind: str, count: int) -> tuple[Any, ...]:
        data = self._bytes(count * struct.calcsize(f"<{kind}"))
        return struct.unpack(f"<{count}{kind}", data)

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > _MOST_BYTES:
            raise ValueError(f"its header would pass {_MOST_BYTES >> 20} MiB")
        if self._position > self._size:
            raise EOFError
        return self._stream.read(count)
