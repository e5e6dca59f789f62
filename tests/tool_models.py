"""Parameters of tools, as programs declare them with pydantic."""

import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import UUID4, AnyUrl, BaseModel, ConfigDict, Field, SecretStr, create_model

from tests.schemas import Cat, Color, Dog, Person, Tree


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 5


class Point(NamedTuple):
    x: float
    y: float


class Circle(BaseModel):
    shape: Literal["circle"] = "circle"
    radius: Annotated[int, Field(gt=0, le=9)] = 1


class Square(BaseModel):
    shape: Literal["square"] = "square"
    side: Annotated[int, Field(gt=0, le=9)] = 1


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    name: str


def _of(name, *kinds, **constraints):
    fields = {f"f{i}": (Annotated[kind, Field(**constraints)], ...) for i, kind in enumerate(kinds)}
    return create_model(name, **fields)


# A grammar enforces all of these.
ENFORCED = [
    Person,
    Tree,
    Open,
    create_model("Nothing"),
    create_model("ReadFile", limit=(int | None, None), path=(str, ...)),
    create_model("Aliased", a=(str, Field(alias="file name")), b=(int, Field(alias="-n"))),
    _of("Scalars", str, int, bool, None),
    _of("Optionals", str | None, bool | None, list[int] | None),
    _of("Mixed", str | int, str | list[str], Annotated[int, Field(ge=10)] | str),
    _of("Anything", Any),
    _of("Literals", Literal["a", "b c", 3, None, True], Color, Level),
    _of("Bounds", int, float, gt=-2, le=40),
    _of("Multiples", int, multiple_of=7),
    _of("Lengths", str, list[bool], min_length=2, max_length=3),
    _of("Patterns", str, pattern=r"^[a-c]{2}-\d$"),
    _of("Searched", str, pattern="a", max_length=4),
    _of("Times", datetime.date, datetime.datetime, datetime.time),
    _of("Durations", datetime.timedelta),
    _of("Ids", uuid.UUID, UUID4),
    _of("Files", pathlib.Path, bytes, SecretStr),
    _of("Addresses", ipaddress.IPv4Address, ipaddress.IPv6Address),
    _of("Links", AnyUrl),
    _of("Tuples", tuple[int, str], tuple[bool, ...], Point),
    _of("Maps", dict[str, int], dict[Color, bool], dict[str, Any]),
    _of("Nested", list[list[int]], dict[str, list[Cat]]),
    _of("Pets", Cat | Dog, discriminator="kind"),
    _of("Shapes", Circle | Square, discriminator="shape"),
]
# These lose a keyword, which the value here names.
RELAXED = {
    _of("Sets", set[str], frozenset[int]): "uniqueItems",
    _of("Money", decimal.Decimal): "pattern",
    _of("Networks", ipaddress.IPv4Network): "format",
}
