"""Writes a record, and an HTML report of it that needs no other file."""

import os
from importlib import resources
from pathlib import Path

import jinja2

from tokenlift.bench.outputs import fresh_folder, write_new_file
from tokenlift.bench.plots import plot_requests, plot_steps
from tokenlift.bench.record import Record
from tokenlift.bench.tables import Table, conditions, result_tables

_RECORD, _PLOT, _REPORT = _NAMES = "record.json", "plot.svg", "report.html"


def record_folders(num_records: int) -> list[Path]:
    """Each record's folder, relative to the run's."""
    return [Path()] if num_records == 1 else [Path(str(n)) for n in range(1, num_records + 1)]


def report_files(num_servers: int) -> list[Path]:
    """All that a run may write. An interruption can leave one record of several."""
    folders = dict.fromkeys([*record_folders(1), *record_folders(num_servers)])
    return [folder / name for folder in folders for name in _NAMES]


def save(record: Record, folder: Path) -> Path:
    """Returns the folder, which is a new one inside it if a name was taken during the run."""
    if any(os.path.lexists(folder / name) for name in _NAMES):
        folder = fresh_folder(folder / "run")
    elif not folder.is_dir():
        folder = fresh_folder(folder)
    write_new_file(folder / _RECORD, record.model_dump_json(indent=1).encode())
    plots = [*([plot_steps(record)] if record.steps else []), plot_requests(record)]
    write_new_file(folder / _PLOT, plots[0].encode())
    source = (resources.files(__package__) / "report.html").read_text(encoding="utf-8")
    facts = Table(["Condition", ""], [list(pair) for pair in conditions(record).items()])
    page = jinja2.Template(source, autoescape=True).render(
        record=record, plots=plots, tables=result_tables(record), facts=facts
    )
    write_new_file(folder / _REPORT, page.encode())
    return folder
