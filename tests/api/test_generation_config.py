"""A model's generation config holds, as it does in transformers' `generate`."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.client import whole
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.protocol.errors import SetupError

PROMPT = [5, 6, 7] * 4


@pytest.fixture
def configured(tiny_model, tmp_path):
    def configure(**keys):
        shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, **keys}))
        return tmp_path

    return configure


def generated(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=30)[0, len(PROMPT) :].tolist()


def test_greedy_decoding_and_banned_tokens_are_those_of_transformers(configured, make_server):
    free = generated(configured(do_sample=False))
    keys = {"do_sample": False, "suppress_tokens": [free[9]], "bad_words_ids": [free[3:5], [2]]}
    expected = generated(folder := configured(**keys))
    server = make_server(folder, model={"dtype": "float32"})
    text = server.call("/detokenize", {"tokens": expected}).json["prompt"]
    assert expected != free and whole(server.complete(PROMPT, max_tokens=30).json)[0][0] == text
    assert whole(server.chat().json) == whole(server.chat(temperature=0).json)
    assert len(set(whole(server.chat(temperature=1, n=3, seed=1).json))) == 3

    forced = {"logit_bias": {str(free[9]): 100}, "logprobs": 0}
    name = server.call("/detokenize", {"tokens": [free[9]]}).json["prompt"]
    assert whole(server.complete(**forced, max_tokens=4).json)[0][0] != name * 4
    assert (2,) not in server.last_request.banned_tokens


def test_its_stop_strings_end_a_reply_and_the_rest_is_named(configured, make_server):
    keys = {"stop_strings": "aa", "typical_p": 0.9, "num_beams": 1, "presence_penalty": 0.5}
    server = make_server(configured(**keys))
    (letter,) = server.call("/tokenize", {"prompt": "a"}).json["tokens"]
    only_a = {"logit_bias": {str(letter): 100}, "max_tokens": 4}
    assert whole(server.complete(**only_a).json) == [("", "stop")]
    assert whole(server.chat(**only_a, ignore_eos=True).json) == [("aaaa", "length")]
    assert server.last_request.sampling.presence_penalty == 0.5
    assert server.config.summary().endswith("sets typical_p, which won't apply")


@pytest.mark.parametrize("keys", [{"top_p": "high"}, {"bad_words_ids": [[317]]}, {"top_p": 9}])
def test_a_bad_value_is_refused_by_name(configured, keys):
    with pytest.raises(SetupError, match=rf"generation_config\.json: {next(iter(keys))}"):
        resolve_config(parse_settings({"model": {"id": str(configured(**keys))}}))
