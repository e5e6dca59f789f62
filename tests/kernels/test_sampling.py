"""The native sampler, against the torch reference and against transformers' filters."""

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as filters

from tokenlift_kernels.reference import ReferenceBackend, gumbel_noise
from tokenlift_kernels.state import NONE_ALLOWED, ForwardBatch, State

RULES = [
    {},
    {"temperature": 1.0},
    {"temperature": 1e-5},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 2.0, "top_p": 0.05},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 1.5, "top_k": 3},
    {"temperature": 1.5, "top_k": 900},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 1.0, "min_p": 1.0},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 1.0, "biases": {1: 9.0, 4: -100.0}},
    {"temperature": 1.0, "biases": {1: 30.0}, "stop_tokens": [1], "min_length": 7},
    {"temperature": 1.0, "biases": {1: 30.0}, "stop_tokens": [1], "min_length": 6},
    {"temperature": 1.0, "biases": {0: 9.0, 2: 9.0, 3: 9.0}, "repetition_penalty": 1.4},
    {"temperature": 1.0, "biases": {0: 9.0, 2: 9.0, 3: 9.0}, "presence_penalty": 1.5},
    {"temperature": 1.0, "biases": {0: 9.0, 2: 9.0, 3: 9.0}, "frequency_penalty": -0.7},
]


def draw(backend, logits, count, history=(0,), prompt_length=None, masks=None, **rules):
    """Sample once in each of `count` rows, which differ in their key alone."""
    state = State(count, len(history), 16)
    for row in range(count):
        state.write_tokens(row, history)
        key = row * 0x9E3779B97F4A7C15 % 2**64
        state.write_sampling(row, key=key, prompt_length=prompt_length or len(history), **rules)
    ones, output = backend.matrix(torch.ones(len(logits), 1)), backend.matrix(logits[:, None])
    run = backend.record(
        lambda ops: ops.linear(ops.select_logit_rows(ops.embed(ones)), output), state, count
    )
    chunks = ForwardBatch([(row, len(history) - 1, 1, 1) for row in range(count)])
    samples = run(chunks)(masks).wait().samples
    assert np.array_equal(state.tokens[:, len(history)], samples["token"].clip(0))
    return samples


def some_logits(size, spread=2.0):
    return torch.randn(size, generator=torch.Generator().manual_seed(size)) * spread


@pytest.mark.parametrize("size", [5, 1003])
@pytest.mark.parametrize("rules", RULES, ids=str)
def test_tokens_and_logprobs_match_the_reference(make_native, size, rules):
    rules = {**rules, "history": [0, 0, 4, 2, 2, 3], "prompt_length": 3, "num_logprobs": 5}
    native = draw(make_native(), some_logits(size), 100, **rules)
    reference = draw(ReferenceBackend(), some_logits(size), 100, **rules)
    for name in ("token", "top_tokens"):
        assert np.array_equal(native[name], reference[name])
    for name in ("logprob", "top_logprobs"):
        np.testing.assert_allclose(native[name], reference[name], atol=1e-5)


@pytest.mark.parametrize(
    "rules", [{}, {"top_p": 0.7}, {"top_k": 6}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.8}], ids=str
)
def test_tokens_follow_the_distribution_that_transformers_samples_from(make_native, rules):
    logits, count = some_logits(37, spread=1.0), 6000
    kinds = {
        "top_k": filters.TopKLogitsWarper,
        "top_p": filters.TopPLogitsWarper,
        "min_p": filters.MinPLogitsWarper,
    }
    scores = logits[None] / 0.8
    for name, value in rules.items():
        scores = kinds[name](value)(None, scores)
    expected = scores[0].softmax(-1).numpy() * count

    tokens = draw(make_native(), logits, count, temperature=0.8, **rules)["token"]
    seen, kept = np.bincount(tokens, minlength=len(logits)), expected > 0
    assert seen[~kept].sum() == 0
    chi_square, freedom = ((seen - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_square < freedom + 4.5 * (2 * freedom) ** 0.5


def test_noise_is_unrelated_between_neighbouring_positions_keys_and_tokens():
    def noise(key, position):
        return gumbel_noise(np.array(key, np.uint32), position, 50_000)

    base = noise([1, 2], 3)
    for other in [noise([1, 2], 4), noise([2, 2], 3), noise([1, 3], 3), np.roll(base, 1)]:
        assert abs(np.corrcoef(base, other)[0, 1]) < 0.02
    assert base.mean() == pytest.approx(np.euler_gamma, abs=0.02)


def test_the_lowest_id_wins_a_tie(make_native):
    logits = torch.zeros(100).index_fill(0, torch.tensor([70, 21, 22]), 1)
    sample = draw(make_native(), logits, 1, num_logprobs=4)[0]
    assert (sample["token"], sample["top_tokens"][:4].tolist()) == (21, [21, 22, 70, 0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("index", [0, 36])
def test_logits_that_are_not_finite_are_reported(make_native, value, index):
    logits = some_logits(37)
    logits[index] = value
    assert draw(make_native(), logits, 1, temperature=1.0, top_p=0.5)["token"][0] == -1


def test_barring_every_token_is_reported(make_native):
    samples = draw(make_native(), some_logits(2), 1, stop_tokens=[0, 1], min_length=5)
    assert samples["token"][0] == NONE_ALLOWED


def some_masks(count, size):
    """From nearly full to empty."""
    shares = np.linspace(0.95, 0, count)[:, None] ** 3
    bits = np.random.default_rng(size).random((count, -(-size // 32) * 32)) < shares
    return np.packbits(bits, axis=1, bitorder="little").view(np.uint32)


@pytest.mark.parametrize(
    "rules", [*RULES[::3], {"lists_scores": True, "biases": {1: 9.0}}], ids=str
)
def test_masks_match_the_reference_and_leave_logprobs_alone(make_native, rules):
    rules, logits = {**rules, "masks": some_masks(50, 1003), "num_logprobs": 3}, some_logits(1003)
    native = draw(make_native(), logits, 50, **rules)
    reference = draw(ReferenceBackend(), logits, 50, **rules)
    assert np.array_equal(native["token"], reference["token"])
    assert native["token"][-1] == NONE_ALLOWED
    logprobs = logits.log_softmax(0).tolist()
    for sample, expected, mask in zip(native[:30], reference, rules["masks"], strict=False):
        assert mask[sample["token"] // 32] >> sample["token"] % 32 & 1
        assert sample["logprob"] == pytest.approx(logprobs[sample["token"]], abs=1e-4)
        assert np.array_equal(sample["top_tokens"], expected["top_tokens"])
        np.testing.assert_allclose(sample["top_logprobs"], expected["top_logprobs"], atol=1e-4)
