"""The int8, int16 and bf16 dot products of each instruction set, against the same sums in torch."""

import pytest
import torch
from torch.nn import functional

from tests.kernels.conftest import poisoned
from tests.kernels.test_ops import Probe, randn
from tokenlift_kernels.cpu import CpuBackend, instruction_sets
from tokenlift_kernels.reference import activate
from tokenlift_kernels.rounding import quantize

SHAPES = [(1, 7, False), (101, 96, False), (74, 2500, True)]
HALF_TYPES = torch.bfloat16, torch.float16


@pytest.fixture(params=instruction_sets())
def backend(request):
    return CpuBackend(3, request.param, poisoned, multiplies_in_bfloat16=True)


@pytest.fixture(params=instruction_sets())
def in_int16(request):
    return CpuBackend(3, request.param, poisoned, multiplies_in_int16=True)


def probe(backend, x, weights, int8=False, **options):
    matrix = backend.matrix(quantize(weights) if int8 else weights, **options)
    return Probe(backend, x, lambda ops, rows: ops.linear(rows, matrix))


def in_bytes(x):
    """Each run of 32, rounded to 255 levels of its own."""
    blocks = functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    levels = (blocks * torch.full_like(peaks, 127).div(peaks)).round()
    return (levels * peaks / 127).flatten(1)[:, : x.shape[1]]


def test_a_quantized_weight_is_within_half_a_level_of_its_own_group():
    weights = randn(3000, 200) * torch.logspace(-6, 3, 3000)[:, None]
    weights[:, 128:] /= 50
    weights[7] = 0
    kept, quantized = weights.clone(), quantize(weights)
    level = (
        torch.cat(
            [part.abs().amax(1, keepdim=True).expand_as(part) for part in weights.split(128, 1)], 1
        )
        / 127
    )
    assert ((quantized.dequantize() - weights).abs() <= 0.501 * level).all()
    assert quantized.codes.min() == 128 - 127
    assert torch.equal(weights, kept)


@pytest.mark.parametrize(("outputs", "inputs", "gated"), SHAPES)
def test_int8_gives_the_product_of_what_was_rounded(backend, outputs, inputs, gated):
    x, weights = randn(150, inputs), 3 * randn(outputs, inputs, seed=1) / inputs**0.5
    x[::2, 5] *= 300
    x[3] = 0
    bias = None if gated else randn(outputs, seed=2)
    expected = functional.linear(in_bytes(x), quantize(weights).dequantize(), bias)
    expected = activate(expected) if gated else expected
    native = probe(backend, x, weights, gated=gated, bias=bias, int8=True)
    for count in [*range(1, 15), 150]:
        torch.testing.assert_close(native((0, 0, count)), expected[:count], atol=1e-3, rtol=1e-4)


def test_the_largest_bytes_of_either_sign_saturate_nothing(backend):
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    out = probe(backend, signs, signs, int8=True)((0, 0, 2))
    torch.testing.assert_close(out, torch.tensor([[256.0, -256.0], [-256.0, 256.0]]))


@pytest.mark.parametrize(("outputs", "inputs", "gated"), SHAPES)
def test_bf16_rounds_its_inputs_where_the_processor_multiplies_them(
    backend, outputs, inputs, gated
):
    x, weights = randn(150, inputs), (3 * randn(outputs, inputs, seed=1) / inputs**0.5).bfloat16()
    expected = (x.bfloat16().float() if "bf16" in backend.name else x) @ weights.float().T
    expected = activate(expected) if gated else expected
    native = probe(backend, x, weights, gated=gated)
    for count in [*range(1, 15), 150]:
        torch.testing.assert_close(native((0, 0, count)), expected[:count], atol=1e-4, rtol=1e-4)


class TestInt16:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    @pytest.mark.parametrize(("outputs", "inputs"), [(1, 7), (101, 96), (74, 128), (40, 2500)])
    def test_products_of_any_size_are_near_the_exact_ones(self, in_int16, dtype, outputs, inputs):
        x = randn(150, inputs) * torch.logspace(-6, 6, 150)[:, None]
        weights = (randn(outputs, inputs, seed=1) * torch.logspace(-2, 3, outputs)[:, None]).to(
            dtype
        )
        x[::2, 5] *= 300
        x[3] = 0
        expected = x.double() @ weights.double().T
        # Half of fp16's last place, of the size that such a product has by chance.
        bound = 2**-11 * x.norm(dim=1, keepdim=True) * weights.float().norm(dim=1) / inputs**0.5
        native = probe(in_int16, x, weights)
        for count in [*range(1, 15), 150]:
            assert ((native((0, 0, count)) - expected[:count]).abs() <= bound[:count]).all()

    def test_it_is_used_where_it_is_faster_and_never_for_fp32(self, in_int16):
        is_faster = "vnni" in in_int16.name or "avx2" in in_int16.name
        assert bool(in_int16.matrix(randn(5, 70).bfloat16()).scratch_width) == is_faster
        assert not in_int16.matrix(randn(5, 70)).scratch_width

    @pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 127, 128, 512])
    def test_inputs_in_line_with_the_weights_overflow_nothing(self, in_int16, count):
        sizes = torch.linspace(1, 2, 129)  # every bf16 from one scale to the next
        weights = functional.pad(torch.cat([sizes, -sizes])[:, None].expand(-1, count), (0, 3))
        out = probe(in_int16, weights[:1], weights.bfloat16())((0, 0, 1))
        torch.testing.assert_close(out[0], weights.sum(1), atol=0, rtol=2e-4)

    def test_a_row_has_the_same_bits_in_any_batch(self, in_int16):
        native = probe(in_int16, randn(150, 2500), randn(64, 2500, seed=1).bfloat16(), gated=True)
        together = native((0, 0, 150))
        for start, count in [(0, 1), (149, 1), (3, 7), (60, 13)]:
            assert torch.equal(native((0, start, count)), together[start : start + count])

    @pytest.mark.parametrize("inputs", [8, 300, 1000])
    def test_compact_weights_give_the_bits_of_plain_ones(self, in_int16, inputs):
        """fp16 is never compact. Both types hold these weights, which have all mantissas."""
        generator = torch.Generator().manual_seed(0)
        mantissas = torch.randint(-255, 256, (70, inputs), generator=generator)
        weights = mantissas * 2.0 ** torch.randint(-14, 0, (70, inputs), generator=generator)
        compact, plain = (probe(in_int16, randn(30, inputs), weights.to(t)) for t in HALF_TYPES)
        for count in (1, 12, 30):
            assert torch.equal(compact((0, 0, count)), plain((0, 0, count)))

        def embeddings(dtype):
            matrix = in_int16.matrix(weights.to(dtype))
            return Probe(in_int16, randn(70, 1), lambda ops, _: ops.embed(matrix))((0, 0, 70))

        assert torch.equal(*map(embeddings, HALF_TYPES))

    @pytest.mark.parametrize("name", instruction_sets())
    def test_bf16_takes_twelve_bits_where_avx512_multiplies_it(self, name):
        sizes = []
        backend = CpuBackend(1, name, lambda n: sizes.append(n) or poisoned(n), False, True)
        for dtype in HALF_TYPES:
            backend.matrix(randn(64, 4096).to(dtype))
        assert sizes[0] / sizes[1] == pytest.approx(0.75 if "avx512+" in name else 1, abs=0.001)

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_what_is_not_finite_shows_in_its_own_row_and_output(self, in_int16, bad):
        x, weights = randn(3, 270), randn(5, 270, seed=1).bfloat16()
        x[1, 269] = weights[2, 130] = bad
        expected = torch.ones(3, 5, dtype=torch.bool)
        expected[1] = expected[:, 2] = False
        assert torch.equal(probe(in_int16, x, weights)((0, 0, 3)).isfinite(), expected)

    def test_only_the_smallest_embeddings_are_rounded(self, in_int16):
        table = randn(77, 300).bfloat16()
        table[4] = 0
        matrix = in_int16.matrix(table)
        out = Probe(in_int16, randn(77, 1), lambda ops, _: ops.embed(matrix))((0, 0, 77))
        assert torch.equal(out[table.abs() > 1 / 16], table[table.abs() > 1 / 16].float())
        torch.testing.assert_close(out, table.float(), atol=2**-12, rtol=0)


@pytest.mark.parametrize("int8", [True, False])
class TestEitherFormat:
    def test_a_row_has_the_same_bits_in_any_batch(self, backend, int8):
        native = probe(backend, randn(150, 2500), randn(64, 2500, seed=1).bfloat16(), int8=int8)
        together = native((0, 0, 150))
        for start, count in [(0, 1), (149, 1), (3, 7), (60, 13)]:
            assert torch.equal(native((0, start, count)), together[start : start + count])

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_what_is_not_finite_shows_in_its_own_row_and_output(self, backend, int8, bad):
        x, weights = randn(3, 70), randn(5, 70, seed=1).bfloat16()
        x[1, 69] = weights[2, 0] = bad
        expected = torch.ones(3, 5, dtype=torch.bool)
        expected[1] = expected[:, 2] = False
        assert torch.equal(probe(backend, x, weights, int8=int8)((0, 0, 3)).isfinite(), expected)

    def test_embeddings_come_back_as_they_are_kept(self, backend, int8):
        table = randn(77, 300).bfloat16()
        matrix = backend.matrix(quantize(table) if int8 else table)
        out = Probe(backend, randn(77, 1), lambda ops, _: ops.embed(matrix))((0, 0, 77))
        assert torch.equal(out, quantize(table).dequantize() if int8 else table.float())
