"""JSON schemas of many kinds."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Color(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Address(Closed):
    street: Annotated[str, Field(max_length=12)]
    zip: Annotated[str, Field(pattern=r"^\d{5}$")]


class Person(Closed):
    name: Annotated[str, Field(min_length=2, max_length=8)]
    age: Annotated[int, Field(ge=0, lt=130)]
    home: Address | None = None
    colors: Annotated[list[Color], Field(max_length=3)] = []


class Cat(Closed):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(Closed):
    kind: Literal["dog"]
    is_good: bool


class Owner(Closed):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Shelter(BaseModel):
    pets: Annotated[list[Cat | Dog], Field(min_length=1, max_length=3)]


class Tree(Closed):
    value: bool
    children: Annotated[list["Tree"], Field(max_length=2)] = []


class Event(Closed):
    id: uuid.UUID
    day: datetime.date
    at: datetime.datetime
    pair: tuple[int, bool]


class Loose(BaseModel):
    value: int | str | None
    counts: dict[str, int]


def _object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SCHEMAS = [
    *(m.model_json_schema() for m in (Address, Person, Cat, Owner, Shelter, Tree, Event, Loose)),
    *({"type": kind} for kind in ("object", "array", "string", "integer", "number", "boolean")),
    {"type": "null"},
    {"type": ["string", "null"]},
    {},
    {"const": {"a": [1, None, "<|im_end|>"]}},
    {"enum": ["a\nb", 'say "hi"', "\\", "日本語", "🙂"]},
    {"enum": [1, 12, 1.5, True, None, [], {}]},
    {**INTEGER, "minimum": -5, "maximum": 17},
    {**INTEGER, "exclusiveMinimum": 99, "exclusiveMaximum": 102},
    {**INTEGER, "multipleOf": 7, "minimum": 1, "maximum": 999},
    {"type": "number", "minimum": 0.25, "maximum": 0.75},
    {"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 0},
    {**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1},
    {"const": "a\t/"},
    {**STRING, "pattern": r"^[^\x00-\x1f]{2}\\a$"},
    {"type": "object", "minProperties": 1},
    {**STRING, "minLength": 5},
    {**STRING, "maxLength": 0},
    {**STRING, "minLength": 3, "maxLength": 3},
    {**STRING, "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {**STRING, "pattern": "ab", "maxLength": 6},
    {**STRING, "pattern": r'^["\\]\n$'},
    *({**STRING, "format": name} for name in ("date", "time", "uuid", "ipv4", "ipv6", "email")),
    {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [STRING, INTEGER], "items": False, "minItems": 2},
    {"type": "array", "items": {"type": "array", "items": {"type": "boolean"}}, "minItems": 1},
    {"type": "array", "maxItems": 0},
    {"type": "object", "additionalProperties": INTEGER},
    {"type": "object", "additionalProperties": False},
    {"type": "object", "required": ["unlisted"]},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^x[0-9]$": INTEGER}, "additionalProperties": False},
    _object(a=_object(b=_object(c={"type": "null"}))),
    _object(**{'k"ey': INTEGER, "ключ": STRING, "": {"type": "boolean"}}),
    _object(type=STRING, properties=INTEGER, uniqueItems={"const": 1}),
    {"anyOf": [INTEGER, _object(a=STRING)]},
    {"oneOf": [STRING, {"type": "boolean"}]},
    {"allOf": [{**INTEGER, "minimum": 10}, {"maximum": 12}]},
    {"allOf": [_object(a=INTEGER), _object(b=STRING)]},
    {"$defs": {"n": {**INTEGER, "maximum": 3}}, **_object(a={"$ref": "#/$defs/n", "minimum": 2})},
    {"definitions": {"s": {"enum": ["x"]}}, **_object(a={"$ref": "#/definitions/s"})},
    {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}]},
    {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "items": [INTEGER]},
    {**_object(a=INTEGER), "title": "T", "description": "%json {", "x-guidance": {"lenient": True}},
]
