"""The ops in plain torch: slow, easy to check by eye, and what other back ends must match."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenlift_kernels.experts import Expert, Router, activate_clamped, mix, route
from tokenlift_kernels.int8_cache import KvCache, copy_kv_page, new_cache
from tokenlift_kernels.ops import (
    CacheShape,
    Forward,
    HostBackend,
    Pass,
    Result,
    Sampler,
    Shape,
    StateCacheShape,
)
from tokenlift_kernels.recurrent import Recurrent, StateCache, run_chunk
from tokenlift_kernels.row_ops import RowOp
from tokenlift_kernels.shapes import ExpertsShape
from tokenlift_kernels.state import (
    NONE_ALLOWED,
    NOT_FINITE,
    SAMPLE,
    ForwardBatch,
    Masks,
    Samples,
    State,
)
from tokenlift_kernels.weights import Weights, dense


class _Matrix(NamedTuple):
    weights: Tensor
    gated: bool
    gelu: bool
    bias: Tensor | None


class _Experts(NamedTuple):
    shape: ExpertsShape
    router: Router
    each: list[tuple[_Matrix, _Matrix]]  # up, without its activation, and down


class ReferenceBackend(HostBackend):
    name = numerics = "reference (torch)"

    def matrix(
        self,
        weights: Weights | list[Weights],
        gated: bool = False,
        gelu: bool = False,
        bias: Tensor | None = None,
    ) -> _Matrix:
        parts = weights if isinstance(weights, list) else [weights]
        return _Matrix(torch.cat([dense(part).float() for part in parts]), gated, gelu, bias)

    def packed(self, pack: Callable[[], _Matrix]) -> _Matrix:
        return pack()

    def experts(self, shape: ExpertsShape, router: Router, each: Iterable[Expert]) -> _Experts:
        matrices = [
            (self.matrix(one.up, bias=one.up_bias), self.matrix(one.down, bias=one.down_bias))
            for one in each
        ]
        return _Experts(shape, router, matrices)

    def caches(self, shape: CacheShape) -> list[KvCache]:
        size = (2, shape.num_pages, shape.page_size, shape.num_heads, shape.head_size)
        return [new_cache(size, shape.dtype, self.torch_device) for _ in range(shape.num_layers)]

    def state_caches(self, shape: StateCacheShape) -> list[StateCache]:
        sizes = shape.layer, shape.num_pages, shape.page_size, shape.dtype
        return [StateCache.zeros(*sizes) for _ in range(shape.num_layers)]

    def copy_page(self, cache: KvCache | StateCache, source: int, target: int) -> None:
        if isinstance(cache, StateCache):
            cache.copy_page(source, target)
        else:
            copy_kv_page(cache, source, target)

    def record(
        self, forward: Forward, state: State, max_tokens: int, shape: Shape | None = None
    ) -> Pass:
        def run(batch: ForwardBatch) -> Sampler:
            state.check_not_abandoned()
            ops = ReferenceOps(state, batch)
            logits = forward(ops)
            return lambda masks=None: Result(ops.sample(logits, masks))

        return run


class ReferenceOps:
    def __init__(self, state: State, batch: ForwardBatch) -> None:
        self._state = state
        self._batch = batch
        self._tokens: list[tuple[int, int]] = []
        self._logit_rows: list[int] = []
        for row, start, count, num_logits in self._batch:
            self._tokens += [(row, position) for position in range(start, start + count)]
            self._logit_rows += range(len(self._tokens) - num_logits, len(self._tokens))

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        rows, positions = np.array(self._tokens, np.int64).reshape(-1, 2).T
        tokens = torch.from_numpy(self._state.tokens[rows, positions]).long()
        return tokens, torch.tensor(positions), torch.tensor(self._logit_rows, dtype=torch.int64)

    def embed(self, table: _Matrix, scale: float = 1.0, positions: _Matrix | None = None) -> Tensor:
        tokens, indices, _ = self.inputs()
        return scale * table.weights[tokens] + (positions.weights[indices] if positions else 0)

    @staticmethod
    def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight

    @staticmethod
    def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def apply(self, op: RowOp, x: Tensor) -> Tensor:
        op.reference(x, self.inputs()[1])
        return x

    def add(self, x: Tensor, add_to: Tensor) -> Tensor:
        return add_to + x

    @staticmethod
    def multiply(
        x: Tensor, factors: Tensor, first_column: int = 0, is_logistic: bool = False
    ) -> Tensor:
        own = factors[:, first_column : first_column + x.shape[1]]
        return x.mul_(own.sigmoid() if is_logistic else own)

    def experts(self, x: Tensor, routed_by: Tensor, experts: _Experts) -> Tensor:
        def run(expert: int, rows: Tensor) -> Tensor:
            up, down = experts.each[expert]
            return self.linear(activate_expert(self.linear(rows, up), experts.shape), down)

        return mix(x, *route(routed_by, experts.router, experts.shape.routing), run)

    def recurrent(self, x: Tensor, layer: Recurrent, cache: StateCache, group: int) -> Tensor:
        tables, each = self._state.page_tables[group], x.split(self._batch.counts.tolist())
        chunks = zip(self._batch, each, strict=True)
        return torch.cat(
            [
                run_chunk(own, layer, cache, tables[row].tolist(), start)
                for (row, start, *_), own in chunks
            ]
        )

    def call(
        self, function: Callable[[Tensor], Tensor], x: Tensor, width: int | None = None
    ) -> Tensor:
        return function(x)

    def linear(self, x: Tensor, weights: _Matrix, add_to: Tensor | None = None) -> Tensor:
        out = functional.linear(x, weights.weights, weights.bias)
        if weights.gated or weights.gelu:
            out = activate(out, weights.gated, weights.gelu)
        return out if add_to is None else add_to + out

    def logits(self, x: Tensor, head: _Matrix) -> Tensor:
        return self.linear(x, head)

    def attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        cache: KvCache,
        window: int = 0,
        softcap: float = 0.0,
        group: int = 0,
        sinks: Tensor | None = None,
        stores: bool = True,
    ) -> Tensor:
        _, _, page_size, num_heads, head_size = cache.shape
        outputs, first = [], 0
        for row, start, count, _ in self._batch:
            heads = qkv[first : first + count].float().reshape(count, -1, head_size)
            first += count
            first_seen = max(0, start + 1 - window) if window else 0
            positions, own = torch.arange(first_seen, start + count), slice(-count, None)
            rotated = rotate(heads, cos_sin[positions[own], None])
            pages = torch.from_numpy(self._state.page_tables[group, row])[positions // page_size]
            slots = positions % page_size
            if stores:
                new = torch.stack([rotated[:, -2 * num_heads : -num_heads], heads[:, -num_heads:]])
                if isinstance(cache, Tensor):
                    largest = torch.finfo(cache.dtype).max
                    new = new.clamp(-largest, largest).to(cache.dtype)
                cache[:, pages[own], slots[own]] = new
            keys, values = cache[:, pages, slots].float()
            queries = rotated[:, : -2 * num_heads] if stores else rotated
            offsets = positions[own] - first_seen
            outputs.append(attend(queries, keys, values, offsets, window, softcap, sinks))
        return torch.cat(outputs)

    def select_logit_rows(self, x: Tensor) -> Tensor:
        return x[self._logit_rows]

    def sample(self, all_logits: Tensor, masks: Masks | None = None) -> Samples:
        samples = np.zeros(len(all_logits), SAMPLE)
        drafted = {row: self._state.tokens[row].copy() for row, *_ in self._batch}
        for index, (sample, logits) in enumerate(zip(samples, all_logits, strict=True)):
            row, position = self._tokens[self._logit_rows[index]]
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


def activate(x: Tensor, gated: bool = True, gelu: bool = False) -> Tensor:
    gates, values = x.chunk(2, dim=-1) if gated else (x, 1)
    return (functional.gelu(gates, approximate="tanh") if gelu else functional.silu(gates)) * values


def activate_expert(x: Tensor, shape: ExpertsShape) -> Tensor:
    return activate_clamped(x, shape.clamp) if shape.clamp else activate(x, gelu=shape.gelu)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    window: int,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """From [tokens, heads, size] each, to [queries, heads * size]."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) / math.sqrt(keys.shape[2])
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores.where(is_seen(positions, len(keys), window), -math.inf)
    if sinks is not None:
        scores = torch.cat(
            [scores, sinks.view(*scores.shape[:2], 1, 1).expand_as(scores[..., :1])], -1
        )
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)


def is_seen(positions: Tensor, num_keys: int, window: int) -> Tensor:
    behind = positions.unsqueeze(1) - torch.arange(num_keys, device=positions.device)
    return (behind >= 0) & (behind < (window or num_keys))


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
    uniform = ((bits >> 9) + 0.5) * 2.0**-23
    return np.asarray(-np.log(-np.log(uniform)))


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> np.uint32(15))) * np.uint32(0x846CA68B)
    return x ^ (x >> np.uint32(16))
