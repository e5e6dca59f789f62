"""Closes the gaps through which llguidance would accept a schema and not hold to it."""

import math
import re
from typing import Any

from tokenlift.api.body import check_json
from tokenlift.api.errors import ApiError
from tokenlift.api.schema_spelling import OF_NAMES, check_spelling

_MAX_EXACT = 2**53  # it keeps numbers as doubles
_INWARD = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_OF_DATA = ("default", "examples")
# Only \u can spell these, and replies may not use it. llguidance leaves them out of a literal.
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_ESCAPED_CONTROL = re.compile(r"\\(?:[av]|(?:x|u00|[xu]\{0*)(?:[01][0-9a-f]|7f|[1-9a-f]\}))", re.I)
_RANGE = re.compile(r"\\\\|\\A|\[[^\[\]]*[-^][^\[\]]*\]")  # and two escapes that only look alike

# llguidance gives every February a 29th day, and every minute a leap second.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DATE = f"(({_YEAR})-((0[13-9]|1[0-2])-[0-9]{{2}}|02-([01][0-9]|2[0-8]))|({_LEAP_YEAR})-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_BEGINNINGS = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}[Tt]{_TIME}"}


def without_gaps(schema: dict[str, Any], param: str, is_of_tool: bool = False) -> dict[str, Any]:
    check_json(schema, (param,))  # it may have come as text
    try:
        check_spelling(schema, is_of_tool)
        return dict(_mended(schema))
    except ValueError as error:
        raise ApiError(f"{param} can't be enforced: {error}.", param) from None


def _mended(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_mended(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = _with_required_listed(schema)
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int | float) and least > 1 + len(
        required if type(required) is list else ()
    ):
        raise ValueError("minProperties could be met by repeating a key")
    mended = {keyword: _mended_value(keyword, value) for keyword, value in schema.items()}
    if beginning := _BEGINNINGS.get(str(schema.get("format"))):
        mended["allOf"] = [*_as_list(mended.get("allOf", [])), {"pattern": beginning}]
    return mended


def _with_required_listed(schema: dict[str, Any]) -> dict[str, Any]:
    """Draft 3 and many tools write `required: true` on a property, not in its object's list."""
    listed, properties = schema.get("required", []), schema.get("properties")
    if isinstance(listed, bool):
        schema, listed = {key: schema[key] for key in schema if key != "required"}, []
    marked = [
        name
        for name, one in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(one, dict) and one.get("required") is True and name not in _as_list(listed)
    ]
    return {**schema, "required": [*_as_list(listed), *marked]} if marked else schema


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _mended_value(keyword: str, value: Any) -> Any:
    if keyword in OF_NAMES and isinstance(value, dict):
        return {name: _mended(item) for name, item in value.items()}
    if keyword in ("const", "enum", "multipleOf"):
        _check_literal(keyword, value)
        return value
    if keyword == "pattern" and isinstance(value, str):
        literals = _RANGE.sub("", value)
        _check_literal(keyword, _ESCAPED_CONTROL.sub("\0", literals))
    if keyword in _INWARD and type(value) is int and abs(value) > _MAX_EXACT:
        if value * _INWARD[keyword] > 0:
            raise ValueError(f"{keyword} leaves only integers beyond 2^53, which would be rounded")
        return int(math.copysign(_MAX_EXACT - 1, -_INWARD[keyword]))
    return value if keyword in _OF_DATA else _mended(value)


def _check_literal(keyword: str, value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_literal(keyword, item)
    elif isinstance(value, int) and abs(value) > _MAX_EXACT:
        raise ValueError(f"{keyword} has an integer beyond 2^53, which would be rounded")
    elif isinstance(value, str) and _CONTROL.search(value):
        raise ValueError(f"{keyword} has a control character")
