"""Reads replies of Responses and Messages. Each one is checked against its SDK's own types."""

import anthropic.types
import jiter
import openai.types.responses
from pydantic import TypeAdapter

from tests.client import strict_json

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
_UNIQUE_KEYS = {"id", "call_id"}


def named_events(text):
    """The data of each frame, whose `event:` line must repeat its type."""
    *frames, end = text.split("\n\n")
    assert end == ""
    events = []
    for frame in (frame for frame in frames if frame != ": ping"):
        name, data = frame.split("\n")
        events.append(event := strict_json(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}"
    return [event for event in events if event["type"] != "ping"]


def response_events(answer):
    assert answer.status == 200, answer.text
    events = named_events(answer.text)
    for event in events:
        _RESPONSE_EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    return events


def read_response(answer):
    """The Response. A stream's is rebuilt from its deltas, and must equal its last event's."""
    if answer.headers["content-type"] == "application/json":
        assert answer.status == 200, answer.text
        openai.types.responses.Response.model_validate(answer.json, strict=True)
        return answer.json
    *events, last = response_events(answer)
    items, num_done = [], 0
    for event in events[2:]:
        kind = event["type"].removeprefix("response.")
        assert event["output_index"] == num_done
        if kind == "output_item.added":
            items.append(event["item"])
        item = items[num_done]
        assert event.get("item_id", item["id"]) == item["id"]
        key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"], "text")
        if kind == "content_part.added":
            item["content"].append(event["part"])
        elif kind == "content_part.done":
            assert item["content"] == [event["part"]]
        elif kind == "output_item.done":
            more = {k: v for k, v in event["item"].items() if k in ("status", "encrypted_content")}
            item |= more
            assert item == event["item"]
            num_done += 1
        elif kind != "output_item.added":
            holder = item["content"][event["content_index"]] if key == "text" else item
            holder[key] += event.get("delta", "")
            assert kind.endswith(".delta") or holder[key] == event[key]
    response = last["response"]
    assert last["type"] == f"response.{response['status']}"
    assert (response["id"], response["output"]) == (events[0]["response"]["id"], items)
    return response


def read_message(answer):
    """The Message. A stream's is rebuilt from its events."""
    assert answer.status == 200, answer.text
    if answer.headers["content-type"] == "application/json":
        anthropic.types.Message.model_validate(answer.json, strict=True)
        return answer.json
    first, *events, ending, last = named_events(answer.text)
    for event in (first, *events, ending, last):
        _MESSAGE_EVENT.validate_python(event, strict=True)
    assert (first["type"], last["type"]) == ("message_start", "message_stop")
    message, num_done, arguments = first["message"], 0, ""
    for event in events:
        assert event["index"] == num_done
        if event["type"] == "content_block_start":
            message["content"].append(event["content_block"])
        block = message["content"][num_done]
        for key, piece in event.get("delta", {}).items():
            if key == "partial_json":
                arguments += piece
            elif key != "type":
                block[key] += piece
        if event["type"] == "content_block_stop":
            if arguments:
                block["input"] = jiter.from_json(arguments.encode(), partial_mode=True)
            num_done, arguments = num_done + 1, ""
    assert num_done == len(message["content"])
    assert message["usage"]["input_tokens"] == ending["usage"]["input_tokens"]
    return {**message, **ending["delta"], "usage": ending["usage"]}


def gist(reply):
    """What two replies to one seeded request have in common."""
    parts = reply["output"] if "output" in reply else reply["content"]
    keys = "status", "incomplete_details", "stop_reason", "stop_sequence", "warnings"
    return (
        [{key: value for key, value in part.items() if key not in _UNIQUE_KEYS} for part in parts],
        [reply.get(key) for key in keys],
        [reply["usage"][key] for key in ("output_tokens", "output_tokens_details")],
    )


def read(path, answer):
    return read_response(answer) if path == RESPONSES else read_message(answer)


def both_ways(server, path, body, **options):
    """The whole reply, which the streamed one must equal."""
    body = {"seed": 1, **body}
    streamed = read(path, server.call(path, {**body, "stream": True}, **options))
    reply = read(path, server.call(path, body, **options))
    assert gist(streamed) == gist(reply)
    return reply


def text_of(reply):
    if "output" in reply:
        messages = [item for item in reply["output"] if item["type"] == "message"]
        return "".join(item["content"][0]["text"] for item in messages)
    return "".join(block.get("text", "") for block in reply["content"])


def greeting(path, text="hello", max_tokens=12):
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": max_tokens}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
