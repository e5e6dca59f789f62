"""The command line. A command's module is loaded only when it runs: `selftest` needs little."""

import argparse
import pkgutil
import sys
from importlib import metadata
from pathlib import Path

from tokenlift.cli.flags import BENCH_COMMANDS, QUANTIZATIONS, add_bench, add_plan
from tokenlift.models.shapes import SHAPES
from tokenlift.protocol.errors import SetupError


def main(argv: list[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["bench"] and words[1:] and words[1] not in [*BENCH_COMMANDS, "-h", "--help"]:
        words.insert(1, "run")
    arguments = vars(_parser().parse_args(words))
    try:
        pkgutil.resolve_name(arguments.pop("command"))(**arguments)
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tokenlift", description="An LLM server on Ray Serve.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True)

    def add(module: str, name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(command=f"tokenlift.cli.{module}:{name}")
        return added

    serve = add("serving", "serve", "Serve a model on a Ray of its own, and stop in good order.")
    serve.add_argument(
        "model", nargs="?", help="a hub id, a folder or a GGUF file, in place of model.id"
    )
    serve.add_argument("--config", type=Path, help="a settings file, which the rest overrides")
    serve.add_argument("--host", help="a public one needs tenants in --config (127.0.0.1)")
    serve.add_argument("--port", type=int, help="(8000)")
    serve.add_argument(
        "--grace", type=float, default=20, help="seconds for streams to finish at a stop (20)"
    )
    serve.add_argument(
        "--dashboard", action="store_true", help="start Ray's dashboard, which `serve deploy` needs"
    )
    for name, summary in [
        ("init", "Write a commented settings file."),
        (
            "check",
            "Check a settings file, and that its model exists and fits, without starting Ray.",
        ),
    ]:
        add("serving", name, summary).add_argument(
            "file", nargs="?", type=Path, default=Path("serve_config.yaml"), help="(%(default)s)"
        )
    diagnose = add("diagnose", "diagnose", "Say what slows a running server, and what to change.")
    diagnose.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="(%(default)s)")
    diagnose.add_argument("--window", type=int, default=60, help="seconds to look back (60)")
    diagnose.epilog = "With tenants set, put an operator's key in TOKENLIFT_API_KEY."
    add_bench(add("bench", "bench", "Measure any OpenAI-compatible server."))
    add_plan(add("plan", "plan", "Estimate speed, memory and cost, with no server or weights."))
    selftest = add(
        "selftest", "selftest", "Check the GPU's results and time it, on random weights."
    )
    selftest.add_argument(
        "shape", nargs="?", default="llama-3-8b", choices=SHAPES, help="(%(default)s)"
    )
    selftest.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="(that of the shape's model)"
    )
    selftest.add_argument(
        "--quantization", default="none", choices=QUANTIZATIONS, help="(%(default)s)"
    )
    selftest.add_argument(
        "--kernels",
        default="triton",
        choices=["triton", "xformers", "torch"],
        help="as engine.gpu_kernels (%(default)s)",
    )
    selftest.add_argument(
        "--report", type=Path, metavar="FILE", help="for the JSON (a new selftest-TIME.json)"
    )
    return parser


def _version() -> str:
    try:
        return metadata.version("tokenlift")
    except metadata.PackageNotFoundError:
        return "not installed"
