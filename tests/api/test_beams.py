"""Beam search as a client meets it."""

import pytest

from tests.api.conftest import serving
from tests.client import whole
from tests.engine.test_beams import by_transformers, search


@pytest.fixture(scope="module")
def beaming(tiny_model):
    with serving(tiny_model, {"dtype": "float32"}, limits={"max_beam_width": 4}) as local:
        yield local


def test_the_best_n_of_each_prompt_come_back_in_order(beaming, tiny_model):
    prompts, options = [[5, 6, 7], [9, 8]], {"length_penalty": 0.5, "logit_bias": {"2": 3}}
    reply = beaming.complete(prompts, use_beam_search=True, n=2, best_of=4, **options).json
    searches = [search(0, prompt, 4, max_tokens=16, length_penalty=0.5) for prompt in prompts]
    beams = [beam for one in searches for beam in by_transformers(tiny_model, one)[:2]]
    expected = [
        (
            beaming.call("/detokenize", {"tokens": [t for t in beam if t > 2]}).json["prompt"],
            "stop" if beam[-1] == 2 else "length",
        )
        for beam in beams
    ]
    assert whole(reply) == expected
    assert reply["usage"]["completion_tokens"] == sum(map(len, beams))
    assert [choice["logprobs"] for choice in reply["choices"]] == [None] * 4


def test_it_is_off_by_default(server):
    assert "limits.max_beam_width" in server.chat(use_beam_search=True, n=2).text


@pytest.mark.parametrize(
    "options",
    [
        {"n": 5},
        {"best_of": 5},
        {"best_of": 2, "n": 3},
        {"stream": True},
        {"logprobs": True},
        {"repetition_penalty": 1.2},
        {"response_format": {"type": "json_object"}},
    ],
    ids=str,
)
def test_what_it_does_not_go_with_is_named(beaming, options):
    answer = beaming.chat(use_beam_search=True, **options)
    assert (answer.status, answer.json["error"]["param"]) == (400, next(iter(options)))
