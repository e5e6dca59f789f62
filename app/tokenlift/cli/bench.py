"""`tokenlift bench`."""

import asyncio
import contextlib
import json
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from tokenlift.bench.access import Keys, assign_keys
from tokenlift.bench.capacity import find_capacity
from tokenlift.bench.client import open_session
from tokenlift.bench.context import try_context
from tokenlift.bench.outputs import output_folder
from tokenlift.bench.quality import PROSE, Thresholds, check_baseline, measure_quality
from tokenlift.bench.record import Record, read_record
from tokenlift.bench.report import record_folders, report_files, save
from tokenlift.bench.schedule import Schedule
from tokenlift.bench.sweep import grid_of
from tokenlift.bench.sweep import sweep as sweep_grid
from tokenlift.bench.tables import comparison, conditions, result_tables
from tokenlift.bench.target import Bench, Target
from tokenlift.bench.workload import Workload, load_workload
from tokenlift.cli.config_file import default_text, read_config
from tokenlift.cli.flags import workload_flags
from tokenlift.cli.launcher import Launcher, server_files
from tokenlift.cli.terminal import print_table
from tokenlift.config.files import parse_yaml, read_text
from tokenlift.protocol.errors import SetupError

_FAILS, _INTERRUPTED = 3, 130  # exit statuses
_MAX_DESCRIPTORS = 65_536


def run(workload: str | None, runs: int, **options: Any) -> None:
    schedule = Schedule(load_workload(workload, workload_flags(options)))
    servers = _take_servers(options, schedule.workload)

    async def measure(bench: Bench, _: Path) -> list[Record]:
        targets = [
            await Target(bench, url, schedule.workload, keys).connect() for url, keys in servers
        ]
        all_runs: list[list[Record]] = [[] for _ in targets]
        for target, own in [*zip(targets, all_runs, strict=True)] * runs:
            record = await target.run(schedule, target.client.url)
            own += [record] if not (own and target.is_interrupted) else []
            if target.is_interrupted:
                break
        return [_median(own) for own in all_runs if own]

    _measure_and_report(measure, report_files(len(servers)), **options)


def capacity(workload: str | None, share: float, step_s: float, **options: Any) -> None:
    schedule = Schedule(load_workload(workload, workload_flags(options)))
    _on_each(
        schedule.workload, lambda t: find_capacity(t, schedule, share / 100, step_s), **options
    )


def sweep(
    workload: str | None,
    config: Path | None,
    model: str | None,
    axes: list[str],
    share: float,
    headroom: float,
    **options: Any,
) -> None:
    from tokenlift.deployments.config_checks import tokenlift_args

    schedule = Schedule(load_workload(workload, workload_flags(options)))
    file = read_config(config) if config else parse_yaml(default_text(), "the defaults")
    args = dict(tokenlift_args(file)[0])
    if model:
        args["model"] = {**(args.get("model") or {}), "id": model}
    if len(grid := dict(map(_axis, axes))) < len(axes):
        raise SetupError("--set names one key twice. Give all its values at once: KEY=A,B.")
    points = grid_of(args, grid)

    async def measure(bench: Bench, folder: Path) -> list[Record]:
        launch = Launcher(file, folder, bench.interruption)
        return [await sweep_grid(bench, launch, points, schedule, share / 100, headroom / 100)]

    kept = [name for number in range(1, len(points) + 1) for name in server_files(number)]
    _measure_and_report(measure, [*report_files(1), *kept], **options)


def context(bands: list[int], depths: list[float], api: str, **options: Any) -> None:
    workload = load_workload(None, {"api": api, "ignore_eos": False})
    shares = [depth / 100 for depth in depths]
    _on_each(workload, lambda target: try_context(target, sorted(bands), shares), **options)


def quality(
    text: Path | None,
    baseline: Path | None,
    max_perplexity_rise: float | None,
    max_accuracy_drop: float | None,
    **options: Any,
) -> None:
    prose = read_text(text) if text else PROSE.read_text(encoding="utf-8")
    if len((prose := prose.replace("\r\n", "\n").strip()).split()) < 2:
        raise SetupError(f"{text} has no text to score.")
    earlier = thresholds = None
    if baseline and max_perplexity_rise is not None and max_accuracy_drop is not None:
        earlier = check_baseline(read_record(baseline), prose)
        thresholds = Thresholds(max_perplexity_rise, max_accuracy_drop)
    elif (baseline, max_perplexity_rise, max_accuracy_drop) != (None, None, None):
        raise SetupError("--baseline, --max-perplexity-rise and --max-accuracy-drop go together.")
    workload = Workload(ignore_eos=False, warm_up=False)
    _on_each(
        workload, lambda target: measure_quality(target, prose, earlier, thresholds), **options
    )


def compare(records: list[Path], as_json: bool) -> None:
    named = {str(path): read_record(path) for path in records}
    figures, differences = comparison(named)
    if as_json:
        rows = {name: one.model_dump(mode="json", exclude={"lines"}) for name, one in named.items()}
        print(json.dumps({"records": rows, "differences": {r[0]: r[1:] for r in differences.rows}}))
        return
    print_table(figures)
    if differences.rows:
        print_table(differences)
    else:
        print(f"All {len(conditions(next(iter(named.values()))))} conditions are the same.")


def _on_each(
    workload: Workload,
    measure_one: Callable[[Target], Awaitable[Record]],
    **options: Any,
) -> None:
    servers = _take_servers(options, workload)

    async def measure(bench: Bench, _: Path) -> list[Record]:
        targets = [await Target(bench, url, workload, keys).connect() for url, keys in servers]
        return [await measure_one(target) for target in targets if not target.is_interrupted]

    _measure_and_report(measure, report_files(len(servers)), **options)


def _measure_and_report(
    measure: Callable[[Bench, Path], Awaitable[list[Record]]],
    files: Sequence[Path],
    out: Path | None,
    price: float | None,
    as_json: bool,
    model: str | None = None,
) -> None:
    """`files` are all that the run may write. Ctrl-C ends it, and keeps what was measured."""
    interruption = asyncio.Event()

    async def main(folder: Path) -> list[Record]:
        for stop in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(stop, interruption.set)
        async with open_session() as session:
            return await measure(Bench(session, interruption, model, price), folder)

    with contextlib.suppress(ValueError, OSError):  # each request in flight has a socket
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    with output_folder(out, files) as folder:
        records = asyncio.run(main(folder))
        _present(records, folder, as_json)
    if interruption.is_set():
        raise SystemExit(_INTERRUPTED)
    if any(record.passes is False or not record.requests["completed"] for record in records):
        raise SystemExit(_FAILS)


def _present(records: Sequence[Record], folder: Path, as_json: bool) -> None:
    is_one = len(records) == 1
    planned = record_folders(len(records))
    folders = [save(record, folder / own) for record, own in zip(records, planned, strict=True)]
    if as_json:
        texts = [record.model_dump_json() for record in records]
        print(texts[0] if is_one else f"[{','.join(texts)}]")
    elif is_one:
        for table in result_tables(records[0]):
            print_table(table)
    elif records:
        compare(folders, as_json=False)
    for record, own in zip(records, folders, strict=True):
        for line in filter(None, [*record.warnings, record.conclusion]):
            print(line, file=sys.stderr if as_json else sys.stdout)
        print(f"Wrote {own / 'record.json'} and report.html beside it.", file=sys.stderr)


def _median(records: list[Record]) -> Record:
    steps = [record.as_step(f"run {number}") for number, record in enumerate(records, 1)]
    middle = sorted(records, key=lambda record: record.output_tokens_per_s)[(len(steps) - 1) // 2]
    return middle.model_copy(update={"steps": steps if len(steps) > 1 else []})


def _take_servers(options: dict[str, Any], workload: Workload) -> list[tuple[str, Keys]]:
    """Takes --url and --key-env out of the options."""
    urls = options.pop("urls") or ["http://127.0.0.1:8000"]
    tenants = {tenant.name: tenant.api_key_env for tenant in workload.tenants}
    return list(zip(urls, assign_keys(urls, options.pop("key_envs"), tenants), strict=True))


def _axis(text: str) -> tuple[str, list[Any]]:
    key, _, listed = text.partition("=")
    if not (values := parse_yaml(f"[{listed.replace(',', ', ')}]", f"--set {text}")):
        raise SetupError(f"--set {text} needs values, as in engine.max_batch_size=8,16.")
    return key.strip(), values
