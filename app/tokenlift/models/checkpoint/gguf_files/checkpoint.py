"""A checkpoint in one GGUF file, or in its parts."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gguf import GGMLQuantizationType as Type

from tokenlift.models.checkpoint.base import Checkpoint, GenerationConfig, Tensors
from tokenlift.models.checkpoint.config_json import Unservable, spec_of_keys
from tokenlift.models.checkpoint.files import refuse_changed
from tokenlift.models.checkpoint.generation_config import read_generation_config
from tokenlift.models.checkpoint.gguf_files.config import Metadata, config_keys
from tokenlift.models.checkpoint.gguf_files.files import GgufFiles, find_gguf
from tokenlift.models.checkpoint.gguf_files.header import Header
from tokenlift.models.checkpoint.gguf_files.names import as_in_gguf
from tokenlift.models.checkpoint.gguf_files.tokenizer import build_tokenizer, end_tokens
from tokenlift.models.checkpoint.tokenizer_files import loading_a_tokenizer
from tokenlift.models.spec import FloatsSpec, ModelSpec, StoredAs
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.weight_types import MXFP4, WeightType

if TYPE_CHECKING:
    import torch

_FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
# The types that `blocks.py` unpacks.
KEPT_TYPES = {
    Type.Q4_0: WeightType("Q4_0", "int4", 32, False, 16 / 32),
    Type.Q4_1: WeightType("Q4_1", "int4", 32, True, 32 / 32),
    Type.Q5_0: WeightType("Q5_0", "int5", 32, False, 16 / 32),
    Type.Q5_1: WeightType("Q5_1", "int5", 32, True, 32 / 32),
    Type.Q8_0: WeightType("Q8_0", "int8", 32, False, 16 / 32),
    Type.Q4_K: WeightType("Q4_K", "int4", 32, True, 16 / 32 + 32 / 256),
    Type.Q5_K: WeightType("Q5_K", "int5", 32, True, 16 / 32 + 32 / 256),
    Type.Q6_K: WeightType("Q6_K", "int6", 16, False, 8 / 16 + 16 / 256),
    Type.MXFP4: MXFP4,
}
_UNREADABLE = (Type.Q8_1, Type.Q8_K, Type.Q1_0, Type.I8, Type.I16, Type.I32, Type.I64, Type.F64)
_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    files: GgufFiles

    def open_tensors(self, device: "torch.device") -> Tensors:
        from tokenlift.models.checkpoint.gguf_files.tensors import GgufTensors  # it imports torch

        paths, header = self.files.download(), self.files.header()
        if self.files.identity(header) != self.identity:
            refuse_changed(self.files.names[0])
        return GgufTensors(self.spec, Metadata(header).architecture, header.tensors, paths)

    def weight_files(self) -> list[Path]:
        return [self.files.path(name) for name in self.files.names]

    def load_tokenizer(self) -> Any:
        with loading_a_tokenizer(self.files.names[0]):
            return build_tokenizer(self.files.metadata_header().metadata)


def find_gguf_checkpoint(name: str, revision: str | None) -> GgufCheckpoint:
    """Reads the metadata, and checks it against the tensors' shapes."""
    files = find_gguf(name, revision)
    header = files.header()
    try:
        spec = as_in_gguf(spec_of_keys(config_keys(header)), Metadata(header))
        _check_tensors(spec, header)
    except (Unservable, TypeError, ValueError, ZeroDivisionError) as error:
        why = error if isinstance(error, Unservable) else f"its metadata is not valid ({error})"
        raise SetupError(f"model.id: {name} can't be served: {why}.") from None
    stored = {
        key: StoredAs(one.type.name, KEPT_TYPES.get(one.type), one.num_bytes)
        for key, one in header.tensors.items()
        if one.type not in _FLOATS
    }
    # The largest matrix of the first layer stands for a file that has only floats.
    first = (one for key, one in header.tensors.items() if key.startswith("blk.0."))
    dtype = _FLOATS.get(max(first, key=lambda one: math.prod(one.shape)).type, "bfloat16")
    spec = replace(spec, weight_dtype=dtype).with_stored_types(stored)
    ends = {token for token in end_tokens(header.metadata) if 0 <= token < spec.vocab_size}
    generation = _generation_config(header, name, spec.vocab_size, ends)
    return GgufCheckpoint(
        spec, files.identity(header), tuple(sorted(ends)), generation, files=files
    )


def _check_tensors(spec: ModelSpec, header: Header) -> None:
    """Every stored tensor must be accounted for. The converter drops dimensions of size 1."""
    ropes = (value for attention in spec.attentions for value in attention.rope.values())
    shapes = dict(spec.tensors()) | {r.name: r.shape for r in ropes if isinstance(r, FloatsSpec)}
    for name, shape in shapes.items():
        if not (info := header.tensors.get(name)):
            raise Unservable(f"it lacks the tensor {name}")
        if [n for n in info.shape if n != 1] != [n for n in shape if n != 1]:
            raise Unservable(
                f"{name} is {list(info.shape)}, and its metadata calls for {list(shape)}"
            )
        if info.type in _UNREADABLE:
            raise Unservable(f"{name} has the type {info.type.name}, which isn't implemented")
    spare = header.tensors.keys() - shapes.keys()
    if unused := sorted(name for name in spare if not name.startswith(spec.unused_prefixes)):
        raise Unservable(
            f"it has {len(unused)} tensor(s) that its architecture has no place for, such as "
            f"{unused[0]}. Without them it may answer differently"
        )


def _generation_config(header: Header, name: str, size: int, ends: set[int]) -> GenerationConfig:
    given = {ours: header.metadata.get(theirs) for ours, theirs in _SAMPLING_KEYS.items()}
    # The file has them in fp32, where 0.7 is 0.699999988.
    given = {key: round(one, 6) if isinstance(one, float) else one for key, one in given.items()}
    return read_generation_config(given, name, size, ends)
