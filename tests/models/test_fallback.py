"""Other families, on transformers' own modules; and those that nothing here can serve."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests import tiny
from tests.generate import generate, random_tokens, request
from tests.models import variants
from tests.models.test_parity import errors
from tokenlift.cli.main import main
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.engine.start import start_engine
from tokenlift.models.fallback.probe import Refusal, probe
from tokenlift.protocol.errors import SetupError

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def config_of(folder, **model):
    return resolve_config(
        parse_settings({"model": {"id": str(folder), "dtype": "float32", **model}})
    )


def change_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


@pytest.mark.parametrize("family", variants.FOREIGN)
def test_each_family_matches_alone_and_in_a_crowd(tmp_path, family):
    server_config = config_of(folder := variants.save(tmp_path, family))
    assert f"the slower path: {family} is no native family" in server_config.summary()
    size = (folder / "model.safetensors").stat().st_size
    assert server_config.model.weight_bytes == pytest.approx(2 * size, rel=0.05)
    engine = start_engine(server_config)
    assert torch.cat(errors(engine, folder, random_tokens(300, 1))).max() < 1e-3
    requests = [request(n, random_tokens(9 + 50 * n, 5 + n), 6, num_logprobs=0) for n in range(4)]
    for one, result in zip(requests, generate(engine, requests), strict=True):
        rows = tiny.reference_logprobs(folder, [*one.prompt, *result.tokens[:-1]])[-6:]
        expected = rows.max(-1).values.tolist()
        assert [found.chosen for found in result.logprobs] == pytest.approx(expected, abs=1e-3)


def test_a_native_family_with_an_odd_feature_falls_back_and_misses_no_weight(tmp_path):
    server_config = config_of(folder := tiny.save_model(tmp_path, mlp_bias=True), dtype="auto")
    assert "the slower path: its gated layers have biases" in server_config.summary()
    assert (
        errors(start_engine(server_config), folder, random_tokens(40, 1))[0].mean() < 0.06
    )  # in bfloat16
    tensors = load_file(file := folder / "model.safetensors")
    save_file({k: v for k, v in tensors.items() if k != "model.norm.weight"}, file)
    with pytest.raises(SetupError, match=r"lack model\.norm\.weight"):
        start_engine(config_of(folder))


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", cache := str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder = change_config(tiny.save_model(tmp_path / "own"), model_type="own", auto_map=classes)
    (folder / "own.py").write_text(f"{OWN_CODE}\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    with pytest.raises(SetupError, match=r"model\.trust_remote_code"):
        config_of(folder)
    assert not (tmp_path / "ran").exists()
    engine = start_engine(config_of(folder, trust_remote_code=True))
    assert errors(engine, tiny_model, random_tokens(40, 1))[0].max() < 1e-3


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("t5", "encoder-decoder"),
        ("mamba", "state-space"),
        ("jamba", "state-space"),
        ("qwen3_next", "state-space"),
        ("bloom", "attention interface"),
        ("bert", "no decoder"),
        ("gpt_oss", "takes s_aux"),
    ],
)
def test_what_paged_attention_cannot_run_is_refused_with_the_reason(tmp_path, family, reason):
    sizes = {"num_hidden_layers": 2, "vocab_size": 99, "num_local_experts": 4, "pad_token_id": 0}
    AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    with pytest.raises(Refusal, match=reason):
        probe(str(tmp_path), False)


def test_check_gives_the_reason(tmp_path, capsys):
    folder = tiny.save_model(tmp_path / "model")
    AutoConfig.for_model("t5").save_pretrained(folder)
    application = {"import_path": "tokenlift:build", "args": {"model": {"id": str(folder)}}}
    config = {"http_options": {"host": "127.0.0.1"}, "applications": [application]}
    (file := tmp_path / "serve.yaml").write_text(json.dumps(config))
    assert main(["check", str(file)]) == 1
    assert "can't be served: it is an encoder-decoder model" in capsys.readouterr().err


def test_pickled_weights_are_not_loaded(tmp_path):
    (variants.save(tmp_path, "phimoe") / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match="convert pickled"):
        config_of(tmp_path)
