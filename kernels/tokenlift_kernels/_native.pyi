import enum
from collections.abc import Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]
_Ints = NDArray[np.int32]

SPAN_INPUTS: int

def instruction_sets() -> list[str]: ...
def interleave(mapping: _Bytes, nodes: Sequence[int]) -> bool: ...

class Format(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    bfloat16_pairs = 3
    int8 = 4
    int16 = 5
    compact_int16 = 6
    integer_codes = 7
    float_codes = 8

class Code(enum.Enum):
    int4 = 0
    int5 = 1
    int6 = 2
    int8 = 3
    fp4 = 4
    fp8 = 5

class Number(enum.Enum):
    none = 0
    float32 = 1
    float16 = 2
    bfloat16 = 3
    float8_e8m0fnu = 4
    int8 = 5

class Plane:
    def __init__(self, type: Number, inputs: int, /) -> None: ...

class Coding:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, code: Code, zero: int, planes: Sequence[Plane], /) -> None: ...

def column_bytes(format: Format, coding: Coding, num_inputs: int, /) -> int: ...

class Processor:
    def __init__(self, instruction_set: str, num_threads: int, /) -> None: ...
    @property
    def takes_pairs(self) -> bool: ...
    @property
    def takes_int16(self) -> bool: ...
    @property
    def takes_compact_int16(self) -> bool: ...
    def confine(self, share: int, cpus: Sequence[int], /) -> bool: ...
    def padded(self, width: int, /) -> int: ...

class Matrix:
    @overload
    def __init__(
        self, processor: Processor, panels: _Bytes, layout: bytes, bias: _Floats | None, /
    ) -> None: ...
    @overload
    def __init__(
        self,
        processor: Processor,
        into: _Bytes,
        weights: _Bytes,
        given: Format,
        format: Format,
        num_inputs: int,
        gated: bool,
        gelu: bool,
        bias: _Floats | None,
        coding: Coding,
        planes: Sequence[_Bytes],
        /,
    ) -> None: ...
    @property
    def panels(self) -> _Bytes: ...
    @property
    def bias(self) -> _Floats | None: ...
    @property
    def layout(self) -> bytes: ...
    def with_fine_inputs(self) -> Matrix: ...
    @property
    def scratch_width(self) -> int: ...
    @property
    def num_inputs(self) -> int: ...
    @property
    def num_outputs(self) -> int: ...

class Experts:
    def __init__(
        self,
        router: Matrix,
        up: list[Matrix],
        down: list[Matrix],
        routing: tuple[int, int, bool, bool, int, int],
        clamp: tuple[float, float],
        choice_bias: _Floats,
        scales: _Floats,
        /,
    ) -> None: ...
    @property
    def router(self) -> Matrix: ...
    @property
    def num_chosen(self) -> int: ...
    @property
    def room_widths(self) -> list[int]: ...

class PagedMemory:
    def copy_page(self, source: int, target: int, /) -> None: ...

class States(PagedMemory):
    def __init__(self, pages: _Bytes, format: Format, sizes: Sequence[int], /) -> None: ...

class Cache(PagedMemory):
    def __init__(
        self, pages: _Bytes, format: Format, num_heads: int, head_size: int, page_size: int, /
    ) -> None: ...
    @property
    def width(self) -> int: ...

class Program:
    def __init__(self, processor: Processor, tokens: _Ints, sampling: _Bytes, /) -> None: ...
    def embed(self, out: _Floats, table: Matrix, scale: float, /) -> None: ...
    def add_positions(self, out: _Floats, table: Matrix, /) -> None: ...
    def layer_norm(
        self, out: _Floats, x: _Floats, weight: _Floats, bias: _Floats, epsilon: float, /
    ) -> None: ...
    def apply(
        self, name: str, x: _Floats, table: _Floats | None, numbers: list[float], /
    ) -> None: ...
    def add(self, out: _Floats, x: _Floats, /) -> None: ...
    def rms_norm(self, out: _Floats, x: _Floats, weight: _Floats, epsilon: float, /) -> None: ...
    def linear(
        self,
        out: _Floats,
        x: _Floats,
        scratch: _Floats | None,
        weights: Matrix,
        add_to_out: bool,
        /,
    ) -> None: ...
    def attention(
        self,
        out: _Floats,
        qkv: _Floats,
        cos_sin: _Floats,
        cache: Cache,
        page_table: _Ints,
        window: int,
        softcap: float,
        sinks: _Floats | None,
        stores: bool,
        /,
    ) -> None: ...
    def multiply(
        self, out: _Floats, factors: _Floats, first_column: int, is_logistic: bool, /
    ) -> None: ...
    def experts(
        self, out: _Floats, x: _Floats, scores: _Floats, room: list[_Floats], experts: Experts, /
    ) -> None: ...
    def recurrent(
        self,
        out: _Floats,
        x: _Floats,
        mixed: _Floats,
        vectors: list[_Floats],
        epsilon: float,
        states: States,
        page_table: _Ints,
        /,
    ) -> None: ...
    def select_logit_rows(self, out: _Floats, x: _Floats, /) -> None: ...
    def sample(self, out: _Bytes, logits: _Floats, /) -> None: ...
    def run(
        self, chunks: _Ints, abandon: NDArray[np.bool], masks: NDArray[np.uint32] | None, /
    ) -> int: ...

class Alphabet:
    def __init__(self, folds: NDArray[np.uint32], are_in_words: NDArray[np.bool], /) -> None: ...

class Phrases:
    def __init__(self, alphabet: Alphabet, phrases: list[str], whole_words: bool, /) -> None: ...

class Cursor:
    def __init__(self, phrases: Phrases, prompt: bytes, /) -> None: ...
    def after(self, text: bytes, /) -> Cursor | None: ...
    def num_settled(self, text: bytes, /) -> int: ...

class TokenTree:
    def __init__(self, bytes_of: list[bytes], /) -> None: ...

class Masker:
    def __init__(self, phrases: Phrases, tree: TokenTree, /) -> None: ...
    def mask(self, cursor: Cursor, /) -> bytes: ...
