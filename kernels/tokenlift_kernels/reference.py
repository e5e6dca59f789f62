"""The ops in plain torch: slow, easy to check by eye, and what other back ends must match."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.ops import CacheShape, Forward, HostBackend, Pass, Result, Sampler, Shape
from tokenlift_kernels.state import NONE_ALLOWED, NOT_FINITE, SAMPLE, Chunks, Masks, Samples, State


class _Matrix(NamedTuple):
    weights: Tensor
    gated: bool


class ReferenceBackend(HostBackend):
    name = "reference (torch)"

    def matrix(self, weights: Tensor, gated: bool = False) -> _Matrix:
        return _Matrix(weights.float(), gated)

    def caches(self, shape: CacheShape) -> list[Tensor]:
        size = (2, shape.num_pages, shape.page_size, shape.num_heads, shape.head_size)
        return [torch.zeros(size, dtype=shape.dtype) for _ in range(shape.num_layers)]

    def copy_page(self, cache: Tensor, source: int, target: int) -> None:
        cache[:, target] = cache[:, source]

    def record(
        self, forward: Forward, state: State, max_tokens: int, shape: Shape | None = None
    ) -> Pass:
        def run(chunks: Chunks) -> Sampler:
            state.check_not_abandoned()
            ops = ReferenceOps(state, chunks)
            logits = forward(ops)
            return lambda masks=None: Result(ops.sample(logits, masks))

        return run


class ReferenceOps:
    def __init__(self, state: State, chunks: Chunks) -> None:
        self._state = state
        self._chunks: list[list[int]] = chunks.tolist()
        self._places: list[tuple[int, int]] = []
        self._logit_rows: list[int] = []
        for row, start, count, num_logits in self._chunks:
            self._places += [(row, position) for position in range(start, start + count)]
            self._logit_rows += range(len(self._places) - num_logits, len(self._places))

    def embed(self, table: _Matrix) -> Tensor:
        return table.weights[[int(self._state.tokens[place]) for place in self._places]]

    @staticmethod
    def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight

    def linear(self, x: Tensor, weights: _Matrix, add_to: Tensor | None = None) -> Tensor:
        out = x @ weights.weights.T
        out = gate(out) if weights.gated else out
        return out if add_to is None else add_to + out

    def attention(self, qkv: Tensor, cos_sin: Tensor, cache: Tensor) -> Tensor:
        _, _, page_size, num_heads, head_size = cache.shape
        largest = torch.finfo(cache.dtype).max
        outputs, first = [], 0
        for row, start, count, _ in self._chunks:
            heads = qkv[first : first + count].reshape(count, -1, head_size)
            first += count
            positions = torch.arange(start + count)
            rotated = rotate(heads[:, :-num_heads], cos_sin[positions[start:], None])
            pages = torch.from_numpy(self._state.page_table[row])[positions // page_size]
            slots = positions % page_size
            new = torch.stack([rotated[:, -num_heads:], heads[:, -num_heads:]])
            cache[:, pages[start:], slots[start:]] = new.clamp(-largest, largest).to(cache.dtype)
            keys, values = cache[:, pages, slots].float().transpose(1, 2)
            attended = functional.scaled_dot_product_attention(
                rotated[:, :-num_heads].transpose(0, 1),
                keys,
                values,
                attn_mask=positions <= positions[start:, None],
                enable_gqa=True,
            )
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def select_logit_rows(self, x: Tensor) -> Tensor:
        return x[self._logit_rows]

    def sample(self, all_logits: Tensor, masks: Masks | None = None) -> Samples:
        samples = np.zeros(len(all_logits), SAMPLE)
        drafted = {row: self._state.tokens[row].copy() for row, *_ in self._chunks}
        for index, (sample, logits) in enumerate(zip(samples, all_logits, strict=True)):
            row, position = self._places[self._logit_rows[index]]
            rules, tokens, length = self._state.sampling[row], drafted[row], position + 1
            scores = _adjust(logits, rules, tokens[:length])
            if masks is not None:
                bits = np.unpackbits(masks[index].view(np.uint8), bitorder="little")
                scores[torch.from_numpy(bits[: len(scores)] == 0)] = -math.inf
            if not logits.isfinite().all():
                token = NOT_FINITE
            elif length < rules["prompt_length"]:
                token = int(tokens[length])
            else:
                token = _choose(scores, rules, length)
            if length >= rules["prompt_length"]:
                self._state.tokens[row, length] = max(token, 0)
            sample["token"] = token
            if token >= 0 and (num_top := min(rules["num_logprobs"], len(logits))) >= 0:
                listed, log_mass = scores if rules["lists_scores"] else logits, logits.logsumexp(-1)
                top = listed.argsort(descending=True, stable=True)[:num_top]
                sample["logprob"] = logits[token] - log_mass
                sample["top_tokens"][:num_top] = top.numpy()
                sample["top_logprobs"][:num_top] = (listed[top] - log_mass).numpy()
        return samples


def gate(gates_and_values: Tensor) -> Tensor:
    gates, values = gates_and_values.chunk(2, dim=-1)
    return functional.silu(gates) * values


def rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    (a, b), (cos, sin) = heads.chunk(2, dim=-1), cos_sin.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _adjust(logits: Tensor, rules: np.void, tokens: NDArray[np.int32]) -> Tensor:
    values = logits.numpy().copy()
    values[rules["bias_tokens"][: rules["num_biases"]]] += rules["biases"][: rules["num_biases"]]
    penalty = rules["repetition_penalty"]
    values[tokens] = np.where(values > 0, values / penalty, values * penalty)[tokens]
    counts = np.bincount(tokens[rules["prompt_length"] :], minlength=len(values))
    values -= rules["presence_penalty"] * (counts > 0) + rules["frequency_penalty"] * counts
    if len(tokens) < rules["min_length"]:
        values[rules["stop_tokens"][: rules["num_stop_tokens"]]] = -np.inf
    return torch.from_numpy(values)


def _choose(logits: Tensor, rules: np.void, position: int) -> int:
    """Temperature, then top-k, top-p and min-p, in transformers' order. Ties are kept together."""
    if not logits.max().isfinite():
        return NONE_ALLOWED if logits.max() < 0 else NOT_FINITE
    if rules["temperature"] == 0:
        return int(logits.argmax())
    scores = (logits - logits.max()).double() / float(rules["temperature"])
    ranked = scores.sort(descending=True).values
    if 0 < rules["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[rules["top_k"] - 1]]
    if rules["top_p"] < 1:
        num_short = int((ranked.softmax(-1).cumsum(-1) < float(rules["top_p"])).sum())
        ranked = ranked[: num_short + 1]
    floor = max(float(ranked[-1]), math.log(rules["min_p"]) if rules["min_p"] else -math.inf)
    noisy = scores + torch.from_numpy(gumbel_noise(rules["key"], position, len(logits)))
    return int(noisy.where(scores >= floor, -math.inf).argmax())


def gumbel_noise(key: NDArray[np.uint32], position: int, vocab_size: int) -> NDArray[np.float64]:
    """A hash of the key, the position and each token, mapped strictly inside (0, 1) in fp32."""
    offset = _scramble(key[:1] ^ _scramble(key[1:] + np.uint32(position)))
    mask = _scramble(key[1:] ^ offset)
    bits = _scramble(_scramble(np.arange(vocab_size, dtype=np.uint32) + offset) ^ mask)
    uniform: NDArray[np.float64] = ((bits >> 9) + 0.5) * 2.0**-23
    return -np.log(-np.log(uniform))


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B)
    return x ^ (x >> np.uint32(16))
