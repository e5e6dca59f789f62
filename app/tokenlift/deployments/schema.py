"""Checks the part of a config file that is Serve's, without starting Ray."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from ray.serve import schema

from tokenlift.config import Settings, did_you_mean
from tokenlift.errors import SetupError

_IMPORT_PATHS = ("tokenlift:build", "tokenlift.build")
_DEPLOYMENTS = ["Ingress", "Scheduler", "Decoder"]


def tokenlift_args(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The `args` of each Tokenlift application in the file."""
    # First, because Serve's schema lets misspelled keys pass.
    if problems := list(_problems(config)):
        raise SetupError("\n".join(problems))
    try:
        parsed = schema.ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        lines = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise SetupError("\n".join(lines)) from None

    ours = [app for app in parsed.applications if app.import_path in _IMPORT_PATHS]
    if not ours:
        raise SetupError(f"No application has the import_path {_IMPORT_PATHS[0]}.")
    for app in ours:
        for name in {deployment.name for deployment in app.deployments} - set(_DEPLOYMENTS):
            raise SetupError(f"There is no deployment {name}. {did_you_mean(name, _DEPLOYMENTS)}")
        variables = app.runtime_env.get("env_vars", {})
        if sys.platform != "linux" and variables.get("RAY_SERVE_ENABLE_HA_PROXY") == "1":
            raise SetupError(
                "Ray brings HAProxy only on Linux: remove the lines marked Linux only."
            )
    return [app.args for app in ours]


def _problems(config: Mapping[str, Any]) -> Iterator[str]:
    yield from _unknown_keys(config, schema.ServeDeploySchema, "")
    yield from _unknown_keys(config.get("http_options"), schema.HTTPOptionsSchema, "http_options.")
    for app in _items(config, "applications"):
        yield from _unknown_keys(app, schema.ServeApplicationSchema, "applications[].")
        for deployment in _items(app, "deployments"):
            yield from _unknown_keys(deployment, schema.DeploymentSchema, "deployments[].")


def _items(section: object, key: str) -> list[Any]:
    items = section.get(key) if isinstance(section, dict) else None
    return items if isinstance(items, list) else []


def _unknown_keys(section: object, model: type[BaseModel], prefix: str) -> Iterator[str]:
    known = list(model.model_fields)
    for key in section if isinstance(section, dict) else ():
        if key in Settings.model_fields:
            yield f"{prefix}{key} belongs under the application's `args`."
        elif key not in known:
            yield f"{prefix}{key} is not a key of Ray Serve's. {did_you_mean(str(key), known)}"
