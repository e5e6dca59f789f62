"""Runs one kernel on the device, in a model's shapes, and compares it with the reference."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from tokenlift_kernels.cuda.backend import Choice, CudaBackend
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import PAGE_SIZE, Attention, Size, Step, new_step
from tokenlift_kernels.ops import Backend, CacheShape, Ops, Rows, Shape
from tokenlift_kernels.reference import ReferenceBackend, ReferenceOps, gate
from tokenlift_kernels.state import MAX_TOP_LOGPROBS, SAMPLE, Chunks, State

# Of a row's distance from the reference's, over that one's length: a few roundings.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}
_LENGTH, _NUM_ROWS = 10 * PAGE_SIZE, 5
_NUM_PAGES = _NUM_ROWS * _LENGTH // PAGE_SIZE
# Rows, starts, counts and logits: first tokens, ends of pages, drafts, and contexts that get split.
_SHORT_STEP = [(3, 0, 1, 1), (0, 630, 1, 1), (4, 63, 1, 1), (1, 253, 9, 9), (2, 1, 2, 2)]
_MIXED_STEP = [(2, 500, 1, 1), (0, 0, 70, 1), (4, 563, 21, 0), (1, 64, 3, 3)]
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
]


class Mismatch(Exception):
    pass


class Trials:
    """Each public method takes a set of kernels, and raises if the one that it names is wrong."""

    def __init__(self, device: Device, dtype: torch.dtype, shape: Shape) -> None:
        self._device, self._dtype, self._shape = device, dtype, shape
        self._dice = torch.Generator().manual_seed(0)

    def add_and_norm(self, kernels: Kernels) -> None:
        size = self._shape.hidden_size
        residual, delta, weight = self._random(5, size), self._random(5, size), self._random(size)
        sums = self._there(residual, torch.float32)
        out = kernels.add_and_norm(
            sums, self._there(delta), self._there(weight, torch.float32), 1.0
        )
        self._compare("the sum", sums, residual + delta)
        self._compare("the norm", out, ReferenceOps.rms_norm(residual + delta, weight, 1.0))

    def activate(self, kernels: Kernels) -> None:
        inputs = self._random(5, 2 * self._shape.mlp_size, scale=4)
        self._compare("the output", kernels.activate(self._there(inputs)), gate(inputs))

    def rotate_and_store(self, kernels: Kernels) -> None:
        self._attend(kernels, Kernels().prompt_attention, _MIXED_STEP)

    def decode_attention(self, kernels: Kernels) -> None:
        self._attend(kernels, kernels.decode_attention, _SHORT_STEP)

    def prompt_attention(self, kernels: Kernels) -> None:
        self._attend(kernels, kernels.prompt_attention, _MIXED_STEP)

    def sample(self, kernels: Kernels) -> None:
        all_rules = [*_SAMPLING_RULES, *_SAMPLING_RULES[1:7], {}]
        state = DeviceState(self._device, len(all_rules), PAGE_SIZE, PAGE_SIZE)
        for row, rules in enumerate(all_rules):
            state.write_tokens(row, [0, 0, 4, 2, 2, 3, 9])
            common = {"prompt_length": 3, "num_logprobs": 3 if row else MAX_TOP_LOGPROBS}
            state.write_sampling(row, key=0x9E3779B97F4A7C15 * row % 2**64, **common | rules)
        chunks = np.array([(row, 5, 1, 1) for row in range(len(all_rules))], np.int32)
        logits = self._random(len(chunks), self._shape.vocab_size, scale=2)
        logits[-1, -1] = math.nan
        out = state.words.new_zeros(len(chunks), SAMPLE.itemsize // 4)
        kernels.sample(
            out, self._there(logits), self._step(state, chunks, Kernels().prompt_attention)
        )

        found = out.cpu().numpy().reshape(-1).view(SAMPLE)
        expected = ReferenceOps(state, chunks).sample(logits)
        for row, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            a, b = _numbers(ours, state, row), _numbers(theirs, state, row)
            if len(a) != len(b) or not np.allclose(a, b, rtol=0, atol=1e-3):
                raise Mismatch(f"under {all_rules[row]} it gave {ours}, and the reference {theirs}")

    def whole_pass(self, choice: Choice) -> None:
        """One layer between real matmuls. A graph is captured empty, and replayed on real steps."""
        seed = self._dice.get_state()
        backend = CudaBackend(self._device, self._dtype, {self._shape: choice})
        found = list(self._run_steps(backend))
        self._dice.set_state(seed)
        for ours, theirs in zip(found, self._run_steps(ReferenceBackend()), strict=True):
            self._compare(ours[0], ours[1], theirs[1])

    def _run_steps(self, backend: Backend) -> Iterator[tuple[str, Tensor]]:
        state, forward, cache = backend.state(_NUM_ROWS, _LENGTH, PAGE_SIZE), *self._layer(backend)
        run = backend.record(forward, state, 32, self._shape)
        for row in range(3):
            state.write_pages(row, 0, [7 - 3 * row])
            state.write_tokens(row, range(10 * row, 10 * row + 20))
            # The bias decides the next token, which only the device has when the next step starts.
            rules = {"biases": {50 + row: 100.0}, "num_logprobs": MAX_TOP_LOGPROBS}
            state.write_sampling(row, key=0, prompt_length=(20, 5, 3)[row], **rules)  # type: ignore[arg-type]
        steps = [
            [(0, 0, 20, 2), (1, 0, 5, 1), (2, 0, 3, 1)],
            [(2, 3, 1, 1), (0, 20, 1, 1), (1, 5, 1, 1)],
            [(1, 6, 1, 1), (2, 4, 1, 1), (0, 21, 1, 1)],
        ]
        for pending in [run(np.array(chunks, np.int32)) for chunks in steps]:
            samples = pending.wait().samples
            yield "the tokens", torch.from_numpy(samples["token"].copy())
            logprobs = np.column_stack([samples["logprob"], samples["top_logprobs"]])
            yield "the logprobs", torch.from_numpy(logprobs)
        yield "the cache", cache[:, -_NUM_PAGES:].flatten(3).flatten(0, 2)

    def _layer(self, backend: Backend) -> tuple[Callable[[Ops], Rows], Tensor]:
        shape = self._shape
        hidden, queries = shape.hidden_size, shape.num_heads * shape.head_size

        def matrix(num_outputs: int, num_inputs: int, gated: bool = False) -> object:
            weights = self._random(num_outputs, num_inputs, scale=num_inputs**-0.5)
            return backend.matrix(weights, gated)

        table, norm = backend.matrix(self._random(64, hidden)), backend.constant(torch.ones(hidden))
        qkv, mixing = matrix(self._qkv_width, hidden), matrix(hidden, queries)
        up, down, output = matrix(128, hidden, gated=True), matrix(hidden, 64), matrix(64, hidden)
        cos_sin = backend.constant(self._rotations())
        (cache,) = backend.caches(
            CacheShape(1, _NUM_PAGES, PAGE_SIZE, shape.num_kv_heads, shape.head_size, self._dtype)
        )

        def forward(ops: Ops) -> Rows:
            x = ops.embed(table)
            attended = ops.attention(ops.linear(ops.rms_norm(x, norm, 1e-5), qkv), cos_sin, cache)
            x = ops.linear(attended, mixing, add_to=x)
            x = ops.linear(ops.linear(ops.rms_norm(x, norm, 1e-5), up), down, add_to=x)
            return ops.linear(ops.rms_norm(ops.select_logit_rows(x), norm, 1e-5), output)

        return forward, cache

    def _attend(
        self, kernels: Kernels, attention: Attention, rows: list[tuple[int, int, int, int]]
    ) -> None:
        """On shuffled pages, whose free slots hold NaN."""
        shape, chunks = self._shape, np.array(rows, np.int32)
        state = DeviceState(self._device, _NUM_ROWS, _LENGTH, PAGE_SIZE)
        size = (2, 1 + _NUM_PAGES, PAGE_SIZE, shape.num_kv_heads, shape.head_size)
        cache = torch.full(size, math.nan, dtype=self._dtype)
        pages = torch.randperm(_NUM_PAGES, generator=self._dice).view(_NUM_ROWS, -1)
        for row, start, _, _ in rows:
            state.write_pages(row, 0, pages[row].tolist())
            past = torch.arange(start)
            owned = torch.from_numpy(state.page_table[row])[past // PAGE_SIZE]
            cache[:, owned, past % PAGE_SIZE] = self._random(2, start, *size[3:]).to(self._dtype)
        qkv, cos_sin = self._random(int(chunks[:, 2].sum()), self._qkv_width), self._rotations()
        qkv[:, : shape.num_heads * shape.head_size] *= 2  # a few keys decide, so a lost one shows

        step, stored = self._step(state, chunks, attention), self._there(cache)
        heads = self._there(qkv).unflatten(1, (-1, shape.head_size))
        rotations = self._there(cos_sin, torch.float32)
        kernels.rotate_and_store(heads, rotations, step.positions, step.slots, stored)
        out = attention.prepare(step)(heads[:, : shape.num_heads], stored)
        expected = ReferenceOps(state, chunks).attention(qkv, cos_sin, cache)
        self._compare("the cache", *(one.flatten(3).nan_to_num(9) for one in (stored, cache)))
        self._compare("the output", out, expected)

    @property
    def _qkv_width(self) -> int:
        return (self._shape.num_heads + 2 * self._shape.num_kv_heads) * self._shape.head_size

    def _rotations(self) -> Tensor:
        angles = self._random(_LENGTH, self._shape.head_size // 2, scale=3)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def _step(self, state: DeviceState, chunks: Chunks, attention: Attention) -> Step:
        state.send_changes()
        size = Size(*chunks[:, 2:].sum(0).tolist())
        return new_step(self._device, state, chunks, size, attention)

    def _random(self, *size: int, scale: float = 1.0) -> Tensor:
        """In fp32, with values that the device's dtype holds exactly."""
        return (scale * torch.randn(size, generator=self._dice)).to(self._dtype).float()

    def _there(self, values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return values.to(self._device.torch_device, dtype or self._dtype, copy=True)

    def _compare(self, what: str, found: Tensor, expected: Tensor) -> None:
        found, tolerance = found.cpu().float(), _TOLERANCE[self._dtype] * found.is_floating_point()
        lengths = expected.float().norm(dim=-1).clamp(min=1e-6)
        error = float(((found - expected).norm(dim=-1) / lengths).max())
        if not error <= tolerance:
            raise Mismatch(f"{what} is off by {error:.2g} of the reference, past {tolerance:g}")


def _numbers(sample: np.void, state: State, row: int) -> list[float]:
    """The fields that the row's rules ask for."""
    count = state.sampling[row]["num_logprobs"]
    top = [*sample["top_tokens"][:count], *sample["top_logprobs"][:count]]
    return [sample["token"], sample["logprob"], *top] if sample["token"] >= 0 else [-1]
