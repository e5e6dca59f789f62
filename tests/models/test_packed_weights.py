"""Weights that one start packs and the next one maps."""

import errno
import os
import shutil
import stat

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from tests.generate import generate, random_tokens, request
from tests.models import variants
from tokenlift.config import packed_weights
from tokenlift.config.packed_weights import files_to_load
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.start import start_engine
from tokenlift.models.layers.loader import Loader
from tokenlift_kernels.cpu import CpuBackend

REQUESTS = [request(0, random_tokens(40, 0), num_logprobs=2)]


def config_of(model, folder=None, draft=None, **settings):
    engine = {"device": "cpu", "packed_weights_folder": folder and str(folder)}
    drafts = {"method": "draft", "draft_model": str(draft)} if draft else {"method": "none"}
    args = {"model": {"id": str(model), **settings}, "engine": engine, "speculation": drafts}
    return resolve_config(parse_settings(args))


@pytest.fixture
def start(monkeypatch):
    """Gives an engine's replies, and whether it had to read any matrix from the checkpoint."""
    reads, typed = [], Loader.typed
    monkeypatch.setattr(Loader, "typed", lambda *args: reads.append(None) or typed(*args))

    def run(config, backend=None):
        reads.clear()
        return generate(start_engine(config, backend), REQUESTS), bool(reads)

    return run


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *((name, "none") for name in ["gpt2", "qwen2", "gpt_oss", *variants.gemma4(0)]),
        *((name, "int4") for name in variants.hybrids()),
        ("mixtral", "int8"),
        ("qwen2", "fp8"),
    ],
)
def test_a_second_start_packs_nothing_and_gives_the_same_bits(
    tmp_path, start, family, quantization
):
    model = variants.save(tmp_path / "model", family)
    expected, _ = start(config_of(model, quantization=quantization))
    config = config_of(model, tmp_path / "packed", quantization=quantization)
    assert [start(config), start(config)] == [(expected, True), (expected, False)]


def test_a_draft_model_is_mapped_too_and_only_the_owner_can_read_either(
    tmp_path, start, tiny_model
):
    draft, folder = variants.save(tmp_path / "draft", "qwen2"), tmp_path / "packed"
    config = config_of(tiny_model, folder, draft)
    assert files_to_load(config, 1) == [one / "model.safetensors" for one in (tiny_model, draft)]
    expected, _ = start(config)
    assert start(config) == (expected, False)
    files = sorted(folder.glob("*.packed"))
    assert sorted(files_to_load(config, 1)) == files
    assert [stat.S_IMODE(one.stat().st_mode) for one in [folder, *files]] == [0o700, 0o600, 0o600]


def test_each_shard_maps_its_own_file_in_any_process(tmp_path, tiny_model, sharded):
    config, results, inodes = config_of(tiny_model, tmp_path, tensor_parallel=2), [], []
    for _ in range(2):
        with sharded(config) as engine:
            results.append(generate(engine, REQUESTS))
        inodes.append({one.stat().st_ino for one in tmp_path.glob("*.packed")})
    assert results[0] == results[1]
    assert inodes[0] == inodes[1] and len(inodes[0]) == 2


def test_one_changed_weight_is_noticed_though_the_size_and_the_date_are_kept(
    tmp_path, start, tiny_model
):
    model, folder = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "packed"
    old, _ = start(config_of(model, folder))
    before = (file := model / "model.safetensors").stat()
    tensors = {name: one.clone() for name, one in load_file(file).items()}
    tensors["model.layers.0.mlp.down_proj.weight"][50, 50] += 1
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    new, _ = start(config_of(model))
    assert new != old
    assert start(config_of(model, folder)) == (new, True)
    assert len(list(folder.glob("*.packed"))) == 1


def test_other_settings_or_kernels_never_get_these_weights(tmp_path, start, tiny_model):
    for settings in [{}, {"quantization": "int8"}, {"dtype": "float32"}, {"dtype": "bfloat16"}]:
        expected, _ = start(config_of(tiny_model, **settings))
        assert start(config_of(tiny_model, tmp_path, **settings)) == (expected, True)
    expected, _ = start(config_of(tiny_model), CpuBackend(2, "portable"))
    assert start(config_of(tiny_model, tmp_path), CpuBackend(2, "portable")) == (expected, True)


def test_other_loading_code_packs_again(tmp_path, start, tiny_model, monkeypatch):
    expected, _ = start(config := config_of(tiny_model, tmp_path))
    monkeypatch.setattr(packed_weights, "_CODE_DIGEST", "another")
    assert start(config) == (expected, True)


def test_a_longer_context_gets_a_longer_table_of_positions(tmp_path, start):
    model = variants.save(tmp_path / "model", "gpt2")
    start(config_of(model, tmp_path, max_context=48))
    assert start(config_of(model, tmp_path, max_context=64))[1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:7],
        lambda data: data[: len(data) // 2],
        lambda data: data[64:],
        lambda data: data.replace(b'"panels": [0,', b'"panels": [1,'),
        lambda data: b"\xff" * len(data),
    ],
)
def test_a_damaged_file_is_replaced(tmp_path, start, tiny_model, damage):
    expected, _ = start(config := config_of(tiny_model, tmp_path))
    (file,) = tmp_path.glob("*.packed")
    file.write_bytes(damage(file.read_bytes()))
    assert [start(config), start(config)] == [(expected, True), (expected, False)]


def test_a_running_engine_outlasts_its_file(tmp_path, start, tiny_model):
    expected, _ = start(config := config_of(tiny_model, tmp_path))
    engine = start_engine(config)
    start(config, CpuBackend(2, "portable"))  # replaces the file
    assert generate(engine, REQUESTS) == expected


def test_a_folder_that_cannot_be_written_fails_no_start(
    tmp_path, start, tiny_model, monkeypatch, caplog
):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    expected, _ = start(config_of(tiny_model))
    monkeypatch.setattr(os, "fsync", full)
    (tmp_path / "file").touch()
    causes = {"": "No space left", "file/in": "Not a directory", "x" * 300: "name too long"}
    for folder, cause in causes.items():
        config = config_of(tiny_model, tmp_path / folder)
        assert files_to_load(config, 1) == [tiny_model / "model.safetensors"]
        assert start(config) == (expected, True)
        assert cause in caplog.text
    assert not [*tmp_path.glob("*.packed"), *tmp_path.glob("*.partial")]


def test_a_start_does_not_wait_for_another_that_is_saving(tmp_path, start, tiny_model):
    expected, _ = start(config := config_of(tiny_model, tmp_path))
    (file,) = tmp_path.glob("*.packed")
    file.unlink()
    with FileLock(file.with_suffix(".lock")):
        assert start(config) == (expected, True)
    assert not file.exists()
