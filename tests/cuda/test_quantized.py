"""Quantized weights and the int8 cache on the CUDA back end."""

import pytest
import torch

from tests.cuda.stand_ins import DTYPES, CountingDevice
from tests.cuda.test_families import assert_matches, each_trial_once  # noqa: F401
from tests.cuda.test_kernels import try_out
from tests.cuda.test_layers import EXPERTS
from tests.gpu_or_interpreter import ON_A_GPU
from tests.kernels.test_codes import CODINGS, coded
from tests.models import gguf_writer, quantized_writer
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.start import start_engine
from tokenlift.engine.worker import gpu
from tokenlift_kernels.cuda import matmul
from tokenlift_kernels.cuda.backend import Choice
from tokenlift_kernels.cuda.codes import lay_out
from tokenlift_kernels.cuda.kernels import Kernels, candidates
from tokenlift_kernels.cuda.matrix import Matrix
from tokenlift_kernels.cuda.pass_trial import PassTrial
from tokenlift_kernels.cuda.trials import Trials
from tokenlift_kernels.ops import Shape
from tokenlift_kernels.weight_types import FP8, INT4, INT8, MXFP4, WeightType


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_coding_gives_the_product_of_its_weights(coding, dtype):
    """In float32 they are widened in memory, and otherwise in registers."""
    weights, device = coded(coding, 77, 416), CountingDevice()
    codes, wide = lay_out(weights.to(device.torch_device), dtype), weights.dequantize()
    x = torch.randn(3, 416, generator=torch.Generator().manual_seed(0)).to(dtype)
    found = matmul.TritonLinear(device)(
        x.to(device.torch_device), Matrix(codes, False, False, None, dtype)
    )
    rows = codes.rows(torch.arange(77, device=device.torch_device))
    for ours, expected in [(found, x.float() @ wide.T), (rows, wide)]:
        assert (ours.cpu() - expected).norm() < 10 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("kind", [INT4, FP8, MXFP4, WeightType("Q5_K", "int5", 32, True, 0)])
def test_sizing_knows_what_the_device_holds(kind):
    coding = {"int4": "Q4_0", "fp8": "int8 by output", "fp4": "MXFP4", "int5": "Q5_1"}[kind.code]
    codes = lay_out(coded(coding, 8, 4096), torch.bfloat16)
    held = (codes.data.nbytes + codes.factors.nbytes) / (8 * 4096)
    assert held == pytest.approx(kind.bytes_per_weight(is_on_gpu=True), rel=0.002)


def test_experts_in_mxfp4_and_int4():
    shape = Shape(144, 0, 0, 4, 2, 16, experts=EXPERTS["clamped"], expert_types=(MXFP4, INT4))
    try_out("experts", "triton", shape, torch.float16)


def _int4pack_mm(x, data, group, factors):
    """The op's contract, with the fragments of an m16n8k16 tile spelled out lane by lane."""
    codes = torch.empty(8 * len(data), 128 * data.shape[1])
    for lane in range(32):
        for word in range(4):
            for place, shift in enumerate([0, 16, 4, 20, 8, 24, 12, 28]):
                first = 32 * word + 8 * (place // 2) + 2 * (lane % 4) + place % 2
                codes[lane // 4 :: 8, first::128] = data[:, :, lane, word] >> shift & 15
    scales, zeros = factors.float().repeat_interleave(group, 0).permute(2, 1, 0)
    assert x.dtype == factors.dtype and factors.is_contiguous() and data.dtype == torch.int32
    return (x.float() @ ((codes - 8) * scales + zeros).T).to(x.dtype)


def test_torchs_int4_matmul_takes_the_steps_that_it_is_made_for(monkeypatch):
    """Without a GPU, it has a stand-in."""
    op, rows = torch._weight_int4pack_mm if ON_A_GPU else _int4pack_mm, []
    monkeypatch.setattr(
        torch, "_weight_int4pack_mm", lambda x, *rest: rows.append(len(x)) or op(x, *rest)
    )
    shape, device = Shape(128, 16, 0, 1, 1, 16, weight_types=(INT4,)), CountingDevice()
    kernel = candidates("linear", "triton", shape, torch.bfloat16)["int4pack_mm"](device)
    Trials(device, torch.bfloat16 if ON_A_GPU else torch.float16, shape).run("linear", kernel)
    assert set(rows) == {3}
    assert list(candidates("linear", "triton", shape, torch.float16)) == ["triton", "torch"]


def test_fp8_weights_leave_the_activations_unrounded_in_a_step_of_any_size():
    """The trial's tolerance is that of the dtype, and FP8's rounding is far past it."""
    shape, device = Shape(128, 16, 0, 1, 1, 16, weight_types=(FP8,)), CountingDevice()
    first_choice, *_ = candidates("linear", "triton", shape, torch.bfloat16).values()
    dtype = torch.bfloat16 if ON_A_GPU else torch.float16
    Trials(device, dtype, shape).run("linear", first_choice(device))


@pytest.mark.parametrize("source", ["triton", "torch"])
@pytest.mark.parametrize("op", ["rotate_and_store", "decode_attention", "prompt_attention"])
def test_the_int8_cache_on_shuffled_pages_with_poisoned_slots(op, source):
    shape = Shape(0, 0, 0, 4, 2, 80, has_window=True, has_int8_cache=True)
    try_out(op, source, shape, torch.float16)
    assert set(candidates(op, "triton", shape._replace(has_window=False), torch.float16)) == {
        "triton",
        "torch",
    }


def test_a_whole_pass_keeps_an_int8_cache():
    shape = Shape(64, 64, 64, 2, 1, 32, weight_types=(INT4, INT8), has_int8_cache=True)
    PassTrial(CountingDevice(), torch.float16, shape).run(Choice(Kernels(), uses_graphs=False))


def engine_for(model, kernels):
    engine = {"device": "cuda", "max_batch_size": 1, "max_step_tokens": 24, "kv_cache_tokens": 128}
    args = {
        "model": {"id": str(model), "dtype": "float32"},
        "engine": {**engine, "gpu_kernels": kernels, "strict_kernels": True},
        "autoscaling": {"max_replicas": 1},
        "speculation": {"method": "none"},
    }
    return start_engine(resolve_config(parse_settings(args)))


@pytest.mark.parametrize("scheme", quantized_writer.CONFIGS)
def test_each_layout_of_safetensors_matches_transformers(tmp_path, scheme):
    folder = quantized_writer.save(tmp_path, scheme, "gpt_oss" if scheme == "mxfp4" else "llama")
    assert_matches(engine_for(folder, "torch"), tmp_path)


def test_a_gguf_file_of_mixed_types_matches_transformers_in_graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "find_device", CountingDevice)
    file = gguf_writer.save(
        tmp_path, "llama", num_attention_heads=2, head_dim=16, num_hidden_layers=1
    )
    assert_matches(engine_for(file, "triton"), tmp_path)
