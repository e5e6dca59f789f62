import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.models import variants
from tokenlift.config.machine import Machine, this_machine
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.config.sizing.footprint import Footprint
from tokenlift.protocol.errors import SetupError

GIB = 2**30


@pytest.fixture
def resolve(smol_model):
    def make(gib=16, model=None, num_machines=1, **args):
        settings = parse_settings({"model": {"id": str(smol_model), **(model or {})}, **args})
        return resolve_config(settings, Machine(8, 16, int(gib * GIB)), num_machines)

    return make


def test_the_weights_are_counted_as_the_checkpoint_holds_them(resolve, smol_model):
    size = (smol_model / "model.safetensors").stat().st_size
    assert resolve().model.weight_bytes == pytest.approx(size, rel=0.001)
    assert resolve(model={"dtype": "float32"}).model.weight_bytes == pytest.approx(
        2 * size, rel=0.001
    )


@pytest.mark.parametrize(("replicas", "machines", "share"), [(1, 1, 1), (4, 1, 4), (4, 2, 2)])
def test_a_machines_decoders_share_its_cores_and_a_quarter_of_its_memory(
    resolve, replicas, machines, share
):
    made = resolve(autoscaling={"min_replicas": replicas}, num_machines=machines)
    assert made.threads == 8 // share and made.max_context == 8192
    assert made.num_pages * 16 * 23040 * share == pytest.approx(4 * GIB, rel=0.001)


@pytest.mark.parametrize(
    ("args", "threads", "max_replicas"),
    [
        ({}, 8, 1),
        ({"num_machines": 3}, 8, 3),
        ({"engine": {"threads": 2}}, 2, 4),
        ({"engine": {"threads": 2}, "gib": 3.5}, 2, 2),
        ({"autoscaling": {"min_replicas": 0, "max_replicas": 4}}, 2, 4),
        ({"autoscaling": {"max_replicas": 50}, "engine": {"threads": 8}}, 8, 50),
    ],
)
def test_decoders_scale_to_what_the_machines_hold(resolve, args, threads, max_replicas):
    made = resolve(**args)
    assert (made.threads, made.max_replicas) == (threads, max_replicas)


def test_a_cluster_without_workers_is_sized_by_the_settings_alone(resolve):
    engine = {"threads": 64, "kv_cache_tokens": 10**7}
    assert resolve(num_machines=0, engine=engine, autoscaling={"max_replicas": 9}).threads == 64
    with pytest.raises(SetupError, match="Give numbers"):
        resolve(num_machines=0, engine=engine)


@pytest.fixture
def resolve_for_gpu(smol_model):
    def make(num_gpus=2, gib=80, num_machines=1, model=None, **args):
        settings = parse_settings({"model": {"id": str(smol_model), **(model or {})}, **args})
        return resolve_config(settings, Machine(8, 16, GIB, num_gpus, int(gib * GIB)), num_machines)

    return make


def test_each_gpu_gets_a_decoder_that_sizes_its_own_cache(resolve_for_gpu):
    made = resolve_for_gpu(num_machines=3)
    assert (made.settings.engine.device, made.settings.engine.num_rows) == ("cuda", 256)
    assert (made.max_replicas, made.num_pages, made.max_context) == (6, None, 8192)
    assert "1 to 6 Decoder(s) with a GPU" in made.summary()
    assert resolve_for_gpu(engine={"max_step_tokens": 100}).settings.engine.num_rows == 100
    assert resolve_for_gpu(engine={"kv_cache_tokens": 500}).num_pages == 8
    assert 0 < resolve_for_gpu(gib=4.1).max_context < 8192


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"num_gpus": 0, "engine": {"device": "cuda"}}, "0 were found"),
        ({"num_machines": 0, "engine": {"device": "cuda"}}, "autoscaling.max_replicas"),
        ({"autoscaling": {"min_replicas": 3}}, "3 Decoder.* and 2 were found"),
        ({"gib": 2}, "doesn't fit"),
        ({"gib": 0.2, "model": {"max_context": 99}}, "doesn't fit"),
    ],
)
def test_what_cannot_work_on_gpus_names_the_setting_to_change(resolve_for_gpu, args, complaint):
    with pytest.raises(SetupError, match=complaint):
        resolve_for_gpu(**args)


def test_weights_are_known_by_their_content_and_never_swapped(resolve, tiny_model, tmp_path):
    def made(folder, **model):
        return resolve(model={"id": str(folder), **model})

    copy = shutil.copytree(tiny_model, tmp_path / "copy", copy_function=shutil.copy)
    before = made(copy)
    assert before.build.weights == made(tiny_model).build.weights
    assert before.build.weights != made(copy, dtype="float32").build.weights

    tensors = load_file(copy / "model.safetensors")
    tensors["model.layers.1.self_attn.v_proj.weight"] *= 1.1
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    assert before.build.weights != made(copy).build.weights
    with pytest.raises(SetupError, match="changed since the server started"):
        before.checkpoint.open_tensors("cpu")


def test_shards_share_a_decoders_cores_or_take_a_gpu_each(resolve, smol_model):
    sharded = resolve(model={"tensor_parallel": 3})
    assert (sharded.threads, sharded.max_replicas) == (2, 1)
    assert sharded.build.weights != resolve().build.weights  # their sums round differently
    model = {"id": str(smol_model), "tensor_parallel": 3}
    settings = parse_settings({"model": model, "engine": {"device": "cuda"}})
    assert resolve_config(settings, Machine(8, 16, 16 * GIB, 8), 2).max_replicas == 4
    with pytest.raises(SetupError, match="as many GPUs on one machine"):
        resolve_config(settings, Machine(8, 16, 16 * GIB, 2), 2)


def test_shards_hold_tied_embeddings_twice(resolve):
    model = resolve().model
    split = (resolve(model={"tensor_parallel": count}).settings for count in (1, 3))
    one, three = (Footprint.of(settings, model, None).weight_bytes for settings in split)
    assert three - one == 2 * 49152 * 576


def test_gemma_is_refused_in_float16_on_a_gpu_alone(resolve, resolve_for_gpu, tmp_path):
    model = {"id": str(variants.save(tmp_path, "gemma3_text")), "dtype": "float16"}
    assert resolve(model=model).model.weight_dtype == "float16"
    with pytest.raises(SetupError, match="overflows float16"):
        resolve_for_gpu(model=model)


def test_an_automatic_context_shrinks_to_the_cache(resolve):
    assert resolve(engine={"kv_cache_tokens": 500}).max_context == 500


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"gib": 2}, "doesn't fit"),
        ({"engine": {"threads": 17}}, "engine.threads"),
        ({"autoscaling": {"min_replicas": 17}, "gib": 99}, "autoscaling.min_replicas"),
        ({"engine": {"kv_cache_tokens": 10**7}}, "kv_cache_tokens .* lower it"),
        ({"model": {"max_context": 9000}}, "8192 positions"),
        ({"model": {"max_context": 8192}, "engine": {"kv_cache_tokens": 512}}, "can't hold one"),
        ({"model": {"tensor_parallel": 2}}, r"tensor_parallel \(2\) doesn't divide.* 1, 3\."),
        ({"model": {"tensor_parallel": 3}, "engine": {"threads": 6}}, "tensor_parallel"),
        ({"model": {"revision": "v1"}}, "is a folder"),
        ({"model": {"id": "./nowhere"}}, "not a folder"),
        ({"model": {"chat_template": "nowhere.jinja"}}, "chat_template"),
    ],
)
def test_what_cannot_work_names_the_setting_to_change(resolve, args, complaint):
    with pytest.raises(SetupError, match=complaint):
        resolve(**args)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "nothing"}, "doesn't know its model_type, 'nothing'"),
        ({"quantization_config": {}}, "quantized"),
        ({"head_dim": 528}, "wider than 256"),
        ({"hidden_size": "wide"}, "not valid"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(
    resolve, tiny_model, tmp_path, change, complaint
):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **change}))
    with pytest.raises(SetupError, match=complaint):
        resolve(model={"id": str(config.parent)})


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "3000", "memory.stat": "anon 1000\nfile 900"},
        {
            "cpu/cpu.cfs_quota_us": "150000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "3000",
            "memory/memory.stat": "cache 900\ntotal_rss 1000",
        },
    ],
)
def test_a_containers_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    machine = this_machine(tmp_path)
    assert (machine.num_cores, machine.num_cpus, machine.available_bytes) == (1, 1, 2000)


def test_windows_leave_memory_for_a_longer_context_unless_the_cache_is_sized_by_hand(
    resolve_for_gpu, tmp_path
):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    sizes = {"num_hidden_layers": 6, "layer_types": kinds, "max_position_embeddings": 10**9}

    def resolved(window, **engine):
        folder = variants.save(tmp_path / str(window), "gemma3_text", window, **sizes)
        return resolve_for_gpu(model={"id": str(folder)}, engine={"max_batch_size": 1, **engine})

    assert 5.9 < resolved(128).max_context / resolved(10**9).max_context < 6
    by_hand = resolved(128, kv_cache_tokens=64_000)
    assert by_hand.cache_layout.pool_sizes(by_hand.num_pages) == [1000, 1000]
