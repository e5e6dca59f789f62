"""Reads and validates a request's body: one path for every route."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.types import Receive, Scope

from tokenlift.api.errors import ApiError
from tokenlift.config.settings import Settings
from tokenlift.frontend.memory import BYTES_PER_TOKEN, Claim
from tokenlift.protocol.errors import Refused

MAX_NESTING = 64
# The JSON parser holds the GIL, and is slowest at building arrays and objects. This bounds how
# long one body can stall the event loop.
MAX_BRACKETS = 200_000

_SURROGATE = re.compile("[\ud800-\udfff]")
_Body = TypeVar("_Body", bound=BaseModel)


async def read_body(scope: Scope, receive: Receive, settings: Settings, claim: Claim) -> bytes:
    """A body that the budget has no room for is still read, so that its client gets the 429."""
    max_bytes, timeout_s = settings.limits.max_body_bytes, settings.ingress.client_timeout_s
    declared = Headers(scope=scope).get("content-length", "")
    expected, length = int(declared) if declared.isdecimal() else 0, 0
    parts: list[bytes] = []
    refusal, has_more = None, True
    try:
        async with asyncio.timeout(timeout_s):
            while has_more and max(expected, length) <= max_bytes:
                if (message := await receive())["type"] == "http.disconnect":
                    raise TimeoutError
                parts.append(message.get("body", b""))
                length, has_more = length + len(parts[-1]), message.get("more_body", False)
                if refusal := refusal or _reserve(claim, min(max(expected, length), max_bytes)):
                    parts.clear()
    except TimeoutError:
        text = f"The body did not arrive whole within ingress.client_timeout_s ({timeout_s:g})."
        raise ApiError(text, status=408, code="request_timeout") from None
    if max(expected, length) > max_bytes:
        text = f"The body is larger than limits.max_body_bytes ({max_bytes})."
        raise ApiError(text, status=413, code="request_too_large")
    if refusal:
        raise refusal
    return b"".join(parts)


def _reserve(claim: Claim, length: int) -> Refused | None:
    """Reserves room for the body's tokens too, so that no work is done only to be refused."""
    try:
        claim.resize(BYTES_PER_TOKEN * length)
    except Refused as refusal:
        claim.resize(0)
        return refusal
    return None


def parse_body(body: bytes, schema: type[_Body], recalled: Sequence[bytes] = ()) -> _Body:
    """`recalled` is the JSON that the body takes from stored responses, which is parsed later."""
    if sum(data.count(b"[") + data.count(b"{") for data in (body, *recalled)) > MAX_BRACKETS:
        raise ApiError(f"The body has more than {MAX_BRACKETS} opening brackets and braces.")
    try:
        data = json.loads(body)
    except RecursionError:
        raise _too_deep(None) from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise ApiError("The body must be a JSON object.", code="invalid_json")
    check_json(data)
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise _explain(error.errors(include_input=False, include_url=False)[0]) from None


def check_json(value: object, path: tuple[str | int, ...] = ()) -> None:
    """Refuse deep nesting, and the lone surrogates that JSON allows and UTF-8 doesn't."""
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            name = _name(path) or "A key"
            raise ApiError(f"{name} has a lone surrogate, which is not text.", _name(path))
    elif isinstance(value, dict | list):
        if len(path) >= MAX_NESTING:
            raise _too_deep(_name(path[:1]))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(key) is str:
                check_json(key, path)
            if type(item) is not int:
                check_json(item, (*path, key))


def _too_deep(param: str | None) -> ApiError:
    return ApiError(f"The body's nesting is deeper than {MAX_NESTING} levels.", param)


def _explain(error: Mapping[str, Any]) -> ApiError:
    name = _name(error["loc"])
    if error["type"] == "missing":
        return ApiError(f"{name} is required.", name, code="missing_required_parameter")
    reason = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        reason = "Input should be an object"
    return ApiError(f"{name}: {reason}.", name)


def _name(path: tuple[str | int, ...]) -> str | None:
    parts = (f"[{p}]" if isinstance(p, int) else f".{p[:64]}" for p in path if p != "[key]")
    return "".join(parts).removeprefix(".") or None
