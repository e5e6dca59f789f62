"""Stored responses: how one is laid out in the store, recalled, retrieved and deleted.

Each has its whole conversation, so it can be continued after the earlier ones have expired.
"""

import json
import math
import secrets
from collections.abc import Mapping, Sequence

from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenlift.api.dialects.base import Context, NeedsStoredParts
from tokenlift.api.dialects.responses.schemas import (
    BuiltIn,
    InputItem,
    Item,
    ItemReference,
    ResponsesBody,
)
from tokenlift.api.errors import ApiError
from tokenlift.protocol.stored import PartKey, StoredResponses

# The parts of a stored response, besides one for each output item, under that item's id.
_BODY, _INPUT, _OUTPUT = "body", "input", "output"
_NUM_ID_DIGITS = 32
_ITEMS = TypeAdapter(list[InputItem])


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(_NUM_ID_DIGITS // 2)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, by which an `item_reference` finds it."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def dump_input(items: Sequence[Item | BuiltIn]) -> bytes:
    return json.dumps([item.model_dump() for item in items], ensure_ascii=False).encode()


def parts_of(body: str, given: bytes, output: Mapping[str, str]) -> dict[str, bytes]:
    """`given` is from `dump_input`, and `output` has the JSON of each item by its id."""
    return {
        _BODY: body.encode(),
        _INPUT: given,
        _OUTPUT: f"[{','.join(output.values())}]".encode(),
        **{name: f"[{item}]".encode() for name, item in output.items()},
    }


def recalled_items(body: ResponsesBody, context: Context) -> list[Item | BuiltIn]:
    """The whole conversation: the previous response's, and the input with its references filled."""
    previous = body.previous_response_id
    sources: list[PartKey | Item | BuiltIn] = [
        *(PartKey(previous, part) for part in (_INPUT, _OUTPUT) if previous),
        *(_key_of(one.id) if isinstance(one, ItemReference) else one for one in body.input),
    ]
    keys = [one for one in sources if isinstance(one, PartKey)]
    if keys and context.stored_parts is None:
        raise NeedsStoredParts(keys)
    parts, items = context.stored_parts or {}, []
    for source in sources:
        if not isinstance(source, PartKey):
            items.append(source)
        elif source in parts:
            stored = _ITEMS.validate_python(json.loads(parts[source]))
            items += (one for one in stored if not isinstance(one, ItemReference))
        elif source.response_id == previous:
            raise _not_found("response", previous, "previous_response_id")
        else:
            raise _not_found("item", source.part, "input")
    return items


def stored_response_routes(responses: StoredResponses) -> list[Route]:
    async def retrieve(request: Request) -> Response:
        """A stored response."""
        if request.query_params.get("stream", "false").lower() != "false":
            message = "stream is not supported here: a response is stored once it has ended."
            raise ApiError(message, "stream", code="unsupported_parameter")
        key = PartKey(request.path_params["id"], _BODY)
        if not (found := await responses.read(request.scope["tenant"].name, [key], math.inf)):
            raise _not_found("response", key.response_id)
        return Response(found[key], media_type="application/json")

    async def delete(request: Request) -> Response:
        """Deletes a stored response."""
        response_id = request.path_params["id"]
        if not await responses.delete(request.scope["tenant"].name, response_id):
            raise _not_found("response", response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    path = "/v1/responses/{id}"
    return [Route(path, retrieve), Route(path, delete, methods=["DELETE"])]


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
