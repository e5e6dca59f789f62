"""Each native op, on each instruction set, against the torch reference."""

import os
import random

import numpy as np
import pytest
import torch

from tokenlift_kernels.ops import CacheShape, Shape
from tokenlift_kernels.reference import ReferenceBackend
from tokenlift_kernels.row_ops import EXAMPLE_POSITIONS, ROW_OPS, NormParts, ScaleByPosition
from tokenlift_kernels.state import Abandoned, ForwardBatch, State

LENGTH = 600
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Probe:
    """Runs `forward(ops, x)` where x is row r * LENGTH + p of `inputs` for position p of row r."""

    def __init__(
        self, backend, inputs, forward, page_size=16, max_tokens=2 * LENGTH, length=LENGTH
    ):
        num_rows = -(-len(inputs) // LENGTH)
        self.state = State(num_rows, length, page_size)
        pages = list(range(self.state.page_tables[0].size))
        random.Random(0).shuffle(pages)
        self.state.page_tables[0][:] = np.reshape(pages, self.state.page_tables[0].shape)
        for row in range(num_rows):
            self.state.write_tokens(row, range(row * LENGTH, row * LENGTH + length))
        table = backend.matrix(inputs)

        def recorded(ops):
            self.out = forward(ops, ops.embed(table))
            whole = ops.call(lambda rows: rows, self.out)  # needs every row, so none is skipped
            return ops.linear(ops.select_logit_rows(whole), backend.matrix(head(self.out)))

        def head(out):
            return torch.zeros(len(inputs), getattr(out, "array", out).shape[1])

        self.run = backend.record(recorded, self.state, max_tokens)

    def __call__(self, *chunks):
        self.run(ForwardBatch([(*chunk, 0) for chunk in chunks]))()
        out = torch.as_tensor(getattr(self.out, "array", self.out))
        return out[: sum(count for _, _, count in chunks)].clone()


def linear_probe(backend, weights, gated=False):
    matrix = backend.matrix(weights, gated)
    return Probe(backend, randn(150, weights.shape[1]), lambda ops, x: ops.linear(x, matrix))


def attention_probe(backend, heads, kv_heads, head_size, dtype, page_size=16, inputs=None):
    if inputs is None:
        inputs = randn(3 * LENGTH, (heads + 2 * kv_heads) * head_size)
    angles = randn(LENGTH, head_size // 2, seed=1)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    num_pages = 3 * -(-LENGTH // page_size)
    _, cache = backend.caches(CacheShape(2, num_pages, page_size, kv_heads, head_size, dtype))
    return Probe(backend, inputs, lambda ops, x: ops.attention(x, cos_sin, cache), page_size)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embeddings_come_back_exactly(make_native, dtype):
    table = randn(77, 48).to(dtype)
    assert torch.equal(Probe(make_native(), table, lambda ops, x: x)((0, 0, 77)), table.float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(1, 7, 0), (101, 96, 0), (74, 2500, 1)])
def test_linear_matches_the_reference(make_native, dtype, outputs, inputs, gated):
    weights = (3 * randn(outputs, inputs, seed=1) / inputs**0.5).to(dtype)
    native = linear_probe(make_native(), weights, bool(gated))
    reference = linear_probe(ReferenceBackend(), weights, bool(gated))
    for count in [*range(1, 15), 150]:
        torch.testing.assert_close(
            native((0, 0, count)), reference((0, 0, count)), atol=1e-4, rtol=1e-4
        )


def test_the_activation_holds_at_extremes(make_native):
    gates = torch.tensor([-1e30, -200, -80, -1e-30, 0, 50, 200, 1e30])[:, None]
    backend = make_native()
    matrix = backend.matrix(torch.cat([gates, torch.ones_like(gates)]), gated=True)
    out = Probe(backend, torch.ones(1, 1), lambda ops, x: ops.linear(x, matrix))((0, 0, 1))
    torch.testing.assert_close(out, torch.nn.functional.silu(gates).T, atol=1e-4, rtol=1e-6)


def test_norm_and_residual_match_the_reference(make_native):
    def run(backend):
        matrix = backend.matrix(randn(80, 80, seed=1))

        def forward(ops, x):
            return ops.linear(ops.rms_norm(x, randn(80, seed=2), 0.1), matrix, add_to=x)

        return Probe(backend, randn(40, 80), forward)((0, 0, 40))

    torch.testing.assert_close(run(make_native()), run(ReferenceBackend()), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(9, 3, 64, 16), (2, 2, 16, 32), (7, 1, 80, 64), (2, 1, 256, 16)], ids=str
)
def test_attention_matches_the_reference_on_shuffled_pages(make_native, dtype, shape):
    *heads, page_size = shape
    native = attention_probe(make_native(), *heads, dtype, page_size)
    reference = attention_probe(ReferenceBackend(), *heads, dtype, page_size)
    for batch in [
        [(0, 0, 255), (1, 0, 1), (2, 0, 17)],
        [(2, 17, 530), (0, 255, 1), (1, 1, 1)],
        [(0, 256, 1), (1, 2, 5), (2, 547, 53)],
    ]:
        torch.testing.assert_close(native(*batch), reference(*batch), atol=2e-5, rtol=1e-4)


def test_the_last_attention_is_computed_only_for_the_rows_with_logits(make_native):
    backend, inputs = make_native(), randn(3 * LENGTH, (6 + 2 * 2) * 16)
    cos_sin, attended = randn(LENGTH, 16, seed=1), []

    def probe(selects):
        (cache,) = backend.caches(CacheShape(1, 3 * -(-LENGTH // 16), 16, 2, 16, torch.float16))

        def forward(ops, x):
            attended.append(ops.attention(x, cos_sin, cache))
            return ops.select_logit_rows(attended[-1]) if selects else attended[-1]

        return Probe(backend, inputs, forward)

    everything = probe(selects=False)((0, 0, 300), (1, 0, 40), (2, 0, 1))
    selecting = probe(selects=True)
    computed = torch.from_numpy(attended[-1].array[:341]).zero_()
    selecting.run(ForwardBatch([(0, 0, 300, 21), (1, 0, 40, 0), (2, 0, 1, 1)]))()
    wanted = [*range(279, 300), 340]
    assert torch.equal(computed[wanted], everything[wanted])
    assert computed.any(dim=1).nonzero().flatten().tolist() == wanted


def test_the_fp16_cache_rounds_as_torch_does_and_saturates(make_native):
    """A first token attends only to itself, so its output is its value as stored."""
    edges = [0, 1e-8, 3e-8, 6e-8, 1e-5, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, 65504, 65520, 1e9]
    values = torch.cat([torch.tensor(edges), -torch.tensor(edges), randn(42) * 100])
    inputs = torch.cat([torch.zeros(128), values])[None]
    out = attention_probe(make_native(), 1, 1, 64, torch.float16, inputs=inputs)((0, 0, 1))
    assert torch.equal(out[0], values.clamp(-65504, 65504).half().float())


def test_a_row_of_linear_has_the_same_bits_in_any_batch(make_native):
    weights = randn(64, 2500, seed=1).bfloat16()
    together = linear_probe(make_native(3), weights, gated=True)((0, 0, 150))
    alone = linear_probe(make_native(1), weights, gated=True)
    for start, count in [(0, 1), (149, 1), (3, 7), (60, 13)]:
        assert torch.equal(alone((0, start, count)), together[start : start + count])


@pytest.mark.parametrize("chunk", [1, 7, 100, 257])
def test_attention_has_the_same_bits_however_it_is_chunked(make_native, chunk):
    whole = attention_probe(make_native(3), 4, 2, 32, torch.float16)((0, 0, LENGTH))
    probe = attention_probe(make_native(1), 4, 2, 32, torch.float16)
    spans = [(start, min(chunk, LENGTH - start)) for start in range(0, LENGTH, chunk)]
    parts = [probe((1, *span), (0, *span))[span[1] :] for span in spans]
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("num_drafts", [0, 4, 20])
def test_heads_that_share_a_task_have_the_same_bits_as_alone(make_native, num_drafts):
    """One thread takes several heads at once. Many threads need a task for each."""

    def beside_a_prompt(num_threads):
        probe = attention_probe(make_native(num_threads), 14, 7, 16, torch.float16)
        probe((0, 0, 300), (1, 0, 20))
        return probe((0, 300, 1 + num_drafts), (1, 20, 1), (2, 0, 70))

    assert torch.equal(beside_a_prompt(1), beside_a_prompt(8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize(("window", "has_sinks"), [(0, False), (0, True), (260, True)])
def test_keys_split_between_threads_give_the_bits_of_one_thread(
    make_native, dtype, window, has_sinks
):
    """Two requests with two cache heads are four tasks, so nine threads split their keys."""

    def outputs(num_threads):
        backend = make_native(num_threads)
        (cache,) = backend.caches(CacheShape(1, 2 * 38, 16, 2, 32, dtype))
        cos_sin, sinks = randn(LENGTH, 32, seed=1), 3 * randn(4, seed=2) if has_sinks else None
        probe = Probe(
            backend,
            randn(2 * LENGTH, 8 * 32),
            lambda ops, x: ops.attention(x, cos_sin, cache, window, sinks=sinks),
        )
        probe((0, 0, 508), (1, 0, 20))
        # These tokens lie on both sides of a block's start, and so do their windows' starts.
        return torch.cat([probe((0, 508, 12), (1, 20, 1)), probe((0, 520, 1))])

    assert torch.equal(outputs(9), outputs(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
@pytest.mark.parametrize(
    ("num_threads", "window", "lengths"),
    [
        (1, 0, [528] * 5),  # one prefix of two blocks
        (3, 0, [256, 256, 512, 512, 512]),  # all share one block, which saves the most
        (2, 0, [0, 256, 512, 512, 0]),  # the longer prefix saves the most
        (7, 0, [528] * 5),  # the keys after the prefix are split between threads
        (2, 300, [528] * 5),
    ],
    ids=str,
)
def test_requests_that_share_pages_have_the_same_bits_as_alone(
    make_native, dtype, num_threads, window, lengths
):
    """Each row takes that many of its keys from row 0's pages."""
    backend, num_rows = make_native(num_threads), 1 + len(lengths)
    (cache,) = backend.caches(CacheShape(1, num_rows * 38, 16, 2, 32, dtype))
    cos_sin, sinks = randn(LENGTH, 32, seed=1), 3 * randn(6, seed=2)
    probe = Probe(
        backend,
        randn(num_rows * LENGTH, 10 * 32),
        lambda ops, x: ops.attention(x, cos_sin, cache, window, sinks=sinks),
    )
    pages = probe.state.page_tables[0]
    probe((0, 0, 530))
    for row, length in enumerate(lengths, 1):
        pages[row, : length // 16] = pages[0, : length // 16]
        probe((row, length, 529 + row - length))
    # Decoded tokens, drafts, and a prompt's chunk, which is too long to take part.
    chunks = [(row, 529 + row, count) for row, count in enumerate([1, 5, 1, 15, 2, 40])]
    for step in [chunks, chunks[2:4], chunks[::-1]]:
        assert torch.equal(probe(*step), torch.cat([probe(chunk) for chunk in step]))


def test_more_sharers_than_the_scratch_holds_have_the_same_bits_as_alone(make_native):
    """One thread's scratch holds the results of 256 tokens with these heads."""
    backend, num_rows = make_native(1), 9
    (cache,) = backend.caches(CacheShape(1, num_rows * 38, 16, 32, 16, torch.float16))
    cos_sin, inputs = randn(LENGTH, 16, seed=1), randn(num_rows * LENGTH, 96 * 16)
    probe = Probe(backend, inputs, lambda ops, x: ops.attention(x, cos_sin, cache))
    probe((0, 0, 256))
    probe.state.page_tables[0][:, :16] = probe.state.page_tables[0][0, :16]
    chunks = [(row, 256, 40) for row in range(num_rows)]
    assert torch.equal(probe(*chunks), torch.cat([probe(chunk) for chunk in chunks]))


def test_a_later_nan_does_not_reach_earlier_tokens(make_native):
    inputs = randn(20, 48)
    clean = attention_probe(make_native(), 1, 1, 16, torch.float16, inputs=inputs)((0, 0, 20))
    inputs[10] = torch.nan
    dirty = attention_probe(make_native(), 1, 1, 16, torch.float16, inputs=inputs)((0, 0, 20))
    assert torch.equal(dirty[:10], clean[:10])
    assert dirty[10:].isnan().all()


@pytest.mark.parametrize(
    ("chunks", "complaint"),
    [
        ([(3, 0, 1)], "row"),
        ([(0, -1, 1)], "positions"),
        ([(0, LENGTH, 1)], "positions"),
        ([(0, 0, LENGTH)] * 3, "more tokens"),
        ([(1, 0, 1)], "vocabulary"),
        ([(2, 0, 1)], "page"),
    ],
)
def test_an_index_out_of_range_is_an_error_not_a_crash(make_native, chunks, complaint):
    probe = attention_probe(make_native(), 1, 1, 16, torch.float16)
    probe.state.tokens[1, 0] = 10**6
    probe.state.page_tables[0][2, 0] = 10**6
    with pytest.raises(ValueError, match=complaint):
        probe(*chunks)


def test_tasks_taken_over_from_preempted_threads_count_once(make_native):
    """With more threads than cores, many lose theirs in mid-task. A sum made twice would show."""

    def residual_stack(backend):
        matrix = backend.matrix((randn(256, 256, seed=1) / 64).bfloat16())

        def forward(ops, x):
            for _ in range(100):
                x = ops.linear(ops.rms_norm(x, torch.ones(256), 1e-5), matrix, add_to=x)
            return x

        return Probe(backend, randn(6, 256), forward)

    expected = residual_stack(make_native(1))((0, 0, 6))
    crowded = residual_stack(make_native(2 * os.cpu_count() + 1))
    for _ in range(20):
        assert torch.equal(crowded((0, 0, 6)), expected)


def test_an_abandoned_pass_starts_no_task_and_the_next_one_is_whole(make_native):
    weights = randn(64, 96, seed=1)
    probe = linear_probe(make_native(), weights)
    probe.state.abandon[0] = True
    with pytest.raises(Abandoned):
        probe((0, 0, 9))
    assert np.isnan(probe.out.array).all()
    probe.state.abandon[0] = False
    assert torch.equal(probe((0, 0, 9)), linear_probe(make_native(), weights)((0, 0, 9)))


def test_a_loop_with_more_tasks_than_the_pool_tracks_runs_whole(make_native):
    backend, weights = make_native(), randn(300_000, 1)
    matrix = backend.matrix(weights)
    out = Probe(backend, torch.ones(1, 1), lambda ops, x: ops.linear(x, matrix), max_tokens=1)
    assert torch.equal(out((0, 0, 1)), weights.T)


def row_op_probe(backend, op, width):
    inputs = randn(EXAMPLE_POSITIONS, width)
    return Probe(backend, inputs, lambda ops, x: ops.apply(op, x), length=EXAMPLE_POSITIONS)


@pytest.mark.parametrize("name", ROW_OPS)
def test_each_row_op_matches_its_reference(make_native, name):
    for op, width in ROW_OPS[name].examples(Shape(96, 0, 317, 6, 2, 16), randn):
        found, expected = (
            row_op_probe(backend, op, width)((0, 3, 11))
            for backend in (make_native(), ReferenceBackend())
        )
        torch.testing.assert_close(found, expected)
        assert not torch.equal(found, randn(EXAMPLE_POSITIONS, width)[3:14])


@pytest.mark.parametrize(
    "op",
    [NormParts(randn(2, 32), 1.0, 48), ScaleByPosition(randn(15, 1), 8)],
    ids=["past the row", "too few positions"],
)
def test_a_row_op_that_does_not_fit_is_an_error_not_a_crash(make_native, op):
    with pytest.raises(ValueError, match="don't fit"):
        row_op_probe(make_native(), op, 96)


@pytest.mark.parametrize(("dtype", "window"), [(torch.float16, 40), (torch.float32, 5)])
def test_pages_that_have_left_the_window_may_hold_anything(make_native, dtype, window):
    inputs = randn(2 * LENGTH, 4 * 16)
    inputs[LENGTH:] = torch.nan

    def last_tokens(reuses_pages):
        backend = make_native()
        (cache,) = backend.caches(CacheShape(1, 2 * 38, 16, 1, 16, dtype))
        cos_sin = randn(LENGTH, 16, seed=1)
        probe = Probe(backend, inputs, lambda ops, x: ops.attention(x, cos_sin, cache, window))
        tables, num_freed = probe.state.page_tables[0], (408 - window) // 16
        if reuses_pages:  # slots that are not written yet hold NaN too
            tables[1] = tables[0]
            probe((1, 0, LENGTH))
        probe((0, 0, 407))
        if reuses_pages:
            probe((1, 0, num_freed * 16))
        return probe((0, 407, 3))

    assert torch.equal(last_tokens(True), last_tokens(False))
