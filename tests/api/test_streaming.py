"""How a stream's tokens become writes, whether its client and its Ingress keep up or not."""

import asyncio
import json

import pytest

from tests.client import joined, strict_json
from tokenlift.protocol.request import Progress

TEXT = "the quick brown fox jumps over the lazy dog"


class Connection:
    """The HTTP server's side of one request. Like uvicorn's, its `send` waits while it is full."""

    def __init__(self, **ask):
        self.writes, self.has_room = [], asyncio.Event()
        self.has_room.set()
        self._unread = [json.dumps({"prompt": "a", "stream": True, **ask}).encode()]

    async def receive(self):
        if not self._unread:
            await asyncio.Future()
        return {"type": "http.request", "body": self._unread.pop()}

    async def send(self, message):
        await self.has_room.wait()
        self.writes += [message["body"].decode()] if "body" in message else []

    @property
    def chunks(self):
        *frames, done, _ = "".join(self.writes).split("\n\n")
        assert done == "data: [DONE]"
        return [strict_json(frame.removeprefix("data: ")) for frame in frames]


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
def stream(server, monkeypatch):
    return lambda *args, **ask: run_stream(server, monkeypatch, *args, **ask)


def run_stream(server, monkeypatch, middle, **ask):
    """`middle(connection, take, steps)` passes on all tokens of TEXT but the first and the last."""
    tokens = server.call("/tokenize", {"prompt": TEXT, "add_special_tokens": False}).json["tokens"]
    connection = Connection(**ask)

    async def run(request, admitted, take):
        admitted(False)
        take(Progress(request.id, tokens[:1]))
        await settle()
        steps = [Progress(request.id, [token], offset=at) for at, token in enumerate(tokens)]
        if not await middle(connection, take, steps[1:-1]):
            take(steps[-1]._replace(finish="length"))

    monkeypatch.setattr(server.decoders, "run", run)
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
    answering = server.app(scope, connection.receive, connection.send)
    asyncio.run_coroutine_threadsafe(answering, server.loop).result(30)
    return connection, len(tokens)


async def keeping_up(connection, take, steps):
    for step in steps:
        if take(step):
            return True
        await settle()
    return False


def test_a_token_is_written_in_the_turn_that_it_arrives_in(stream):
    written = []

    async def middle(connection, take, steps):
        for step in steps:
            take(step)
            written.append(len(connection.writes))

    connection, count = stream(middle, stream_options={"include_usage": True})
    assert written == list(range(2, count))
    assert joined(connection.chunks) == [(TEXT, "length")]
    assert connection.chunks[-1]["usage"]["completion_tokens"] == count


def test_tokens_that_have_piled_up_leave_in_one_write_and_none_overtakes_them(stream):
    async def middle(connection, take, steps):
        for step in steps:
            take(step, is_behind=step is not steps[-1])
        await settle()

    connection, count = stream(middle)
    assert [write.count("data: {") for write in connection.writes] == [1, count - 2, 1]
    assert joined(connection.chunks) == [(TEXT, "length")]


@pytest.mark.parametrize("num_held", [1, 2, 4])
def test_tokens_for_a_full_connection_leave_in_order_once_it_has_room(stream, num_held):
    sent = []

    async def middle(connection, take, steps):
        connection.has_room.clear()
        await keeping_up(connection, take, steps[:num_held])
        sent.append("".join(connection.writes).count("data: {"))
        connection.has_room.set()
        await settle()
        sent.append("".join(connection.writes).count("data: {"))
        await keeping_up(connection, take, steps[num_held:])

    connection, _ = stream(middle)
    assert sent == [1, 1 + num_held]
    assert joined(connection.chunks) == [(TEXT, "length")]


def test_a_client_that_never_makes_room_for_a_token_is_dropped(make_server, monkeypatch):
    async def middle(connection, take, steps):
        connection.has_room.clear()
        take(steps[0])
        await asyncio.Future()

    server = make_server(ingress={"client_timeout_s": 0.2})
    connection, _ = run_stream(server, monkeypatch, middle)
    server.loop.call_soon_threadsafe(connection.has_room.set)
    asyncio.run_coroutine_threadsafe(settle(), server.loop).result(30)
    assert len(connection.writes) == 1
    assert server.request_stats[-1].outcome == "cancelled"


def test_a_stop_string_and_running_usage_are_kept_token_by_token(stream):
    options = {"include_usage": True, "continuous_usage_stats": True}
    connection, _ = stream(keeping_up, stop="lazy")
    assert joined(connection.chunks) == [(TEXT.partition("lazy")[0], "stop")]
    connection, count = stream(keeping_up, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in connection.chunks]
    assert counts == [*range(1, count + 1), count]
