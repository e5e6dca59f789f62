"""`previous_response_id`, references to items, and retrieving and deleting a response."""

import asyncio

import openai
import pytest

from tests.api.scripted import hermes_call, writing
from tests.client import eventually
from tests.dialects import RESPONSES, read_response
from tokenlift.config.settings import StoredResponsesSettings
from tokenlift.deployments.response_store import ResponseStore
from tokenlift.protocol.errors import Unavailable
from tokenlift.protocol.stored import PartKey

TOOLS = [{"type": "function", "name": "find", "parameters": {"properties": {"q": {}}}}]


def ask(server, key="", **body):
    body = {"input": "hello", "max_output_tokens": 3, **body}
    return server.call(RESPONSES, body, headers={"x-api-key": key})


@pytest.mark.parametrize("stream", [False, True])
def test_an_id_or_a_reference_stands_for_the_items_themselves(hermes, stream):
    items, references, previous = [], [], None
    for turn in range(3):
        new = [{"role": "user", "content": f"turn {turn} señor"}]
        if turn:
            new.insert(0, {"type": "function_call_output", "call_id": "1", "output": "found"})
        items, references, prompts = items + new, references + new, []
        with writing(hermes, f"<think>so</think>\n{turn}{hermes_call('find', '{}')}"):
            for given in [
                {"input": items},
                {"input": references},
                {"input": new, "previous_response_id": previous},
            ]:
                options = {"tools": TOOLS, "instructions": f"Rule {turn}.", "stream": stream}
                reply = read_response(ask(hermes, **given, **options))
                prompts.append(hermes.last_request.prompt)
        assert prompts[0] == prompts[1] == prompts[2]
        assert hermes.call(f"{RESPONSES}/{reply['id']}").json == reply
        if previous:  # a response doesn't depend on the earlier ones
            assert hermes.call(f"{RESPONSES}/{previous}", method="DELETE").status == 200
            references = list(items)
        first, *others = [{"id": item["id"]} for item in reply["output"]]
        references += [first, *({"type": "item_reference", **one} for one in others)]
        items, previous = items + reply["output"], reply["id"]
    assert hermes.last_prompt.count("Rule") == 1 and hermes.last_prompt.count("señor") == 3


def test_the_sdk_retrieves_and_deletes(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    made = client.responses.create(
        model="tiny", input="a", max_output_tokens=3, metadata={"a": "b"}
    )
    assert client.responses.retrieve(made.id) == made and made.metadata == {"a": "b"}
    with pytest.raises(openai.BadRequestError):
        client.responses.retrieve(made.id, stream=True)
    client.responses.delete(made.id)
    for call in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(made.id)


def test_one_tenant_can_not_read_continue_or_delete_anothers_response(make_server, monkeypatch):
    monkeypatch.setenv("A", "a-secret")
    monkeypatch.setenv("B", "b-secret")
    tenants = [
        {"name": "a", "api_key_env": "A"},
        {"name": "b", "api_key_env": "B", "operator": True},
    ]
    server = make_server(tenants=tenants)
    reply = ask(server, "a-secret").json

    def statuses(key):
        path, headers = f"{RESPONSES}/{reply['id']}", {"x-api-key": key}
        answers = [
            ask(server, key, previous_response_id=reply["id"]),
            ask(server, key, input=[{"id": reply["output"][0]["id"]}]),
            server.call(path, headers=headers),
            server.call(path, headers=headers, method="DELETE"),
        ]
        return {answer.status for answer in answers}

    assert [statuses(key) for key in ("", "b-secret", "a-secret")] == [{401}, {404}, {200}]


def test_an_id_that_has_expired_or_was_not_stored_gets_a_clear_404(make_server):
    server, now = make_server(), [0.0]
    server.store = ResponseStore(StoredResponsesSettings(max_age_s=60), lambda: now[0])
    kept, private = ask(server).json, ask(server, store=False).json
    assert (kept["store"], private["store"]) == (True, False)
    assert ask(server, previous_response_id=private["id"]).status == 404
    now[0] = 59
    assert ask(server, previous_response_id=kept["id"]).status == 200
    now[0] = 60
    answer = ask(server, previous_response_id=kept["id"], stream=True)
    error = answer.json["error"]
    assert (answer.status, error["code"]) == (404, "previous_response_not_found")
    assert "expired" in error["message"] and kept["id"] in error["message"]


def test_a_reply_that_can_not_be_stored_is_still_sent_and_says_so(make_server):
    async def is_down(*_):
        raise Unavailable("The Scheduler doesn't answer.")

    server = make_server(stored_responses={"max_bytes": 100})
    assert ask(server).json["store"] is False
    server.responses._ask = is_down
    assert read_response(ask(server, stream=True))["store"] is False
    assert ask(server, previous_response_id="resp_1").status == 503


def test_what_a_body_recalls_counts_against_its_size_limit(make_server):
    server = make_server(limits={"max_body_bytes": 2000})
    reference = {"id": ask(server).json["output"][0]["id"]}
    assert ask(server, input=[reference] * 2).status == 200
    assert ask(server, input=[reference] * 20).status == 413


def test_what_a_body_recalls_counts_against_its_brackets(server):
    brackets = {"type": "reasoning", "summary": "[" * 120_000, "content": "a"}
    previous = ask(server, input=[brackets, {"role": "user", "content": "a"}]).json["id"]
    assert ask(server, previous_response_id=previous).status == 200
    answer = ask(server, previous_response_id=previous, input=[brackets])
    assert "brackets" in answer.json["error"]["message"]


def test_nothing_is_fetched_that_the_memory_has_no_room_for(make_server):
    server, topics = (
        make_server(limits={"max_body_bytes": 10**6, "max_memory_bytes": 8 * 10**6}),
        [],
    )
    unused = {"tools": [{**TOOLS[0], "description": "a" * 900_000}], "tool_choice": "none"}
    previous = ask(server, **unused).json["id"]
    path, release = f"{RESPONSES}/{previous}", asyncio.Event()

    async def slow_reads(topic, *args):
        topics.append(topic)
        if topic == "read_response":
            await release.wait()
        return await server.ask_store(topic, *args)

    server.responses._ask = slow_reads
    connections = [server.send(path) for _ in range(20)]
    eventually(lambda: topics.count("measure_response") == 20)
    server.loop.call_soon_threadsafe(release.set)
    answers = [server.read(connection) for connection in connections]
    served = [answer.json["id"] for answer in answers if answer.status != 429]
    assert served == [previous] * topics.count("read_response") and 0 < len(served) < 8


def test_a_full_store_takes_from_the_tenant_that_holds_the_most():
    store = ResponseStore(StoredResponsesSettings(max_bytes=100_000))

    def kept(tenant):
        keys = [PartKey(str(number), "body") for number in range(100)]
        return [int(key.response_id) for key in store.read(tenant, keys)]

    for tenant, count in [("early", 2), ("greedy", 100), ("late", 3)]:
        for number in range(count):
            assert store.save(tenant, str(number), {"body": bytes(9_500)})
    assert [kept(one) for one in ("early", "late")] == [[0, 1], [0, 1, 2]]
    assert kept("greedy") == [95, 96, 97, 98, 99]
