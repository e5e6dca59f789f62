"""The sampler in Triton: a program for each row of logits, which scans it and never sorts.

reference.py states the same rules plainly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenlift_kernels import state
from tokenlift_kernels.cuda.state import RULE_WORDS, rule_offset
from tokenlift_kernels.cuda.step import Step

_BLOCK, _NUM_WARPS = tl.constexpr(4096), 16
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_MAX_BIASES, _MAX_STOPS = tl.constexpr(state.MAX_BIASES), tl.constexpr(state.MAX_STOP_TOKENS)
_MAX_TOP = tl.constexpr(state.MAX_TOP_LOGPROBS)
_NOT_FINITE, _NONE_ALLOWED = tl.constexpr(state.NOT_FINITE), tl.constexpr(state.NONE_ALLOWED)
_RULE_WORDS, _SAMPLE_WORDS = tl.constexpr(RULE_WORDS), tl.constexpr(state.SAMPLE.itemsize // 4)


def _at(name: str) -> tl.constexpr:
    return tl.constexpr(rule_offset(name))


_KEY, _TEMPERATURE, _PROMPT_LENGTH = _at("key"), _at("temperature"), _at("prompt_length")
_TOP_K, _TOP_P, _MIN_P = _at("top_k"), _at("top_p"), _at("min_p")
_REPETITION, _PRESENCE = _at("repetition_penalty"), _at("presence_penalty")
_FREQUENCY, _NUM_LOGPROBS = _at("frequency_penalty"), _at("num_logprobs")
_MIN_LENGTH, _NUM_STOPS, _STOPS = _at("min_length"), _at("num_stop_tokens"), _at("stop_tokens")
_NUM_BIASES, _BIAS_TOKENS, _BIASES = _at("num_biases"), _at("bias_tokens"), _at("biases")
_LISTS_SCORES = _at("lists_scores")


def sample(out: Tensor, logits: Tensor, step: Step, masks: Tensor | None) -> None:
    """Writes a SAMPLE for each row, as int32 words."""
    scores = logits.new_empty(logits.shape, dtype=torch.float32)
    tokens, rules = step.state.device_tokens, step.state.device_rules
    _sample[(len(logits),)](
        out, logits, scores, step.logit_rows, step.logit_lengths, tokens, rules,
        out if masks is None else masks, 0 if masks is None else masks.shape[1],
        logits.shape[1], tokens.stride(0), num_warps=_NUM_WARPS, maxnreg=128,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["mask_words", "tokens_stride"], do_not_specialize_on_alignment=["all_rules"]
)
def _sample(
    all_out: tl.tensor,
    all_logits: tl.tensor,
    all_scores: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    all_tokens: tl.tensor,
    all_rules: tl.tensor,
    masks: tl.tensor,
    mask_words: tl.tensor,
    size: tl.tensor,
    tokens_stride: tl.tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, length = tl.load(rows + index), tl.load(lengths + index).to(tl.int32)
    logits, scores = all_logits + index * size, all_scores + index * size
    tokens, rules = all_tokens + row * tokens_stride, all_rules + row * _RULE_WORDS
    token = tl.full([], _NOT_FINITE, tl.int32)
    if _adjust(scores, logits, size, rules, tokens, length):
        if mask_words > 0:
            _mask(scores, size, masks + index * mask_words)
        if length < tl.load(rules + _PROMPT_LENGTH):
            token = tl.load(tokens + length)
        else:
            token = _choose(scores, size, rules, length)
    out, num_top = all_out + index * _SAMPLE_WORDS, tl.load(rules + _NUM_LOGPROBS)
    tl.store(out, token)
    if (token >= 0) & (num_top >= 0):
        peak, _ = _best_after(logits, size, _INFINITY, -1)
        log_mass = peak + tl.log(_mass(logits, size, peak, 1.0, -_INFINITY, -_INFINITY))
        chosen = tl.load(logits + token).to(tl.float32) - log_mass
        tl.store(out + 1, chosen.to(tl.int32, bitcast=True))
        if tl.load(rules + _LISTS_SCORES) != 0:
            _list_top(out, scores, size, log_mass, tl.minimum(num_top, size))
        else:
            _list_top(out, logits, size, log_mass, tl.minimum(num_top, size))


@triton.jit
def _mask(scores: tl.tensor, size: tl.tensor, words: tl.tensor) -> None:
    for first in range(0, size, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        bits = (tl.load(words + ids // 32, ids < size, other=-1) >> (ids % 32)) & 1
        tl.store(scores + ids, -_INFINITY, bits == 0)
    tl.debug_barrier()


@triton.jit
def _adjust(
    scores: tl.tensor,
    logits: tl.tensor,
    size: tl.tensor,
    rules: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """Fills `scores` with the logits after biases, penalties and bars. Says if all were finite."""
    is_penalized = (
        (_number(rules + _REPETITION) != 1)
        | (_number(rules + _PRESENCE) != 0)
        | (_number(rules + _FREQUENCY) != 0)
    )
    if is_penalized:
        _count(scores, size, tokens, tl.load(rules + _PROMPT_LENGTH), length)

    # A bias comes before the penalties, whose counts the scan below overwrites.
    entries = tl.arange(0, _MAX_BIASES)
    has_bias = entries < tl.load(rules + _NUM_BIASES)
    biased_tokens = tl.load(rules + _BIAS_TOKENS + entries, has_bias, other=0)
    biased = tl.load(logits + biased_tokens).to(tl.float32) + _number(rules + _BIASES + entries)
    biased = _penalize(biased, tl.load(scores + biased_tokens, is_penalized, other=0.0), rules)
    tl.debug_barrier()

    are_finite = tl.full([_BLOCK], 1, tl.int32)
    for first in range(0, size, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        values = tl.load(logits + ids, ids < size, other=0.0).to(tl.float32)
        are_finite &= (tl.abs(values) < _INFINITY).to(tl.int32)
        if is_penalized:
            values = _penalize(values, tl.load(scores + ids, ids < size, other=0.0), rules)
        tl.store(scores + ids, values, ids < size)
    tl.debug_barrier()
    tl.store(scores + biased_tokens, biased, has_bias)
    tl.debug_barrier()

    stops = tl.arange(0, _MAX_STOPS)
    is_barred = (stops < tl.load(rules + _NUM_STOPS)) & (length < tl.load(rules + _MIN_LENGTH))
    tl.store(scores + tl.load(rules + _STOPS + stops, is_barred, other=0), -_INFINITY, is_barred)
    tl.debug_barrier()
    return tl.min(are_finite, 0) == 1


@triton.jit
def _count(
    counts: tl.tensor,
    size: tl.tensor,
    tokens: tl.tensor,
    prompt_length: tl.tensor,
    length: tl.tensor,
) -> None:
    """One for each time that a token is in the output, and a half if it is in the prompt."""
    lanes = tl.arange(0, _BLOCK)
    for first in range(0, size, _BLOCK):
        tl.store(counts + first + lanes, 0.0, first + lanes < size)
    tl.debug_barrier()
    for first in range(0, prompt_length, _BLOCK):
        is_there = first + lanes < prompt_length
        tl.store(counts + tl.load(tokens + first + lanes, is_there, other=0), 0.5, is_there)
    tl.debug_barrier()
    for first in range(prompt_length, length, _BLOCK):
        is_there = first + lanes < length
        tl.atomic_add(counts + tl.load(tokens + first + lanes, is_there, other=0), 1.0, is_there)
    tl.debug_barrier()


@triton.jit
def _penalize(values: tl.tensor, counts: tl.tensor, rules: tl.tensor) -> tl.tensor:
    repetition = _number(rules + _REPETITION)
    repeated = tl.where(values > 0, values / repetition, values * repetition)
    charge = _number(rules + _PRESENCE) + _number(rules + _FREQUENCY) * tl.floor(counts)
    return tl.where(counts > 0, repeated, values) - tl.where(counts >= 1, charge, 0.0)


@triton.jit
def _choose(scores: tl.tensor, size: tl.tensor, rules: tl.tensor, position: tl.tensor) -> tl.tensor:
    peak, token = _best_after(scores, size, _INFINITY, -1)
    temperature = _number(rules + _TEMPERATURE)
    if tl.abs(peak) == _INFINITY:
        token = tl.where(peak < 0, _NONE_ALLOWED, _NOT_FINITE)
    elif temperature != 0:
        token = _draw(scores, size, rules, position, peak, temperature)
    return token


@triton.jit
def _draw(
    scores: tl.tensor,
    size: tl.tensor,
    rules: tl.tensor,
    position: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
) -> tl.tensor:
    """Draws without the nucleus, and again among the likelier tokens if the winner is outside it.

    The noise stays the same, so the result is the winner within the nucleus.
    """
    top_k, top_p, min_p = tl.load(rules + _TOP_K), _number(rules + _TOP_P), _number(rules + _MIN_P)
    floor, nucleus = tl.full([], _LOWEST, tl.float32), tl.zeros([], tl.float32)
    above, sharpness = tl.full([], -_INFINITY, tl.float32), 1 / temperature
    if (top_k > 0) & (top_k < size):
        floor = _kth_largest(scores, size, top_k, peak)
    if top_p < 1:
        nucleus = top_p * _mass(scores, size, peak, sharpness, floor, above)
    if min_p > 0:
        floor = tl.maximum(floor, peak + temperature * tl.log(min_p))

    low, high = tl.load(rules + _KEY).to(tl.uint32), tl.load(rules + _KEY + 1).to(tl.uint32)
    offset = _scramble(low ^ _scramble(high + position.to(tl.uint32)))
    mask = _scramble(high ^ offset)
    token = tl.full([], -1, tl.int32)
    while token < 0:
        token = _noisy_best(scores, size, peak, sharpness, floor, above, offset, mask)
        above = tl.load(scores + token)
        if (top_p < 1) & (above < peak):  # noqa: SIM102 (`and` would not skip the scan)
            if _mass(scores, size, peak, sharpness, floor, above) >= nucleus:
                token = tl.full([], -1, tl.int32)
    return token


@triton.jit
def _noisy_best(
    scores: tl.tensor,
    size: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    above: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    best, best_ids = tl.full([_BLOCK], -_INFINITY, tl.float32), tl.zeros([_BLOCK], tl.int32)
    for first in range(0, size, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        values = tl.load(scores + ids, ids < size, other=-_INFINITY)
        bits = _scramble(_scramble(ids.to(tl.uint32) + offset) ^ mask)
        noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
        noisy = tl.where(values == peak, 0.0, (values - peak) * sharpness) + noise
        wins = (values >= floor) & (values > above) & (noisy > best)
        best, best_ids = tl.where(wins, noisy, best), tl.where(wins, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best, 0), best_ids, size), 0)


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _kth_largest(scores: tl.tensor, size: tl.tensor, k: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """Halves a range of scores. Each scan also draws the moved bound in to a score that exists."""
    low, high = tl.full([], _LOWEST, tl.float32), peak
    middle = peak - 8  # most vocabularies have a few dozen tokens above this
    while low < high:
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        counts = tl.zeros([_BLOCK], tl.int32)
        over, under = tl.full([_BLOCK], _INFINITY, tl.float32), tl.full([_BLOCK], low, tl.float32)
        for first in range(0, size, _BLOCK):
            ids = first + tl.arange(0, _BLOCK)
            values = tl.load(scores + ids, ids < size, other=-_INFINITY)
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
    best, best_ids = tl.full([_BLOCK], -_INFINITY, tl.float32), tl.zeros([_BLOCK], tl.int32)
    for first in range(0, size, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        values = tl.load(scores + ids, ids < size, other=-_INFINITY).to(tl.float32)
        is_later = (values < last_value) | ((values == last_value) & (ids > last_id))
        wins = is_later & (values > best)
        best, best_ids = tl.where(wins, values, best), tl.where(wins, ids, best_ids)
    value = tl.max(best, 0)
    return value, tl.min(tl.where(best == value, best_ids, size), 0)


@triton.jit
def _mass(
    scores: tl.tensor,
    size: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    above: tl.tensor,
) -> tl.tensor:
    masses = tl.zeros([_BLOCK], tl.float32)
    for first in range(0, size, _BLOCK):
        ids = first + tl.arange(0, _BLOCK)
        values = tl.load(scores + ids, ids < size, other=-_INFINITY).to(tl.float32)
        is_kept = (values >= floor) & (values > above)
        masses += tl.where(is_kept, tl.exp((values - peak) * sharpness), 0.0)
    return tl.sum(masses, 0)


@triton.jit
def _list_top(
    out: tl.tensor, values: tl.tensor, size: tl.tensor, log_mass: tl.tensor, count: tl.tensor
) -> None:
    value, token = tl.full([], _INFINITY, tl.float32), tl.full([], -1, tl.int32)
    for rank in range(count):
        value, token = _best_after(values, size, value, token)
        tl.store(out + 2 + rank, token)
        tl.store(out + 2 + _MAX_TOP + rank, (value - log_mass).to(tl.int32, bitcast=True))


@triton.jit
def _number(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
