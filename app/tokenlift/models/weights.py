"""Reads a checkpoint one tensor at a time."""

from typing import Any

import torch
from safetensors import safe_open

from tokenlift.models.checkpoint import (
    HEAD,
    locate_tensors,
    refuse_integer_weights,
    refuse_missing,
    refuse_unused,
    stores_both_tables,
)
from tokenlift.models.spec import ModelSpec
from tokenlift.protocol.errors import SetupError

_ROWS_AT_ONCE = 4096


class Weights:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._location = spec, spec.files.location
        self._dtype: torch.dtype | None = getattr(torch, spec.dtype, None)
        spec.files.weights()  # downloads them
        self._headers = spec.files.headers() or {}
        if spec.files.identity() != spec.files_identity:
            raise SetupError(
                f"The files of {self._location} have changed since the server started. "
                "Put them back, or start it again."
            )
        if spec.why_fallback:
            refuse_integer_weights(self._headers, self._location)
        else:
            self._stored_names = locate_tensors(spec, self._headers, self._location)

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> torch.Tensor:
        part = self._view(name)[index]
        if len(shape) == 1:
            return part.to(torch.float32, copy=True)
        return part.to(self._dtype or part.dtype)

    def has_own_head(self) -> bool:
        """As in transformers, a stored head that differs is used whatever the config says."""
        if not stores_both_tables(self._spec, self._stored_names):
            return False
        names = HEAD, f"{self._spec.family.embedding}.weight"
        return any(
            not torch.equal(*(self._view(name)[first : first + _ROWS_AT_ONCE] for name in names))
            for first in range(0, self._spec.vocab_size, _ROWS_AT_ONCE)
        )

    def _view(self, name: str) -> torch.Tensor:
        """A view of the file: only the pages that are used get read."""
        stored = self._stored_names[name]
        # A file that stayed open would keep every page read from it in this process's memory.
        with safe_open(self._headers[stored].file, framework="pt") as tensors:
            whole: torch.Tensor = tensors.get_slice(stored)[:]
            return whole

    def module(self, dtype: torch.dtype) -> torch.nn.Module:
        from transformers import AutoModelForCausalLM

        from tokenlift.models.hooks import IMPLEMENTATION

        loaded: Any = AutoModelForCausalLM.from_pretrained(
            self._spec.files.folder(),
            dtype=dtype,
            attn_implementation=IMPLEMENTATION,
            trust_remote_code=self._spec.runs_own_code,
            use_safetensors=True,
            ignore_mismatched_sizes=True,  # it is reported below, with the name
            output_loading_info=True,
        )
        module: torch.nn.Module = loaded[0]
        mismatched = [key for key, *_ in loaded[1]["mismatched_keys"]]
        refuse_missing([*loaded[1]["missing_keys"], *mismatched], self._location)
        refuse_unused(loaded[1]["unexpected_keys"], self._location)
        return module
