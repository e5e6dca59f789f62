"""The whole engine on the CUDA back end, from the check at start-up on."""

import logging
import queue
import sys
import weakref
from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.cuda.stand_ins import CountingDevice
from tests.engine.test_beams import beams_of, search
from tests.engine.test_constraints import GRAMMAR
from tests.engine.test_speculation import FEW, steady_costs  # noqa: F401
from tests.generate import generate, random_tokens, request
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.loop import EngineLoop
from tokenlift.engine.sequence import Sequence
from tokenlift.engine.speculation.speculator import Speculator
from tokenlift.engine.start import backend_for, start_engine
from tokenlift.engine.worker import gpu
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Ban
from tokenlift_kernels.cuda import attention, fused, matmul, passes, sampling
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.reference import ReferenceBackend

SHARED = random_tokens(66, seed=9)
REQUESTS = [
    request(0, [*SHARED, 5], 6, num_logprobs=1),
    request(1, [7, 8], 9, temperature=0.8, top_p=0.9, seed=1, logit_bias=FEW, num_logprobs=0),
    request(2, [*SHARED, 6, 6], 4, temperature=1.0, top_k=9, repetition_penalty=1.3, seed=2),
    request(3, [20, 21, 22] * 2, 12, logit_bias={20: 9.0}, score_prompt=True, num_logprobs=0),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    return tiny.save_model(tmp_path_factory.mktemp("gpu"), max_position_embeddings=128, **sizes)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(gpu, "find_device", lambda one=CountingDevice(): one)  # noqa: B008
    return gpu.find_device()


@pytest.fixture
def resolve(folder, device):
    def make(dtype="float32", speculation=None, **engine):
        args = {
            "model": {"id": str(folder), "dtype": dtype},
            "engine": {"device": "cuda", "max_batch_size": 3, "max_step_tokens": 24, **engine},
            "autoscaling": {"max_replicas": 1},
            "speculation": speculation or {"method": "none"},
        }
        return resolve_config(parse_settings(args))

    return make


@pytest.fixture(scope="module")
def expected(make_engine, folder):
    return generate(make_engine(folder, "float32", ReferenceBackend()), REQUESTS)


@pytest.fixture
def errors(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tokenlift"), "propagate", True)
    return lambda: [r.getMessage() for r in caplog.records if r.levelno == logging.ERROR]


def assert_same(results, expected, tolerance=1e-3):
    def logprobs(result):
        return [one.chosen for one in result.prompt_logprobs + result.logprobs]

    assert [r.tokens for r in results] == [r.tokens for r in expected]
    for ours, theirs in zip(results, expected, strict=True):
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=tolerance)


@pytest.mark.parametrize("is_steered", [False, True])
def test_it_generates_the_references_tokens_with_overlap_and_one_wait_a_step(
    resolve, device, expected, monkeypatch, make_engine, folder, is_steered
):
    requests = REQUESTS
    if is_steered:
        requests = [replace(one, ban=Ban(("e", "5", "66"))) for one in REQUESTS]
        requests[0] = replace(requests[0], grammar=GRAMMAR)
        free, expected = (
            expected,
            generate(make_engine(folder, "float32", ReferenceBackend()), requests),
        )
        assert sum(a.tokens != b.tokens for a, b in zip(free, expected, strict=True)) > 1
    backend = backend_for(resolve())
    engine, launch, in_flight = start_engine(resolve(), backend), passes.DevicePass.__call__, []
    device.num_waits = device.num_replays = 0

    def counted(*args):
        in_flight.append(len(in_flight) + 1 - device.num_waits)
        return launch(*args)

    monkeypatch.setattr(passes.DevicePass, "__call__", counted)
    assert_same(results := generate(engine, requests), expected)
    assert backend.fallbacks == () and results[2].num_cached_tokens == 64
    assert device.num_waits == device.num_replays == len(in_flight)
    assert in_flight.count(2) > 0.8 * len(in_flight)


def test_a_step_in_flight_keeps_no_logits_alive(resolve, monkeypatch):
    engine, launch, samplers = (
        start_engine(resolve(gpu_kernels="torch")),
        passes.DevicePass.__call__,
        [],
    )

    def watched(*args):
        assert not any(sampler() for sampler in samplers)
        samplers.append(weakref.ref(sampler := launch(*args)))
        return sampler

    monkeypatch.setattr(passes.DevicePass, "__call__", watched)
    generate(engine, REQUESTS[1:2])
    assert len(samplers) > 2


def test_beams_fork_their_pages(resolve, make_engine, folder):
    searches, reference = (
        [search(0, [7, 8, 9], 3, 6)],
        make_engine(folder, "float32", ReferenceBackend()),
    )
    assert beams_of(start_engine(resolve(gpu_kernels="torch")), searches) == beams_of(
        reference, searches
    )


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_steps_with_drafts_overlap_and_change_no_token(
    resolve, folder, make_engine, monkeypatch, method
):
    requests = [
        request(0, [20, 21, 22] * 19, 28, temperature=0.6, logit_bias=FEW, num_logprobs=0),
        replace(REQUESTS[1], ban=Ban(("e", "5", "66"))),
    ]
    expected = generate(make_engine(folder, "float32", ReferenceBackend()), requests)
    drafts = {"method": method} | ({"draft_model": str(folder)} if method == "draft" else {})
    engine = start_engine(resolve(speculation=drafts, strict_kernels=True))
    settle, num_rejected = Sequence.settle, []
    monkeypatch.setattr(Speculator, "_is_time_to_look", lambda *_: True)  # the interpreter is slow

    def watched(sequence, chunk):
        num_rejected.append(chunk.start - sequence.num_computed)
        settle(sequence, chunk)

    monkeypatch.setattr(Sequence, "settle", watched)
    assert_same(results := generate(engine, requests), expected)
    assert sum(result.num_accepted for result in results) > 5
    assert len(num_rejected) > 3 and any(num_rejected)  # so many steps followed drafts in flight


def test_xformers_decodes_and_checks_drafts_in_graphs(resolve, device, expected):
    pytest.importorskip("xformers")
    backend = backend_for(made := resolve("float16", {"method": "ngram"}, gpu_kernels="xformers"))
    (choice,) = backend._choices.values()
    assert type(choice.kernels.decode_attention).__name__ == "XformersAttention"
    results = generate(start_engine(made, backend), REQUESTS[1::2])
    assert_same(results, expected[1::2], tolerance=0.05)
    assert choice.uses_graphs and results[1].num_accepted > 0


def test_when_xformers_fails_triton_decodes(resolve, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenlift_kernels.cuda.splitk", None)
    (choice,) = backend_for(resolve(gpu_kernels="xformers"))._choices.values()
    assert isinstance(choice.kernels.decode_attention, attention.TritonAttention)


def plant(monkeypatch, owner, name, spoil):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: spoil(right, *args, **named))


def one_key_short(right, self, chunks, num_tokens):
    items, *others = right(self, chunks, num_tokens)
    items[:, 4] -= items[:, 4] > 1
    return [items, *others]


def fail_to_compile(right, *args):
    raise RuntimeError("ptxas fatal")


def stale_tables(right, self, work):
    replay, (step, *_) = right(self, work), work.args
    was = step.memory.clone()
    return lambda: (step.memory.copy_(was), replay())


FAULTS = {
    "add_and_norm (triton)": (fused, "add_and_norm", lambda right, *a: right(*a[:3], 0.0)),
    "linear (triton)": (matmul, "activate", fail_to_compile),
    "rotate_and_store (triton)": (
        fused,
        "rotate_and_store",
        lambda right, heads, cos_sin, at, slots, cache: right(heads, cos_sin, at, slots ^ 1, cache),
    ),
    "decode_attention (triton)": (attention.TritonAttention, "tables", one_key_short),
    "sample (triton)": (sampling, "sample", lambda right, out, x, *a: right(out, 1.1 * x, *a)),
    "whole_pass (graphs)": (CountingDevice, "capture", stale_tables),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_the_engine_falls_back(
    name, resolve, expected, errors, monkeypatch
):
    plant(monkeypatch, *FAULTS[name])
    backend = backend_for(made := resolve(max_step_tokens=4))
    assert backend.fallbacks[0] == name and f"KERNEL CHECK FAILED: {name}" in errors()[0]
    assert_same(generate(start_engine(made, backend), REQUESTS[1:2]), expected[1:2])


def test_without_triton_every_place_falls_to_torch(resolve, expected, monkeypatch):
    for name in ("attention", "fused", "matmul", "sampling", "splitk"):
        monkeypatch.setitem(sys.modules, f"tokenlift_kernels.cuda.{name}", None)
    backend = backend_for(resolve())
    assert len(backend.fallbacks) == 7
    assert_same(generate(start_engine(resolve(), backend), REQUESTS), expected)


def test_the_strict_setting_refuses_to_start(resolve, monkeypatch):
    plant(monkeypatch, *FAULTS["linear (triton)"])
    with pytest.raises(SetupError, match=r"linear \(triton\) failed .*strict_kernels"):
        backend_for(resolve(strict_kernels=True))


def test_a_kernel_that_wrecks_the_device_is_named(resolve, device, monkeypatch):
    plant(monkeypatch, *FAULTS["linear (triton)"])
    plant(monkeypatch, device, "free_bytes", fail_to_compile)
    with pytest.raises(SetupError, match=r"linear \(triton\) has left .*gpu_kernels: torch"):
        backend_for(resolve())


def run_out(right, *args, **named):
    if right.__name__ == "record":  # as the driver says it
        raise RuntimeError("CUDA error: out of memory")
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("method", "setting"),
    [("matrix", "model.id"), ("cache_room", "max_step_tokens"), ("record", "kv_cache_tokens")],
)
def test_running_out_of_memory_names_the_setting(resolve, monkeypatch, method, setting):
    backend = backend_for(made := resolve(gpu_kernels="torch"))
    plant(monkeypatch, CudaBackend, method, run_out)
    with pytest.raises(SetupError, match=f"ran out of memory.*{setting}"):
        start_engine(made, backend)


@pytest.mark.parametrize(
    ("num_pages", "asked", "outcome"),
    [
        (5, "auto", 5),
        (99, "auto", 6),
        (5, 192, 3),
        (5, 384, "kv_cache_tokens"),
        (1, "auto", "context"),
    ],
)
def test_the_cache_takes_what_the_largest_step_leaves(resolve, device, num_pages, asked, outcome):
    backend = backend_for(made := resolve(gpu_kernels="torch", kv_cache_tokens=asked))
    page_bytes, step_bytes = 64 * 2 * 2 * 32 * 4, 10**6
    left = (1 << 30) + step_bytes + num_pages * page_bytes
    device.free_bytes = iter([left + step_bytes, left]).__next__
    if isinstance(outcome, str):
        with pytest.raises(SetupError, match=f"of {64 * num_pages} tokens. Lower \\S*{outcome}"):
            start_engine(made, backend)
    else:
        assert start_engine(made, backend).load().num_cache_tokens == 64 * outcome


@pytest.mark.parametrize("method", ["mark", "wait_s"])
def test_a_fatal_error_ends_the_engine_and_fails_no_request(resolve, device, monkeypatch, method):
    engine, news = start_engine(resolve(gpu_kernels="torch")), queue.SimpleQueue()
    plant(monkeypatch, device, method, fail_to_compile)
    EngineLoop(engine, news.put, news.put).submit(REQUESTS[0])
    assert isinstance(news.get(timeout=60), RuntimeError) and news.empty()
