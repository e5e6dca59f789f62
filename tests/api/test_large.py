"""Large requests and replies: what they may take, and what they leave to others."""

import asyncio
import contextlib
import json
import threading
import time

import pytest

from tests.client import eventually, joined, whole
from tokenlift.api.sender import Sender
from tokenlift.api.workers import Workers
from tokenlift.frontend.errors import RequestError
from tokenlift.frontend.memory import Claim, MemoryBudget
from tokenlift.models.checkpoint.tokenizer_files import load_tokenizer
from tokenlift.protocol.errors import Refused
from tokenlift.text.chat import MAX_MARKER_STARTS
from tokenlift.text.tokenizer import Tokenizer

MIB = 1 << 20
LIMITS = {"max_body_bytes": MIB, "max_memory_bytes": 16 * MIB}
LARGEST = {"prompt": "1 " * (MIB // 2 - 10)}


def fill(budget, tenant, num_bytes):
    """As many claims of that size as the tenant gets."""
    claims = []
    with contextlib.suppress(Refused):
        while True:
            (claim := Claim(budget, tenant)).resize(num_bytes)
            claims.append(claim)
    return claims


def test_a_tenant_leaves_room_for_others_and_for_its_own_small_requests():
    budget = MemoryBudget(300 * MIB)
    assert len(fill(budget, "first", MIB)) == 200
    assert len(fill(budget, "second", MIB)) == 66
    assert fill(budget, "first", 100_000) and fill(budget, "third", MIB)


def test_whatever_one_tenant_holds_another_can_send_the_largest_body():
    budget = MemoryBudget(256 * MIB)
    assert fill(budget, "first", 32 * MIB) and fill(budget, "first", 4096)
    assert fill(budget, "second", 32 * MIB)


def test_tenants_that_want_more_come_to_equal_shares():
    budget = MemoryBudget(300 * MIB)
    held = {tenant: fill(budget, tenant, MIB) for tenant in "ab"}
    for tenant in "ab" * 200:
        held[tenant].pop().resize(0)
        for one in held:
            held[one] += fill(budget, one, MIB)
    assert [len(claims) for claims in held.values()] == pytest.approx([120, 120], abs=2)


def test_what_can_never_fit_is_not_worth_a_retry():
    with pytest.raises(RequestError, match=r"limits\.max_memory_bytes"):
        Claim(MemoryBudget(300 * MIB), "").resize(201 * MIB)


def test_tenants_take_turns_in_a_lane_and_a_long_wait_is_refused():
    order, release = [], threading.Event()

    async def main():
        workers = Workers()

        def run(tenant, max_wait_s=None):
            def work():
                release.wait(60)
                order.append(tenant)

            return asyncio.ensure_future(workers.run(work, 8 * MIB, tenant, max_wait_s))

        jobs = [run(tenant) for tenant in "aaabb"]
        with pytest.raises(Refused):
            await run("a", 0.01)
        assert await workers.run(lambda: "served", 70_000, "a") == "served"
        release.set()
        await asyncio.gather(*jobs)

    asyncio.run(main())
    assert "".join(order) == "ababa"


def test_bodies_past_the_budget_get_429_and_another_tenants_get_through(make_server, monkeypatch):
    encode, release = Tokenizer.encode, threading.Event()

    def stuck(tokenizer, text, *args, **options):
        assert len(text) < 500_000 or release.wait(60)
        return encode(tokenizer, text[:100], *args, **options)

    for name in "ab":
        monkeypatch.setenv(name, name * 8)
    tenants = [{"name": name, "api_key_env": name} for name in "ab"]
    server = make_server(limits=LIMITS, tenants=tenants)
    monkeypatch.setattr(Tokenizer, "encode", stuck)
    of_a, of_b = ({"x-api-key": name * 8} for name in "ab")
    try:
        held = [server.send("/tokenize", LARGEST, headers=of_a) for _ in range(2)]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "x": "x" * 70_000}
        assert server.call("/v1/chat/completions", chat, headers=of_b).status == 200
        assert server.call("/v1/chat/completions", chat, headers=of_a).status == 200
        for path in ("/tokenize", "/v1/completions"):
            refusal = server.call(path, LARGEST, headers=of_a)
            assert refusal.status == 429 and refusal.headers["retry-after"]
        held.append(server.send("/tokenize", LARGEST, headers=of_b))
    finally:
        release.set()
    assert [server.read(one).status for one in held] == [200] * 3
    assert server.call("/tokenize", LARGEST, headers=of_a).status == 200


def test_a_long_text_comes_back_whole_from_both_routes(server, tiny_model):
    text = 'the "quick" \\ fox\n1 2 3 é語😀 <|im_end|>' * 12_000
    answer = server.call("/tokenize", {"prompt": text}).json
    assert answer["tokens"] == load_tokenizer(tiny_model).encode(text)
    assert answer["count"] == len(answer["tokens"])
    assert server.call("/detokenize", {"tokens": answer["tokens"]}).json == {"prompt": text}


def test_a_text_that_cannot_be_split_gets_a_400_that_says_so(server, monkeypatch):
    monkeypatch.setattr("tokenlift.text.pieces._following", lambda *_: None)
    text = "a" * 300_000
    for body in ({"prompt": text}, {"messages": [{"role": "user", "content": text}]}):
        answer = server.call("/tokenize", body)
        assert answer.status == 400 and "can't split" in answer.json["error"]["message"]


def test_a_reply_that_is_sure_to_be_too_large_is_refused_before_it_runs(make_server):
    server = make_server(limits=LIMITS)
    ask = {"n": 8, "logprobs": 20, "max_tokens": 500, "ignore_eos": True}
    answer = server.complete(**ask)
    assert answer.status == 400 and "stream the reply" in answer.json["error"]["message"]
    assert server.decoders.requests == []
    # The tiny model can outrun the writing of its frames, and those would pile up past the budget.
    engine, step = server.decoders.engine, server.decoders.engine.step
    engine.step = lambda: time.sleep(0.005) or step()
    assert len(joined(server.complete(**ask, stream=True).chunks)) == 8


def test_a_reply_that_grows_too_large_is_stopped_and_its_memory_is_free_again(make_server):
    server = make_server(limits=LIMITS)
    ask = {"logprobs": 20, "max_tokens": 500, "logit_bias": {"20": 100}}
    assert "max_memory_bytes" in server.complete(**ask, n=8).json["error"]["message"]
    large = server.complete(**ask, n=6)
    assert "content-length" not in large.headers, "it is sent in pieces"
    assert whole(large.json) == whole(server.complete(**ask).json) * 6


def test_a_conversation_of_nothing_but_marker_starts_is_refused(server):
    messages = [{"role": "system", "content": "<" * (MAX_MARKER_STARTS + 1)}]
    answer = server.call("/tokenize", {"messages": messages})
    assert answer.status == 400 and str(MAX_MARKER_STARTS) in answer.json["error"]["message"]


def test_a_client_that_never_reads_its_reply_gives_its_memory_back(make_server):
    server = make_server(limits=LIMITS, ingress={"client_timeout_s": 0.5})
    body = json.dumps(LARGEST).encode()
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(contextlib.closing(server.send("/tokenize", body)))
        eventually(lambda: server.call("/tokenize", body).status == 200)


def test_one_long_part_is_written_in_pieces_that_a_slow_client_can_finish_in_time():
    text, sent = json.dumps("é" * (4 * MIB), ensure_ascii=False), []

    async def send(message):
        sent.append(message.get("body", b""))

    asyncio.run(Sender(send, send, client_timeout_s=1).write_json([text], {}))
    assert b"".join(sent).decode() == text and max(map(len, sent)) <= MIB
