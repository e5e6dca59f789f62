"""Tokenlift, an LLM server on Ray Serve. The public Python names are the two in this file."""

from collections.abc import Mapping
from typing import Any

from tokenlift.starting import long_lived_objects

__all__ = ["build", "prepare_worker"]


def build(args: Mapping[str, Any]) -> Any:
    """Build the Ray Serve application from the settings under `args` in serve_config.yaml."""
    from tokenlift.deployments.application import build_application

    return build_application(args)


def prepare_worker() -> None:
    """Ray calls this first in each of Serve's processes, because serve_config.yaml names it."""
    with long_lived_objects():
        from tokenlift.deployments.ray_internals import make_haproxy_folders_private

    make_haproxy_folders_private()
