"""`tokenlift plan`."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tokenlift.bench.driver import progress_bar
from tokenlift.bench.record import read_record
from tokenlift.bench.schedule import Schedule
from tokenlift.bench.tables import Table, brief_table, latency_table, number, share, totals
from tokenlift.bench.workload import Workload, load_workload
from tokenlift.cli.config_file import read_config
from tokenlift.cli.flags import workload_flags
from tokenlift.cli.terminal import print_table
from tokenlift.config.settings import Settings, parse_settings
from tokenlift.planner.calibration import NUM_ROUNDS, calibrate, settings_of
from tokenlift.planner.devices import DEVICES, measure_this_machine
from tokenlift.planner.estimates import MOST_BUSY, Estimate, Question, best_batch, estimate
from tokenlift.planner.forecast import forecast
from tokenlift.planner.model_spec import find_spec
from tokenlift.planner.replica import Replica
from tokenlift.protocol.errors import SetupError

_BATCHES, _CONTEXT = (1, 4, 16, 64, 256), 2000
_FOR_THE_TABLE = {"rate", "output_tokens", "ttft_ms", "tpot_ms"}


def plan(
    model: str,
    device: str,
    quantization: str,
    kv_cache_dtype: str,
    tensor_parallel: int,
    workload: str | None,
    **options: Any,
) -> None:
    flags, records = workload_flags(options), [read_record(one) for one in options.pop("calibrate")]
    load, shape = load_workload(workload, flags), find_spec(model)
    is_simulated = (
        workload or flags.keys() - _FOR_THE_TABLE or options["replicas"] or options["config"]
    )
    if is_simulated and any(options[name] for name in ("context", "batch", "plot")):
        raise SetupError("--context, --batch and --plot are for the table, not for a workload.")
    if options["plot"]:
        from tokenlift.planner.plot import check_plot_file

        check_plot_file(options["plot"])
    found = DEVICES.get(device) or measure_this_machine()
    if quantization != "none" and shape.stored_quantization:
        raise SetupError(f"{model} is stored in {shape.stored_quantization}: drop --quantization.")
    shape = replace(shape, is_on_gpu=found.is_gpu, has_int8_cache=kv_cache_dtype == "int8")
    replica = Replica(shape.quantized(quantization), found, tensor_parallel)
    title = f"{model} on {f'{tensor_parallel} x ' * (tensor_parallel > 1)}{found.name}"
    title += f", {replica.model.quantization}".removesuffix(", none")
    title += ", with an int8 cache" * shape.has_int8_cache
    peaks = number(found.bytes_per_s / 1e9), number(found.flops_per_s / 1e12)
    basis = "a roofline at {} GB/s and {} TFLOP/s".format(*peaks)
    if records:
        with progress_bar("Calibrating", NUM_ROUNDS) as show:
            replica, error = calibrate(replica, records, lambda done: show(done, ""))
        basis = f"a fit to {len(records)} record(s), which it misses by up to {error:.0%}"
    print(
        f"Estimates for {title}, from {basis}.\n", file=sys.stderr if options["as_json"] else None
    )
    if is_simulated:
        settings = _settings(options["config"], settings_of(records[0]) if records else None, load)
        _simulate(replica, settings, Schedule(load), options)
    else:
        _tabulate(replica, title, load, options)


def _tabulate(replica: Replica, title: str, load: Workload, options: dict[str, Any]) -> None:
    if len(load.output_tokens.choices) != 1:
        raise SetupError("The table takes one number for --output-tokens.")
    question = Question(load.slo, options["price"], load.rate, load.output_tokens.choices[0])
    contexts = options["context"] or [min(_CONTEXT, replica.model.max_positions)]
    best, rows = {context: best_batch(replica, context, question) for context in contexts}, []
    for context, chosen in best.items():
        batches = options["batch"] or sorted({*_BATCHES, chosen.batch if chosen else 1})
        rows += [estimate(replica, context, batch, question) for batch in batches]
    if options["plot"]:
        from tokenlift.planner.plot import plot_estimates

        plot_estimates(rows, title, load.slo.tpot_ms, options["plot"])
    if options["as_json"]:
        marked = [
            {**row._asdict(), "best_batch": (one := best[row.context]) and one.batch}
            for row in rows
        ]
        print(json.dumps([{**row, "is_estimate": True} for row in marked], indent=1))
        return
    print_table(_table(rows))
    for context, chosen in best.items():
        if chosen:
            print(_advice(replica, chosen, question))
        else:
            print(_why_none(replica, estimate(replica, context, 1, question), question))


def _table(rows: list[Estimate]) -> Table:
    titles = {
        "context": "Context",
        "batch": "Batch",
        "tpot_ms": "Step, ms",
        "user_tokens_per_s": "Tok/s a user",
        "tokens_per_s": "Tok/s",
        "ttft_ms": "First token, ms",
        "memory_gb": "GB",
        "replicas": "Replicas",
        "cost_per_million_tokens": "Cost a million",
    }
    shown = [key for key in titles if getattr(rows[0], key) is not None]
    cells = [
        [number(getattr(row, key)) for key in shown]
        + ["doesn't fit" if not row.fits else "" if row.meets_slo else "misses the SLO"]
        for row in rows
    ]
    return Table([*(titles[key] for key in shown), ""], cells)


def _advice(replica: Replica, row: Estimate, question: Question) -> str:
    text = (
        f"At {row.context:,} tokens, the largest batch that fits and meets the SLO is {row.batch}. "
        f"With {question.output_tokens:,} tokens out, a replica then serves "
        f"{number(row.requests_per_s)} requests a second."
    )
    args: dict[str, Any] = {"engine": {"max_batch_size": row.batch}, "slo": dict(question.slo)}
    if row.replicas:
        cost = f", at {number(row.cost_per_hour)} an hour" * bool(row.cost_per_hour)
        text += (
            f" {question.rate:g} a second takes {row.replicas}, up to {MOST_BUSY:.0%} busy{cost}."
        )
        args["autoscaling"] = {"min_replicas": row.replicas, "max_replicas": row.replicas}
    return f"{text}\n\n{_as_settings(replica, args)}"


def _why_none(replica: Replica, lone: Estimate, question: Question) -> str:
    reason = f"takes {lone.ttft_ms:,.0f} ms to its first token and {lone.tpot_ms:g} ms a step"
    reason += f", and the SLO is {question.slo.ttft_ms:g} and {question.slo.tpot_ms:g}"
    if not lone.fits:
        reason = (
            f"needs {lone.memory_gb:g} GB, of {replica.usable_bytes / 1e9:.1f} that can be used"
        )
    return f"At {lone.context:,} tokens, no batch will do: a single request {reason}.\n"


def _as_settings(replica: Replica, args: dict[str, Any]) -> str:
    spec, model = replica.model, dict[str, Any]()
    if spec.quantization != "none" and not spec.stored_quantization:
        model["quantization"] = spec.quantization
    if spec.has_int8_cache:
        args = args | {"engine": args.get("engine", {}) | {"kv_cache_dtype": "int8"}}
    if replica.num_shards > 1:
        model["tensor_parallel"] = replica.num_shards
    args = {"model": model, **args} if model else args
    return yaml.safe_dump(args, default_flow_style=None, sort_keys=False)


def _settings(config: Path | None, recorded: Settings | None, load: Workload) -> Settings:
    if config is None:
        return recorded or Settings(slo=load.slo)
    from tokenlift.deployments.config_checks import tokenlift_args

    return parse_settings(tokenlift_args(read_config(config))[0])


def _simulate(
    replica: Replica, settings: Settings, schedule: Schedule, options: dict[str, Any]
) -> None:
    least_share = options["share"] / 100
    result = forecast(
        replica, settings, schedule, options["replicas"], least_share, options["price"]
    )
    figures, count = result.figures, result.num_replicas
    if options["as_json"]:
        head = {"is_estimate": True, "replicas": count, "utilization": result.utilization}
        groups = {name: group.model_dump() for name, group in result.groups.items()}
        print(json.dumps({**head, **figures.model_dump(), "groups": groups}, indent=1))
        return
    lines = {"Replicas": str(count), **totals(figures), "Utilization": share(result.utilization)}
    print_table(Table(["Estimate", ""], [list(pair) for pair in lines.items()]))
    print_table(latency_table(figures))
    if result.groups:
        print_table(brief_table(result.groups))
    if figures.slo_met_share < least_share:
        print(f"Fewer than {least_share:.0%} of requests meet the SLO.", end=" ")
        print("Try more --replicas." if options["replicas"] else "More replicas don't mend that.")
    else:
        counts = {"min_replicas": count, "max_replicas": count}
        print(_as_settings(replica, {"slo": dict(settings.slo), "autoscaling": counts}))
