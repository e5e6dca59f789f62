"""serve_config.yaml: the file that `init` writes, and reading one as people save it."""

import sys
from importlib import resources
from pathlib import Path
from typing import Any

from tokenlift.config.files import parse_yaml
from tokenlift.protocol.errors import SetupError


def default_text() -> str:
    text = resources.files("tokenlift.cli").joinpath("serve_config.yaml").read_text()
    if sys.platform == "linux":
        return text
    return "".join(line for line in text.splitlines(keepends=True) if "# Linux only" not in line)


def read_config(file: Path) -> dict[str, Any]:
    try:
        # UTF-8 alone, as `serve run` reads it.
        config = parse_yaml(file.read_text(encoding="utf-8"), file)
    except OSError as error:
        raise SetupError(
            f"Can't read {file}: {error.strerror}. `tokenlift init` makes one."
        ) from None
    except UnicodeDecodeError:
        raise SetupError(f"{file} is not in UTF-8: save it in that encoding.") from None
    if not isinstance(config, dict) or "applications" not in config:
        raise SetupError(f"{file} has no `applications`. `tokenlift init` writes a file that has.")
    return config


def serve_mode(config: Any) -> dict[str, str]:
    """The variables that the file gives Serve's controller."""
    for key in ("controller_options", "runtime_env", "env_vars"):
        config = config.get(key) if isinstance(config, dict) else None
    return {str(k): str(v) for k, v in config.items()} if isinstance(config, dict) else {}
