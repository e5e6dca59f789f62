"""Experts, the delta rule and sinks on each instruction set, against the torch reference."""

import os

import pytest
import torch

from tests.kernels.test_ops import LENGTH, Probe, randn
from tokenlift_kernels.experts import Expert, Router
from tokenlift_kernels.ops import CacheShape, StateCacheShape
from tokenlift_kernels.recurrent import Recurrent
from tokenlift_kernels.reference import ReferenceBackend
from tokenlift_kernels.rounding import quantize
from tokenlift_kernels.shapes import NO_PAGE, Clamp, ExpertsShape, RecurrentShape, Routing

HIDDEN = 80
EXPERTS = {
    "one": ExpertsShape(Routing(1, 1), 8),
    "softmax": ExpertsShape(Routing(37, 5, normalizes=False), 27, gelu=True),
    "clamped": ExpertsShape(Routing(4, 2), 41, clamp=Clamp(2.0, 1.702), has_bias=True),
    "grouped": ExpertsShape(Routing(20, 6, True, True, 5, 2), 16),
}
RECURRENT = RecurrentShape(2, 6, 32, 48, 4)


def experts_probe(backend, shape, inputs, typed=lambda weights: weights, num_layers=1):
    count, size = shape.routing.num_experts, shape.size
    bias = 0.1 * shape.routing.is_logistic * randn(count, seed=3)
    router = Router(randn(count, HIDDEN, seed=1) / 6, randn(count, seed=2), bias, randn(count))
    each = [
        Expert(
            typed(randn(2 * size, HIDDEN, seed=n) / 4),
            typed(randn(HIDDEN, size, seed=n + count) / size),
            *(randn(2 * size, seed=n), randn(HIDDEN, seed=n)) * shape.has_bias,
        )
        for n in range(count)
    ]
    layer = backend.experts(shape, router, each)

    def forward(ops, x):
        for _ in range(num_layers):
            normed = ops.rms_norm(x, torch.ones(HIDDEN), 1e-5)
            x = ops.experts(normed, x, layer)
        return x

    return Probe(backend, inputs, forward)


@pytest.mark.parametrize("kind", EXPERTS)
def test_experts_match_the_reference(make_native, kind):
    native, reference = (
        experts_probe(backend, EXPERTS[kind], randn(400, HIDDEN))
        for backend in (make_native(), ReferenceBackend())
    )
    for count in (1, 7, 400):
        torch.testing.assert_close(
            native((0, 0, count)), reference((0, 0, count)), atol=1e-4, rtol=1e-4
        )


def test_experts_in_int8_differ_by_the_rounding_of_their_inputs_alone(make_native):
    found, expected = (
        experts_probe(backend, EXPERTS["clamped"], randn(99, HIDDEN), quantize)((0, 0, 99))
        for backend in (make_native(), ReferenceBackend())
    )
    assert 0 < ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.02


@pytest.mark.parametrize("kind", EXPERTS)
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(make_native, kind):
    inputs = randn(20, HIDDEN)
    clean = experts_probe(make_native(), EXPERTS[kind], inputs)((0, 0, 20))
    inputs[18, 3], inputs[19] = torch.inf, torch.nan
    dirty = experts_probe(make_native(), EXPERTS[kind], inputs)((0, 0, 20))
    assert torch.equal(dirty[:18], clean[:18]) and dirty[18:].isnan().all()


def test_threads_that_come_late_agree_on_each_layers_tasks(make_native):
    """With more threads than cores, some find later layers under way."""
    given = {"shape": EXPERTS["softmax"], "inputs": randn(9, HIDDEN), "num_layers": 60}
    expected = experts_probe(make_native(1), **given)((0, 0, 9))
    crowded = experts_probe(make_native(2 * os.cpu_count() + 1), **given)
    assert expected.isfinite().all()
    for _ in range(20):
        assert torch.equal(crowded((0, 0, 9)), expected)


def recurrent_probe(backend, dtype, shape=RECURRENT, inputs=None):
    inputs = randn(2 * LENGTH, sum(shape.parts)) if inputs is None else inputs
    taps, count = randn(shape.conv_width, shape.num_channels, seed=1) / 2, shape.num_value_heads
    rates, norm = torch.logspace(-3, 2, count), randn(shape.value_size, seed=2)
    layer = Recurrent(shape, taps, rates, 4 * randn(count, seed=3), norm, 1e-4)
    _, cache = backend.state_caches(StateCacheShape(2, 2 * 38, 16, shape, dtype))
    return Probe(backend, inputs, lambda ops, x: ops.recurrent(x, layer, cache, 0))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 5e-3)])
@pytest.mark.parametrize("shape", [RECURRENT, RecurrentShape(1, 1, 128, 128, 2)], ids=str)
def test_the_delta_rule_matches_the_reference(make_native, shape, dtype, tolerance):
    native = recurrent_probe(make_native(), dtype, shape)
    reference = recurrent_probe(ReferenceBackend(), torch.float32, shape)
    for batch in [
        [(0, 0, 150), (1, 0, 1)],
        [(1, 1, 31), (0, 150, 1)],
        [(0, 140, 5), (1, 32, 1)],  # the first has rolled back into the page before
    ]:
        found, expected = native(*batch), reference(*batch)
        assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance


def test_the_delta_rule_is_exact_on_a_token_that_repeats(make_native):
    """Equal keys at full strength are the worst case for the chunked form."""
    inputs = randn(1, sum(RECURRENT.parts)).repeat(100, 1)
    inputs[:, -12:-6], inputs[:, -6:] = 20.0, -20.0
    found, expected = (
        recurrent_probe(backend, torch.float32, inputs=inputs)((0, 0, 100))
        for backend in (make_native(), ReferenceBackend())
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("chunk", [1, 7, 16, 100])
def test_the_delta_rule_has_the_same_bits_however_it_is_chunked(make_native, chunk):
    unstored = recurrent_probe(make_native(3), torch.float16)
    unstored.state.page_tables[0] = NO_PAGE
    probe = recurrent_probe(make_native(1), torch.float16)
    spans = [(start, min(chunk, 200 - start)) for start in range(0, 200, chunk)]
    parts = [probe((1, *span), (0, *span))[span[1] :] for span in spans]
    assert torch.equal(torch.cat(parts), unstored((0, 0, 200)))


def test_a_chunk_whose_state_is_missing_is_an_error_not_a_crash(make_native):
    probe = recurrent_probe(make_native(), torch.float16)
    probe.state.page_tables[0, 0, 1] = NO_PAGE
    with pytest.raises(ValueError, match="state before a chunk"):
        probe((0, 32, 1))


@pytest.mark.parametrize(("size", "window"), [(16, 0), (512, 40)])
def test_sinks_and_a_layer_that_reads_anothers_cache_match(make_native, size, window):
    def run(backend):
        (cache,) = backend.caches(CacheShape(1, 38, 16, 2, size, torch.float32))
        cos_sin, sinks = randn(LENGTH, size, seed=1) / 2, 3 * randn(4, seed=2)

        def forward(ops, x):
            x = ops.attention(x, cos_sin, cache, window, sinks=sinks)
            return ops.attention(x, cos_sin, cache, window, stores=False)

        return Probe(backend, randn(300, 8 * size), forward)((0, 0, 300))

    torch.testing.assert_close(run(make_native()), run(ReferenceBackend()), atol=2e-5, rtol=1e-4)
