"""Reads a checkpoint one tensor at a time."""

from typing import Any

import torch
from safetensors import safe_open

from tokenlift.errors import SetupError
from tokenlift.models.spec import ModelSpec

_DTYPES = ("F32", "F16", "BF16")
# Before a name: it depends on the class that saved the model.
_PREFIXES = (
    "model.",
    "",
    "transformer.",
    "language_model.model.",
    "language_model.",
    "model.language_model.",
)


class Weights:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._location = spec, spec.files.location
        self._dtype: torch.dtype | None = getattr(torch, spec.dtype, None)
        self._file_of = {}
        for file in spec.files.weights():
            with safe_open(file, framework="pt") as tensors:
                self._file_of.update(dict.fromkeys(tensors.keys(), file))
        if spec.files.identity() != spec.files_identity:
            raise SetupError(
                f"The files of {self._location} have changed since the server started. "
                "Put them back, or start it again."
            )

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> torch.Tensor:
        stored = next((p + name for p in _PREFIXES if p + name in self._file_of), None)
        if stored is None:
            lost = name if name.startswith("lm_head") else self._usual_prefix() + name
            raise SetupError(f"The weights of {self._location} lack {lost}: fetch them again.")
        # A file that stayed open would keep every page read from it in this process's memory.
        with safe_open(self._file_of[stored], framework="pt") as tensors:
            whole = tensors.get_slice(stored)
            if tuple(whole.get_shape()) != shape or whole.get_dtype() not in _DTYPES:
                raise SetupError(
                    f"{stored} of {self._location} is {whole.get_dtype()} {whole.get_shape()}, "
                    f"and its config.json calls for 16- or 32-bit floats {list(shape)}."
                )
            part: torch.Tensor = whole[:][index]  # a view of the file: only its own pages are read
        if len(shape) == 1:
            return part.to(torch.float32, copy=True)
        return part.to(self._dtype or part.dtype)

    def _usual_prefix(self) -> str:
        counts = {p: sum(name.startswith(p) for name in self._file_of) for p in _PREFIXES}
        return max((p for p in _PREFIXES if 2 * counts[p] >= len(self._file_of)), key=len)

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
        if wrong := [
            *loaded[1]["missing_keys"],
            *(key for key, *_ in loaded[1]["mismatched_keys"]),
        ]:
            raise SetupError(
                f"The weights of {self._location} lack {min(wrong)}, in the shape that its "
                "config.json calls for: fetch them again."
            )
        return module
