"""AWQ, GPTQ, compressed-tensors, FP8 and MXFP4, against transformers on the same weights."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.generate import random_tokens
from tests.models import quantized_writer, variants
from tests.models.quantized_writer import CONFIGS, compressed
from tests.models.test_gguf import config_of
from tests.models.test_parity import errors
from tokenlift.engine.start import start_engine
from tokenlift.planner.model_spec import find_spec
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.reference import ReferenceBackend

CASES = [
    *((scheme, "llama", {}) for scheme in CONFIGS if scheme != "mxfp4"),
    ("mxfp4", "gpt_oss", {}),
    ("awq", "mixtral", {}),
    ("gptq", "phi3", {"num_attention_heads": 12}),
    (
        "fp8 by block",
        "qwen3_5",
        {"pattern": r"layers.*(proj|qkv|proj_z)\.weight$"},
    ),  # some parts are dense
    ("packed", "llama", {"pattern": r"(proj|lm_head|embed_tokens)\.weight$", "vocab_size": 320}),
]


@pytest.mark.parametrize(("scheme", "family", "changes"), CASES)
def test_each_layout_matches_transformers(tmp_path, scheme, family, changes):
    folder, prompt = (
        quantized_writer.save(tmp_path, scheme, family, **changes),
        random_tokens(70, 1),
    )
    config = config_of(folder, dtype="float32", max_context=1024)
    assert bool(config.model.widened) == ("act-order" in scheme)
    assert (
        torch.cat(errors(start_engine(config, ReferenceBackend()), tmp_path, prompt)).max() < 1e-3
    )
    assert errors(start_engine(config), tmp_path, prompt)[0].mean() < 0.1


@pytest.mark.parametrize(
    ("scheme", "family"), [("gptq", "llama"), ("fp8 by block", "llama"), ("mxfp4", "gpt_oss")]
)
def test_two_shards_share_a_group(sharded, tmp_path, scheme, family):
    folder = quantized_writer.save(tmp_path, scheme, family, head_dim=32)
    with sharded(config_of(folder, {"threads": 1}, tensor_parallel=2)) as engine:
        assert errors(engine, tmp_path, random_tokens(70, 1))[0].mean() < 0.1


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    return quantized_writer.save(tmp_path_factory.mktemp("gptq"), "gptq act-order")


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ({"quant_method": "awq", "version": "gemv"}, "awq in the gemv layout"),
        ({"quant_method": "gptq", "bits": 3}, "gptq of 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin layout"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), "nvfp4-pack-quantized"),
        (compressed("pack-quantized", type="int", num_bits=2), "in int2"),
        (CONFIGS["packed"] | {"transform_config": {"config_groups": {"u": {}}}}, "a transform"),
        (CONFIGS["packed"] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (CONFIGS["packed"] | {"config_groups": [1]}, "is not valid"),
        (CONFIGS["awq"], r"qweight is I32 \[24, 192\].*calls for I32 \[192, 24\]"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(gptq, config, complaint):
    quantized_writer.set_config(gptq, config)
    with pytest.raises(SetupError, match=complaint):
        config_of(gptq)


def test_an_order_of_inputs_that_the_config_denies_is_an_error(gptq):
    quantized_writer.set_config(gptq, CONFIGS["gptq act-order"] | {"desc_act": False})
    with pytest.raises(SetupError, match="g_idx doesn't agree"):
        start_engine(config_of(gptq))


def test_missing_scales_are_named_and_the_planner_knows_the_size(tmp_path):
    folder = quantized_writer.save(tmp_path, "fp8 by block")
    tensors = load_file(folder / "model.safetensors")
    stored = sum(one.nbytes for one in tensors.values() if one.ndim > 1)
    assert stored <= find_spec(str(folder)).weight_bytes < 1.03 * stored
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(SetupError, match=r"lack model\.layers\.1\.mlp\.up_proj\.weight_scale"):
        config_of(folder)


def test_a_config_that_names_no_dtype_gets_16_bits(tmp_path):
    file = quantized_writer.save(tmp_path, "mxfp4", "gpt_oss") / "config.json"
    file.write_text(file.read_text().replace('"dtype": "float32", ', ""))
    assert config_of(file.parent).model.weight_dtype == "bfloat16"


def test_the_fallback_takes_no_quantized_weights(tmp_path):
    quantized_writer.set_config(variants.save(tmp_path, "gpt_neox"), CONFIGS["awq"])
    with pytest.raises(SetupError, match=r"for the native families.*gpt_neox"):
        config_of(tmp_path)
