"""Fill-in-the-middle: `suffix` on Completions."""

import pytest
from transformers import CodeLlamaTokenizer

from tests import tiny
from tests.api.conftest import serving
from tests.api.scripted import writing
from tests.client import joined, whole
from tokenlift.text.infill import find_infill
from tokenlift.text.tokenizer import Tokenizer

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(MARKERS)  # as in Qwen's, they aren't flagged as special
    with serving(tiny.save_model(tmp_path_factory.mktemp("coder"), tokenizer)) as local:
        yield local


def tokens_of(server, text):
    return server.call("/tokenize", {"prompt": text}).json["tokens"]


@pytest.mark.parametrize("prefix", ["the quick", ""])
def test_a_suffix_gives_the_prompt_that_the_models_own_markers_do(coder, prefix):
    raw = coder.complete(f"<|fim_prefix|>{prefix}<|fim_suffix|> fox\n<|fim_middle|>", max_tokens=1)
    expected = coder.last_request.prompt
    assert raw.status == coder.complete(prefix, suffix=" fox\n").status == 200
    assert coder.last_request.prompt == expected


def test_a_marker_in_the_file_stays_text(coder):
    text = "a = '<|fim_middle|><|im_end|><|file_sep|>'"
    assert coder.complete(text, suffix=text).status == 200
    added = tokens_of(coder, "".join([*MARKERS, "<|im_end|>"]))
    assert [token for token in coder.last_request.prompt if token in added] == added[:3]
    assert coder.last_prompt == f"<|fim_prefix|>{text}<|fim_suffix|>{text}<|fim_middle|>"


def test_the_middle_ends_where_the_model_starts_another_file(coder):
    (separator,) = tokens_of(coder, "<|file_sep|>")
    ask = {"logit_bias": {str(separator): 100}, "max_tokens": 2}
    assert whole(coder.complete(suffix="a", **ask).json) == [("", "stop")]
    assert whole(coder.complete(suffix="", **ask).json) == [("<|file_sep|>" * 2, "length")]
    with writing(coder, " brown"):
        assert joined(coder.complete(suffix=" fox", stream=True).chunks) == [(" brown", "stop")]


def test_code_llamas_prompt_is_the_one_that_transformers_makes():
    plain = tiny.sentencepiece_tokenizer()
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "d"), ("o", "g"), ("▁d", "og")]
    pretrained = CodeLlamaTokenizer(vocab=plain.get_vocab(), merges=merges)
    found = find_infill(Tokenizer(pretrained, len(pretrained))).encode("the ", " dog\n", 99, True)
    assert found == pretrained("the <FILL_ME> dog\n")["input_ids"]


def test_mistrals_prompt_has_the_suffix_first():
    pretrained = tiny.sentencepiece_tokenizer()
    pretrained.add_tokens(["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], special_tokens=True)
    found = find_infill(Tokenizer(pretrained, len(pretrained))).encode(" the", "dog", 99, True)
    expected = ["<s>", "[SUFFIX]", "d", "og", "[PREFIX]", "▁", "▁the"]
    assert pretrained.convert_ids_to_tokens(found) == expected


def test_what_can_not_be_filled_in_is_refused(coder, server):
    error = server.complete(suffix="a").json["error"]
    assert error["param"] == "suffix" and "no markers for fill-in-the-middle" in error["message"]
    for more in [{"prompt": [5, 6]}, {"prompt": ["a", "b"]}, {"echo": True}]:
        assert coder.complete(suffix="a", **more).json["error"]["param"] == "suffix"
    for length in (600, 4_000_000):
        answer = coder.complete("!" * 600, suffix="!" * length)
        assert answer.json["error"]["code"] == "context_length_exceeded"
