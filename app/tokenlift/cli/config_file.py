"""serve_config.yaml: the file that `init` writes, and reading one as people save it."""

import sys
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from tokenlift.errors import SetupError


def default_text() -> str:
    text = resources.files("tokenlift.cli").joinpath("serve_config.yaml").read_text()
    if sys.platform == "linux":
        return text
    return "".join(line for line in text.splitlines(keepends=True) if "# Linux only" not in line)


class _Loader(yaml.SafeLoader):
    """YAML lets the second of two equal keys silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise SetupError(f"Line {key.start_mark.line + 1}: {key.value} is set twice.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_config(file: Path) -> dict[str, Any]:
    try:
        # UTF-8 alone, as `serve run` reads it.
        config = yaml.load(file.read_text(encoding="utf-8"), _Loader)
    except OSError as error:
        raise SetupError(
            f"Can't read {file}: {error.strerror}. `tokenlift init` makes one."
        ) from None
    except UnicodeDecodeError:
        raise SetupError(f"{file} is not in UTF-8: save it in that encoding.") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(config, dict) or "applications" not in config:
        raise SetupError(f"{file} has no `applications`. `tokenlift init` writes a file that has.")
    return config


def serve_mode(config: Any) -> dict[str, str]:
    """The variables that the file gives Serve's controller."""
    for key in ("controller_options", "runtime_env", "env_vars"):
        config = config.get(key) if isinstance(config, dict) else None
    return {str(k): str(v) for k, v in config.items()} if isinstance(config, dict) else {}
