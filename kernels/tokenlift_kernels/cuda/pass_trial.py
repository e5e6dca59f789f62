"""Runs two layers of a model's shape on the device, and compares them with the reference."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from tokenlift_kernels.cuda.backend import Choice, CudaBackend
from tokenlift_kernels.cuda.bench import Bench, coded_like
from tokenlift_kernels.cuda.step import PAGE_SIZE
from tokenlift_kernels.experts import Expert, Router
from tokenlift_kernels.ops import (
    Backend,
    Cache,
    CacheShape,
    Experts,
    Forward,
    Matrix,
    Ops,
    Rows,
    StateCacheShape,
)
from tokenlift_kernels.reference import ReferenceBackend
from tokenlift_kernels.shapes import ExpertsShape, Routing
from tokenlift_kernels.state import ForwardBatch, Guess
from tokenlift_kernels.weight_types import WeightType
from tokenlift_kernels.weights import Weights

_NUM_PAGES = 5


class PassTrial(Bench):
    def run(self, choice: Choice) -> None:
        """A graph is captured on an empty step, and replayed on real ones."""
        seed = self._dice.get_state()
        backend = CudaBackend(self._device, self._dtype, {self._shape: choice})
        found = list(self._run_steps(backend))
        self._dice.set_state(seed)
        for ours, theirs in zip(found, self._run_steps(ReferenceBackend()), strict=True):
            self._compare(ours[0], ours[1], theirs[1], is_cached=ours[0] != "the tokens")

    def _run_steps(self, backend: Backend) -> Iterator[tuple[str, Tensor]]:
        shape, num_pages = self._shape, _NUM_PAGES
        dtype = torch.int8 if shape.has_int8_cache else self._dtype
        caches = backend.caches(
            CacheShape(2, num_pages, PAGE_SIZE, shape.num_kv_heads, shape.head_size, dtype)
        )
        for cache in caches:
            cache[:, -num_pages:] = self._random(2, num_pages, *cache.shape[2:])
        state = backend.state(3, 3 * PAGE_SIZE, PAGE_SIZE, num_groups=2)
        run = backend.record(self._model(backend, caches), state, 32, shape)
        for row, (length, pages) in enumerate([(124, [4, 0, 2]), (5, [3]), (3, [1])]):
            for group in (0, 1):
                state.write_pages(row, 0, pages, group)
            state.write_tokens(row, [(7 * row + index) % 50 for index in range(length)])
            # The bias decides the next token, which only the device has when the next step starts.
            biases = {50 + row: 100.0}
            state.write_sampling(row, key=0, prompt_length=length, biases=biases, num_logprobs=9)
        steps = [
            [(0, 106, 18, 2), (1, 0, 5, 1), (2, 0, 3, 1)],
            [(2, 3, 1, 1), (0, 124, 1, 1), (1, 5, 1, 1)],
        ]
        launched = [run(ForwardBatch(chunks))() for chunks in steps]
        # Row 0 has two of its three drafts rejected, so its next chunk moves back to another page.
        guesses = [Guess(0, 126, [50, 7, 50], [50, 7, 8, 9, 10]), Guess(1, 7, [51], [])]
        for row, first, drafts, _ in guesses:
            state.write_tokens(row, drafts, first)
        launched.append(run(ForwardBatch([(1, 6, 2, 2), (0, 125, 4, 4)]))())
        last = ForwardBatch([(0, 129, 2, 2), (2, 4, 1, 1), (1, 8, 1, 1)])
        launched.append(run(state.follow_drafts(last, guesses))())
        for pending in launched:
            samples = pending.wait().samples
            yield "the tokens", torch.from_numpy(samples["token"].copy())
            logprobs = np.column_stack([samples["logprob"], samples["top_logprobs"][:, :9]])
            yield "the logprobs", torch.from_numpy(logprobs)
        for cache in caches:
            yield "the cache", cache[:, -num_pages:].flatten(3)

    def _model(self, backend: Backend, caches: list[Cache]) -> Forward:
        """The second layer's cache shows what the first has made of each token."""
        hidden, queries = self._shape.hidden_size, self._shape.num_heads * self._shape.head_size
        kinds = cycle(self._shape.weight_types or [None])

        def matrix(
            num_outputs: int, num_inputs: int, gain: float = 1, gated: bool = False
        ) -> Matrix:
            return backend.matrix(self._weights(num_outputs, num_inputs, next(kinds), gain), gated)

        table, norm = backend.matrix(self._random(64, hidden)), backend.constant(torch.ones(hidden))
        qkv, mixing = matrix(self._shape.qkv_width, hidden), matrix(hidden, queries, gain=4)
        up, down, output = matrix(128, hidden, gated=True), matrix(hidden, 64), matrix(64, hidden)
        cos_sin = backend.constant(self._rotations(self._shape.head_size))

        experts, states = self._experts(backend), None
        if shape := self._shape.recurrent:
            layer = self._recurrent_weights(backend.constant)
            into = matrix(sum(shape.parts), hidden)
            out_of = matrix(hidden, shape.parts[2], gain=0.5)
            (states,) = backend.state_caches(
                StateCacheShape(1, _NUM_PAGES, PAGE_SIZE, shape, self._dtype)
            )

        def forward(ops: Ops) -> Rows:
            x = ops.embed(table)
            if states:
                mixed = ops.recurrent(
                    ops.linear(ops.rms_norm(x, norm, 1e-5), into), layer, states, 1
                )
                x = ops.linear(mixed, out_of, add_to=x)
            if experts:
                normed = ops.rms_norm(x, norm, 1e-5)
                x = ops.add(ops.experts(normed, normed, experts), x)
            for cache in caches:
                heads = ops.linear(ops.rms_norm(x, norm, 1e-5), qkv)
                x = ops.linear(ops.attention(heads, cos_sin, cache), mixing, add_to=x)
                x = ops.linear(ops.linear(ops.rms_norm(x, norm, 1e-5), up), down, add_to=x)
            return ops.linear(ops.rms_norm(ops.select_logit_rows(x), norm, 1e-5), output)

        return forward

    def _experts(self, backend: Backend) -> Experts | None:
        """Every token chooses them all, so that no rounding can change a choice."""
        if not self._shape.experts:
            return None
        hidden, zeros = self._shape.hidden_size, torch.zeros(2)
        router = Router(self._random(2, hidden, scale=hidden**-0.5), zeros, zeros, zeros + 1)
        kind = self._shape.expert_types[0]
        each = [
            Expert(self._weights(128, hidden, kind), self._weights(hidden, 64, kind)) for _ in zeros
        ]
        return backend.experts(ExpertsShape(Routing(2, 2), 64), router, each)

    def _weights(
        self, num_outputs: int, num_inputs: int, kind: WeightType | None, gain: float = 1
    ) -> Weights:
        weights = self._random(num_outputs, num_inputs, scale=gain * num_inputs**-0.5)
        return coded_like(weights, kind)
