"""Reads a trace: a request on each line of a JSONL file, or in each row of a table."""

import contextlib
import csv
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import dateutil.parser

from tokenlift.bench.workload import MAX_TOKENS
from tokenlift.config.files import read_text
from tokenlift.protocol.errors import SetupError

_NAMES = {
    "time_s": ["times", "arrivals"],
    "time_ms": ["timems", "arrivalms"],
    "timestamp": ["timestamp", "time"],
    "prompt_tokens": ["prompttokens", "inputtokens", "inputlength", "contexttokens"],
    "output_tokens": ["outputtokens", "completiontokens", "outputlength", "generatedtokens"],
    "prompt": ["prompt"],
    "tenant": ["tenant"],
    "label": ["label", "kind"],
}
_COLUMNS = {spelling: column for column, spellings in _NAMES.items() for spelling in spellings}
_NUMERIC = ("time_s", "time_ms", "prompt_tokens", "output_tokens")
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,500 is 1.5 in half of the world
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 30
_NUMERIC_DATE = re.compile(r"(?<![\d:])(\d{1,4})([./-])(\d{1,2})\2(\d{1,4})")
_ISO_EXAMPLE = "2026-01-31 09:30:00.250"

_Cells = dict[str, Any]


class Row(NamedTuple):
    time_s: float | None
    prompt_tokens: int | None
    output_tokens: int | None
    prompt: str | None
    tenant: str | None
    label: str | None


def read_trace(file: Path) -> list[Row]:
    """In order of time, which starts at 0. What a row lacks is left to the workload."""
    text, number = read_text(file), 0
    try:
        is_json = file.suffix.lower() == ".jsonl" or text.lstrip().startswith(("{", "["))
        lines, default_mark = (list(_json_lines(text)), ".") if is_json else _table(text)
        if not lines:
            raise ValueError("it has no request")
        mark, rows = _decimal_mark([cells for _, cells in lines]) or default_mark, []
        date_orders = functools.cache(lambda: _date_orders([cells for _, cells in lines]))
        for number, cells in lines:  # noqa: B007 (the error names it)
            rows.append(_row(cells, mark, date_orders))
            if (rows[-1].time_s is None) != (rows[0].time_s is None):
                raise ValueError("either every request has a time, or none")
    except (ValueError, csv.Error) as error:
        raise SetupError(f"{file}{f', line {number}' if number else ''}: {error}.") from None
    if rows[0].time_s is None:
        return rows
    start = min(row.time_s or 0 for row in rows)
    rows = [row._replace(time_s=round((row.time_s or 0) - start, 6)) for row in rows]
    return sorted(rows, key=lambda row: row.time_s or 0)


def _column(name: str) -> str | None:
    return _COLUMNS.get(re.sub(r"[\W_]", "", name).lower())


def _columns(names: list[str]) -> list[str | None]:
    """Other columns are ignored, but not one that is only misspelled."""
    columns = [_column(name) for name in names]
    for name, column in zip(names, columns, strict=True):
        if column and columns.count(column) > 1:
            raise ValueError(f"two columns give {column}")
        if column is None and (meant := _meant(name)) and not meant & set(columns):
            raise ValueError(f"{name!r} is no column: rename it to {' or '.join(sorted(meant))}")
    return columns


def _meant(name: str) -> set[str]:
    for pattern, columns in [
        ("time|arriv|date", {"time_s", "time_ms", "timestamp"}),
        ("out.*tok|max.*tok|resp.*tok", {"output_tokens"}),
        ("prom.*tok|in.*tok|req.*tok", {"prompt_tokens", "prompt"}),
    ]:
        if re.match(pattern, name.strip(), re.IGNORECASE):
            return columns
    return set()


def _json_lines(text: str) -> Iterator[tuple[int, _Cells]]:
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if not line.strip():
            continue
        value = None
        with contextlib.suppress(ValueError):
            value = json.loads(line)
        if not isinstance(value, dict):
            raise ValueError(f"line {number} is not one JSON object")
        pairs = zip(_columns(list(value)), value.values(), strict=True)
        yield number, {column: cell for column, cell in pairs if column and cell not in (None, "")}


def _table(text: str) -> tuple[list[tuple[int, _Cells]], str | None]:
    """The rows under the header, and the decimal mark that the delimiter implies."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    delimiter, header_line = _find_header(text)
    stream = io.StringIO(text, newline="")
    rows = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    header = next(row for row in rows if rows.line_num >= header_line)
    columns, lines = _columns(header), []
    for row in (row for row in rows if "".join(row).strip() and row != header):
        if "".join(row[len(columns) :]).strip():
            raise ValueError(f"line {rows.line_num} has more cells than the header")
        cells = zip(columns, row, strict=False)
        lines.append((rows.line_num, {key: cell for key, cell in cells if key and cell.strip()}))
    return lines, "." if delimiter == "," else None


def _find_header(text: str) -> tuple[str, int]:
    """The delimiter and the last line number of the early row that names the most columns.

    csv.Sniffer doesn't know the names, so titles, prompts and decimal commas mislead it.
    """
    num_known, header = 0, None
    for delimiter in _DELIMITERS:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        for row in itertools.islice(rows, _MAX_TITLE_ROWS):
            if (count := sum(_column(name) is not None for name in row)) > num_known:
                num_known, header = count, (delimiter, rows.line_num)
    if header is None:
        raise ValueError(f"no header names any of the columns {', '.join(_NAMES)}")
    return header


def _decimal_mark(all_cells: list[_Cells]) -> str | None:
    numbers = (str(cells.get(column, "")).strip() for cells in all_cells for column in _NUMERIC)
    plain = (re.fullmatch(r"\d+([.,])\d+", n) for n in numbers if not _EITHER_MARK.fullmatch(n))
    return next((match[1] for match in plain if match), None)


def _row(cells: _Cells, mark: str | None, date_orders: Callable[[], list[str]]) -> Row:
    numbers = {key: _number(key, cells[key], mark) for key in _NUMERIC if key in cells}
    if not (numbers.keys() | cells.keys() & {"prompt", "timestamp"}):
        raise ValueError("it has no time, length or prompt")

    def count(key: str) -> int | None:
        if key in numbers and not (numbers[key].is_integer() and 0 < numbers[key] <= MAX_TOKENS):
            raise ValueError(f"{key} must be a whole number above 0, not {cells[key]!r}")
        return int(numbers[key]) if key in numbers else None

    time_s = numbers.get("time_s", numbers["time_ms"] / 1000 if "time_ms" in numbers else None)
    if time_s is None and "timestamp" in cells:
        time_s = _timestamp(str(cells["timestamp"]).strip(), date_orders)
    if not isinstance(prompt := cells.get("prompt"), str | None):
        raise ValueError("prompt must be text")
    names = (str(cells[key]).strip() if key in cells else None for key in ("tenant", "label"))
    text = prompt and prompt.replace("\r\n", "\n")
    return Row(time_s, count("prompt_tokens"), count("output_tokens"), text, *names)


def _number(column: str, value: object, mark: str | None) -> float:
    text = str(value).strip()
    if isinstance(value, str):
        if mark is None and _EITHER_MARK.fullmatch(text):
            raise ValueError(f"{column} {text!r} can be read in two ways: save it without grouping")
        grouping = "." if mark == "," else ","
        if re.fullmatch(rf"[1-9]\d{{0,2}}([{grouping}'\s]\d{{3}})+([^{grouping}\d]\d+)?", text):
            text = re.sub(rf"[{grouping}'\s]", "", text)
        text = text.replace(",", ".") if mark == "," else text
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise ValueError(f"{column} must be a plain number, not {value!r}")


def _date_orders(all_cells: list[_Cells]) -> list[str]:
    """The orders of day, month and year that fit every date in the file.

    dateutil decides for each date by itself, and would read 01/02 month first beside 13/02.
    """
    found = (_NUMERIC_DATE.search(str(cells.get("timestamp", ""))) for cells in all_cells)
    dates = {match.group(1, 3, 4) for match in found if match}

    def fits(order: str, date: tuple[str, ...]) -> bool:
        day, month, year = (date[order.index(field)] for field in "dmy")
        return int(day) <= 31 and int(month) <= 12 and len(year) in (2, 4)

    orders = ["dmy", "mdy", "ymd"] if dates else ["dmy", "mdy"]
    return [order for order in orders if all(fits(order, date) for date in dates)]


def _timestamp(text: str, date_orders: Callable[[], list[str]]) -> float:
    if ":" not in text:
        raise ValueError(
            f"{text!r} is no time like {_ISO_EXAMPLE}: save dates in that form. For a count of "
            "seconds or milliseconds, name its unit: call the column time_s or time_ms"
        )
    with contextlib.suppress(ValueError):  # dateutil is far too slow for a large trace of these
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    try:
        readings = {_parse_time(text, order) for order in date_orders()}
        if len(readings) == 1:
            return readings.pop()
        cause = "the order of its day, month and year can be read in two ways"
        if not readings:
            cause = "no one order of day, month and year fits all the dates in the file"
    except (dateutil.parser.ParserError, OverflowError):
        cause = "it is not a valid date and time"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"{text!r} is no time like {_ISO_EXAMPLE}, and {cause}: save it in that form")


def _parse_time(text: str, order: str) -> float:
    moment = dateutil.parser.parse(
        re.sub(r"(GMT|UTC)(?=[+-])", "", text),  # dateutil would take GMT+1 for an hour behind
        default=datetime.min,
        dayfirst=order == "dmy",
        yearfirst=order == "ymd",
        tzinfos=_utc_offset_s,
    )
    if moment.year == datetime.min.year:
        raise ValueError("it has no full date")
    return moment.timestamp()


def _utc_offset_s(zone: str | None, offset_s: int | None) -> int:
    if zone and offset_s is None:
        raise ValueError(f"the time zone {zone} has no offset like +01:00")
    return offset_s or 0
