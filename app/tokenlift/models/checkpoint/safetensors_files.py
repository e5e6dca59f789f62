"""A checkpoint of config.json and safetensors, in a folder or on the hub."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from tokenlift.models.checkpoint.base import Checkpoint, Index, Tensors
from tokenlift.models.checkpoint.config_json import Unservable, read_config, read_json, stored_dtype
from tokenlift.models.checkpoint.files import (
    ModelFiles,
    TensorHeader,
    find_model,
    refuse_changed,
    weight_files,
)
from tokenlift.models.checkpoint.generation_config import read_generation_config
from tokenlift.models.checkpoint.quantization_config import (
    Scheme,
    quantization_config_in,
    read_scheme,
)
from tokenlift.models.checkpoint.tensors import (
    locate_tensors,
    refuse_integer_weights,
    refuse_missing,
    refuse_unused,
    stores_both_tables,
    table_names,
)
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError

if TYPE_CHECKING:
    import torch

    from tokenlift_kernels.weights import Weights

_ROWS_AT_ONCE = 4096
# An open file keeps all that was read from it in this process's memory. But opening one parses its
# header, which for each of thousands of small experts would take minutes.
_BYTES_PER_OPENING = 32 << 20


@dataclass(frozen=True, kw_only=True)
class SafetensorsCheckpoint(Checkpoint):
    files: ModelFiles
    runs_own_code: bool = False
    scheme: Scheme | None = None

    def open_tensors(self, device: "torch.device") -> Tensors:
        return _StoredTensors(self.spec, self._download(), self.files.location, self.scheme)

    def weight_files(self) -> list[Path]:
        return weight_files(self.files.folder())

    def load_module(self, dtype: "torch.dtype") -> "torch.nn.Module":
        from transformers import AutoModelForCausalLM

        from tokenlift.models.fallback.hooks import IMPLEMENTATION

        refuse_integer_weights(self._download(), location := self.files.location)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            self.files.folder(),
            dtype=dtype,
            attn_implementation=IMPLEMENTATION,
            trust_remote_code=self.runs_own_code,
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # it is reported below, with the name
            output_loading_info=True,
        )
        module: torch.nn.Module = loaded[0]
        mismatched = [key for key, *_ in loaded[1]["mismatched_keys"]]
        refuse_missing([*loaded[1]["missing_keys"], *mismatched], location)
        refuse_unused(loaded[1]["unexpected_keys"], location)
        return module

    def load_tokenizer(self) -> Any:
        return load_tokenizer(self.files.folder())

    def description_digest(self) -> str:
        return self.files.description_digest()

    def _download(self) -> dict[str, TensorHeader]:
        self.files.weights()
        headers = self.files.headers() or {}
        if self.files.identity() != self.identity:
            refuse_changed(self.files.location)
        return headers


def find_safetensors(
    name: str, revision: str | None = None, is_trusted: bool = False
) -> SafetensorsCheckpoint:
    """Reads the configs and checks them against the tensors' headers. It downloads no weights."""
    files = find_model(name, revision)
    folder, headers = files.folder(), files.headers()
    stored = read_json(folder / "config.json")
    shapes = None if headers is None else {key: one.shape for key, one in headers.items()}
    try:
        scheme = None if (given := quantization_config_in(stored)) is None else read_scheme(given)
        config = read_config(folder, None if scheme else shapes, is_trusted)
        if scheme and (why := config.spec.why_fallback):
            raise Unservable(f"quantized weights are for the native families, and {why}")
    except Unservable as error:
        raise SetupError(f"model.id: {name} can't be served: {error}.") from None
    if scheme and headers is None:  # only the tensors say which matrices are quantized
        files.weights()
        headers = files.headers()
    refuse_missing(config.missing_tensors, files.location)
    refuse_unused(config.unused_tensors, files.location)

    generation_file, spec = folder / "generation_config.json", config.spec
    if not generation_file.exists():  # older models have those keys in their config
        generation_file = folder / "config.json"
    generation = read_json(generation_file)
    named = (
        one.get("eos_token_id") for one in [stored, stored.get("text_config") or {}, generation]
    )
    eos = {token for one in [*named, config.default_eos] for token in _as_list(one)}

    if headers is not None and spec.why_fallback:
        refuse_integer_weights(headers, files.location)
    elif headers is not None:
        # Whether two stored tables differ shows only when they are read, so both get room.
        spec, stored_names, _ = locate_tensors(spec, headers, files.location, scheme)
        spec = replace(spec, tied_embeddings=not stores_both_tables(spec, stored_names))
        if scheme:  # gpt-oss's config names no dtype
            spec = replace(spec, weight_dtype=stored_dtype(stored, otherwise="bfloat16"))
    return SafetensorsCheckpoint(
        spec,
        files.identity(),
        tuple(sorted(token for token in eos if 0 <= token < spec.vocab_size)),
        read_generation_config(generation, str(generation_file), spec.vocab_size, eos),
        files=files,
        runs_own_code=config.runs_own_code,
        scheme=scheme,
    )


def _as_list(tokens: int | list[int] | None) -> list[int]:
    listed = tokens if isinstance(tokens, list) else [] if tokens is None else [tokens]
    if not all(type(token) is int for token in listed):
        raise SetupError(f"model.id: its eos_token_id, {tokens!r}, is no token id or list of them.")
    return listed


class _StoredTensors:
    """Reads one tensor at a time."""

    def __init__(
        self,
        spec: ModelSpec,
        headers: Mapping[str, TensorHeader],
        location: str,
        scheme: Scheme | None,
    ) -> None:
        self._spec, self._headers = spec, headers
        _, self._stored_names, self._quantized = locate_tensors(spec, headers, location, scheme)
        self._open: tuple[Path, Any] | None = None
        self._bytes_since_opening = 0

    def read(self, name: str, shape: tuple[int, ...], index: Index) -> "Weights":
        import torch

        from tokenlift.models.checkpoint.quantized_tensors import read_matrix

        if name in self._quantized:
            wide_dtype = getattr(torch, self._spec.dtype, torch.float16)
            return read_matrix(self._quantized[name], self._view, index, wide_dtype)
        part = self._view(self._stored_names[name])[index]
        if len(shape) == 1:
            return part.to(torch.float32, copy=True)
        return part.to(getattr(torch, self._spec.dtype, part.dtype))

    def has(self, name: str) -> bool:
        return name in self._stored_names

    def has_own_head(self) -> bool:
        """As in transformers, a stored head that differs is used whatever the config says."""
        if not stores_both_tables(self._spec, self._stored_names):
            return False
        if self._quantized.keys() & table_names(self._spec):
            return True
        for first in range(0, self._spec.vocab_size, _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            embedding, head = (
                self._view(self._stored_names[name])[rows] for name in table_names(self._spec)
            )
            if not embedding.equal(head):
                return True
        return False

    def _view(self, stored: str) -> "torch.Tensor":
        """A view of the file: only the memory pages that are used get read."""
        file = self._headers[stored].file
        if not self._open or self._open[0] != file:
            self._open, self._bytes_since_opening = (file, safe_open(file, framework="pt")), 0
        whole: torch.Tensor = self._open[1].get_slice(stored)[...]
        self._bytes_since_opening += whole.nbytes
        if self._bytes_since_opening > _BYTES_PER_OPENING:
            self._open = None
        return whole
