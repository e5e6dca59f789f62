"""`tokenlift serve`, `init` and `check`."""

import math
import os
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from tokenlift.cli.config_file import default_text, read_config, serve_mode
from tokenlift.cli.ports import private_serve
from tokenlift.config.machine import Machine, this_machine
from tokenlift.config.settings import parse_settings
from tokenlift.models.torchless import import_tokenizers
from tokenlift.protocol.errors import SetupError
from tokenlift.starting import long_lived_objects, read_ahead

if TYPE_CHECKING:
    from tokenlift.frontend.served import ServedModel


def serve(
    model: str | None,
    config: Path | None,
    host: str | None,
    port: int | None,
    grace: float,
    dashboard: bool,
) -> None:
    if not 0 <= grace < math.inf:
        raise SetupError(f"--grace must be a number of seconds, not {grace}.")
    # HAProxy's sockets go in this folder, and most values of TMPDIR make their paths too long.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(prefix="tokenlift-", dir=parent) as folder,
        private_serve(Path(folder)) as private,
    ):
        file = read_config(config) if config else yaml.safe_load(default_text())
        os.environ.update(private)
        # Serve reads its variables when it is imported, and its handles here must match it.
        os.environ.update({k: v for k, v in serve_mode(file).items() if k.startswith("RAY_SERVE_")})
        with long_lived_objects():
            from tokenlift.config.packed_weights import files_to_load
            from tokenlift.deployments.config_checks import (
                check_address,
                parse_config,
                variables_of,
                variables_set,
            )
            from tokenlift.deployments.local import serve_until_interrupted

        parsed = parse_config(file)
        if len(parsed.applications) > 1:
            raise SetupError(f"{config} has several applications: start it with `serve run`.")
        http, application = parsed.http_options, parsed.applications[0]
        http.host = host or (http.host if "host" in http.model_fields_set else "127.0.0.1")
        http.port = http.port if port is None else port
        if model:
            args = application.args
            application.args = {**args, "model": {**(args.get("model") or {}), "id": model}}
        check_address(http, parse_settings(application.args))
        _check_port(http.host, http.port)
        with variables_set(variables_of(parsed, application)):
            with long_lived_objects():
                import_tokenizers()
            machine = this_machine()
            server_config = _checked_model(application.args, machine).config
        if server_config.settings.engine.device == "cuda" and not machine.num_gpus:
            raise SetupError("engine.device is cuda, and this machine shows no NVIDIA GPU.")
        read_ahead(files_to_load(server_config, server_config.num_shards), machine.available_bytes)
        serve_until_interrupted(parsed, grace, dashboard)


def init(file: Path) -> None:
    try:
        with file.open("x") as out:
            out.write(default_text())
    except FileExistsError:
        raise SetupError(f"{file} exists already. Name another file, or remove it.") from None
    except OSError as error:
        raise SetupError(f"Can't write {file}: {error.strerror}.") from None
    print(f"Wrote {file}. Start the server with: tokenlift serve --config {file}")


def check(file: Path) -> None:
    config = read_config(file)
    from tokenlift.deployments.config_checks import (
        check_address,
        parse_config,
        tokenlift_apps,
        variables_of,
        variables_set,
    )

    parsed = parse_config(config)
    for application in tokenlift_apps(parsed):
        check_address(parsed.http_options, parse_settings(application.args))
        with variables_set(variables_of(parsed, application)):
            model = _checked_model(application.args)
        print(model.config.summary())
        print(_in_words(model.describe_format()))
    print(f"{file} is ready to serve.")


def _in_words(found: Mapping[str, Any] | None) -> str:
    if found is None:
        return "The model has no chat template, so it serves only completions."
    calls = f"Tool calls: {found['tool_calls']}, as in {found['example']!r}."
    if found["refusal"]:
        calls = f"Tools are refused, since {found['refusal']}. Name a model.reply_format."
    thinking = "between {!r} and {!r}".format(*found["thinking"]) if found["thinking"] else "none"
    return f"{calls}\nThinking: {thinking}."


def _checked_model(args: Mapping[str, Any], machine: Machine | None = None) -> "ServedModel":
    settings = parse_settings(args)
    from tokenlift.api.auth import Keyring
    from tokenlift.config.resolve import resolve_config
    from tokenlift.frontend.served import ServedModel
    from tokenlift.telemetry.request_log import check_folder

    Keyring(settings)
    check_folder(settings.request_log)
    return ServedModel(resolve_config(settings, machine))  # loads the tokenizer and the template


def _check_port(host: str, port: int) -> None:
    if not 0 < port < 65536:
        raise SetupError(f"--port must be from 1 to 65535, not {port}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise SetupError(
            f"Can't listen on {host}:{port}: {error.strerror}. Choose another address in "
            "http_options, or with --host and --port."
        ) from None
