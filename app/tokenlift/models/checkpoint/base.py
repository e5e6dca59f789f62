"""What the server needs of a stored model, whatever its file format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tokenlift.models.spec import ModelSpec

if TYPE_CHECKING:
    import torch

    from tokenlift_kernels.weights import Weights

Index = tuple[int | slice, ...]  # an expert, if the tensor has several, and then slices


@dataclass(frozen=True)
class GenerationConfig:
    chat_sampling: Mapping[str, float] = field(default_factory=dict)  # what its makers recommend
    is_greedy: bool = False
    banned_tokens: tuple[tuple[int, ...], ...] = ()  # no such run of tokens is completed
    stop_strings: tuple[str, ...] = ()
    ignored_keys: tuple[str, ...] = ()


class Tensors(Protocol):
    """An open checkpoint. Names are those that the specs give."""

    def read(self, name: str, shape: tuple[int, ...], index: Index) -> "Weights":
        """A part of the tensor, whose whole has that shape. A vector comes in fp32.

        A matrix that is stored quantized comes so, or dense if no kernel takes its type.
        """

    def has(self, name: str) -> bool: ...

    def has_own_head(self) -> bool:
        """Whether the head differs from the embedding."""


@dataclass(frozen=True)
class Checkpoint(ABC):
    """Plain data that goes to every process. Only `open_tensors` and `load_module` need torch."""

    spec: ModelSpec
    identity: str = ""  # equal for copies of one checkpoint, on any machine
    eos_tokens: tuple[int, ...] = ()
    generation: GenerationConfig = field(default_factory=GenerationConfig)

    @abstractmethod
    def open_tensors(self, device: "torch.device") -> Tensors:
        """`device` is where the weights will go. They may come on it, or on the host."""

    def weight_files(self) -> list[Path]:
        """Where this machine has the weights, or will have them once they are downloaded."""
        return []

    def load_module(self, dtype: "torch.dtype") -> "torch.nn.Module":
        """The whole model as transformers has it, for the fallback."""
        raise NotImplementedError(f"a {type(self).__name__} can't run on the fallback")

    def load_tokenizer(self) -> Any:
        """The tokenizer as transformers has it, with the model's chat template."""
        raise NotImplementedError(f"a {type(self).__name__} has no tokenizer")

    def description_digest(self) -> str:
        """Changes if the configs, the tokenizer or a template is edited."""
        return self.identity
