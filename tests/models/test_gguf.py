"""GGUF files, against transformers on the same weights as the `gguf` package dequantizes them."""

import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoTokenizer

from tests import tiny
from tests.engine.test_speculation import steady_costs  # noqa: F401
from tests.generate import generate, random_tokens, request
from tests.models import gguf_writer
from tests.models.test_int8 import config_of as int8_config_of
from tests.models.test_parity import LLAMA3_ROPE, STORY, errors
from tokenlift.engine.start import start_engine
from tokenlift.models.checkpoint.find import find_checkpoint
from tokenlift.models.checkpoint.gguf_files.blocks import unpack
from tokenlift.models.checkpoint.gguf_files.checkpoint import KEPT_TYPES
from tokenlift.models.checkpoint.gguf_files.tokenizer import build_tokenizer, end_tokens
from tokenlift.planner.model_spec import find_spec
from tokenlift.protocol.errors import SetupError
from tokenlift.text.tokenizer import Tokenizer
from tokenlift_kernels import _native
from tokenlift_kernels.packing import as_quantized
from tokenlift_kernels.reference import ReferenceBackend

# A file can't say that only some of Qwen2's layers have a window, nor Gemma's own query scale.
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "qwen2": {
        "use_sliding_window": False,
        "metadata": {"qwen2.rope.scaling.yarn_attn_factor": 0.878},
    },
    "qwen3_moe": {"moe_intermediate_size": 64, "mlp_only_layers": []},
    "granitemoe": {"metadata": {"granitemoe.attention.head_count_kv": [2, 2]}},
    "phi3": {"num_attention_heads": 16},
    "gemma3_text": {
        "query_pre_attn_scalar": 32,
        "metadata": {"gemma3.attention.sliding_window_pattern": 2},
    },
    "gpt_oss": {"swiglu_limit": 7.0, "type_of": lambda n: Type.MXFP4 if "exps" in n else Type.Q8_0},
    "qwen3_5_text": {},
}


def config_of(file, engine=None, speculation=None, **model):
    return int8_config_of(file, engine, speculation, **{"quantization": "none"} | model)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return gguf_writer.save(tmp_path_factory.mktemp("gguf"), "llama")


@pytest.mark.parametrize("kind", KEPT_TYPES, ids=lambda kind: kind.name)
def test_each_type_is_unpacked_exactly_and_kept_at_about_its_size(kind):
    if "_K" in kind.name:
        data = gguf_writer.random_blocks(kind, (5, 512))
    else:
        data = gguf.quantize(np.random.default_rng(0).normal(size=(5, 512)).astype("f4"), kind)
    weights, kept = unpack(kind, torch.from_numpy(data), torch.float32), KEPT_TYPES[kind]
    assert torch.equal(weights.dequantize(), torch.from_numpy(gguf.dequantize(data, kind)))
    assert (weights.code, weights.group, bool(weights.minimums)) == kept[1:4]
    columns = as_quantized(weights)
    column_bytes = _native.column_bytes(columns.format, columns.coding, 512)
    assert 512 * kept.bytes_per_weight() == column_bytes < 1.03 * data.shape[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    """The reference multiplies floats. The kernels round activations, which moves logprobs."""
    file, prompt = gguf_writer.save(tmp_path, family, **FAMILIES[family]), random_tokens(130, 1)
    config = config_of(file, dtype="float32", max_context=1024)
    assert (
        torch.cat(errors(start_engine(config, ReferenceBackend()), tmp_path, prompt)).max() < 1e-3
    )
    assert errors(start_engine(config), tmp_path, prompt)[0].mean() < 0.1


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "granitemoe"])
def test_two_shards_each_take_half_of_a_block(sharded, tmp_path, family):
    file = gguf_writer.save(tmp_path, family)
    with sharded(config_of(file, {"threads": 1}, tensor_parallel=2)) as engine:
        assert errors(engine, tmp_path, random_tokens(100, 1))[0].mean() < 0.1


def test_shards_that_would_cut_a_group_are_refused(tmp_path):
    file = gguf_writer.save(tmp_path, "llama", intermediate_size=96)
    with pytest.raises(SetupError, match=r"cut through the groups.*one of 1\."):
        config_of(file, {"threads": 1}, tensor_parallel=2)


@pytest.mark.parametrize("kind", KEPT_TYPES, ids=lambda kind: kind.name)
def test_output_is_bit_identical_in_a_crowd_with_drafts_and_preemption(tmp_path, kind):
    file = gguf_writer.save(tmp_path, "llama", lambda _: kind)
    requests = [
        request(n, random_tokens(9 + 30 * n, n), 70, temperature=0.3 * n, seed=n, num_logprobs=2)
        for n in range(5)
    ]
    lone = start_engine(config_of(file, {"threads": 1}))
    expected = [generate(lone, [one])[0] for one in requests]
    cramped = {"kv_cache_tokens": 256, "max_batch_size": 5, "max_step_tokens": 37}
    engine = start_engine(config_of(file, cramped, {"method": "draft", "draft_model": str(file)}))
    results = generate(engine, requests) + generate(engine, requests[:1])
    assert results == expected + expected[:1]
    assert results[-1].num_accepted > 0 < engine.stats.num_preemptions


def test_it_drafts_for_safetensors_as_it_is_stored(file):
    drafts = {"method": "draft", "draft_model": str(file)}
    config = config_of(file.parent, None, drafts, quantization="int4")
    assert (config.model.quantization, config.draft_model.quantization) == ("int4", "Q4_K")


def test_rarer_types_and_unlike_gates_are_widened_and_the_summary_says_so(tmp_path):
    def type_of(name):
        return Type.IQ4_NL if "attn_k" in name else Type.Q5_0 if "ffn_gate" in name else Type.Q4_0

    config = config_of(gguf_writer.save(tmp_path, "llama", type_of))
    assert "IQ4_NL, Q4_0, Q5_0 tensors have no kernel and are widened to 16" in config.summary()
    assert config.model.widened.num_weights == 2 * (128 + 2 * 256) * 256
    assert errors(start_engine(config), tmp_path, random_tokens(50, 1))[0].mean() < 0.1


def test_only_a_file_of_floats_can_be_quantized_at_load(file, tmp_path):
    with pytest.raises(SetupError, match="a second time, since they are stored in Q4_K"):
        config_of(file, quantization="int8")
    config = config_of(gguf_writer.save(tmp_path, "llama", lambda _: Type.BF16), quantization="fp8")
    assert 1e-3 < errors(start_engine(config), tmp_path, random_tokens(50, 1))[0].mean() < 0.15


def test_the_planner_knows_its_size(file):
    stored = sum(one.n_bytes for one in gguf.GGUFReader(file).tensors if len(one.shape) > 1)
    assert stored <= find_spec(str(file)).weight_bytes < 1.03 * stored


def test_any_part_of_a_split_file_names_the_whole(file, tmp_path):
    first = gguf_writer.save(tmp_path, "llama", parts=12)
    _, second, third = sorted(tmp_path.glob("*.gguf"))
    one = request(0, random_tokens(20, 1), num_logprobs=2)
    assert generate(start_engine(config_of(second)), [one]) == generate(
        start_engine(config_of(file)), [one]
    )
    assert config_of(second).checkpoint.weight_files() == [first, second, third]
    shutil.copy(second, third)
    with pytest.raises(SetupError, match="of different models"):
        config_of(first)
    third.unlink()
    with pytest.raises(SetupError, match=f"can't read .*{third.name}"):
        config_of(first)
    with pytest.raises(SetupError, match="is one of 3 parts"):
        config_of(first.rename(tmp_path / "renamed.gguf"))


def test_the_tokenizer_template_and_stop_tokens_come_from_the_file(tmp_path):
    metadata = {"general.sampling.temp": 0.7, "tokenizer.chat_template.tool_use": "tools"}
    checkpoint = find_checkpoint(str(gguf_writer.save(tmp_path, "llama", metadata=metadata)))
    ours, theirs = checkpoint.load_tokenizer(), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode(text := f"<|im_start|>{STORY}<|im_end|>") == theirs.encode(text)
    assert ours.get_vocab() == theirs.get_vocab()
    assert ours.chat_template == {"default": tiny.CHATML, "tool_use": "tools"}
    assert (checkpoint.eos_tokens, checkpoint.generation.chat_sampling) == (
        (0, 2),
        {"temperature": 0.7},
    )


def test_gemmas_bos_and_end_of_turn_hold_whatever_the_file_says():
    spellings = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<turn|>", "a", "b", "ab"]
    metadata = {
        "general.architecture": "gemma4",
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": spellings,
        "tokenizer.ggml.token_type": [3] * 5 + [1] * 4,
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
    }
    assert build_tokenizer(metadata).encode("ab<turn|>") == [2, 8, 5]
    assert end_tokens(metadata) == {1, 5}


def test_smollms_digits_and_markers_of_any_script_are_split_as_its_makers_do(smol_model):
    theirs = AutoTokenizer.from_pretrained(smol_model)
    theirs.add_special_tokens({"additional_special_tokens": ["<用户>"]})
    spellings = theirs.convert_ids_to_tokens(range(len(theirs)))
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": spellings,
        "tokenizer.ggml.token_type": [
            3 if one in theirs.added_tokens_encoder else 1 for one in spellings
        ],
        "tokenizer.ggml.merges": (smol_model / "merges.txt").read_text().splitlines()[1:],
    }
    as_published = type(theirs.backend_tokenizer).from_file(str(smol_model / "tokenizer.json"))
    text = f"{STORY}  12 \n\n3"
    assert build_tokenizer(metadata).encode(f"{text}<用户>") == [
        *as_published.encode(text).ids,
        49152,
    ]


@pytest.mark.parametrize(
    ("adds_space", "expected"), [(True, ["▁the", "▁dog"]), (False, ["t", "he", "▁dog"])]
)
def test_sentencepiece_gets_a_bos_and_the_space_that_the_file_asks_for(adds_space, expected):
    vocabulary = tiny.sentencepiece_tokenizer().get_vocab()
    spellings = sorted(vocabulary, key=vocabulary.get)
    built = build_tokenizer(
        {
            "general.architecture": "llama",
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": spellings,
            "tokenizer.ggml.scores": [-float(token) for token in range(len(spellings))],
            "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * (len(spellings) - 259)],
            "tokenizer.ggml.bos_token_id": 1,
            "tokenizer.ggml.add_space_prefix": adds_space,
        }
    )
    tokenizer = Tokenizer(built, len(spellings))
    tokens = tokenizer.encode("the dogé")
    assert [spellings[token] for token in tokens] == ["<s>", *expected, "<0xC3>", "<0xA9>"]
    assert tokenizer.vocabulary.decode(tokens) == "<s>the dogé"
    assert built.get_vocab() == vocabulary


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:900], "cut short in its header"),
        (lambda data: data[:-100], r"cut short\. It has [\d,]+ bytes"),
        (lambda data: b"version https://git-lfs", "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "a web page"),
        (lambda data: b"PK\3\4" + data, "no GGUF file"),
        (lambda data: b"GGUF" + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "damaged"),
        (lambda data: data.replace(b"llama", b"mamba"), "its architecture is mamba"),
        (lambda data: data.replace(b"block_count", b"block_kount"), "no llama.block_count"),
        (
            lambda data: data.replace(b"1.ffn_down", b"1.ffn_dawn"),
            "lacks the tensor blk.1.ffn_down",
        ),
        (
            lambda data: data.replace(b"\0output.weight", b"\0outlet.weight"),
            "no place for, such as outlet",
        ),
    ],
)
def test_a_truncated_or_foreign_file_is_told_what_is_wrong(file, tmp_path, change, complaint):
    (changed := tmp_path / "changed.gguf").write_bytes(change(file.read_bytes()))
    with pytest.raises(SetupError, match=complaint):
        config_of(changed)


def test_an_unknown_way_to_split_text_is_refused(file, tmp_path):
    (changed := tmp_path / "changed.gguf").write_bytes(
        file.read_bytes().replace(b"gpt-2", b"gpt-9")
    )
    with pytest.raises(SetupError, match=r"tokenizer\.ggml\.pre is gpt-9"):
        find_checkpoint(str(changed)).load_tokenizer()


def test_a_copy_has_the_same_identity_and_a_changed_file_is_not_loaded(file, tmp_path):
    config = config_of(copy := shutil.copy(file, tmp_path / "sha256-of-a-blob"))
    assert config.build.weights == config_of(file).build.weights
    copy.write_bytes(file.read_bytes()[:-200] + bytes(200))
    with pytest.raises(SetupError, match="have changed since the server started"):
        start_engine(config)
