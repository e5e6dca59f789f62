"""Stored responses: how one is laid out in the store, recalled, retrieved and deleted.

Each has its whole conversation, so it can be continued after the earlier ones have expired.
"""

import json
import secrets
from collections.abc import Mapping, Sequence

from pydantic import TypeAdapter
from starlette.requests import Request

from tokenlift.api.dialects.base import Context, NeedsStoredParts, to_json
from tokenlift.api.dialects.responses.schemas import (
    BuiltIn,
    InputItem,
    Item,
    ItemReference,
    ResponsesBody,
)
from tokenlift.api.errors import ApiError
from tokenlift.api.exchange import Exchange
from tokenlift.protocol.stored import PartKey, StoredResponses

# The parts of a stored response, besides one for each output item, under that item's id.
_BODY, _CONVERSATION = "body", "conversation"
_NUM_ID_DIGITS = 32
_ITEMS = TypeAdapter(list[InputItem])


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(_NUM_ID_DIGITS // 2)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, by which an `item_reference` finds it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def dump_input(items: Sequence[Item | BuiltIn]) -> bytes:
    """The JSON of each item, with a comma after it."""
    dumps = (json.dumps(item.model_dump(), ensure_ascii=False) for item in items)
    return "".join(f"{one}," for one in dumps).encode()


def parts_of(body: str, given: bytes, output: Mapping[str, str]) -> dict[str, bytes]:
    """`given` is from `dump_input`, and `output` has the JSON of each item by its id."""
    return {
        _BODY: body.encode(),
        _CONVERSATION: b"[%b%b]" % (given, ",".join(output.values()).encode()),
        **{name: f"[{item}]".encode() for name, item in output.items()},
    }


def recalled_items(body: ResponsesBody, context: Context) -> list[Item | BuiltIn]:
    """The whole conversation: the previous response's, and the input with its references filled."""
    previous = body.previous_response_id
    sources: list[PartKey | Item | BuiltIn] = [
        *([PartKey(previous, _CONVERSATION)] if previous else []),
        *(_key_of(one.id) if isinstance(one, ItemReference) else one for one in body.input),
    ]
    keys = [one for one in sources if isinstance(one, PartKey)]
    if keys and not context.stored_parts:
        raise NeedsStoredParts(keys)
    parts, items = iter(context.stored_parts), []
    for source in sources:
        if not isinstance(source, PartKey):
            items.append(source)
        elif part := next(parts):
            stored = _ITEMS.validate_python(json.loads(part))
            items += (one for one in stored if not isinstance(one, ItemReference))
        elif source.response_id == previous:
            raise _not_found("response", previous, "previous_response_id")
        else:
            raise _not_found("item", source.part, "input")
    return items


async def retrieve(responses: StoredResponses, exchange: Exchange) -> None:
    """A stored response."""
    request, tenant = Request(*exchange.asgi), exchange.tenant.name
    if request.query_params.get("stream", "false").lower() != "false":
        message = "stream is not supported here: a response is stored once it has ended."
        raise ApiError(message, "stream", code="unsupported_parameter")
    key = PartKey(request.path_params["id"], _BODY)
    exchange.claim.resize(await responses.measure(tenant, [key]))
    if not (body := (await responses.read(tenant, [key])).get(key)):
        raise _not_found("response", key.response_id)
    await exchange.while_wanted(exchange.sender.write_json([body.decode()], {}))


async def delete(responses: StoredResponses, exchange: Exchange) -> None:
    """Deletes a stored response."""
    response_id = Request(*exchange.asgi).path_params["id"]
    if not await responses.delete(exchange.tenant.name, response_id):
        raise _not_found("response", response_id)
    answer = to_json({"id": response_id, "object": "response", "deleted": True})
    await exchange.while_wanted(exchange.sender.write_json([answer], {}))


def _key_of(item: str) -> PartKey:
    return PartKey(f"resp_{item.partition('_')[2][:_NUM_ID_DIGITS]}", item)


def _not_found(kind: str, name: str, param: str | None = None) -> ApiError:
    """The same for another tenant's id as for one that never existed."""
    message = (
        f"The {kind} {name[:100]!r} was not found. It has expired (see the stored_responses "
        "settings), was deleted or was not stored, or the server has restarted."
    )
    advice = " Send the whole conversation in input." if param else ""
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(message + advice, param, 404, code)
