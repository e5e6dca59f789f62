"""Records as tables of text, for the terminal and the report alike."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tokenlift.bench.figures import Figures
from tokenlift.bench.record import Record
from tokenlift.bench.survey import UNKNOWN

_LATENCIES = {
    "ttft": "First token",
    "tpot": "Each later token, by request",
    "itl": "Between chunks",
    "e2e": "Whole reply",
    "queue": "Queue, by the server",
    "prefill": "Prefill, by the server",
    "decode": "Decode, by the server",
}


class Table(NamedTuple):
    head: list[str]
    rows: list[list[str]]


def number(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def share(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.1%}".replace(".0%", "%")


def result_tables(record: Record) -> list[Table]:
    tables = [Table(["Figure", ""], [[k, v] for k, v in _headline(record).items()])]
    tables.append(latency_table(record))
    if record.groups:
        tables.append(brief_table(record.groups))
    if record.steps:
        table = brief_table({step.name: step for step in record.steps})
        for row, step in zip(table.rows, record.steps, strict=True):
            verdict = {True: "passes", False: "fails", None: ""}[step.passes]
            row.append(": ".join(filter(None, [verdict, step.detail])))
        tables.append(Table([*table.head, ""], table.rows))
    if record.errors:
        tables.append(Table(["Error", "Requests"], [[k, str(v)] for k, v in record.errors.items()]))
    return tables


def latency_table(figures: Figures) -> Table:
    rows = [
        [title, *map(number, (stats.p50, stats.p95, stats.p99, stats.max))]
        for name, title in _LATENCIES.items()
        if (stats := figures.latency_ms.get(name))
    ]
    return Table(["Latency, ms", "p50", "p95", "p99", "max"], rows)


def brief_table(named: Mapping[str, Figures]) -> Table:
    head = ["", "Completed", "Met the SLO", "Output tok/s", "Tok/s a user", "First token p95, ms"]
    rows = [
        [
            name,
            f"{one.requests['completed']} of {one.requests['sent']}",
            share(one.slo_met_share),
            *map(number, (one.output_tokens_per_s, one.decode_tokens_per_s, one.p95_ms("ttft"))),
        ]
        for name, one in named.items()
    ]
    return Table(head, rows)


def totals(figures: Figures) -> dict[str, str]:
    counts = ", ".join(f"{count:,} {name}" for name, count in figures.requests.items() if count)
    costs = figures.cost.model_dump() if figures.cost else {}
    return {
        "Output tokens a second": number(figures.output_tokens_per_s),
        "Input tokens a second": number(figures.input_tokens_per_s),
        "Requests a second": number(figures.requests_per_s),
        "Tokens a second for one user": number(figures.decode_tokens_per_s),
        "Requests": counts,
        "Met the SLO": share(figures.slo_met_share),
        "Cache hit rate": share(figures.cache_hit_rate),
        **{f"Cost {name.replace('_', ' ')}": number(value) for name, value in costs.items()},
    }


def conditions(record: Record) -> dict[str, str]:
    """All that could explain a figure, flat."""
    tree = {
        "kind": record.kind,
        "cache": record.cache,
        "price": record.cost and record.cost.per_hour,
        "bench_version": record.bench_version,
        "server": record.server,
        "workload": record.workload,
    }
    return dict(_flatten(tree, ""))


def comparison(named: Mapping[str, Record]) -> tuple[Table, Table]:
    """The figures side by side, and the conditions that differ or that may."""
    records, columns = list(named.values()), []
    for record in records:
        column = _headline(record)
        if first := records[0].output_tokens_per_s:
            column = {"Against the first": f"{record.output_tokens_per_s / first:.2f}x"} | column
        for title, *cells in latency_table(record).rows:
            column[f"{title}, ms: p50 / p95 / p99"] = " / ".join(cells[:3])
        for name, group in record.groups.items():
            column[f"Tokens a second for one user, {name}"] = number(group.decode_tokens_per_s)
        columns.append(column)
    facts = [conditions(record) for record in records]
    if any(record.server.get("runtime") != records[0].server.get("runtime") for record in records):
        facts = [{k: v for k, v in one.items() if ".settings." not in k} for one in facts]
        facts = [one | {"server.settings": "its own"} for one in facts]
    differing = [row for row in _side_by_side(facts) if len(set(row[1:])) > 1 or UNKNOWN in row]
    return Table(["", *named], _side_by_side(columns)), Table(
        ["Differs, or may", *named], differing
    )


def _headline(record: Record) -> dict[str, str]:
    lines = totals(record) | {"Cache": record.cache, "Utilization": share(record.utilization)}
    if record.quality:
        lines["Perplexity"] = f"{record.quality.perplexity:.7}"
        lines["Accuracy"] = share(record.quality.accuracy)
    return lines


def _side_by_side(columns: Sequence[Mapping[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return [[name, *(column.get(name, "-") for column in columns)] for name in names]


def _flatten(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value not in (None, []):
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield prefix + key, text
