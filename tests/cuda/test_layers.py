"""Experts, recurrent layers, sinks and heads that differ, on the CUDA back end."""

from dataclasses import replace

import pytest
import torch

from tests.cuda.stand_ins import DTYPES, CountingDevice, MetaDevice, without_a_gpu
from tests.cuda.test_kernels import try_out
from tests.gpu_or_interpreter import ON_A_GPU
from tokenlift.config.cache_layout import group_of_each_layer
from tokenlift.models.checkpoint.random_weights import RandomCheckpoint
from tokenlift.models.shapes import SHAPES
from tokenlift.models.transformer import Transformer
from tokenlift_kernels.cuda import experts, plain, recurrent
from tokenlift_kernels.cuda.backend import Choice, CudaBackend
from tokenlift_kernels.cuda.bench import Mismatch
from tokenlift_kernels.cuda.kernels import Kernels, candidates, ops_of
from tokenlift_kernels.cuda.pass_trial import PassTrial
from tokenlift_kernels.cuda.step import PAGE_SIZE
from tokenlift_kernels.cuda.trials import Trials
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.shapes import Clamp, ExpertsShape, RecurrentShape, Routing
from tokenlift_kernels.state import ForwardBatch
from tokenlift_kernels.weight_types import INT8

EXPERTS = {
    "softmax": ExpertsShape(Routing(5, 3, normalizes=False), 72, gelu=True),
    "clamped": ExpertsShape(Routing(2, 2), 24, clamp=Clamp(3.0, 1.702), has_bias=True),
    "grouped": ExpertsShape(Routing(9, 3, True, True, 3, 2), 16),
}
RECURRENT = RecurrentShape(1, 2, 48, 48, 4)


def shape_with(**features):
    return Shape(144, 0, 0, 4, 2, 16, **features)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
class TestTritonMatchesTheReference:
    @pytest.mark.parametrize(
        ("kind", "is_int8"), [*((one, False) for one in EXPERTS), ("clamped", True)]
    )
    def test_experts(self, dtype, kind, is_int8):
        try_out(
            "experts",
            "triton",
            shape_with(experts=EXPERTS[kind], expert_types=(INT8 if is_int8 else None,)),
            dtype,
        )

    def test_the_delta_rule(self, dtype):
        try_out("recurrent", "triton", shape_with(recurrent=RECURRENT), dtype)

    @pytest.mark.parametrize("op", ["decode_attention", "prompt_attention"])
    def test_sinks_and_two_kinds_of_head(self, dtype, op):
        shape = shape_with(has_sinks=True, has_shared_kv=True, other_heads=((1, 512),))
        try_out(op, "triton", shape._replace(num_kv_heads=1, has_window=True), dtype)


@pytest.mark.parametrize("kind", EXPERTS)
def test_torchs_grouped_matmul_runs_the_experts(kind, monkeypatch):
    """On a CPU it has another kernel behind the same call, which takes any dtype."""
    monkeypatch.setattr("tokenlift_kernels.cuda.experts._MOST_TRITON_ROWS", 0)
    shape = shape_with(experts=EXPERTS[kind])
    kernel = candidates("experts", "triton", shape, torch.bfloat16)["grouped_mm"](None)
    dtype = torch.bfloat16 if ON_A_GPU else torch.float32
    Trials(CountingDevice(), dtype, shape).run("experts", kernel)


@pytest.mark.parametrize(
    ("dtype", "generation", "is_int8"),
    [(torch.bfloat16, 8, False), (torch.float16, 9, False), (torch.bfloat16, 9, True)],
)
def test_it_is_no_candidate_where_it_would_wait_for_the_host(dtype, generation, is_int8):
    shape = shape_with(experts=EXPERTS["softmax"], expert_types=(INT8 if is_int8 else None,))
    assert list(candidates("experts", "triton", shape, dtype, generation)) == ["triton", "torch"]


def test_the_torch_kernels_pass_in_bfloat16_and_rule_out_graphs():
    shape = Shape(256, 0, 0, 4, 2, 64, experts=EXPERTS["clamped"], recurrent=RECURRENT)
    for op in ("experts", "recurrent"):
        try_out(op, "torch", shape, torch.bfloat16)
        kernels = fastest(shape, torch.float16, CountingDevice())
        assert kernels.fit_in_graphs(shape)
        assert not kernels.with_kernel(op, getattr(plain, op)).fit_in_graphs(shape)
    PassTrial(CountingDevice(), torch.bfloat16, shape).run(Choice(Kernels(), False))


def test_the_check_catches_a_router_that_ignores_its_groups():
    def without_groups(x, routed_by, layer):
        shape = layer.shape._replace(routing=layer.shape.routing._replace(num_kept_groups=3))
        return experts.run_experts(experts.triton_matmul, x, routed_by, layer._replace(shape=shape))

    trials = Trials(CountingDevice(), torch.float16, shape_with(experts=EXPERTS["grouped"]))
    with pytest.raises(Mismatch):
        trials.run("experts", without_groups)


def test_the_check_catches_a_delta_rule_that_forgets_its_states():
    def forgetful(x, layer, cache, step):
        cache.states.zero_()
        return recurrent.recurrent(x, layer, cache, step)

    with pytest.raises(Mismatch):
        Trials(CountingDevice(), torch.float16, shape_with(recurrent=RECURRENT)).run(
            "recurrent", forgetful
        )


def fastest(shape, dtype, device):
    kernels = Kernels()
    for op in ops_of(shape):
        first, *_ = candidates(op, "triton", shape, dtype).values()
        kernels = kernels.with_kernel(op, first(device))
    return kernels


@without_a_gpu
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gpt-oss-20b", "qwen3.5-9b"])
def test_a_pass_in_a_real_shape_never_waits_for_the_device(name):
    device, choices = MetaDevice(), {}
    spec = replace(SHAPES[name], layers=(SHAPES[name].layers[0], SHAPES[name].layers[-1]))
    backend = CudaBackend(device, torch.bfloat16, choices)
    model = Transformer(RandomCheckpoint(spec), backend, 2 * PAGE_SIZE, spec.vocab_size)
    choices[model.shape] = Choice(fastest(model.shape, torch.bfloat16, device), False)
    caches = model.new_caches(group_of_each_layer(spec), [4, 4], PAGE_SIZE)
    state = backend.state(2, 2 * PAGE_SIZE, PAGE_SIZE, num_groups=2)
    run = backend.record(lambda ops: model.forward(ops, caches), state, 64, model.shape)
    with device.refusing_syncs():
        sampler = run(ForwardBatch([(0, 70, 1, 1), (1, 0, 30, 1)]))
    assert sampler.args[-1].shape == (2, spec.vocab_size)
