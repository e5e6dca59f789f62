"""The kernels that a pass runs, and the candidates for each place, best first."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenlift_kernels.cuda import plain, plain_sampling
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.step import Attention, Step
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.reference import ReferenceOps, activate


class Kernels(NamedTuple):
    add_and_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor] = (
        plain.add_and_norm
    )
    norm_parts: Callable[[Tensor, Tensor, float], Tensor] = ReferenceOps.norm_parts
    int8_linear: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor] = plain.int8_linear
    activate: Callable[[Tensor, bool, bool], Tensor] = activate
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
    is_used = {"norm_parts": shape.has_part_norms, "int8_linear": shape.is_int8}
    return [place for place in Kernels._fields if is_used.get(place, True)]


def candidates(place: str, preference: str, shape: Shape, dtype: torch.dtype) -> dict[str, Maker]:
    """For a field of Kernels, by source: triton, xformers or torch, from `preference` on."""

    def module(name: str) -> Any:
        return import_module(f"{__package__}.{name}")

    def own(device: Device) -> Any:
        if place.endswith("attention"):
            is_wide = place == "prompt_attention"
            return module("attention").TritonAttention(shape, dtype, device, is_wide)
        return getattr(
            module({"sample": "sampling", "int8_linear": "int8"}.get(place, "fused")), place
        )

    found: dict[str, Maker] = {}
    if preference != "torch":
        found["triton"] = own
        # xformers' op has no window and no cap here, and compiles for each size that is no graph's.
        is_plain = not (shape.has_window or shape.has_softcap or shape.is_eager)
        if place == "decode_attention" and is_plain:
            found = {} if preference == "xformers" else found
            found["xformers"] = lambda _: module("splitk").XformersAttention()
    return {**found, "torch": lambda _: getattr(Kernels(), place)}
