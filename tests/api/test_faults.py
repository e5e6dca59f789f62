"""Clients and requests that misbehave, beside one that doesn't."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.client import eventually, joined, whole
from tokenlift.engine.sequence import Sequence
from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.text.tokenizer import Tokenizer

BYSTANDER = {"seed": 7, "max_tokens": 300, "ignore_eos": True, "stream": True}


class Bystander:
    """Streams the same seeded request again and again, and minds any change."""

    def __init__(self, server):
        self._server, self._leaving = server, threading.Event()
        self._expected = joined(server.complete(**BYSTANDER).chunks)

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._watching = self._pool.submit(self._watch)

    def __exit__(self, *exception):
        self._leaving.set()
        self._watching.result()
        self._pool.shutdown()

    def _watch(self):
        while True:
            assert joined(self._server.complete(**BYSTANDER).chunks) == self._expected
            if self._leaving.is_set():
                return


def test_a_failure_in_a_step_ends_that_request_with_an_error_frame(server, monkeypatch, caplog):
    advance = Sequence.advance

    def faulty(sequence, chunk, samples):
        if list(sequence.request.prompt) == [13] and len(sequence.tokens) == 4:
            raise RuntimeError("planted")
        return advance(sequence, chunk, samples)

    monkeypatch.setattr(Sequence, "advance", faulty)
    with Bystander(server):
        *chunks, last = server.complete([13], ignore_eos=True, stream=True).chunks
        unstreamed = server.complete([13], ignore_eos=True)
    assert len(chunks) == 3 and last == unstreamed.json and unstreamed.status == 500
    assert last["error"]["type"] == "server_error" and "planted" in last["error"]["message"]
    assert "in faulty" in caplog.text, "the log has the traceback"


def test_a_failure_to_start_a_request_is_logged(server, monkeypatch, caplog):
    monkeypatch.setattr(Sequence, "__init__", lambda *args: {}["planted"])
    assert server.complete().status == 500
    assert "KeyError: 'planted'" in caplog.text


@pytest.mark.parametrize(("error", "status"), [(Refused("full"), 429), (Unavailable("gone"), 503)])
def test_a_stream_that_is_not_admitted_gets_a_status_not_a_200(make_server, error, status):
    async def refuse():
        raise error

    server = make_server()
    server.decoders.before_admission = refuse
    answer = server.chat(stream=True)
    assert (answer.status, answer.json["error"]["message"]) == (status, str(error))
    assert answer.headers["retry-after"]


@pytest.mark.parametrize("keep_alive_s", [0.01, 0])
def test_a_quiet_stream_is_kept_alive_unless_that_is_off(make_server, keep_alive_s):
    server = make_server(ingress={"keep_alive_s": keep_alive_s})
    server.decoders.before_start = lambda: asyncio.sleep(0.2)
    answer = server.chat(stream=True)
    assert answer.text.startswith(": ping\n\n") == bool(keep_alive_s)
    assert joined(answer.chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_takes_all_its_choices_along(make_server, stream):
    server = make_server(engine={"max_batch_size": 4})
    ask = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": stream}
    connection = server.send("/v1/completions", ask)
    eventually(lambda: server.decoders.engine.stats.num_computed_tokens > 20)
    connection.close()
    server.wait_until_idle()
    assert len(server.decoders.requests) < 128


def test_a_client_that_stops_reading_is_dropped(make_server):
    server = make_server(ingress={"client_timeout_s": 0.3}, engine={"max_batch_size": 2})
    ask = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    body = json.dumps({**ask, "logprobs": 20}).encode()
    with Bystander(server), socket.create_connection(("127.0.0.1", server.port)) as stalled:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        stalled.sendall(head % len(body) + body)

        def own():
            return [one.id for one in server.decoders.requests if one.sampling.num_logprobs]

        eventually(lambda: own() and not set(own()) & server.decoders._inboxes.keys())
        stalled.settimeout(30)
        assert b"[DONE]" not in stalled.makefile("rb").read()
        assert len(own()) < 128


def test_a_large_prompt_is_tokenized_out_of_everyone_elses_way(server, monkeypatch):
    encode, entered, release = Tokenizer.encode, threading.Event(), threading.Event()

    def stuck(tokenizer, text, *args, **options):
        if len(text) > 100_000:
            entered.set()
            release.wait(60)
        return encode(tokenizer, text, *args, **options)

    monkeypatch.setattr(Tokenizer, "encode", stuck)
    large = [server.send("/tokenize", {"prompt": "a " * 100_000}) for _ in range(4)]
    assert entered.wait(60)
    try:
        assert server.call("/health").status == server.chat().status == 200
    finally:
        release.set()
    assert [server.read(connection).status for connection in large] == [200] * 4


TEXT = st.text(max_size=12) | st.sampled_from(["<|im_end|>", "\n", "e", "th", "\ufffd", "\0"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
TOKEN = st.integers(0, 316)
SHARED_FIELDS = {
    "n": st.integers(1, 3),
    "min_tokens": st.integers(0, 4),
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1),
    "min_p": st.floats(0, 1),
    "top_k": st.integers(min_value=-1),
    "stop": TEXT | st.lists(TEXT, max_size=4),
    "stop_token_ids": st.lists(TOKEN, max_size=20),
    "ignore_eos": st.booleans(),
    "logit_bias": st.dictionaries(TOKEN.map(str), st.floats(-100, 100), max_size=4),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(0.01, 100),
}
PROMPT = TEXT | st.lists(TOKEN, min_size=1, max_size=40)
MESSAGE = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "developer", "user", "assistant", "tool"]),
        "content": TEXT | st.lists(st.fixed_dictionaries({"text": TEXT}), max_size=2),
    }
)
ROUTES = {
    "/v1/completions": (
        {"prompt": PROMPT | st.lists(PROMPT, min_size=1, max_size=3)},
        {"echo": st.booleans(), "logprobs": st.integers(0, 20)},
    ),
    "/v1/chat/completions": (
        {"messages": st.lists(MESSAGE, min_size=1, max_size=3)},
        {
            "logprobs": st.booleans(),
            "chat_template_kwargs": st.dictionaries(TEXT, JUNK, max_size=2),
        },
    ),
}


@st.composite
def bodies(draw):
    path = draw(st.sampled_from(sorted(ROUTES)))
    required, optional = ROUTES[path]
    required = {**required, "seed": st.integers(), "max_tokens": st.integers(0, 40)}
    body = draw(st.fixed_dictionaries(required, optional={**SHARED_FIELDS, **optional}))
    if draw(st.booleans()):
        names = [*required, *optional, *SHARED_FIELDS, "tools", "tool_choice", "response_format"]
        target = body["messages"][0] if "messages" in body and draw(st.booleans()) else body
        names = names if target is body else ["role", "content", "name", "tool_calls"]
        target[draw(st.sampled_from(names))] = draw(JUNK.filter(lambda junk: junk is not None))
    return path, body


def test_no_body_breaks_the_server_or_disturbs_a_bystander(server):
    statuses = []

    @settings(max_examples=500)
    @given(bodies())
    def check(case):
        path, body = case
        reply, stream = server.call(path, body), server.call(path, {**body, "stream": True})
        statuses.append(reply.status)
        assert reply.status == stream.status and reply.status in (200, 400)
        if reply.status == 200:
            assert joined(stream.chunks) == whole(reply.json)
        else:
            assert reply.json["error"]["message"]

    with Bystander(server):
        check()
    assert statuses.count(200) > 100 and statuses.count(400) > 100
