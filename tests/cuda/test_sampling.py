"""Both samplers on the device give the tokens that the CPU's gives."""

import numpy as np
import pytest
import torch

from tests.cuda.stand_ins import PLAIN_SHAPE, CountingDevice
from tests.kernels.test_sampling import RULES, some_logits, some_masks
from tokenlift_kernels.cpu import CpuBackend
from tokenlift_kernels.cuda import plain_sampling, sampling
from tokenlift_kernels.cuda.backend import Choice, CudaBackend
from tokenlift_kernels.cuda.kernels import Kernels
from tokenlift_kernels.cuda.step import PAGE_SIZE
from tokenlift_kernels.state import NONE_ALLOWED, ForwardBatch


@pytest.fixture(params=[sampling, plain_sampling], ids=["triton", "torch"])
def backend(request):
    choice = Choice(Kernels(sample=request.param.sample), uses_graphs=False)
    return CudaBackend(CountingDevice(), torch.float32, {PLAIN_SHAPE: choice})


def draw(backend, logits, all_rules, history=(0, 0, 4, 2, 2, 3), num_logits=1, masks=None):
    state = backend.state(len(all_rules), PAGE_SIZE, PAGE_SIZE)
    for row, rules in enumerate(all_rules):
        state.write_tokens(row, history)
        rules = {"prompt_length": 3, "num_logprobs": 2, **rules}
        state.write_sampling(row, key=row * 0x9E3779B97F4A7C15 % 2**64, **rules)
    ones, one = backend.matrix(torch.ones(len(logits), 16)), backend.constant(torch.ones(16))
    output = backend.matrix(torch.nn.functional.pad(logits[:, None], (0, 15)))

    def forward(ops):
        return ops.linear(ops.rms_norm(ops.select_logit_rows(ops.embed(ones)), one, 0.0), output)

    run = backend.record(forward, state, len(all_rules) * num_logits, PLAIN_SHAPE)
    span = len(history) - num_logits, num_logits, num_logits
    chunks = ForwardBatch([(row, *span) for row in range(len(all_rules))])
    samples = run(chunks)(masks).wait().samples
    return samples, torch.as_tensor(getattr(state, "device_tokens", state.tokens)).cpu().numpy()


def assert_as_on_the_cpu(backend, *args, **options):
    found, found_rows = draw(backend, *args, **options)
    expected, expected_rows = draw(CpuBackend(1), *args, **options)
    assert found["token"].tolist() == expected["token"].tolist()
    assert np.array_equal(found_rows, expected_rows)
    found, expected = found[found["token"] >= 0], expected[found["token"] >= 0]
    assert np.array_equal(found["top_tokens"][:, :2], expected["top_tokens"][:, :2])
    np.testing.assert_allclose(found["logprob"], expected["logprob"], atol=1e-5)
    np.testing.assert_allclose(
        found["top_logprobs"][:, :2], expected["top_logprobs"][:, :2], atol=1e-5
    )
    return found["token"]


@pytest.mark.parametrize("size", [5, 9001])
def test_every_rule(backend, size):
    assert len(set(assert_as_on_the_cpu(backend, some_logits(size), RULES * 3))) > 3


def test_masks(backend):
    rules = [*RULES, {"lists_scores": True, "biases": {1: 9.0}}][::-1]
    masks = some_masks(len(rules), 9001)
    tokens = assert_as_on_the_cpu(backend, some_logits(9001), rules, masks=masks)
    assert len(rules) - 3 < len(tokens) < len(rules)  # the last masks are empty
    assert all(masks[row, token // 32] >> token % 32 & 1 for row, token in enumerate(tokens))


def test_ties_are_kept_together_and_the_lowest_id_wins(backend):
    rules = [{}, *({"temperature": 2.0, "top_k": k} for k in (1, 2, 30, 499))]
    rules += [{"temperature": 1.0, "top_p": p} for p in (0.01, 0.3, 0.9)]
    assert_as_on_the_cpu(backend, some_logits(500).round().clamp(max=3), rules * 3)


def test_top_k_over_a_wide_range_of_scores(backend):
    rules = [{"temperature": 1e3, "top_k": k, "stop_tokens": [7], "min_length": 9} for k in (9, 49)]
    assert_as_on_the_cpu(backend, some_logits(50) * 1e3, rules * 5)


def test_drafts_and_scored_prompts_see_the_tokens_as_they_were_sent(backend):
    rules = [{"frequency_penalty": 2.0, "temperature": 0.5}, {"prompt_length": 5}]
    assert_as_on_the_cpu(backend, some_logits(6), rules * 3, num_logits=4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_are_reported(backend, value):
    logits = some_logits(37)
    logits[36] = value
    samples, rows = draw(backend, logits, [{}, {"temperature": 1.0, "top_p": 0.5, "top_k": 3}])
    assert samples["token"].tolist() == [-1, -1] and rows.min() == 0


def test_barring_every_token_is_reported(backend):
    rules = [{"stop_tokens": range(5), "min_length": 9, "temperature": t} for t in (0.0, 1.0)]
    assert draw(backend, some_logits(5), rules)[0]["token"].tolist() == [NONE_ALLOWED] * 2
