"""The kernels that a pass runs, and the candidates for each place, best first."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenlift_kernels.cuda import plain, plain_sampling
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.matrix import Matrix
from tokenlift_kernels.cuda.step import Attention, Step
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.reference import ReferenceOps


class Kernels(NamedTuple):
    add_and_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor] = (
        plain.add_and_norm
    )
    norm_parts: Callable[[Tensor, Tensor, float], Tensor] = ReferenceOps.norm_parts
    linear: Callable[[Tensor, Matrix], Tensor] = plain.linear
    rotate_and_store: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None] = (
        plain.rotate_and_store
    )
    decode_attention: Attention = plain.GatheredAttention()  # for steps of short chunks alone
    prompt_attention: Attention = plain.GatheredAttention()  # for any step
    sample: Callable[[Tensor, Tensor, Step, Tensor | None], None] = plain_sampling.sample


# A kernel is loaded only when its turn comes, because its import may be what fails.
Maker = Callable[[Device], Any]


def places(shape: Shape) -> list[str]:
    """The fields of Kernels that a model of this shape uses."""
    return [place for place in Kernels._fields if place != "norm_parts" or shape.has_part_norms]


def candidates(place: str, preference: str, shape: Shape, dtype: torch.dtype) -> dict[str, Maker]:
    """For a field of Kernels, by source (flash, triton, xformers, torch), in order of trial."""

    def module(name: str) -> Any:
        return import_module(f"{__package__}.{name}")

    def own(device: Device) -> Any:
        if place.endswith("attention"):
            is_wide = place == "prompt_attention"
            return module("attention").TritonAttention(shape, dtype, device, is_wide)
        if place == "linear":
            return module("matmul").TritonLinear(device)
        return getattr(module("sampling" if place == "sample" else "fused"), place)

    found: dict[str, Maker] = {}
    if preference != "torch":
        is_plain = not (shape.has_window or shape.has_softcap)  # the libraries' ops have neither
        if place == "prompt_attention" and is_plain and dtype != torch.float32:
            found["flash"] = lambda device: module("flash").FlashAttention(shape, dtype, device)
        found["triton"] = own
        # xformers' op compiles for each size that is no graph's.
        if place == "decode_attention" and is_plain and not shape.is_eager:
            other: dict[str, Maker] = {"xformers": lambda _: module("splitk").XformersAttention()}
            found = other | found if preference == "xformers" else found | other
    return {**found, "torch": lambda _: getattr(Kernels(), place)}
