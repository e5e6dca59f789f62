"""What the two generation routes give for good requests."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tests import tiny
from tests.client import joined, text_of, whole
from tests.rig import LARGE
from tokenlift.api.dialects.chat import ChatWriter
from tokenlift.api.dialects.schemas import ChatBody
from tokenlift.engine.cost import StepCost
from tokenlift.engine.worker.runner import Runner
from tokenlift.frontend.events import Delta
from tokenlift.frontend.served import ServedModel

SEEDED = {"seed": 1, "temperature": 1.5, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def only(tokenizer, text):
    """A logit_bias under which the model says nothing but the tokens of `text`."""
    return {str(token): 100 for token in tokenizer.encode(text)}


@pytest.mark.parametrize("route", ["chat", "complete"])
def test_a_stream_says_what_the_whole_reply_says(server, route):
    ask = {**SEEDED, "max_tokens": 200, "n": 3}
    reply = getattr(server, route)(**ask).json
    *chunks, last = getattr(server, route)(
        **ask, stream=True, stream_options={"include_usage": True}
    ).chunks
    assert joined(chunks) == whole(reply)
    assert len(set(whole(reply))) == 3, "seeded choices must not be clones"
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert last["usage"]["completion_tokens"] == reply["usage"]["completion_tokens"] == 600
    assert reply["usage"]["total_tokens"] == 600 + len(server.last_request.prompt)


def test_the_role_comes_with_the_first_token_and_usage_only_when_asked(server, tokenizer):
    chunks = server.chat(stream=True, logit_bias=only(tokenizer, "a"), max_tokens=2).chunks
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": "a"}, {"content": "a"}]
    assert not any("usage" in chunk for chunk in chunks)


def test_drafts_show_in_usage_and_nowhere_else(make_server, monkeypatch):
    monkeypatch.setattr(Runner, "measure", lambda _: LARGE)  # on a tiny model none would pay
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    servers = [make_server(speculation={"method": method}) for method in ("none", "ngram")]
    ask = {"seed": 1, "max_tokens": 200, "logprobs": 2, "n": 2, "temperature": 0.3, "stream": True}
    ask |= {"logit_bias": {"70": 100, "71": 100}, "stream_options": {"include_usage": True}}
    text = "".join(
        text_of(c["choices"][0]) for c in servers[0].complete(**{**ask, "n": 1}).chunks[:-1]
    )
    for stop in ([], [text[120:150]]):
        plain, drafted = (server.complete(**ask, stop=stop).chunks for server in servers)
        for index in range(2):
            pieces = [
                [c["choices"] for c in chunks[:-1] if c["choices"][0]["index"] == index]
                for chunks in (plain, drafted)
            ]
            assert pieces[0] == pieces[1]
        none, some = (
            chunks[-1]["usage"].pop("draft_tokens_details") for chunks in (plain, drafted)
        )
        assert "completion_tokens_details" not in drafted[-1]["usage"]  # OpenAI's count others
        assert set(none.values()) == {0} and min(some.values()) > 0
        assert some["accepted_tokens"] < drafted[-1]["usage"]["completion_tokens"] == len(plain) - 1


def test_continuous_usage_counts_up(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.complete(**SEEDED, max_tokens=3, stream=True, stream_options=options).chunks
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


def test_text_split_across_tokens_arrives_as_the_tokenizer_decodes_it(server, tokenizer):
    ask = {**SEEDED, "max_tokens": 300, "logprobs": True, "logit_bias": only(tokenizer, "éü€")}
    choice = server.chat(**ask).json["choices"][0]
    data = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
    assert data.decode(errors="replace") == choice["message"]["content"]
    assert {"é", "ü"} & set(choice["message"]["content"])
    assert joined(server.chat(**ask, stream=True).chunks)[0][0] == choice["message"]["content"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_and_all_after_it_never_reach_the_client(server, tokenizer, stream):
    ask = {**SEEDED, "max_tokens": 100, "logit_bias": only(tokenizer, "x!?")}
    full = server.complete(**ask).json["choices"][0]["text"]

    def run(**more):
        answer = server.complete(**ask, **more, stream=stream)
        return (joined(answer.chunks) if stream else whole(answer.json))[0]

    stop = full[20:26]
    assert run(stop=["never", stop]) == (full[: full.index(stop)], "stop")
    assert run(stop=full[-4:] + "never") == (full, "length"), "held-back text is released"
    assert run(stop=full[0], min_tokens=10) == (full[: full.index(full[0], 10)], "stop")
    usage = server.complete(**ask, stop=stop).json["usage"]
    assert usage["completion_tokens"] == full.index(stop) + len(stop)


def test_eos_ends_a_reply_unless_ignored_or_too_early(server):
    def run(**ask):
        reply = server.complete(logit_bias={"2": 100}, max_tokens=9, **ask).json
        return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]

    assert [run(), run(ignore_eos=True), run(min_tokens=4)] == [
        (1, "stop"),
        (9, "length"),
        (5, "stop"),
    ]


def test_a_stop_token_is_not_printed(server, tokenizer):
    ask = {"logit_bias": only(tokenizer, "a"), "stop_token_ids": tokenizer.encode("a")}
    assert whole(server.complete(**ask, ignore_eos=True).json) == [("", "stop")]


def test_other_choices_go_on_when_one_ends(server):
    ask = {"n": 6, "seed": 3, "max_tokens": 80, "logit_bias": {"2": 4}, "logprobs": 0}
    choices = server.complete(**ask).json["choices"]
    assert len({len(choice["logprobs"]["tokens"]) for choice in choices}) > 2
    assert joined(server.complete(**ask, stream=True).chunks) == whole({"choices": choices})


def test_huge_max_tokens_is_clamped_to_the_cap_and_the_context(make_server):
    server = make_server(limits={"max_output_tokens": 20}, model={"max_context": 64})
    for prompt, expected in [([5], 20), ([5] * 60, 4)]:
        reply = server.complete(prompt, max_tokens=10**30, ignore_eos=True).json
        assert reply["usage"]["completion_tokens"] == expected
        assert reply["choices"][0]["finish_reason"] == "length"


def test_max_completion_tokens_wins_over_max_tokens(server):
    reply = server.chat(max_completion_tokens=3, max_tokens=9, ignore_eos=True).json
    assert reply["usage"]["completion_tokens"] == 3


def test_chat_samples_from_a_nucleus_unless_the_model_says_otherwise(server, make_server, tmp_path):
    def rules(local):
        sampling = local.last_request.sampling
        return sampling.temperature, sampling.top_p, sampling.top_k

    server.chat()
    assert rules(server) == (1, 0.95, 0)
    server.complete()
    assert (*rules(server), server.last_request.sampling.max_tokens) == (1, 1, 0, 16)

    recommended = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "eos_token_id": [7, 9]}
    (tiny.save_model(tmp_path) / "generation_config.json").write_text(json.dumps(recommended))
    other = make_server(tmp_path)
    other.chat(top_k=-1)
    assert rules(other) == (0.6, 0.9, 0)
    assert set(other.last_request.sampling.stop_tokens) == {2, 7, 9}


def test_unseeded_requests_differ(server):
    assert whole(server.complete(ignore_eos=True).json) != whole(
        server.complete(ignore_eos=True).json
    )


@pytest.mark.parametrize(
    "edge", [{"temperature": 1e-320}, {"top_p": 0}, {"top_p": 1e-320}, {"top_k": 1}, {"min_p": 1}]
)
def test_sampling_at_its_edges_is_greedy(server, edge):
    assert whole(server.complete(**edge).json) == whole(server.complete(temperature=0).json)


def test_seeds_of_any_size_work_and_stay_apart(server):
    replies = [whole(server.complete(**{**SEEDED, "seed": s}).json)[0] for s in (2**70, 2**70, 0)]
    assert replies[0] == replies[1] != replies[2]


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_each_penalty_lessens_repetition(server, name):
    def num_distinct(**ask):
        reply = server.complete(temperature=0, max_tokens=200, logprobs=0, ignore_eos=True, **ask)
        return len(set(reply.json["choices"][0]["logprobs"]["tokens"]))

    assert num_distinct(**{name: 2}) > num_distinct() + 20


def test_a_batch_of_prompts_gives_what_each_gives_alone(server, tokenizer):
    prompts = ["the dog", tokenizer.encode("señor"), "fox"]
    reply = server.complete(prompts, n=2, **SEEDED).json
    alone = [server.complete(prompt, n=2, **SEEDED).json for prompt in prompts]
    assert whole(reply) == [choice for one in alone for choice in whole(one)]
    assert [choice["index"] for choice in reply["choices"]] == list(range(6))
    assert reply["usage"]["prompt_tokens"] == sum(one["usage"]["prompt_tokens"] for one in alone)


def test_more_choices_than_batch_rows_all_finish(make_server):
    reply = make_server(engine={"max_batch_size": 3}).complete(n=20, **SEEDED).json
    assert reply["usage"]["completion_tokens"] == 20 * 16


def test_choices_compute_their_prompt_once_and_usage_tells_of_earlier_hits(make_server):
    server, prompt = make_server(), list(range(10, 110))
    first, again = (server.complete(prompt, n=4, max_tokens=1).json["usage"] for _ in range(2))
    assert [u["prompt_tokens_details"]["cached_tokens"] for u in (first, again)] == [0, 96]
    assert server.decoders.engine.stats.num_computed_tokens == 96 + 8 * 4


def test_logprobs_are_the_models_own_whatever_the_sampling(server, tiny_model, tokenizer):
    ask = {"temperature": 0.3, "top_k": 2, "presence_penalty": 2, "logit_bias": {"40": 100}}
    reply = server.chat(logprobs=True, top_logprobs=4, max_tokens=1, **ask).json
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    expected = tiny.reference_logprobs(tiny_model, server.last_request.prompt)[-1]
    assert entry["token"] == tokenizer.decode([40])
    assert entry["logprob"] == pytest.approx(expected[40].item(), abs=0.01)
    top = [alternative["logprob"] for alternative in entry["top_logprobs"]]
    assert top == pytest.approx(expected.topk(4).values.tolist(), abs=0.01)


def test_echo_scores_the_prompt_the_same_after_a_cache_hit(server, tiny_model, tokenizer):
    prompt = tiny.CORPUS * 2
    tokens = tokenizer.encode(prompt)
    first, again = (server.complete(prompt, echo=True, logprobs=1, max_tokens=0).json for _ in "ab")
    assert first["choices"] == again["choices"]
    assert whole(first) == [(prompt, "length")] and first["usage"]["completion_tokens"] == 0

    logprobs = first["choices"][0]["logprobs"]
    expected = tiny.reference_logprobs(tiny_model, tokens)[
        torch.arange(len(tokens) - 1), tokens[1:]
    ]
    assert logprobs["token_logprobs"][0] is None and logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=0.02)
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert token.startswith("bytes:") or prompt[offset:].startswith(token)


def test_a_harness_gets_one_generated_entry_even_for_eos(server):
    ask = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {"2": 100}}
    logprobs = server.complete([[5, 6, 7]], **ask).json["choices"][0]["logprobs"]
    assert len(logprobs["token_logprobs"]) == 4 and logprobs["tokens"][-1] == "<|im_end|>"
    greedy = server.complete(temperature=0, logprobs=1).json["choices"][0]["logprobs"]
    assert greedy["token_logprobs"] == [max(top.values()) for top in greedy["top_logprobs"]]


def test_a_sentencepiece_model_gets_one_bos_and_its_spaces_right(make_server, tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer()
    server = make_server(tiny.save_model(tmp_path, tokenizer))
    ask = {"logit_bias": {str(tokenizer.vocab["▁dog"]): 100}, "max_tokens": 2}
    assert whole(server.chat(**ask).json) == [("dog dog", "length")]
    assert server.last_request.prompt.count(1) == 1
    for prompt in ["the", "<s>the"]:
        reply = server.complete(prompt, echo=True, logprobs=0, **ask).json
        assert whole(reply) == [(f"{prompt} dog dog", "length")]
        assert reply["choices"][0]["logprobs"]["text_offset"][-2] == len(prompt)
        assert server.last_request.prompt.count(1) == 1
    server.complete([5, 6])
    assert server.last_request.prompt == [5, 6]


@pytest.mark.parametrize("has_logprobs", [False, True])
def test_choices_open_in_order_and_once_whichever_starts_first(server, has_logprobs):
    body = ChatBody(messages=[{"role": "user"}], logprobs=has_logprobs, stream=True)
    chat = ChatWriter(body, ServedModel(server.config))
    deltas = [Delta(2, text="c"), Delta(0, text="a"), Delta(3, text="d")]
    sent = [json.loads(text) for delta in deltas for text in chat.streamed_choices(delta)]
    assert [choice["index"] for choice in sent if "role" in choice["delta"]] == [0, 1, 2, 3]
    assert "".join(choice["delta"]["content"] for choice in sent) == "cad"
