"""Writes a record, and one page about it that needs no other file."""

import itertools
from datetime import datetime
from importlib import resources
from pathlib import Path

import jinja2

from tokenlift.bench.plots import plot_requests, plot_steps
from tokenlift.bench.record import Record
from tokenlift.bench.tables import Table, conditions, result_tables
from tokenlift.errors import SetupError


def make_folder(out: Path | None) -> Path:
    """Before the run, so that its results have a place. No record is ever overwritten."""
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    fresh = (Path("runs", stamp + f"-{n}" * (n > 1)) for n in itertools.count(1))
    folder = out or next(path for path in fresh if not path.exists())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.glob("record.json")) or any(folder.glob("[0-9]*/record.json")):
            raise SetupError(f"{folder} holds a record already: name another with --out.")
        (folder / "record.json").touch()
        (folder / "record.json").unlink()
    except OSError as error:
        raise SetupError(f"Can't write to {folder}: {error.strerror}.") from None
    return folder


def save(record: Record, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "record.json").write_text(record.model_dump_json(indent=1), encoding="utf-8")
    plots = [*([plot_steps(record)] if record.steps else []), plot_requests(record)]
    (folder / "plot.svg").write_text(plots[0], encoding="utf-8")
    source = (resources.files(__package__) / "report.html").read_text(encoding="utf-8")
    facts = Table(["Condition", ""], [list(pair) for pair in conditions(record).items()])
    page = jinja2.Template(source, autoescape=True).render(
        record=record, plots=plots, tables=result_tables(record), facts=facts
    )
    (folder / "report.html").write_text(page, encoding="utf-8")
