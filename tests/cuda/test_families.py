"""Each family on the CUDA back end, against transformers in fp32."""

import math
from dataclasses import replace

import pytest

from tests import tiny
from tests.cuda.stand_ins import CountingDevice, without_a_gpu
from tests.engine.test_speculation import FEW
from tests.generate import generate, random_tokens, request
from tests.models import variants
from tests.rig import LARGE
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.cost import StepCost
from tokenlift.engine.kv_cache.pool import PagePool
from tokenlift.engine.start import backend_for, start_engine
from tokenlift.engine.worker import gpu
from tokenlift.engine.worker.runner import Runner
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.trials import Trials
from tokenlift_kernels.reference import ReferenceBackend

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 128}


_PASSED = set()


@pytest.fixture(autouse=True)
def each_trial_once(monkeypatch):
    """The slowest trials of the check at start-up are the same for most families."""
    run = Trials.run

    def run_if_new(trials, op, kernel):
        shape = trials._shape._replace(experts=None, recurrent=None, mlp_size=0, row_ops=())
        key = op, getattr(kernel, "__module__", ""), shape.vocab_size if op == "sample" else shape
        if key not in _PASSED or not op.endswith(("sample", "attention")):
            run(trials, op, kernel)
            _PASSED.add(key)

    monkeypatch.setattr(Trials, "run", run_if_new)


def config_of(folder, family, num_shards=1, quantization="none", method="none", **engine):
    variants.save(folder, family, window=9, trained=16, num_key_value_heads=1, **SMALL)
    args = {
        "model": {
            "id": str(folder),
            "dtype": "float32",
            "max_context": 32 if family == "phi3" else "auto",  # for its long factors
            "tensor_parallel": num_shards,
            "quantization": quantization,
        },
        "engine": {"device": "cuda", "max_batch_size": 1, "max_step_tokens": 24, **engine},
        "autoscaling": {"max_replicas": 1},
        "speculation": {"method": method},
    }
    return resolve_config(parse_settings(args))


def assert_matches(engine, folder):
    one = request(0, random_tokens(22, 1), 3, num_logprobs=0, score_prompt=True)
    (result,) = generate(engine, [one])
    tokens = [*one.prompt, *result.tokens]
    expected = tiny.reference_logprobs(folder, tokens[:-1])[range(24), tokens[1:]]
    found = [logprobs.chosen for logprobs in result.prompt_logprobs + result.logprobs]
    assert found == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", [*variants.NATIVE[1:], "phimoe", "vaultgemma"])
def test_each_family_matches_past_its_window(tmp_path, monkeypatch, family):
    monkeypatch.setattr(gpu, "find_device", CountingDevice)
    assert_matches(start_engine(config_of(tmp_path, family, strict_kernels=True)), tmp_path)


@pytest.mark.parametrize(
    "family", ["gemma3_text", "gpt2", "gemma2", "olmo3", "gpt_oss", "qwen3_next", "gemma4"]
)
def test_the_torch_kernels_carry_each_feature_too(tmp_path, family):
    assert_matches(start_engine(config_of(tmp_path, family, gpu_kernels="torch")), tmp_path)


@pytest.mark.parametrize(
    ("family", "kernels"), [("gpt2", "triton"), ("qwen2", "torch"), ("qwen3_next", "torch")]
)
def test_int8_gives_what_the_reference_makes_of_the_same_rounded_weights(
    tmp_path, monkeypatch, family, kernels
):
    monkeypatch.setattr(gpu, "find_device", CountingDevice)
    config = config_of(tmp_path, family, 1, "int8", gpu_kernels=kernels, strict_kernels=True)
    one = request(0, random_tokens(22, 1), 3, num_logprobs=0, score_prompt=True)
    found, expected = (
        [logprobs.chosen for logprobs in result.prompt_logprobs + result.logprobs]
        for engine in (
            start_engine(config),
            start_engine(replace(config, num_pages=2), ReferenceBackend()),
        )
        for result in generate(engine, [one])
    )
    assert found == pytest.approx(expected, abs=1e-3)


@without_a_gpu
def test_two_shards_match(sharded, tmp_path):
    """Over gloo. Only Ray gives each shard the GPU of its own that NCCL needs."""
    with sharded(config_of(tmp_path, "gpt2", 2, strict_kernels=True)) as engine:
        assert_matches(engine, tmp_path)


@without_a_gpu
def test_a_second_shard_moves_back_as_far_as_the_first(sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(Runner, "measure", lambda _: LARGE._replace(token=0.002))
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    one = request(0, [20, 21] * 3, 50, temperature=1.0, logit_bias=FEW, num_logprobs=0)
    with sharded(config_of(tmp_path, "gpt2", 2, method="ngram", gpu_kernels="torch")) as engine:
        (result,) = generate(engine, [one])
    logprobs = tiny.reference_logprobs(tmp_path, [*one.prompt, *result.tokens[:-1]])[-50:]
    expected = logprobs[range(50), result.tokens].tolist()
    assert [x.chosen for x in result.logprobs] == pytest.approx(expected, abs=1e-3)
    assert result.num_rejected > 10


@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_no_kernel_uses_a_page_that_has_left_the_window(tmp_path, monkeypatch, kernels):
    monkeypatch.setattr(gpu, "find_device", CountingDevice)
    caches, allocate, release, freed = [], CudaBackend.caches, PagePool.release, []

    def keep(backend, shape):
        caches[:] = [*caches[-1:], *allocate(backend, shape)]  # the full layer, then the windowed
        return caches[-shape.num_layers :]

    def poison(pool, pages):
        release(pool, pages)
        if pool is engine.cache.groups[1].pool:
            freed.extend(pages)
            caches[1][:, [1 + page for page in pages]] = math.nan

    config = config_of(tmp_path, "gemma3_text", gpu_kernels=kernels, prefix_cache=False)
    backend = backend_for(config)
    monkeypatch.setattr(CudaBackend, "caches", keep)
    engine = start_engine(config, backend)
    monkeypatch.setattr(PagePool, "release", poison)
    one = request(0, random_tokens(100, 1), 3, num_logprobs=0)
    (result,) = generate(engine, [one])
    expected = tiny.reference_logprobs(tmp_path, [*one.prompt, *result.tokens[:-1]])[-3:].max(-1)
    assert [x.chosen for x in result.logprobs] == pytest.approx(expected.values.tolist(), abs=1e-3)
    assert len(freed) == 2


@without_a_gpu
def test_a_hybrid_rolls_its_states_back_in_graphs_that_overlap(tmp_path, monkeypatch):
    """Drafts are rejected on both sides of the end of a page."""
    monkeypatch.setattr(gpu, "find_device", CountingDevice)
    monkeypatch.setattr(Runner, "measure", lambda _: LARGE._replace(token=0.002))
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    one = request(0, [20, 21] * 26, 24, temperature=1.0, logit_bias=FEW, num_logprobs=0)
    engine = start_engine(config_of(tmp_path, "qwen3_5", method="ngram", strict_kernels=True))
    (result,) = generate(engine, [one])
    logprobs = tiny.reference_logprobs(tmp_path, [*one.prompt, *result.tokens[:-1]])[-24:]
    expected = logprobs[range(24), result.tokens].tolist()
    assert [x.chosen for x in result.logprobs] == pytest.approx(expected, abs=1e-3)
    assert result.num_rejected > 5
