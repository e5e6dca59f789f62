"""Checks and times every candidate for attention, also those that a server would pass over."""

import importlib.util
from collections.abc import Iterator

import torch

from tokenlift.engine.roofline import best_s
from tokenlift.selftest.report import Row
from tokenlift_kernels.cuda.check import fault_of
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.kernels import candidates
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import PAGE_SIZE, Attention, Size, new_step
from tokenlift_kernels.cuda.trials import Trials
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.state import ForwardBatch


def attention_choices(
    device: Device, dtype: torch.dtype, shape: Shape, batch: tuple[int, int], prompt_length: int
) -> Iterator[Row]:
    """`batch` is a number of decoding requests, and their context."""
    loads = {
        "decode_attention": [(batch[1] - 1, 1)] * batch[0],
        "prompt_attention": [(0, prompt_length)],
    }
    for op, spans in loads.items():
        for source, make in candidates(op, "triton", shape, dtype).items():
            row: Row = {"op": op, "source": source, "requests": len(spans)}
            if source == "xformers" and not importlib.util.find_spec(source):
                yield row | {"skipped": "it is not installed"}
                continue
            try:
                attention = make(device)
                Trials(device, dtype, shape).run(op, attention)
                row["ms"] = 1000 * _time_s(device, dtype, shape, attention, spans)
            except Exception as error:  # a compiler, a driver and an import each raise their own
                row["fault"] = fault_of(error)
            yield row


def _time_s(
    device: Device,
    dtype: torch.dtype,
    shape: Shape,
    attention: Attention,
    spans: list[tuple[int, int]],
) -> float:
    num_pages = -(-sum(spans[0]) // PAGE_SIZE)
    state = DeviceState(device, len(spans), num_pages * PAGE_SIZE, PAGE_SIZE)
    for row in range(len(spans)):
        state.write_pages(row, 0, range(row * num_pages, (row + 1) * num_pages))
    state.send_changes()
    forward_batch = ForwardBatch((row, *span, 0) for row, span in enumerate(spans))
    num_tokens = forward_batch.num_tokens
    attend = attention.prepare(
        new_step(device, state, forward_batch, Size(num_tokens, 1), attention)
    )
    queries, cache = (
        torch.randn(*size, shape.head_size, dtype=dtype, device=device.torch_device)
        for size in [
            (num_tokens, shape.num_heads),
            (2, 1 + len(spans) * num_pages, PAGE_SIZE, shape.num_kv_heads),
        ]
    )
    return best_s(device, lambda: attend(queries, cache))
