"""What clients see of the breaker, of refusals, and of a server that closes."""

import asyncio

import pytest

from tests.client import eventually, joined, whole
from tokenlift.frontend import refusals
from tokenlift.protocol.errors import Refused, Unavailable


@pytest.fixture
def saturated(make_server):
    def make(**settings):
        server = make_server(**settings)
        server.decoders.is_saturated = True
        return server

    return make


def test_a_degraded_reply_is_greedy_throughout_and_says_so(saturated):
    server, prompts = saturated(), ["a", "b", "c"]
    greedy = server.complete(prompts, temperature=0)
    reply, stream = server.complete(prompts), server.complete(prompts, stream=True)
    assert whole(reply.json) == joined(stream.chunks) == whole(greedy.json)
    for answer in (reply, stream):
        assert answer.headers["x-tokenlift-degraded"] == "greedy"
    assert {one["degraded"] for one in [reply.json, *stream.chunks]} == {"greedy"}


def test_the_other_action_lowers_the_temperature_and_never_raises_it(saturated):
    server = saturated(breaker={"action": "lower_temperature"})
    assert server.chat().json["degraded"] == "lower_temperature"
    assert server.last_request.sampling.temperature == 0.3
    assert "degraded" not in server.chat(temperature=0.1).json
    assert server.last_request.sampling.temperature == 0.1


@pytest.mark.parametrize("ask", [{"seed": 0}, {"n": 2}, {"temperature": 0}])
def test_a_seed_or_several_choices_exempt_a_request(saturated, ask):
    server = saturated()
    answer = server.complete(**ask)
    assert "degraded" not in answer.json and "x-tokenlift-degraded" not in answer.headers
    assert server.last_request.sampling.temperature == ask.get("temperature", 1)


def test_a_tenant_can_be_exempt(saturated, monkeypatch):
    monkeypatch.setenv("KEY", "a-secret")
    server = saturated(tenants=[{"name": "a", "api_key_env": "KEY", "breaker_exempt": True}])
    answer = server.call("/v1/completions", {"prompt": "a"}, headers={"x-api-key": "a-secret"})
    assert answer.status == 200 and "degraded" not in answer.json


def test_a_refusal_says_when_to_return_and_readiness_why_not(make_server):
    async def refuse():
        raise error

    server = make_server()
    assert server.call("/ready").status == 200
    server.decoders.before_admission = refuse
    error = Refused("full", retry_after_s=17)
    assert server.chat().headers["retry-after"] == "17"
    error = Unavailable("loading")
    assert (server.call("/ready").status, server.call("/health").status) == (503, 200)


@pytest.mark.parametrize("grace_s", [0, 600])
def test_closing_admits_nobody_and_lets_replies_finish_or_ends_them_aloud(make_server, grace_s):
    server, release, waiting = make_server(), asyncio.Event(), []
    server.decoders.before_start = lambda: waiting.append(1) or release.wait()
    asks = [{"prompt": "a", "stream": stream} for stream in (True, False)]
    connections = [server.send("/v1/completions", ask) for ask in asks]
    eventually(lambda: len(waiting) == 2)
    closing = asyncio.run_coroutine_threadsafe(server.closing.close(grace_s), server.loop)
    eventually(lambda: server.call("/ready").status == 503)
    assert (server.chat().status, server.call("/health").status) == (503, 200)

    if grace_s:
        server.loop.call_soon_threadsafe(release.set)
    stream, reply = map(server.read, connections)
    closing.result(60)
    if grace_s:
        assert joined(stream.chunks) and reply.status == 200
    else:
        assert stream.chunks == [reply.json] and reply.status == 503
        assert "shutting down" in reply.json["error"]["message"]


def test_a_refusal_is_repeated_for_a_moment_to_that_tenant_alone():
    recent = refusals.Refusals()
    recent.note("a", Refused("Full.", 5, True), now=0)
    recent.note("d", Refused("Full.", 5), now=0)
    recent.note("b", Refused("Full.", 1, True), now=0)
    recent.note("c", Refused("Full.", 600, True), now=0)
    with pytest.raises(Refused, match="Full"):
        recent.check("a", 0.4)
    for tenant, now in [("a", 0.5), ("b", 0), ("c", 1), ("d", 0)]:
        recent.check(tenant, now)


def test_a_repeated_refusal_does_not_reach_the_queue(make_server, monkeypatch):
    monkeypatch.setattr(refusals, "_LONGEST_S", 600)
    server, asked = make_server(), []

    async def refuse():
        asked.append(1)
        raise Refused("Full.", 6000, is_for_backlog=len(asked) > 2)

    server.decoders.before_admission = lambda: asked.append(1) or asyncio.Event().wait()
    waiting = server.send("/v1/completions", {"prompt": "a"})
    eventually(lambda: asked)
    server.decoders.before_admission = refuse
    answers = [server.chat(), server.chat(), server.complete(), server.chat()]
    assert {(one.status, one.headers["Retry-After"]) for one in answers} == {(429, "6000")}
    assert len(asked) == 3 and server.call("/tokenize", {"prompt": "a"}).status == 200
    server.decoders.before_admission = lambda: asyncio.sleep(0)
    waiting.close()
    eventually(lambda: server.chat().status == 200)
