"""Turns a script's measurements into subcommands, and their keyword arguments into flags."""

import argparse
import asyncio
import inspect
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable


def run_measurements(description: str | None, *measurements: Callable[..., object]) -> None:
    """Runs the measurement that the command line names, or else all of them."""
    by_name = {function.__name__.replace("_", "-"): function for function in measurements}
    parser = argparse.ArgumentParser(description=description)
    commands = parser.add_subparsers(dest="measurement", help="all of them, if none is named")
    for name, function in by_name.items():
        text = inspect.getdoc(function) or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        for parameter in inspect.signature(function).parameters.values():
            is_list = isinstance(default := parameter.default, tuple)
            command.add_argument(
                f"--{parameter.name.replace('_', '-')}",
                type=type(default[0] if is_list else default),
                nargs="+" if is_list else None,
                default=default,
                help="(%(default)s)",
            )
    options = vars(parser.parse_args())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that servers are stopped
    if (name := options.pop("measurement")) is None:
        _run_each(by_name)
    elif inspect.iscoroutine(work := by_name[name](**options)):
        asyncio.run(work)


def _run_each(names: Iterable[str]) -> None:
    """Each gets a new process, so that it inherits no threads or memory from the one before."""
    failed = []
    for name in names:
        print(f"\n== {sys.argv[0]} {name}", flush=True)
        if subprocess.call([sys.executable, "-u", sys.argv[0], name]):
            failed.append(name)
    if failed:
        sys.exit(f"{sys.argv[0]}: these measurements failed: {', '.join(failed)}")
