"""Each Triton kernel and its fallbacks, against the reference."""

import math
import mmap
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cuda.stand_ins import DTYPES, PLAIN_SHAPE, CountingDevice
from tests.gpu_or_interpreter import ON_A_GPU
from tokenlift_kernels.cuda import flash, fused, matmul, plain
from tokenlift_kernels.cuda.backend import Choice, CudaBackend
from tokenlift_kernels.cuda.bench import Bench, Mismatch
from tokenlift_kernels.cuda.check import check
from tokenlift_kernels.cuda.codes import Codes
from tokenlift_kernels.cuda.kernels import Kernels, candidates, ops_of
from tokenlift_kernels.cuda.pass_trial import PassTrial
from tokenlift_kernels.cuda.plain import GatheredAttention
from tokenlift_kernels.cuda.state import DeviceState
from tokenlift_kernels.cuda.step import PAGE_SIZE, Size, new_step
from tokenlift_kernels.cuda.tiles import Tiling
from tokenlift_kernels.cuda.trials import Trials
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.reference import ReferenceBackend, ReferenceOps, activate
from tokenlift_kernels.rounding import quantize
from tokenlift_kernels.row_ops import ROW_OPS, Softcap
from tokenlift_kernels.state import ForwardBatch, Guess, State
from tokenlift_kernels.weight_types import INT8

# Query heads, heads of keys and values, and their size.
HEADS = [(4, 1, 128), (2, 2, 64), (14, 2, 80), (3, 1, 256), (20, 1, 16)]


def kernel(op, source, shape, dtype, device=None):
    return candidates(op, source, shape, dtype)[source](device or CountingDevice())


def try_out(op, source, shape, dtype):
    Trials(CountingDevice(), dtype, shape).run(op, kernel(op, source, shape, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
class TestTritonMatchesTheReference:
    @pytest.mark.parametrize("size", [16, 1000, 4096])
    def test_row_by_row(self, size, dtype):
        try_out("add_and_norm", "triton", Shape(size, size, 0, 1, 1, 16), dtype)

    def test_in_norms_of_parts(self, dtype):
        try_out("norm_parts", "triton", Shape(1008, 0, 0, 6, 2, 80), dtype)

    @pytest.mark.parametrize(("gated", "gelu"), [(True, False), (True, True), (False, True)])
    @pytest.mark.parametrize("size", [16, 1000, 4096])
    def test_in_the_activation(self, size, gated, gelu, dtype):
        bench = Bench(CountingDevice(), dtype, None)
        x = bench._random(5, (1 + gated) * size, scale=4)
        found = fused.activate(bench._there(x), gated, gelu)
        bench._compare("the output", found, activate(x, gated, gelu))

    @pytest.mark.parametrize("is_int8", [False, True])
    @pytest.mark.parametrize("is_gated", [False, True])
    def test_in_linear_layers(self, is_int8, is_gated, dtype):
        sizes = (4096, 14_336) if ON_A_GPU else (32, 72)
        shape = Shape(
            *sizes, 0, 1, 1, 16, is_gated, has_gelu=not is_gated, weight_types=(INT8,) * is_int8
        )
        try_out("linear", "triton", shape, dtype)

    @pytest.mark.parametrize("op", ["rotate_and_store", "decode_attention", "prompt_attention"])
    @pytest.mark.parametrize("heads", HEADS, ids=str)
    def test_on_shuffled_pages_with_poisoned_slots(self, op, heads, dtype):
        try_out(op, "triton", Shape(0, 0, 0, *heads), dtype)


@pytest.mark.parametrize("heads", [(4, 1, 128), (2, 2, 64)], ids=str)
def test_xformers_matches_the_reference(heads):
    pytest.importorskip("xformers")
    try_out("decode_attention", "xformers", Shape(0, 0, 0, *heads), torch.float16)


def test_xformers_spreads_a_short_context_however_long_the_longest_may_be(monkeypatch):
    op = pytest.importorskip("xformers.ops.fmha.triton_splitk").FwOp
    right, most_keys = op.get_kernel(), []

    class Watched:
        def __getitem__(self, grid):
            def launch(**named):
                most_keys.append(min(int(named["Seq_len"].max()), named["BLOCK_N_PER_SPLIT"]))
                right[grid](**named)

            return launch

    monkeypatch.setattr(op, "get_kernel", Watched)
    device, pages = CountingDevice(), range(131_072 // PAGE_SIZE)
    cache = torch.zeros(
        2, 1 + len(pages), PAGE_SIZE, 1, 64, dtype=torch.float16, device=device.torch_device
    )
    device.num_processors = 132
    attend_both_ways("xformers", "decode_attention", cache, pages, [(0, 2000, 1, 1)], device)
    assert most_keys == [PAGE_SIZE]  # that one program reads


@pytest.mark.parametrize("heads", [(4, 2, 64), (2, 2, 80)], ids=str)
def test_flash_attention_takes_the_long_chunks_of_a_step(heads, monkeypatch):
    right, counts = torch.nn.functional.scaled_dot_product_attention, []
    monkeypatch.setattr(flash, "LEAST_TOKENS", 21)
    monkeypatch.setattr(
        flash,
        "functional",
        SimpleNamespace(
            scaled_dot_product_attention=lambda *args, **named: (
                counts.append(args[0].shape[2]) or right(*args, **named)
            )
        ),
    )
    try_out("prompt_attention", "flash", Shape(0, 0, 0, *heads), torch.float16)
    assert counts[:2] == [70, 21]


@pytest.mark.parametrize(("gated", "has_bias"), [(True, False), (False, True)])
@pytest.mark.parametrize(
    ("num_rows", "typed"),
    [(2, quantize), (40, quantize), (257, quantize), (2, torch.clone)],
    ids=["split inputs", "a tall tile", "dequantize in pieces", "dense split inputs"],
)
def test_a_matmul_in_parts_gives_the_whole_product(monkeypatch, gated, has_bias, num_rows, typed):
    monkeypatch.setattr(matmul, "_WIDENED_WEIGHTS", 7 * 1700)
    device, dice = CountingDevice(), torch.Generator().manual_seed(0)
    device.num_processors = 132
    x, weights, bias = (torch.randn(n, generator=dice) for n in [(num_rows, 1700), (20, 1700), 20])
    backend = CudaBackend(device, torch.float16, {})
    matrix = backend.matrix(typed(weights / 40), gated, bias=bias if has_bias else None)
    linear, x = matmul.TritonLinear(device), x.to(device.torch_device, torch.float16)
    assert linear.tile(x[:2], matrix).num_splits == 3
    torch.testing.assert_close(linear(x, matrix), plain.linear(x, matrix), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("num_rows", [1, 16, matmul.MOST_TRITON_ROWS])
@pytest.mark.parametrize("size", [(6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336)])
def test_each_int8_matrix_of_an_8b_model_fills_an_h100(size, num_rows):
    linear = matmul.TritonLinear(SimpleNamespace(num_processors=132, generation=9))
    x = torch.empty(num_rows, size[1], dtype=torch.bfloat16, device="meta")
    tile = linear.tile(x, SimpleNamespace(weights=Codes(None, None, "int8", 128, size)))
    assert math.ceil(size[0] / tile.num_outputs) * tile.num_splits >= 132


def test_decoding_beside_a_prompt_keeps_its_narrow_tiles():
    attention = kernel("prompt_attention", "triton", Shape(0, 0, 0, 32, 8, 128), torch.float16)
    chunks = ForwardBatch([(0, 99, 1, 1), (1, 0, 40, 1), (2, 99, 3, 3)])
    narrow, _, wide, _ = attention.tables(chunks, None)
    assert (set(narrow[:, 2]), set(wide[:, 2])) == ({0, 2}, {1})


@pytest.mark.parametrize("op", ops_of(Shape(0, 0, 0, 0, 0, 0, row_ops=tuple(ROW_OPS))))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_torch_kernels_pass_at_the_shape_of_an_8b_model(op, dtype):
    mlp_size = 14_336 if ON_A_GPU else 256  # a CPU can take minutes over such a matmul in 16 bits
    hidden_size = 4096 if ON_A_GPU or op != "linear" else 256
    try_out(op, "torch", Shape(hidden_size, mlp_size, 128_256, 32, 8, 128), dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_rounding_alone_raises_no_false_alarm_in_a_whole_pass(dtype):
    PassTrial(CountingDevice(), dtype, Shape(2048, 0, 0, 32, 8, 64)).run(Choice(Kernels(), False))


def test_a_whole_pass_shows_attention_that_is_a_fifth_too_weak():
    class Weak(GatheredAttention):
        def prepare(self, step):
            return lambda *args, attend=super().prepare(step): 0.8 * attend(*args)  # noqa: B008

    trial = PassTrial(CountingDevice(), torch.bfloat16, Shape(256, 0, 0, 4, 2, 64))
    with pytest.raises(Mismatch):
        trial.run(Choice(Kernels(decode_attention=Weak()), False))


def test_the_check_of_a_large_device_has_both_long_items_and_many_parts(monkeypatch):
    device, seen, right = CountingDevice(), [], Tiling.tables
    device.num_processors = 132
    monkeypatch.setattr(Tiling, "tables", lambda *args: seen.append(right(*args)) or seen[-1])
    monkeypatch.setattr("tokenlift_kernels.cuda.check.ops_of", lambda _: ["decode_attention"])
    monkeypatch.setattr(PassTrial, "run", lambda *_: None)
    check(device, torch.float16, Shape(64, 0, 0, 2, 2, 64), "triton", (verdicts := []).append)
    assert verdicts[0] == ("decode_attention", "triton", None)
    assert max((items[:, 4] - items[:, 3]).max() for items, _ in seen) > 5 * PAGE_SIZE
    assert max(merges[:, 3].max() for _, merges in seen) > 16


def attend_both_ways(source, op, cache, pages, chunks, device):
    """The reference works on a copy of just the pages in use."""
    shape, dice = Shape(0, 0, 0, 2, 1, 64), torch.Generator().manual_seed(0)
    state = DeviceState(device, 1, len(pages) * PAGE_SIZE, PAGE_SIZE)
    state.write_pages(0, 0, pages)
    state.send_changes()
    used = torch.from_numpy(state.page_tables[0][0]).long()
    small = torch.randn(cache[:, used].shape, generator=dice).half()
    cache[:, used] = small.to(there := device.torch_device)
    chunks = ForwardBatch(chunks)
    qkv = torch.randn(chunks.num_tokens, 4, 64, generator=dice).half()
    cos_sin = torch.rand(len(pages) * PAGE_SIZE, 64, generator=dice)
    heads = qkv.to(there, copy=True)

    attention = kernel(op, source, shape, torch.float16, device)
    step = new_step(device, state, chunks, Size(len(qkv), 1), attention)
    store = kernel("rotate_and_store", "triton", shape, torch.float16)
    store(heads, cos_sin.to(there), step.positions, step.slots, cache)
    found = attention.prepare(step)(heads[:, :2], cache)

    state.page_tables[0][0] = range(len(pages))
    expected = ReferenceOps(state, chunks).attention(qkv.flatten(1).float(), cos_sin, small)
    torch.testing.assert_close(cache[:, used].cpu(), small, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(found.cpu().float(), expected, atol=2e-3, rtol=1e-3)
    return step


@pytest.mark.parametrize(
    ("source", "op"),
    [
        ("triton", "decode_attention"),
        ("triton", "prompt_attention"),
        ("xformers", "decode_attention"),
    ],
)
def test_pages_past_two_to_the_31_elements(source, op):
    pytest.importorskip(source)
    num_pages = 2**31 // (PAGE_SIZE * 64) + 9
    size = 2, num_pages, PAGE_SIZE, 1, 64
    if ON_A_GPU:
        cache = torch.empty(size, dtype=torch.float16, device="cuda")
    else:  # only the pages in use are ever touched
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        memory = mmap.mmap(-1, 2 * math.prod(size), flags)
        cache = torch.frombuffer(memory, dtype=torch.float16).view(size)
    pages = [num_pages - 2, 5, num_pages - 7]
    attend_both_ways(source, op, cache, pages, [(0, 126, 5, 1)], CountingDevice())


@pytest.mark.parametrize("window", [0, 40])
@pytest.mark.parametrize("source", ["triton", "xformers", "torch"])
def test_a_step_that_moves_back_reads_no_slot_past_its_tokens_or_its_window(source, window):
    """The host takes 60 drafts for accepted. None was, so a whole part of the keys is empty."""
    shape, device = Shape(0, 0, 0, 2, 1, 64, has_window=bool(window)), CountingDevice()
    pytest.importorskip(source)
    if source not in candidates("decode_attention", source, shape, torch.float16):
        pytest.skip("it has no window")
    there, dice = device.torch_device, torch.Generator().manual_seed(0)
    state = DeviceState(device, 1, 5 * PAGE_SIZE, PAGE_SIZE)
    state.write_pages(0, 0, range(5))
    state.send_changes()
    cache = torch.randn(2, 6, PAGE_SIZE, 1, 64, generator=dice).half()
    qkv, cos_sin = torch.randn(3, 4, 64, generator=dice).half(), torch.rand(320, 64, generator=dice)
    stored, heads = cache.to(there, copy=True), qkv.to(there, copy=True)
    stored.flatten(1, 2)[:, PAGE_SIZE + 230 :] = math.nan
    stored[:, : 3 * bool(window)] = math.nan

    batch = state.follow_drafts(ForwardBatch([(0, 290, 3, 3)]), [Guess(0, 230, [7] * 60, [])])
    attention = kernel("decode_attention", source, shape, torch.float16, device)
    step = new_step(device, state, batch, Size(3, 3), attention)
    step.move_back(batch)
    store = kernel("rotate_and_store", "triton", shape, torch.float16)
    store(heads, cos_sin.to(there), step.positions, step.slots, stored)
    found = attention.prepare(step)(heads[:, :2], stored, window)
    reference = ReferenceOps(state, ForwardBatch([(0, 230, 3, 3)]))
    expected = reference.attention(qkv.flatten(1).float(), cos_sin, cache, window)
    torch.testing.assert_close(found.cpu().float(), expected, atol=2e-3, rtol=1e-3)


def test_a_sample_that_no_row_keeps_goes_to_the_spare_word_after_moving_back_too():
    """So it is on all shards but the first, whose rows are prompt to their end."""
    shape, device = Shape(0, 0, 0, 2, 1, 64), CountingDevice()
    state = DeviceState(device, 2, PAGE_SIZE, PAGE_SIZE)
    for row, prompt_length in enumerate([4, PAGE_SIZE]):
        state.write_sampling(row, key=0, prompt_length=prompt_length)
    state.send_changes()
    planned = ForwardBatch((row, 15, 1, 1) for row in range(2))
    batch = state.follow_drafts(planned, [Guess(row, 10, [7] * 5, []) for row in range(2)])
    attention = kernel("decode_attention", "triton", shape, torch.float16, device)
    (step := new_step(device, state, batch, Size(2, 2), attention)).move_back(batch)
    assert step.output_offsets.tolist() == [11, state.spare_word]


_TOKENS = st.lists(st.integers(0, 1), max_size=6)


@given(st.lists(st.tuples(_TOKENS, _TOKENS.filter(len), _TOKENS), min_size=1, max_size=3))
def test_the_device_follows_drafts_as_the_host_does(rows):
    batch = ForwardBatch((row, 3 + len(drafts), 1, 1) for row, (_, drafts, _) in enumerate(rows))
    guesses = [Guess(row, 3, drafts, tokens) for row, (_, drafts, tokens) in enumerate(rows)]
    host, device = State(4, 9, PAGE_SIZE), DeviceState(CountingDevice(), 4, 9, PAGE_SIZE)
    for row, (samples, _, _) in enumerate(rows):
        for state in (host, device):
            state.write_tokens(row, [2, 3, 4, *samples])
    device.send_changes()
    expected, found = (state.follow_drafts(batch, guesses) for state in (host, device))
    num_rejected = found.num_rejected.cpu().numpy()
    assert (found.starts - num_rejected[: len(rows)]).tolist() == expected.starts.tolist()
    assert device.device_tokens.tolist() == host.tokens.tolist() and not num_rejected[-1]


def test_one_long_context_is_split_over_a_large_device():
    device = CountingDevice()
    cache = torch.zeros(2, 41, PAGE_SIZE, 1, 64, dtype=torch.float16, device=device.torch_device)
    device.num_processors = 14
    # The last part starts inside the tile, so that its first rows see none of that part's keys.
    chunks = [(0, 19 * 128 - 2, 4, 1)]
    step = attend_both_ways("triton", "decode_attention", cache, range(40), chunks, device)
    assert step.attention_tables[1][:, 3].tolist() == [20] * 4


@given(
    spans=st.lists(st.tuples(st.integers(0, 20_000), st.integers(1, 70)), max_size=9),
    tile_tokens=st.sampled_from([1, 4, 16]),
    num_shares=st.sampled_from([1, 7, 132]),
    least_count=st.sampled_from([1, 17]),
)
def test_the_items_cover_each_tokens_keys_once(spans, tile_tokens, num_shares, least_count):
    chunks = ForwardBatch([(row, *span, 0) for row, span in enumerate(spans)])
    places = [(row, at) for row, start, count, _ in chunks for at in range(start, start + count)]
    tiling = Tiling(tile_tokens, num_shares, least_count)
    items, merges = (table.tolist() for table in tiling.tables(chunks, len(places)))
    ranges = [[] for _ in places]
    for first, count, row, begin, end, part in items:
        for index in range(count):
            assert places[first + index][0] == row and begin % PAGE_SIZE == 0
            ranges[first + index].append((begin, end, part, index))
    merged = {token: rest for token, *rest in merges if rest[-1]}
    for token, own in enumerate(map(sorted, ranges)):
        assert bool(own) == (spans[places[token][0]][1] >= least_count)
        if not own:
            continue
        begins, ends, parts, indices = map(list, zip(*own, strict=True))
        assert begins == [0, *ends[:-1]] and ends[-1] > places[token][1]
        if parts != [-1]:
            assert parts == list(range(parts[0], parts[0] + len(parts)))
            assert merged.pop(token) == [indices[0], parts[0], len(parts)]
    stored = [item[-1] for item in items if item[1] and item[-1] >= 0]
    assert (
        not merged and len(set(stored)) == len(stored) and max(stored, default=0) < tiling.max_parts
    )


def test_a_row_op_may_change_the_residual_stream():
    table = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))

    def top_logprobs(backend):
        matrix, state = backend.matrix(table), backend.state(1, PAGE_SIZE, PAGE_SIZE)
        state.write_tokens(0, [3, 4])
        state.write_sampling(0, key=0, prompt_length=2, num_logprobs=5)

        def forward(ops):
            return ops.linear(
                ops.select_logit_rows(ops.apply(Softcap(0.5), ops.embed(matrix))), matrix
            )

        run = backend.record(forward, state, 2, PLAIN_SHAPE)
        return run(ForwardBatch([(0, 0, 2, 1)]))().wait().samples["top_logprobs"][0, :5]

    device = CudaBackend(CountingDevice(), torch.float32, {PLAIN_SHAPE: Choice(Kernels(), False)})
    assert top_logprobs(device) == pytest.approx(top_logprobs(ReferenceBackend()), abs=1e-4)
