"""Reads a checkpoint one tensor at a time."""

import torch
from safetensors import safe_open

from tokenlift.errors import SetupError
from tokenlift.models.spec import ModelSpec

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Weights:
    def __init__(self, spec: ModelSpec) -> None:
        self._location = spec.files.location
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

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self._read(name, (size,)).to(torch.float32, copy=True)

    def matrix(self, num_inputs: int, parts: dict[str, int]) -> torch.Tensor:
        """Stack the named matrices, which have the given numbers of outputs."""
        tensors = [self._read(name, (size, num_inputs)) for name, size in parts.items()]
        stacked = torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        return stacked.to(self._dtype or stacked.dtype)

    def _read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in self._file_of:
            raise SetupError(f"The weights of {self._location} lack {name}.")
        # A file that stayed open would keep every page read from it in this process's memory.
        with safe_open(self._file_of[name], framework="pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in _DTYPES:
            raise SetupError(
                f"{name} of {self._location} is {tensor.dtype} {list(tensor.shape)}, "
                f"and its config.json calls for 16- or 32-bit floats {list(shape)}."
            )
        return tensor
