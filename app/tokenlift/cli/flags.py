"""The flags of `bench` and `plan`. This loads nothing heavy."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tokenlift_kernels.weight_types import MADE_AT_LOAD

_Value = TypeVar("_Value")

QUANTIZATIONS = ["none", *MADE_AT_LOAD]
BENCH_COMMANDS = {
    "run": "Play a workload, and write its record and report. The word may be left out.",
    "capacity": "Raise the load in steps, and find the highest that meets the SLO.",
    "sweep": "Start a server on each point of a grid of settings, and pick a safe one.",
    "compare": "Set records side by side, and say where their conditions differ.",
    "context": "Time fixed prompt lengths, and check that a fact is found at each depth.",
    "quality": "Measure perplexity and a small task, alone or against a baseline.",
}
_WORKLOAD_HELP = "solo, chat8, crowd40, long, prefix, mixed, bursty, a YAML file, or a trace"
# Each replaces the workload's key of that name, and is checked with it.
_WORKLOAD_FLAGS = {
    "concurrency": "users, who each send again as soon as a reply ends",
    "rate": "requests a second, at random times",
    "burst": "requests that arrive together",
    "trace": "a JSONL or CSV file of requests",
    "speed": "how many times faster to play the trace",
    "requests": "how many to send",
    "duration-s": "or for how long",
    "prompt-tokens": "a number, or MIN-MAX",
    "output-tokens": "a number, or MIN-MAX",
    "prefix-tokens": "shared by the prompts, before their own",
    "temperature": "(0)",
    "give-up-s": "a client leaves after this long",
    "cache": "cold or warm",
    "api": "completions or chat",
    "seed": "(0)",
    "ttft-ms": "the SLO for the first token (400)",
    "tpot-ms": "the SLO for each later one (50)",
}


class _AfterUrl(argparse.Action):
    """Collects each value with the number of --url flags before it."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        entry = len(namespace.urls or ()), values
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), entry])


def add_bench(parser: argparse.ArgumentParser) -> None:
    commands, added = parser.add_subparsers(required=True, metavar="COMMAND"), {}
    for name, summary in BENCH_COMMANDS.items():
        added[name] = one = commands.add_parser(name, help=summary, description=summary)
        one.set_defaults(command=f"tokenlift.cli.bench:{name}")
        one.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        if name == "compare":
            continue
        one.add_argument("--out", type=Path, help="the folder to write to (runs/DATE-TIME)")
        one.add_argument("--price", type=_amount, help="of the whole server, for an hour")
        if name != "sweep":
            one.add_argument("--url", dest="urls", action="append", help="(http://127.0.0.1:8000)")
            one.add_argument("--model", help="(the first that the server lists)")
            one.add_argument(
                "--key-env",
                dest="key_envs",
                action=_AfterUrl,
                default=[],
                metavar="[TENANT=]VARIABLE",
                help="holds the key for the --url before it",
            )
            one.epilog = "A lone server gets the key in TOKENLIFT_API_KEY. Several need --key-env."
        if name in ("run", "capacity", "sweep"):
            one.add_argument("workload", nargs="?", help=_WORKLOAD_HELP)
            _add_workload_flags(one)
        if name in ("capacity", "sweep"):
            _add_share(one)

    flag = added["run"].add_argument
    flag("--runs", type=_count, default=1, help="keep the median of so many; each --url in turn")
    flag = added["capacity"].add_argument
    flag("--step-s", type=_amount, default=30, help="for how long each load is sent (30)")
    flag = added["sweep"].add_argument
    flag("--config", type=Path, help="the settings that all points share")
    flag("--model", help="a hub id, a folder or a GGUF file, in place of model.id")
    flag("--set", dest="axes", action="append", required=True, metavar="KEY=A,B", help="an axis")
    flag("--headroom", type=_percent, default=25, help="percent of extra load to bear (25)")
    added["compare"].add_argument("records", nargs="+", type=Path, help="files, or their folders")
    flag = added["context"].add_argument
    flag("--bands", type=_many(_count), default=[], help="prompt lengths (from 512 to the limit)")
    flag("--depths", type=_many(_percent), default=[0, 25, 50, 75, 100], help="in percent")
    flag("--api", default="chat", help="chat or completions (chat)")
    flag = added["quality"].add_argument
    flag("--text", type=Path, help="to score, in place of the built-in prose")
    flag("--baseline", type=Path, help="an earlier record; it needs both thresholds")
    flag("--max-perplexity-rise", type=_percent, help="in percent")
    flag("--max-accuracy-drop", type=_percent, help="in points")


def add_plan(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--model", required=True, help="a hub id, a folder, or a shape such as llama-3-8b")
    devices = ["a100", "h100", "h200", "l4", "this"]
    flag("--device", type=str.lower, choices=devices, default="this", help="(this machine)")
    flag("--context", type=_many(_count), help="tokens that each request holds (2000)")
    flag("--batch", type=_many(_count), help="(1,4,16,64,256 and the best)")
    flag("--quantization", type=str.lower, choices=QUANTIZATIONS, default="none")
    flag("--kv-cache-dtype", type=str.lower, choices=["auto", "int8"], default="auto")
    flag("--tensor-parallel", type=_count, default=1, help="devices for each replica (1)")
    flag("--price", type=_amount, help="of one device, for an hour")
    flag("--calibrate", nargs="+", type=Path, default=[], help="records to fit the costs to")
    flag("--plot", type=Path, help="a new .svg, .png or .pdf file to draw")
    flag("--json", dest="as_json", action="store_true", help="print JSON")
    flag("--workload", help=f"to simulate: {_WORKLOAD_HELP}")
    flag("--replicas", type=_count, help="to simulate (the fewest that meet the SLO)")
    flag("--config", type=Path, help="the settings to simulate")
    _add_share(parser)
    _add_workload_flags(parser)


def workload_flags(arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes the workload's flags from `arguments`, and returns those that were given."""
    keys = (name.replace("-", "_") for name in _WORKLOAD_FLAGS)
    return {key: value for key in keys if (value := arguments.pop(key, None)) is not None}


def _add_workload_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the workload")
    for name, meaning in _WORKLOAD_FLAGS.items():
        group.add_argument(f"--{name}", metavar="X", help=meaning)


def _add_share(parser: argparse.ArgumentParser) -> None:
    meaning = "percent of requests that must meet the SLO (95)"
    parser.add_argument("--share", type=_percent, default=95, help=meaning)


def _number(
    kind: Callable[[str], Any], least: float, most: float, what: str
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {what}, not {text!r}")

    return parse


def _many(parse: Callable[[str], _Value]) -> Callable[[str], list[_Value]]:
    return lambda text: list(dict.fromkeys(map(parse, text.split(","))))


_count = _number(int, 1, 10**7, "a whole number above 0")
_amount = _number(float, 1e-9, math.nextafter(math.inf, 0), "a number above 0")
_percent = _number(lambda text: float(text.removesuffix("%")), 0, 100, "from 0 to 100")
