"""The ways in which models spell a JSON value."""

import json
from typing import Any, NamedTuple

import regex

BARE_KEY = r"[\p{L}0-9_$@][\p{L}0-9_$@.-]*"


class Notation(NamedTuple):
    """How a model spells values. The default is JSON."""

    is_python: bool = False  # it may also have single quotes, True, False and None
    quote: str = ""  # Gemma's: this marker stands around a string, and keys have no quotes

    def spellings(self, value: str | bool | None) -> list[str]:
        as_json = json.dumps(value, ensure_ascii=False)
        is_plain = not isinstance(value, str) or value.isprintable()
        return [repr(value), as_json] if self.is_python and is_plain else [as_json]

    def key_spellings(self, key: str, is_call: bool = False) -> list[str]:
        is_bare = (is_call or self.quote) and regex.fullmatch(BARE_KEY, key)
        return [key] if is_bare else self.spellings(key)

    def write(self, value: Any) -> str:
        if not (self.is_python or self.quote):
            return json.dumps(value, ensure_ascii=False)
        comma, colon = (",", ":") if self.quote else (", ", ": ")
        if isinstance(value, dict):
            pairs = (self.key_spellings(k)[0] + colon + self.write(v) for k, v in value.items())
            return "{" + comma.join(pairs) + "}"
        if isinstance(value, list):
            return f"[{comma.join(map(self.write, value))}]"
        if isinstance(value, str) and self.quote:
            return self.quote + value + self.quote
        return self.spellings(value)[0]


JSON = Notation()
