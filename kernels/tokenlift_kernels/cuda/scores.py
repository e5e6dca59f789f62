"""The sampler's first kernel: turns logits into scores, and sums up each block of the vocabulary.

It has a program for each block of each row, so that one request's row occupies the whole device.
"""

import triton
import triton.language as tl

from tokenlift_kernels import state
from tokenlift_kernels.cuda.state import RULE_WORDS, rule_offset


def field(name: str) -> tl.constexpr:
    return tl.constexpr(rule_offset(name))


BLOCK, INFINITY = tl.constexpr(4096), tl.constexpr(float("inf"))
WORDS_OF_RULES = tl.constexpr(RULE_WORDS)
TEMPERATURE, PROMPT_LENGTH = field("temperature"), field("prompt_length")
NUM_LOGPROBS = field("num_logprobs")
_KEY, _REPETITION = field("key"), field("repetition_penalty")
_PRESENCE, _FREQUENCY = field("presence_penalty"), field("frequency_penalty")
_MIN_LENGTH, _NUM_STOPS = field("min_length"), field("num_stop_tokens")
_STOPS, _NUM_BIASES = field("stop_tokens"), field("num_biases")
_BIAS_TOKENS, _BIASES = field("bias_tokens"), field("biases")
_MAX_BIASES, _MAX_STOPS = tl.constexpr(state.MAX_BIASES), tl.constexpr(state.MAX_STOP_TOKENS)

# A block's summary, in fp32, which holds any token's id exactly. Masses and noisy scores are
# relative to the block's own peak. A field is written only if the row's rules need it.
ARE_FINITE, PEAK, PEAK_ID, MASS, NOISY, NOISY_ID, LOGIT_PEAK, LOGIT_MASS, SUMMARY_WORDS = map(
    tl.constexpr, range(9)
)


@triton.jit(
    do_not_specialize=["mask_words", "tokens_stride"], do_not_specialize_on_alignment=["all_rules"]
)
def score_blocks(
    all_scores: tl.tensor,
    summaries: tl.tensor,
    all_logits: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    all_tokens: tl.tensor,
    all_rules: tl.tensor,
    masks: tl.tensor,
    mask_words: tl.tensor,
    size: tl.tensor,
    tokens_stride: tl.tensor,
) -> None:
    """A row of scores is a whole number of blocks, and is -inf past the vocabulary."""
    index, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    row, length = tl.load(rows + index), tl.load(lengths + index).to(tl.int32)
    logits, scores = all_logits + index * size, all_scores + index * tl.num_programs(1) * BLOCK
    tokens, rules = all_tokens + row * tokens_stride, all_rules + row * WORDS_OF_RULES
    summary = summaries + (index * tl.num_programs(1) + tl.program_id(1)) * SUMMARY_WORDS

    ids = first + tl.arange(0, BLOCK)
    values = tl.load(logits + ids, ids < size, other=-INFINITY).to(tl.float32)
    are_finite = tl.min(((tl.abs(values) < INFINITY) | (ids >= size)).to(tl.int32), 0)
    tl.store(summary + ARE_FINITE, are_finite.to(tl.float32))
    if tl.load(rules + NUM_LOGPROBS) >= 0:
        logit_peak = tl.max(values, 0)
        tl.store(summary + LOGIT_PEAK, logit_peak)
        tl.store(summary + LOGIT_MASS, tl.sum(tl.exp(values - logit_peak), 0))

    values = _adjust(values, scores, logits, first, rules, tokens, length)
    if mask_words > 0:
        words = tl.load(masks + index * mask_words + ids // 32, ids < size, other=0)
        values = tl.where((words >> (ids % 32)) & 1 == 1, values, -INFINITY)
    tl.store(scores + ids, values)

    peak, peak_id = best(values, ids)
    tl.store(summary + PEAK, peak)
    tl.store(summary + PEAK_ID, peak_id.to(tl.float32))
    temperature = number(rules + TEMPERATURE)
    if temperature != 0:
        tempered = temper(values, peak, 1 / temperature)
        noisy, noisy_id = best(tempered + noise(ids, rules, length), ids)
        tl.store(summary + MASS, tl.sum(tl.exp(tempered), 0))
        tl.store(summary + NOISY, noisy)
        tl.store(summary + NOISY_ID, noisy_id.to(tl.float32))


@triton.jit
def _adjust(
    values: tl.tensor,
    scratch: tl.tensor,
    logits: tl.tensor,
    first: tl.tensor,
    rules: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """A block's logits after biases, barred stop tokens and penalties.

    Those name their tokens by id, so they pass through this block of a row in memory.
    """
    own = scratch + first + tl.arange(0, BLOCK)
    num_biases = tl.load(rules + _NUM_BIASES)
    num_barred = tl.load(rules + _NUM_STOPS) * (length < tl.load(rules + _MIN_LENGTH))
    if num_biases + num_barred > 0:
        tl.store(own, values)
        tl.debug_barrier()
        entries = tl.arange(0, _MAX_BIASES)
        biased, is_biased = _in_block(rules + _BIAS_TOKENS, entries, num_biases, first)
        unbiased = tl.load(logits + biased, is_biased, other=0.0).to(tl.float32)
        tl.store(scratch + biased, unbiased + number(rules + _BIASES + entries), is_biased)
        tl.debug_barrier()
        barred, is_barred = _in_block(rules + _STOPS, tl.arange(0, _MAX_STOPS), num_barred, first)
        tl.store(scratch + barred, -INFINITY, is_barred)
        tl.debug_barrier()
        values = tl.load(own)
        tl.debug_barrier()

    repetition = number(rules + _REPETITION)
    presence, frequency = number(rules + _PRESENCE), number(rules + _FREQUENCY)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        counts = _count(scratch, first, tokens, tl.load(rules + PROMPT_LENGTH), length)
        repeated = tl.where(values > 0, values / repetition, values * repetition)
        charge = tl.where(counts >= 1, presence + frequency * tl.floor(counts), 0.0)
        values = tl.where(counts > 0, repeated, values) - charge
    return values


@triton.jit
def _count(
    scratch: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    prompt_length: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """One for each time that a token is in the output, and a half if it is in the prompt."""
    own, lanes = scratch + first + tl.arange(0, BLOCK), tl.arange(0, 1024)
    tl.store(own, 0.0)
    tl.debug_barrier()
    for start in range(0, prompt_length, 1024):
        ids, is_own = _in_block(tokens, start + lanes, prompt_length, first)
        tl.store(scratch + ids, 0.5, is_own)
    tl.debug_barrier()
    for start in range(prompt_length, length, 1024):
        ids, is_own = _in_block(tokens, start + lanes, length, first)
        tl.atomic_add(scratch + ids, 1.0, is_own, scope="cta")
    tl.debug_barrier()
    counts = tl.load(own)
    tl.debug_barrier()
    return counts


@triton.jit
def _in_block(
    ids: tl.tensor, entries: tl.tensor, count: tl.tensor, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Some entries of a list of `count` ids, and which of them lie in the block from `first`."""
    found = tl.load(ids + entries, entries < count, other=-1)
    return found, (found >= first) & (found < first + BLOCK)


@triton.jit
def best(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest value, and the lowest id that has it."""
    value = tl.max(values, 0)
    return value, tl.min(tl.where(values == value, ids, 2**24), 0)


@triton.jit
def temper(values: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """`(values - peak) * sharpness`, without the NaN that an infinity among them would give."""
    tempered = tl.where(values == peak, 0.0, (values - peak) * sharpness)
    return tl.where(values == -INFINITY, -INFINITY, tempered)


@triton.jit
def noise(ids: tl.tensor, rules: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Gumbel noise, which depends only on the request's key, the position and the token."""
    low, high = tl.load(rules + _KEY).to(tl.uint32), tl.load(rules + _KEY + 1).to(tl.uint32)
    offset = _scramble(low ^ _scramble(high + position.to(tl.uint32)))
    bits = _scramble(_scramble(ids.to(tl.uint32) + offset) ^ _scramble(high ^ offset))
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def number(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
