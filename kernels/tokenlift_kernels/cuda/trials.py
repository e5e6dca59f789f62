"""Runs one kernel on the device, in a model's shapes, and compares it with the reference."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenlift_kernels.cuda.bench import LENGTH, Bench, Mismatch, coded_like, in_fp32
from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.layer_trials import LayerTrials
from tokenlift_kernels.cuda.matrix import Matrix, on_device
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import PAGE_SIZE, Attention, send_masks
from tokenlift_kernels.int8_cache import Int8Cache, KvCache, round_heads
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.reference import ReferenceOps, rotate
from tokenlift_kernels.row_ops import EXAMPLE_POSITIONS, ROW_OPS
from tokenlift_kernels.state import MAX_TOP_LOGPROBS, SAMPLE, ForwardBatch, State

# Starts and counts: first tokens, ends of pages, drafts, and contexts that get split.
_SHORT_STEP = [(0, 1), (630, 1), (63, 1), (253, 9), (1, 2)]
_MIXED_STEP = [(500, 1), (0, 70), (563, 21), (64, 3)]
_LONG_STEP = [(70, 1), (130, 400), (9, 30), (0, 390)]
_LINEAR_ROWS = 3, 40, 257  # for each height of tile, and for cuBLAS
_WINDOW = 150  # it begins within a block, and leaves whole parts unseen
_SAMPLING_RULES: list[dict[str, object]] = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 2.0, "top_p": 0.1},
    {"temperature": 1.5, "top_k": 3},
    {"temperature": 3.0, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 1.0, "min_p": 0.5},
    {"biases": {1: 60.0, 2: 50.0}, "stop_tokens": [1], "min_length": 7},
    {"biases": {0: 90.0, 1: 50.0}, "repetition_penalty": 4.0},
    {"biases": {0: 50.0, 2: 80.0}, "presence_penalty": 20.0, "frequency_penalty": 15.0},
    {"prompt_length": 7},
    {"biases": {3: 9.0}, "lists_scores": True},
    {},
]


class Trials(Bench):
    def run(self, op: str, kernel: Any) -> None:
        """Raises if the kernel is wrong. Any op but a row op has a method of its name."""
        if op in ROW_OPS:
            self._row_op(op, kernel)
        elif op in ("experts", "recurrent"):
            getattr(LayerTrials(self._device, self._dtype, self._shape), op)(kernel)
        else:
            getattr(self, op)(Kernels().with_kernel(op, kernel))

    def add_and_norm(self, kernels: Kernels) -> None:
        size, has_bias = self._shape.hidden_size, self._shape.has_layer_norm
        residual, delta = self._random(5, size) + has_bias, self._random(5, size)
        weight, bias = self._random(size), self._random(size)
        sums, weight_there, bias_there = (
            self._there(x, torch.float32) for x in (residual, weight, bias)
        )
        out = kernels.add_and_norm(
            sums, self._there(delta), weight_there, 1.0, bias_there if has_bias else None
        )
        self._compare("the sum", sums, total := residual + delta)
        if has_bias:
            self._compare("the norm", out, ReferenceOps.layer_norm(total, weight, bias, 1.0))
        else:
            self._compare("the norm", out, ReferenceOps.rms_norm(total, weight, 1.0))

    def linear(self, kernels: Kernels) -> None:
        """The size of a matrix decides its tiles, so these are the model's own, and one is ragged.

        They are too large for the CPU's reference: the device multiplies them in fp32.
        """
        shape, hidden, random = self._shape, self._shape.hidden_size, self._random_there()
        matrices = [
            (self._shape.qkv_width, hidden, False, False, False),
            ((1 + shape.is_gated) * shape.mlp_size, hidden, shape.is_gated, shape.has_gelu, False),
            (hidden, shape.mlp_size, False, False, False),
            (77, 336, False, False, True),
        ]
        for kind, sizes in product(shape.weight_types or [None], matrices):
            num_outputs, num_inputs, gated, gelu, has_bias = sizes
            weights = coded_like(random(num_outputs, num_inputs).div_(num_inputs**0.5), kind)
            bias = random(num_outputs) if has_bias else None
            stored = on_device(weights, self._device.torch_device, self._dtype)
            matrix = Matrix(stored, gated, gelu, bias, self._dtype)
            x = 4 * random(_LINEAR_ROWS[-1], num_inputs)  # so the activation's tails are tried
            expected = in_fp32(x, matrix).cpu()
            for count in _LINEAR_ROWS:
                self._compare("the output", kernels.linear(x[:count], matrix), expected[:count])

    def rotate_and_store(self, kernels: Kernels) -> None:
        self._attend(kernels, None, _MIXED_STEP)

    def decode_attention(self, kernels: Kernels) -> None:
        self._attend(kernels, kernels.decode_attention, _SHORT_STEP)

    def prompt_attention(self, kernels: Kernels) -> None:
        self._attend(kernels, kernels.prompt_attention, _MIXED_STEP)
        if self._device.num_processors > 2:  # too slow for the interpreter
            self._attend(kernels, kernels.prompt_attention, _LONG_STEP)

    def sample(self, kernels: Kernels) -> None:
        all_rules = [*_SAMPLING_RULES, *_SAMPLING_RULES[1:7], {}]
        state = DeviceState(self._device, len(all_rules), PAGE_SIZE, PAGE_SIZE)
        for row, rules in enumerate(all_rules):
            state.write_tokens(row, [0, 0, 4, 2, 2, 3, 9])
            common = {"prompt_length": 3, "num_logprobs": 3 if row else MAX_TOP_LOGPROBS}
            state.write_sampling(row, key=0x9E3779B97F4A7C15 * row % 2**64, **common | rules)
        batch = ForwardBatch((row, 5, 1, 1) for row in range(len(all_rules)))
        logits = self._random(len(batch), self._shape.vocab_size, scale=2)
        logits[-1, -1] = math.nan
        size = len(batch), -(-self._shape.vocab_size // 32)
        masks = np.random.default_rng(0).integers(2**32, size=size, dtype=np.uint32)
        masks[: len(_SAMPLING_RULES) - 2], masks[len(_SAMPLING_RULES) - 1] = 2**32 - 1, 0
        out = state.words.new_zeros(len(batch), SAMPLE.itemsize // 4)
        step = self._step(state, batch, Kernels().prompt_attention)
        kernels.sample(out, self._there(logits), step, send_masks(self._device, masks))

        found = out.cpu().numpy().reshape(-1).view(SAMPLE)
        expected = ReferenceOps(state, batch).sample(logits, masks)
        for row, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            a, b = _numbers(ours, state, row), _numbers(theirs, state, row)
            if len(a) != len(b) or not np.allclose(a, b, rtol=0, atol=1e-3):
                raise Mismatch(f"under {all_rules[row]} it gave {ours}, and the reference {theirs}")

    def _row_op(self, name: str, kernel: Any) -> None:
        positions, device = torch.arange(1, EXAMPLE_POSITIONS, 3), self._device.torch_device
        for op, width in ROW_OPS[name].examples(self._shape, self._random):
            tables = {k: v.to(device) for k, v in vars(op).items() if isinstance(v, Tensor)}
            x = self._random(len(positions), width)
            kernel(replace(op, **tables), found := self._there(x), positions.to(device))
            op.reference(x, positions)
            self._compare("the output", found, x)

    def _attend(
        self, kernels: Kernels, attention: Attention | None, spans: list[tuple[int, int]]
    ) -> None:
        if self._device.num_processors > 2:  # more parts than are merged at once
            spans = [*spans, (LENGTH - 9, 1)]
        for shape in self._shape.by_heads:
            self._attend_with(shape, kernels, attention, spans)

    def _attend_with(
        self,
        shape: Shape,
        kernels: Kernels,
        attention: Attention | None,
        spans: list[tuple[int, int]],
    ) -> None:
        """On shuffled pages, whose free slots hold NaN."""
        batch = ForwardBatch((row, *span, 1) for row, span in enumerate(spans))
        state = DeviceState(self._device, len(spans), LENGTH, PAGE_SIZE)
        counts = [-(-sum(span) // PAGE_SIZE) for span in spans]
        size = (2, 1 + sum(counts), PAGE_SIZE, shape.num_kv_heads, shape.head_size)
        floats = torch.full(size, math.nan, dtype=self._dtype)
        for row, pages in enumerate(
            torch.randperm(sum(counts), generator=self._dice).split(counts)
        ):
            state.write_pages(row, 0, pages.tolist())
            past = torch.arange(spans[row][0])
            owned = torch.from_numpy(state.page_tables[0, row])[past // PAGE_SIZE]
            floats[:, owned, past % PAGE_SIZE] = self._random(2, len(past), *size[3:]).to(
                self._dtype
            )
        qkv = self._random(batch.num_tokens, shape.qkv_width)
        cos_sin = self._rotations(shape.head_size)
        qkv[:, : shape.num_heads * shape.head_size] *= 2  # a few keys decide, so a lost one shows

        step = self._step(state, batch, attention or Kernels().prompt_attention)
        heads = self._there(qkv).unflatten(1, (-1, shape.head_size))
        cache, stored = self._caches(floats)
        rotations = self._there(cos_sin, torch.float32)
        kernels.rotate_and_store(heads, rotations, step.positions, step.slots, stored, True)
        sinks = 3 + self._random(shape.num_heads, scale=2) if shape.has_sinks else None
        queries = heads[:, : shape.num_heads]
        all_limits = [
            (window, 2.0 * shape.has_softcap) for window in {0, _WINDOW * shape.has_window}
        ]
        reference = ReferenceOps(state, batch)
        expected = [
            reference.attention(qkv, cos_sin, cache, *limits, sinks=sinks) for limits in all_limits
        ]
        rotated = rotate(qkv.view(heads.shape), cos_sin[step.positions.cpu(), None])
        self._compare("the queries", queries, rotated[:, : shape.num_heads])
        ours, theirs = (one[:].flatten(3).nan_to_num(9) for one in (stored, cache))
        self._compare("the cache", ours, theirs, is_cached=True)
        if shape.has_shared_kv:
            alone = self._there(qkv.view(heads.shape)[:, : shape.num_heads].contiguous())
            kernels.rotate_and_store(alone, rotations, step.positions, step.slots, stored, False)
            self._compare("the queries alone", alone, rotated[:, : shape.num_heads])
        for limits, wanted in zip(all_limits, expected, strict=True):
            if attention:
                own_sinks = None if sinks is None else self._there(sinks, torch.float32)
                found = attention.prepare(step)(queries, stored, *limits, own_sinks)
                self._compare("the output", found, wanted, is_cached=True)

    def _caches(self, floats: Tensor) -> tuple[KvCache, KvCache]:
        """With those contents: the reference's, and the device's."""
        if not self._shape.has_int8_cache:
            return floats, self._there(floats)
        rounded = round_heads(floats)
        return Int8Cache(*rounded), Int8Cache(*(self._there(one, one.dtype) for one in rounded))


def _numbers(sample: np.void, state: State, row: int) -> list[float]:
    """The fields that the row's rules ask for."""
    count = state.sampling[row]["num_logprobs"]
    top = [*sample["top_tokens"][:count], *sample["top_logprobs"][:count]]
    return [sample["token"], sample["logprob"], *top] if sample["token"] >= 0 else [sample["token"]]
