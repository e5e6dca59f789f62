"""Launches a forward pass, as a CUDA graph if one fits, and copies its samples to the host."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenlift_kernels.cuda.device import Device, Work
from tokenlift_kernels.cuda.device_ops import DeviceOps
from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import (
    MAX_SHORT_TOKENS,
    Attention,
    Size,
    Step,
    new_step,
    send_masks,
    stage,
    tables_of,
)
from tokenlift_kernels.ops import Forward, Pending, Result, Sampler
from tokenlift_kernels.state import SAMPLE, ForwardBatch, Masks

# A step is padded to the next of these. A larger one hides the time of its launches anyway.
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 1025, 64))
_MOST_DECODED = 512  # tokens, in a graph that has logits for each
_FREE_LOGIT_ROWS = 64  # they take no longer than reading the output layer does
_SAMPLE_WORDS = SAMPLE.itemsize // 4
_EMPTY_BATCH = ForwardBatch()


class _Graph(NamedTuple):
    step: Step  # it reads this one's tables
    logits: Tensor
    replay: Work


class DevicePass:
    """Only `Pending.wait` waits for the device."""

    def __init__(
        self,
        device: Device,
        kernels: Kernels,
        forward: Forward,
        state: DeviceState,
        max_tokens: int,
        is_recurrent: bool,
    ) -> None:
        self._size = partial(Size, lists_chunks=is_recurrent)
        self._device = device
        self._kernels = kernels
        self._forward = forward
        self._state = state
        self._samples = state.words.new_zeros(max_tokens, _SAMPLE_WORDS)
        self._sizes = sorted({min(size, max_tokens) for size in GRAPH_SIZES})
        self._most_decoded = min(_MOST_DECODED, max_tokens)
        self._graphs: dict[tuple[Attention, int], _Graph] = {}

    def capture(self) -> None:
        """Graphs share their memory, so each leaves its logits in one buffer outside it."""
        attention = self._kernels.decode_attention
        trial = self._logits(self._new_step(_EMPTY_BATCH, Size(1, 1, True), attention), attention)
        num_logits = (self._graph_size(*one).num_logits for one in self._wanted_graphs())
        logits = trial.new_empty(max(num_logits, default=0), trial.shape[1])
        for attention, count in self._wanted_graphs():
            step = self._new_step(
                _EMPTY_BATCH, size := self._graph_size(attention, count), attention
            )
            own = logits[: size.num_logits]
            replay = self._device.capture(partial(self._fill, step, attention, own))
            self._graphs[attention, count] = _Graph(step, logits, replay)

    def __call__(self, batch: ForwardBatch) -> Sampler:
        self._state.check_not_abandoned()
        if not len(batch):
            return lambda masks=None: Result(np.zeros(0, SAMPLE))
        num_tokens, num_logits = batch.num_tokens, batch.num_logits
        # xformers compiles for each number of tokens, so it gets none that no graph has.
        is_short = batch.counts.max() <= MAX_SHORT_TOKENS and num_tokens <= self._most_decoded
        attention = self._kernels.decode_attention if is_short else self._kernels.prompt_attention
        count = next((size for size in self._sizes if size >= num_tokens), num_tokens)

        started = self._device.mark()
        self._state.send_changes()
        size = self._graph_size(attention, count)
        if (graph := self._graphs.get((attention, count))) and num_logits <= size.num_logits:
            tables = tables_of(self._state, batch, size, attention)
            step, logits, replay = graph
            step.memory.copy_(stage(self._device, tables), non_blocking=True)
            step.move_back(batch)
            replay()
        else:
            step = self._new_step(batch, self._size(num_tokens, max(1, num_logits)), attention)
            step.move_back(batch)
            logits = self._logits(step, attention)
        return partial(self._sample, started, step, logits[:num_logits])

    def _sample(
        self, started: object, step: Step, logits: Tensor, masks: Masks | None = None
    ) -> Pending:
        count = len(logits)
        samples = self._samples[:count]
        if count:
            self._kernels.sample(samples, logits, step, send_masks(self._device, masks))
            # This comes last: it replaces drafts that the penalties of later positions read.
            self._state.words.index_copy_(
                0, step.output_offsets[:count], samples[:, 0].clamp(min=0)
            )
        staged = self._device.staging(count, _SAMPLE_WORDS, dtype=torch.int32)
        staged.copy_(samples, non_blocking=True)
        return _InFlight(self._device, staged, started, self._device.mark())

    def _graph_size(self, attention: Attention, count: int) -> Size:
        """Beside a prompt, a request has one row of logits, unless its prompt is scored."""
        is_short = attention is self._kernels.decode_attention
        most = count if is_short else max(len(self._state.tokens), _FREE_LOGIT_ROWS)
        return self._size(count, min(count, most), is_of_a_graph=True)

    def _wanted_graphs(self) -> Iterator[tuple[Attention, int]]:
        """The largest first, so that the others fit into its memory."""
        for count in reversed(self._sizes):
            if self._kernels.prompt_attention.is_capturable and count > MAX_SHORT_TOKENS:
                yield self._kernels.prompt_attention, count
            if self._kernels.decode_attention.is_capturable and count <= self._most_decoded:
                yield self._kernels.decode_attention, count

    def _new_step(self, batch: ForwardBatch, size: Size, attention: Attention) -> Step:
        return new_step(self._device, self._state, batch, size, attention)

    def _logits(self, step: Step, attention: Attention) -> Tensor:
        logits: Tensor = self._forward(DeviceOps(self._kernels, step, attention))
        return logits

    def _fill(self, step: Step, attention: Attention, out: Tensor) -> None:
        out.copy_(self._logits(step, attention))


class _InFlight(NamedTuple):
    device: Device
    samples: Tensor
    started: object
    ended: object

    def wait(self) -> Result:
        device_s = self.device.wait_s(self.started, self.ended)
        return Result(self.samples.numpy().reshape(-1).view(SAMPLE), device_s)
