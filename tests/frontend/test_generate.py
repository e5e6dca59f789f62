"""`generate` by itself, with a real engine behind it and no HTTP in front."""

import asyncio
import gc
import weakref

import pytest

from tests.client import whole
from tokenlift.frontend.errors import RequestError
from tokenlift.frontend.events import Admitted, Delta, Finished, Started
from tokenlift.frontend.generation import generate
from tokenlift.frontend.request import (
    ConstraintSpec,
    Conversation,
    GenerationRequest,
    Message,
    Prompts,
    SamplingParams,
    Stops,
)
from tokenlift.frontend.served import ServedModel
from tokenlift.protocol.errors import Refused
from tokenlift.protocol.request import Tenant

SEEDED = {"sampling": SamplingParams(seed=1, temperature=1.5), "stops": Stops(ignores_eos=True)}
SEEDED_BODY = {"seed": 1, "temperature": 1.5, "ignore_eos": True}
HELLO = GenerationRequest(Prompts(["Hello"]), max_tokens=20, **SEEDED)


@pytest.fixture(scope="module")
def start(server):
    model = ServedModel(server.config)
    return lambda request: generate(request, model, server.decoders, server.monitor.open(Tenant()))


async def all_events(generation):
    with generation:
        return [event async for events in generation for event in events]


def texts_and_finishes(events):
    choices = {}
    for delta in (event for event in events if isinstance(event, Delta)):
        choices.setdefault(delta.index, Delta(delta.index)).extend(delta)
    return [(choices[index].text, choices[index].finish) for index in sorted(choices)]


@pytest.mark.parametrize(
    ("path", "body", "given"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hello"}]},
            Conversation([Message("user", "Hello")]),
        ),
        ("/v1/completions", {"prompt": ["the dog", [5, 6]]}, Prompts(["the dog", [5, 6]])),
    ],
)
def test_the_events_say_what_the_http_route_says(server, start, path, body, given):
    reply = server.call(path, {**body, **SEEDED_BODY, "n": 2, "max_tokens": 40}).json
    events = asyncio.run(all_events(start(GenerationRequest(given, n=2, max_tokens=40, **SEEDED))))
    admitted, started, *deltas, finished = events
    assert texts_and_finishes(deltas) == whole(reply)
    assert (type(admitted), admitted.degradation) == (Admitted, None)
    assert (type(started), started.fingerprint) == (Started, reply["system_fingerprint"])
    assert isinstance(finished, Finished) and finished.timings.keys() == reply["timings"].keys()
    assert finished.usage.num_prompt_tokens == reply["usage"]["prompt_tokens"]
    assert finished.usage.num_output_tokens == reply["usage"]["completion_tokens"] == len(deltas)


def test_an_error_has_a_kind_and_names_the_field_as_the_client_did(start):
    with pytest.raises(RequestError) as too_long:
        start(GenerationRequest(Prompts([[5] * 100_000])))
    assert (too_long.value.kind, too_long.value.field) == ("context_length_exceeded", "prompt")

    broken = GenerationRequest(Prompts(["a"]), constraint=ConstraintSpec("regex", "(", "pattern"))
    with pytest.raises(RequestError, match="pattern can't be enforced") as invalid:
        asyncio.run(all_events(start(broken)))
    assert (invalid.value.kind, invalid.value.field) == ("invalid_value", "pattern")


def test_a_refusal_says_when_to_retry(server, start, monkeypatch):
    async def refuse():
        raise Refused("Full.", retry_after_s=17)

    monkeypatch.setattr(server.decoders, "before_admission", refuse)
    with pytest.raises(RequestError, match="Full") as refused:
        asyncio.run(all_events(start(HELLO)))
    assert (refused.value.kind, refused.value.retry_after_s) == ("server_overloaded", 17)


def test_a_reader_that_times_out_loses_no_event(server, start, monkeypatch):
    async def read():
        release = asyncio.Event()
        monkeypatch.setattr(server.decoders, "before_start", release.wait)
        with start(HELLO) as generation:
            assert await anext(generation) == [Admitted(None)]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(generation), 0.01)
            release.set()
            return [event async for events in generation for event in events]

    expected = whole(server.complete("Hello", max_tokens=20, **SEEDED_BODY).json)
    assert texts_and_finishes(asyncio.run(read())) == expected


@pytest.mark.parametrize("leaves_early", [False, True])
def test_a_generation_is_freed_without_the_cycle_collector(server, start, leaves_early):
    async def read():
        with start(GenerationRequest(Prompts(["a"]), n=3, max_tokens=200, **SEEDED)) as generation:
            async for events in generation:
                if leaves_early and isinstance(events[-1], Delta):
                    break
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )
        return weakref.ref(generation)

    gc.disable()
    try:
        assert asyncio.run(read())() is None
    finally:
        gc.enable()
    server.wait_until_idle()
