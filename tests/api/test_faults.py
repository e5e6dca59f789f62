"""Clients and requests that misbehave, beside one that doesn't."""

import asyncio
import json
import socket
import threading

import pytest

from tests.api.bystander import Bystander
from tests.client import eventually, joined
from tokenlift.engine.sequence import Sequence
from tokenlift.protocol.errors import Refused, Unavailable
from tokenlift.text.tokenizer import Tokenizer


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
