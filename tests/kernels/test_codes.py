"""Quantized weights and the int8 cache on each instruction set, against the same sums in torch."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests.kernels.conftest import poisoned
from tests.kernels.test_dots import in_bytes
from tests.kernels.test_layers import EXPERTS, HIDDEN, experts_probe
from tests.kernels.test_ops import LENGTH, Probe, attention_probe, randn
from tokenlift_kernels.cpu import CpuBackend, instruction_sets
from tokenlift_kernels.reference import ReferenceBackend, activate
from tokenlift_kernels.rounding import quantize
from tokenlift_kernels.weight_types import FP8, INT4, WHOLE_OUTPUT
from tokenlift_kernels.weights import Plane, Quantized, input_runs

HALF, INT8 = torch.float16, torch.int8
# A code, its zero, and the dtype and group of each plane.
CODINGS = {
    "Q4_0": ("int4", 8, (HALF, 32)),
    "Q5_1": ("int5", 0, (HALF, 32), None, (HALF, 32)),
    "Q4_K": ("int4", 0, (HALF, 256), (INT8, 32), (HALF, 256), (INT8, 32)),
    "Q6_K": ("int6", 32, (HALF, 256), (INT8, 16)),
    "Q8_0": ("int8", 128, (HALF, 32)),
    "int8 by output": ("int8", 128, (torch.bfloat16, WHOLE_OUTPUT)),
    "AWQ": ("int4", 8, (torch.bfloat16, 192), None, (torch.bfloat16, 192), (INT8, 192)),
    "MXFP4": ("fp4", 0, (torch.float8_e8m0fnu, 32)),
    "FP8": ("fp8", 0, (torch.float32, 128)),
}
each_coding = pytest.mark.parametrize("coding", CODINGS)


@pytest.fixture(params=instruction_sets())
def backend(request):
    return CpuBackend(3, request.param, poisoned)


def coded(coding, outputs, inputs):
    """Every code occurs. Weights are near 1 over the root of the inputs."""
    (code, zero, *planes), dice = CODINGS[coding], torch.Generator().manual_seed(outputs)
    codes = torch.randint(1 << int(code[-1]), (outputs, inputs), generator=dice, dtype=torch.uint8)
    if code == "fp8":
        codes[codes & 127 == 127] = 126  # in place of NaN

    def plane(dtype, group):
        size = outputs, -(-inputs // group)
        if dtype == INT8:
            return Plane(torch.randint(-4, 5, size, generator=dice, dtype=dtype), group)
        values = (0.5 + torch.rand(size, generator=dice)) / inputs**0.5 / 2 ** int(code[-1])
        return Plane(values.to(dtype), group)

    return Quantized(code, codes, zero, *(one and plane(*one) for one in planes))


def probe(backend, x, weights, **options):
    matrix = backend.matrix(weights, **options)
    return Probe(backend, x, lambda ops, rows: ops.linear(rows, matrix))


@each_coding
@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(3, 7, False), (74, 618, True)])
def test_each_coding_gives_the_product_and_the_same_bits_in_any_batch(
    backend, coding, outputs, inputs, gated
):
    x, weights = randn(90, inputs), coded(coding, outputs, inputs)
    x[::2, 5] *= 100
    x[3] = 0
    bias = None if gated else randn(outputs, seed=2)
    expected = functional.linear(x if coding == "FP8" else in_bytes(x), weights.dequantize(), bias)
    native = probe(backend, x, weights, gated=gated, bias=bias)
    together = native((0, 0, 90))
    expected = activate(expected) if gated else expected
    torch.testing.assert_close(together, expected, atol=1e-3, rtol=1e-4)
    for count in range(1, 15):
        assert torch.equal(native((0, 5 * count, count)), together[5 * count : 6 * count])


@each_coding
def test_the_largest_codes_saturate_nothing(backend, coding):
    weights, signs = coded(coding, 2, 256), torch.tensor([[1.0], [-1.0]] * 6).expand(12, 256)
    weights.codes[0] = {"fp4": 7, "fp8": 126}.get(weights.code, weights.codes.max())
    weights.codes[1] = {"fp4": 15, "fp8": 254}.get(weights.code, 0)
    expected, native = signs @ weights.dequantize().T, probe(backend, signs, weights)
    for count in (2, 12):
        torch.testing.assert_close(native((0, 0, count)), expected[:count], atol=1e-4, rtol=1e-4)


@each_coding
def test_embeddings_come_back_as_they_were_stored(backend, coding):
    matrix = backend.matrix(table := coded(coding, 37, 300))
    out = Probe(backend, randn(37, 1), lambda ops, _: ops.embed(matrix))((0, 0, 37))
    torch.testing.assert_close(out, table.dequantize(), atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("kind", [INT4, FP8], ids=lambda kind: kind.name)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_its_own_row_and_output(backend, kind, bad):
    x, weights = randn(3, 70), randn(5, 70, seed=1)
    x[1, 69] = weights[2, 0] = bad
    expected = torch.ones(3, 5, dtype=torch.bool)
    expected[1] = expected[:, 2] = False
    assert torch.equal(probe(backend, x, quantize(weights, kind))((0, 0, 3)).isfinite(), expected)


def test_logits_keep_more_bits_of_inputs_beside_an_outlier(backend):
    x, weights = randn(90, 300), coded("Q6_K", 50, 300)
    x[:, 5] *= 100
    matrix, expected = backend.matrix(weights), x @ weights.dequantize().T
    precise = Probe(backend, x, lambda ops, rows: ops.logits(rows, matrix))
    found, rough = precise((0, 0, 90)), probe(backend, x, weights)((0, 0, 90))
    assert (found - expected).norm() < (rough - expected).norm() / 10
    for count in (1, 7):
        assert torch.equal(precise((0, 40, count)), found[40 : 40 + count])


def test_parts_of_different_types_lie_side_by_side(backend):
    parts = [coded("Q4_K", 37, 256), coded("Q6_K", 24, 256), randn(3, 256)]
    x, bias = randn(20, 256), randn(64, seed=1)
    alone = [
        probe(backend, x, part, bias=own)((0, 0, 20))
        for part, own in zip(parts, bias.split([37, 24, 3]), strict=True)
    ]
    assert torch.equal(probe(backend, x, parts, bias=bias)((0, 0, 20)), torch.cat(alone, dim=1))


@each_coding
def test_runs_of_inputs_keep_their_weights(coding):
    weights = coded(coding, 5, 768)
    wide, runs = weights.dequantize(), input_runs(weights, [672, 96], 96)
    assert torch.equal(runs.dequantize(), torch.cat([wide[:, 672:], wide[:, 96:192]], dim=1))


@pytest.mark.parametrize(("kind", "bound"), [(INT4, 0.09), (FP8, 0.03)], ids=["int4", "fp8"])
def test_rounding_at_load_loses_what_its_bits_allow(kind, bound):
    weights = randn(300, 200) * torch.logspace(-6, 3, 300)[:, None]
    weights[7] = 0
    kept, rounded = weights.clone(), quantize(weights, kind).dequantize()
    errors = (rounded - weights).norm(dim=1) / weights.norm(dim=1).clamp(min=1e-20)
    assert bound / 2 < errors.mean() < bound and errors.max() < 1.3 * bound
    assert torch.equal(weights, kept)


@pytest.mark.parametrize(("kind", "bound"), [(INT4, 0.02), (FP8, 1e-5)], ids=["int4", "fp8"])
def test_experts_differ_by_the_rounding_of_their_inputs_alone(make_native, kind, bound):
    found, expected = (
        experts_probe(one, EXPERTS["clamped"], randn(99, HIDDEN), lambda w: quantize(w, kind))(
            (0, 0, 99)
        )
        for one in (make_native(), ReferenceBackend())
    )
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < bound


def test_experts_with_different_zeros_are_an_error_not_a_wrong_sum(make_native):
    """A token's inputs are rounded once for all its experts, and hold the zero's share."""
    zeros = itertools.count()

    def typed(weights):
        return replace(quantize(weights, INT4), zero=next(zeros) % 16)

    with pytest.raises(ValueError, match="one type of weights"):
        experts_probe(make_native(), EXPERTS["clamped"], randn(9, HIDDEN), typed)


def test_a_plane_of_the_wrong_size_is_an_error_not_a_crash(backend):
    weights = coded("Q4_0", 4, 64)
    with pytest.raises(ValueError, match="wrong size"):
        backend.matrix(replace(weights, scales=Plane(weights.scales.values[:, :1], 32)))
    with pytest.raises(ValueError, match="no groups of that size"):
        backend.matrix(replace(weights, scales=Plane(weights.scales.values.repeat(1, 2), 16)))


class TestInt8Cache:
    @pytest.mark.parametrize("shape", [(9, 3, 64, 16), (2, 2, 80, 32)], ids=str)
    def test_it_matches_the_reference_on_shuffled_pages(self, make_native, shape):
        *heads, page_size = shape
        native, reference, exact = (
            attention_probe(backend, *heads, dtype, page_size)
            for backend, dtype in [
                (make_native(), INT8),
                (ReferenceBackend(), INT8),
                (ReferenceBackend(), torch.float32),
            ]
        )
        for batch in [[(0, 0, 255), (1, 0, 1)], [(0, 255, 45), (1, 1, 1)]]:
            found, expected = native(*batch), reference(*batch)
            assert (found - expected).norm() < (found - exact(*batch)).norm() / 20
            assert 0 < (found - exact(*batch)).norm() < 0.02 * expected.norm()

    @pytest.mark.parametrize("chunk", [1, 37])
    def test_it_has_the_same_bits_however_it_is_chunked(self, make_native, chunk):
        whole = attention_probe(make_native(3), 4, 2, 32, INT8)((0, 0, LENGTH))
        own = attention_probe(make_native(1), 4, 2, 32, INT8)
        parts = [own((0, start, min(chunk, LENGTH - start))) for start in range(0, LENGTH, chunk)]
        assert torch.equal(torch.cat(parts), whole)

    def test_a_later_nan_reaches_only_later_tokens(self, make_native):
        inputs = randn(20, 48)
        clean = attention_probe(make_native(), 1, 1, 16, INT8, inputs=inputs)((0, 0, 20))
        inputs[10, 20] = torch.nan
        dirty = attention_probe(make_native(), 1, 1, 16, INT8, inputs=inputs)((0, 0, 20))
        assert torch.equal(dirty[:10], clean[:10]) and dirty[10:].isnan().all()
