"""The sampler in torch, for when Triton's fails the check. It sorts every row, and is slow."""

import math

import torch
from torch import Tensor

from tokenlift_kernels.cuda.state import rule_offset
from tokenlift_kernels.cuda.step import Step
from tokenlift_kernels.state import MAX_TOP_LOGPROBS, NONE_ALLOWED, NOT_FINITE, SAMPLING_ROW

_ROWS_AT_ONCE = 64  # bounds the memory
_WORD = 0xFFFFFFFF

_Rules = dict[str, Tensor]


def sample(out: Tensor, all_logits: Tensor, step: Step, masks: Tensor | None) -> None:
    num_rows, size = all_logits.shape
    for first in range(0, num_rows, _ROWS_AT_ONCE):
        own = slice(first, min(first + _ROWS_AT_ONCE, num_rows))
        logits, rows = all_logits[own].float(), step.logit_rows[own]
        lengths = step.logit_lengths[own].unsqueeze(1)
        rules = _fields(step.state.device_rules.index_select(0, rows))
        tokens = step.state.device_tokens.index_select(0, rows).long()
        scores = _adjust(logits, rules, tokens, lengths)
        if masks is not None:
            bits = masks[own, :, None] >> torch.arange(32, device=masks.device) & 1
            scores = scores.masked_fill(bits.flatten(1)[:, :size] == 0, -math.inf)
        chosen = _choose(scores, rules, lengths)
        chosen = torch.where(lengths < rules["prompt_length"], tokens.gather(1, lengths), chosen)
        chosen = chosen.where(logits.isfinite().all(1, keepdim=True), NOT_FINITE)

        log_mass, num_top = logits.logsumexp(1, keepdim=True), min(MAX_TOP_LOGPROBS, size)
        listed = scores.where(rules["lists_scores"] != 0, logits)
        top = listed.argsort(dim=1, descending=True, stable=True)[:, :num_top]
        numbers = out[own].view(torch.float32)
        out[own, :1], numbers[:, 1:2] = chosen, logits.gather(1, chosen.clamp(min=0)) - log_mass
        out[own, 2 : 2 + num_top] = top
        numbers[:, 2 + MAX_TOP_LOGPROBS :][:, :num_top] = listed.gather(1, top) - log_mass


def _fields(words: Tensor) -> _Rules:
    fields = {}
    for name in SAMPLING_ROW.names or ():
        kind, start = SAMPLING_ROW[name], rule_offset(name)
        field = words[:, start : start + kind.itemsize // 4]
        fields[name] = field.view(torch.float32) if kind.base.kind == "f" else field.long()
    return fields


def _adjust(logits: Tensor, rules: _Rules, tokens: Tensor, lengths: Tensor) -> Tensor:
    def indices_of(of: Tensor) -> Tensor:
        return torch.arange(of.shape[1], device=of.device)

    def tally(ids: Tensor, amounts: Tensor) -> Tensor:
        # A row keeps what earlier requests left past its counts, which may be out of range.
        ids = ids.clamp(0, logits.shape[1] - 1)
        return torch.zeros_like(logits).scatter_add_(1, ids, amounts.float())

    ids, stops = rules["bias_tokens"], rules["stop_tokens"]
    values = logits + tally(ids, rules["biases"] * (indices_of(ids) < rules["num_biases"]))
    is_known, penalty = indices_of(tokens) < lengths, rules["repetition_penalty"]
    repeated = torch.where(values > 0, values / penalty, values * penalty)
    values = torch.where(tally(tokens, is_known) > 0, repeated, values)
    counts = tally(tokens, is_known & (indices_of(tokens) >= rules["prompt_length"]))
    values -= rules["presence_penalty"] * (counts > 0) + rules["frequency_penalty"] * counts
    is_barred = (indices_of(stops) < rules["num_stop_tokens"]) & (lengths < rules["min_length"])
    return values.masked_fill(tally(stops, is_barred) > 0, -math.inf)


def _choose(logits: Tensor, rules: _Rules, positions: Tensor) -> Tensor:
    peak, greedy = logits.max(1, keepdim=True)
    scores, size = (logits - peak) / rules["temperature"], logits.shape[1]
    ranked = scores.sort(1, descending=True).values
    floor = ranked.gather(1, rules["top_k"].where(rules["top_k"] > 0, size).clamp(max=size) - 1)
    masses = ranked.masked_fill(ranked < floor, -math.inf).softmax(1).cumsum(1)
    num_short = (masses < rules["top_p"]).sum(1, keepdim=True).where(rules["top_p"] < 1, size)
    floor = floor.maximum(ranked.gather(1, num_short.clamp(max=size - 1)))
    floor = floor.maximum(rules["min_p"].log())
    noisy = (scores + _noise(rules["key"], positions, size)).masked_fill(scores < floor, -math.inf)
    chosen = torch.where(rules["temperature"] == 0, greedy, noisy.argmax(1, keepdim=True))
    return chosen.where(peak.isfinite(), NOT_FINITE).masked_fill(peak == -math.inf, NONE_ALLOWED)


def _noise(keys: Tensor, positions: Tensor, size: int) -> Tensor:
    low, high = (keys & _WORD).chunk(2, dim=1)
    offset = _scramble(low ^ _scramble(high + positions))
    ids = torch.arange(size, device=keys.device)
    bits = _scramble(_scramble(ids + offset) ^ _scramble(high ^ offset))
    return -(-(((bits >> 9) + 0.5) * 2.0**-23).log()).log()


def _scramble(x: Tensor) -> Tensor:
    """On the low 32 bits of int64, since torch has no arithmetic for uint32."""
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x7FEB352D & _WORD
    x = (x ^ (x >> 15)) * (0x846CA68B - 2**32) & _WORD
    return x ^ (x >> 16)
