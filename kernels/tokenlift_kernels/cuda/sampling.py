"""The sampler in Triton. It never sorts: reference.py states the same rules plainly.

scores.py sums up each block of a row. A program for each row then chooses from those summaries,
and scans the row's scores only for top_k, top_p and the top logprobs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenlift_kernels import state
from tokenlift_kernels.cuda.scores import (
    ARE_FINITE,
    BLOCK,
    INFINITY,
    LOGIT_MASS,
    LOGIT_PEAK,
    MASS,
    NOISY,
    NOISY_ID,
    NUM_LOGPROBS,
    PEAK,
    PEAK_ID,
    PROMPT_LENGTH,
    SUMMARY_WORDS,
    TEMPERATURE,
    WORDS_OF_RULES,
    best,
    field,
    noise,
    number,
    score_blocks,
    temper,
)
from tokenlift_kernels.cuda.step import Step

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_MAX_TOP = tl.constexpr(state.MAX_TOP_LOGPROBS)
_NOT_FINITE, _NONE_ALLOWED = tl.constexpr(state.NOT_FINITE), tl.constexpr(state.NONE_ALLOWED)
_SAMPLE_WORDS = tl.constexpr(state.SAMPLE.itemsize // 4)
_TOP_K, _TOP_P, _MIN_P = field("top_k"), field("top_p"), field("min_p")
_LISTS_SCORES = field("lists_scores")
_STAGES = tl.constexpr(4)  # a scan loads blocks ahead, or it would wait for each in turn


def sample(out: Tensor, logits: Tensor, step: Step, masks: Tensor | None) -> None:
    """Writes a SAMPLE for each row, as int32 words."""
    (num_rows, size), rules = logits.shape, step.state.device_rules
    num_blocks, tokens = triton.cdiv(size, BLOCK.value), step.state.device_tokens
    scores = logits.new_empty(num_rows, num_blocks, BLOCK.value, dtype=torch.float32)
    summaries = scores.new_empty(num_rows, num_blocks, SUMMARY_WORDS.value)
    inputs = scores, summaries, logits, step.logit_rows, step.logit_lengths, tokens, rules
    score_blocks[num_rows, num_blocks](
        *inputs, out if masks is None else masks, 0 if masks is None else masks.shape[1],
        size, tokens.stride(0), num_warps=8,
    )  # fmt: skip
    _sample[(num_rows,)](
        out, *inputs, size, tokens.stride(0), triton.next_power_of_2(num_blocks),
        num_warps=16, maxnreg=128,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens_stride"], do_not_specialize_on_alignment=["all_rules"])
def _sample(
    all_out: tl.tensor,
    all_scores: tl.tensor,
    all_summaries: tl.tensor,
    all_logits: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    all_tokens: tl.tensor,
    all_rules: tl.tensor,
    size: tl.tensor,
    tokens_stride: tl.tensor,
    MAX_BLOCKS: tl.constexpr,
) -> None:
    index, num_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(size, BLOCK)
    row, length = tl.load(rows + index), tl.load(lengths + index).to(tl.int32)
    logits, scores = all_logits + index * size, all_scores + index * num_blocks * BLOCK
    rules, blocks = all_rules + row * WORDS_OF_RULES, tl.arange(0, MAX_BLOCKS)
    summaries = all_summaries + (index * num_blocks + blocks) * SUMMARY_WORDS
    is_block = blocks < num_blocks

    token = tl.full([], _NOT_FINITE, tl.int32)
    if tl.min(tl.load(summaries + ARE_FINITE, is_block, other=1.0), 0) == 1:
        if length < tl.load(rules + PROMPT_LENGTH):
            token = tl.load(all_tokens + row * tokens_stride + length)
        else:
            token = _choose(scores, size, summaries, is_block, rules, length)
    out, num_top = all_out + index * _SAMPLE_WORDS, tl.load(rules + NUM_LOGPROBS)
    tl.store(out, token)
    if (token >= 0) & (num_top >= 0):
        peaks = tl.load(summaries + LOGIT_PEAK, is_block, other=-INFINITY)
        masses, peak = tl.load(summaries + LOGIT_MASS, is_block, other=0.0), tl.max(peaks, 0)
        log_mass = peak + tl.log(tl.sum(masses * tl.exp(peaks - peak), 0))
        chosen = tl.load(logits + token).to(tl.float32) - log_mass
        tl.store(out + 1, chosen.to(tl.int32, bitcast=True))
        if tl.load(rules + _LISTS_SCORES) != 0:
            _list_top(out, scores, size, log_mass, tl.minimum(num_top, size))
        else:
            _list_top(out, logits, size, log_mass, tl.minimum(num_top, size))


@triton.jit
def _choose(
    scores: tl.tensor,
    size: tl.tensor,
    summaries: tl.tensor,
    is_block: tl.tensor,
    rules: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:
    peaks = tl.load(summaries + PEAK, is_block, other=-INFINITY)
    peak, token = best(peaks, tl.load(summaries + PEAK_ID, is_block, other=0.0).to(tl.int32))
    temperature = number(rules + TEMPERATURE)
    if tl.abs(peak) == INFINITY:
        token = tl.where(peak < 0, _NONE_ALLOWED, _NOT_FINITE)
    elif temperature != 0:
        shifts = temper(peaks, peak, 1 / temperature)
        mass = tl.sum(tl.exp(shifts) * tl.load(summaries + MASS, is_block, other=0.0), 0)
        _, token = best(
            shifts + tl.load(summaries + NOISY, is_block, other=0.0),
            tl.load(summaries + NOISY_ID, is_block, other=0.0).to(tl.int32),
        )
        token = _filter(token, scores, size, rules, position, peak, mass)
    return token


@triton.jit
def _filter(
    token: tl.tensor,
    scores: tl.tensor,
    size: tl.tensor,
    rules: tl.tensor,
    position: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
) -> tl.tensor:
    """`token` was drawn without top_k, top_p or min_p. While they exclude the winner, draws again
    among the likelier tokens. The noise stays the same, so the result is the winner within them.
    """
    top_k, top_p, min_p = tl.load(rules + _TOP_K), number(rules + _TOP_P), number(rules + _MIN_P)
    temperature = number(rules + TEMPERATURE)
    floor, sharpness = tl.full([], _LOWEST, tl.float32), 1 / temperature
    score = tl.load(scores + token)
    if (top_k > 0) & (top_k < size) & (score < peak):
        floor = _kth_largest(scores, size, top_k, peak)
        if top_p < 1:
            mass = _mass(scores, size, peak, sharpness, floor, -INFINITY)
    if min_p > 0:
        floor = tl.maximum(floor, peak + temperature * tl.log(min_p))

    is_open = score < peak  # no filter excludes the likeliest token
    while is_open:
        is_open = score < floor
        if (top_p < 1) & (score >= floor):
            is_open = _mass(scores, size, peak, sharpness, floor, score) >= top_p * mass
        if is_open:
            token = _noisy_best(scores, size, peak, sharpness, floor, score, rules, position)
            score = tl.load(scores + token)
            is_open = score < peak
    return token


@triton.jit
def _noisy_best(
    scores: tl.tensor,
    size: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    above: tl.tensor,
    rules: tl.tensor,
    position: tl.tensor,
) -> tl.tensor:
    leaders, leader_ids = tl.full([BLOCK], -INFINITY, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in tl.range(0, size, BLOCK, num_stages=_STAGES):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(scores + ids)
        noisy = temper(values, peak, sharpness) + noise(ids, rules, position)
        wins = (values >= floor) & (values > above) & (noisy > leaders)
        leaders, leader_ids = tl.where(wins, noisy, leaders), tl.where(wins, ids, leader_ids)
    return best(leaders, leader_ids)[1]


@triton.jit
def _kth_largest(scores: tl.tensor, size: tl.tensor, k: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Halves a range of scores. Each scan also draws the moved bound in to a score that exists."""
    low, high = tl.full([], _LOWEST, tl.float32), peak
    middle = peak - 8  # most vocabularies have a few dozen tokens above this
    while low < high:
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        counts = tl.zeros([BLOCK], tl.int32)
        over, under = tl.full([BLOCK], INFINITY, tl.float32), tl.full([BLOCK], low, tl.float32)
        for first in tl.range(0, size, BLOCK, num_stages=_STAGES):
            ids = first + tl.arange(0, BLOCK)
            values = tl.load(scores + ids)
            counts += (values >= middle).to(tl.int32)
            over = tl.where(values >= middle, tl.minimum(over, values), over)
            under = tl.where(values < middle, tl.maximum(under, values), under)
        count = tl.sum(counts, 0)
        if count < k:
            high = tl.max(under, 0)
        else:
            low = tl.min(over, 0)
            high = tl.where(count == k, low, high)
        middle = tl.where(low == _LOWEST, 2 * high - peak, low / 2 + high / 2)
    return low


@triton.jit
def _best_after(
    scores: tl.tensor, size: tl.tensor, last_value: tl.tensor, last_id: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The next in order of falling score, then of rising id."""
    leaders, leader_ids = tl.full([BLOCK], -INFINITY, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, size, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(scores + ids, ids < size, other=-INFINITY).to(tl.float32)
        is_later = (values < last_value) | ((values == last_value) & (ids > last_id))
        wins = is_later & (values > leaders)
        leaders, leader_ids = tl.where(wins, values, leaders), tl.where(wins, ids, leader_ids)
    value, token = best(leaders, leader_ids)
    return value, token


@triton.jit
def _mass(
    scores: tl.tensor,
    size: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    above: tl.tensor,
) -> tl.tensor:
    masses = tl.zeros([BLOCK], tl.float32)
    for first in tl.range(0, size, BLOCK, num_stages=_STAGES):
        values = tl.load(scores + first + tl.arange(0, BLOCK))
        is_kept = (values >= floor) & (values > above)
        masses += tl.where(is_kept, tl.exp((values - peak) * sharpness), 0.0)
    return tl.sum(masses, 0)


@triton.jit
def _list_top(
    out: tl.tensor, values: tl.tensor, size: tl.tensor, log_mass: tl.tensor, count: tl.tensor
) -> None:
    value, token = tl.full([], INFINITY, tl.float32), tl.full([], -1, tl.int32)
    for rank in range(count):
        value, token = _best_after(values, size, value, token)
        tl.store(out + 2 + rank, token)
        tl.store(out + 2 + _MAX_TOP + rank, (value - log_mass).to(tl.int32, bitcast=True))
