"""Runs the selftest's sections, prints each one's table, and keeps them all in a JSON file."""

import json
import time
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenlift.protocol.errors import SetupError

Row = dict[str, str | float | None]  # one with a "fault" fails its section


class Skipped(Exception):
    """This machine lacks what a section needs."""


class Report:
    def __init__(self, file: Path, environment: Mapping[str, object]) -> None:
        self._file = file
        self._sections: dict[str, dict[str, Any]] = {}
        self._content = {"version": 1, "environment": environment, "sections": self._sections}
        try:
            file.touch(exist_ok=False)
        except OSError as error:
            raise SetupError(
                f"Can't create {file}: {error.strerror}. Name another --report."
            ) from None
        self._save()

    def names(self, status: str) -> list[str]:
        return [name for name, section in self._sections.items() if section["status"] == status]

    def run(self, name: str, title: str, rows: Iterable[Row]) -> None:
        """The work happens as `rows` is read. An error ends this section, and keeps its rows."""
        print(f"\n{title}", flush=True)
        started, found = time.monotonic(), list[Row]()
        section = self._sections[name] = {"status": "unfinished", "rows": found}
        self._save()  # so that the file says where a crash or a hang happened
        try:
            found.extend(rows)
            section["status"] = "failed" if any(row.get("fault") for row in found) else "passed"
        except Skipped as reason:
            section |= {"status": "skipped", "reason": str(reason)}
        except Exception as error:  # a compiler, a driver and an import each raise their own
            reason_text = f"{type(error).__name__}: {error}"
            section |= {"status": "failed", "reason": reason_text, "trace": traceback.format_exc()}
        section["seconds"] = round(time.monotonic() - started, 1)
        self._save()
        for line in _table(found):
            print(line)
        if "reason" in section:
            print(f"  {section['status']}: {section['reason']}")

    def _save(self) -> None:
        self._file.write_text(json.dumps(self._content, indent=1) + "\n")


def _table(rows: list[Row]) -> list[str]:
    names = list(dict.fromkeys(name for row in rows for name in row if row[name] is not None))
    cells = [names, *([_cell(row.get(name)) for name in names] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
