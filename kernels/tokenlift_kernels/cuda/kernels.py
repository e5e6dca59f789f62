"""The kernels that a pass runs, and the candidates for each op, best first."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenlift_kernels.cuda import plain, plain_sampling
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.matrix import Experts, Matrix
from tokenlift_kernels.cuda.step import Attention, Step
from tokenlift_kernels.int8_cache import KvCache
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.recurrent import Recurrent, StateCache
from tokenlift_kernels.row_ops import ROW_OPS
from tokenlift_kernels.weight_types import WHOLE_OUTPUT

_ROW_REFERENCES = {name: op.reference for name, op in ROW_OPS.items()}


class Kernels(NamedTuple):
    add_and_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor] = (
        plain.add_and_norm
    )
    linear: Callable[[Tensor, Matrix], Tensor] = plain.linear
    rotate_and_store: Callable[[Tensor, Tensor, Tensor, Tensor, KvCache, bool], None] = (
        plain.rotate_and_store
    )
    decode_attention: Attention = plain.GatheredAttention()  # for steps of short chunks alone
    prompt_attention: Attention = plain.GatheredAttention()  # for any step
    experts: Callable[[Tensor, Tensor, Experts], Tensor] = plain.experts
    recurrent: Callable[[Tensor, Recurrent, StateCache, Step], Tensor] = plain.recurrent
    sample: Callable[[Tensor, Tensor, Step, Tensor | None], None] = plain_sampling.sample
    row_ops: Mapping[str, Callable[[Any, Tensor, Tensor], None]] = _ROW_REFERENCES

    def fit_in_graphs(self, shape: Shape) -> bool:
        """The plain torch kernels for experts and recurrent layers wait for the device."""
        if shape.is_eager or (shape.experts and self.experts is plain.experts):
            return False
        if shape.recurrent and self.recurrent is plain.recurrent:
            return False
        return self.decode_attention.is_capturable or self.prompt_attention.is_capturable

    def kernel(self, op: str) -> Any:
        return self.row_ops[op] if op in ROW_OPS else getattr(self, op)

    def with_kernel(self, op: str, kernel: Any) -> "Kernels":
        if op in ROW_OPS:
            return self._replace(row_ops={**self.row_ops, op: kernel})
        return self._replace(**{op: kernel})


# A kernel is loaded only when its turn comes, because its import may be what fails.
Maker = Callable[[Device], Any]


def ops_of(shape: Shape) -> list[str]:
    """The names of the ops that a model of this shape uses."""
    is_used = {"experts": shape.experts, "recurrent": shape.recurrent, "row_ops": False}
    return [*(field for field in Kernels._fields if is_used.get(field, True)), *shape.row_ops]


def candidates(
    op: str,
    preference: str,
    shape: Shape,
    dtype: torch.dtype,
    generation: int = 9,
) -> dict[str, Maker]:
    """The kernels for an op, by source, in order of trial. `generation` is the device's."""

    def module(name: str) -> Any:
        return import_module(f"{__package__}.{name}")

    def own(device: Device) -> Any:
        if op.endswith("attention"):
            is_wide = op == "prompt_attention"
            return module("attention").TritonAttention(shape, dtype, device, is_wide)
        if op == "linear":
            return module("matmul").TritonLinear(device)
        if op == "experts":
            return experts_with("triton_matmul")
        return getattr(module({"sample": "sampling", "recurrent": op}.get(op, "fused")), op)

    def experts_with(matmul: str) -> Any:
        return partial(module("experts").run_experts, getattr(module("experts"), matmul))

    found: dict[str, Maker] = {}
    if preference != "torch":
        # The libraries' ops have none of these.
        is_plain = not (
            shape.has_window or shape.has_softcap or shape.has_sinks or shape.other_heads
        )
        is_plain = is_plain and shape.head_size <= 256 and not shape.has_int8_cache
        if op == "experts" and _has_grouped_mm(shape, dtype, generation):
            found["grouped_mm"] = lambda _: experts_with("torch_matmul")
        if op == "linear" and _has_int4pack_mm(shape, dtype):
            found["int4pack_mm"] = lambda device: module("torch_matmul").TorchLinear(device)
        if op not in ROW_OPS or _may_be_fused(op):
            found["triton"] = own
        if op == "prompt_attention" and is_plain and dtype != torch.float32:
            # torch's FlashAttention doesn't use Hopper's tensor cores fully, and ours does.
            flash = {"flash": lambda device: module("flash").FlashAttention(shape, dtype, device)}
            found = found | flash if generation == 9 else flash | found
        # xformers' op compiles for each size that is no graph's.
        if op == "decode_attention" and is_plain and not shape.is_eager:
            other = {"xformers": lambda device: module("splitk").XformersAttention(shape, device)}
            found = other | found if preference == "xformers" else found | other
    return {**found, "torch": lambda _: Kernels().kernel(op)}


def _has_grouped_mm(shape: Shape, dtype: torch.dtype, generation: int) -> bool:
    """Elsewhere, torch's op copies the experts' row counts to the host, which no graph can do."""
    is_aligned = shape.experts is not None and shape.experts.size % 8 == 0
    is_dense = not any(shape.expert_types)
    return is_aligned and is_dense and dtype == torch.bfloat16 and generation in (9, 10)


def _has_int4pack_mm(shape: Shape, dtype: torch.dtype) -> bool:
    is_grouped = (one.code == "int4" and one.group != WHOLE_OUTPUT for one in shape.weight_types)
    return dtype == torch.bfloat16 and any(is_grouped)


def _may_be_fused(row_op: str) -> bool:
    try:
        return hasattr(import_module(f"{__package__}.fused"), row_op)
    except ImportError:  # the check then tries the kernel, and reports this failure
        return True
