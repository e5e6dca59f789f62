"""Reads text and YAML files as people save them."""

from pathlib import Path
from typing import Any

import webencodings
import yaml

from tokenlift.protocol.errors import SetupError


def read_text(file: Path) -> str:
    """Reads UTF-8, or UTF-16 with a byte-order mark, as Windows tools save it."""
    try:
        text: str = webencodings.decode(file.read_bytes(), "utf-8", errors="strict")[0]
        if "\0" not in text:
            return text
    except OSError as error:
        raise SetupError(f"Can't read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        pass
    raise SetupError(f"{file} is not text in UTF-8: save it in that encoding.")


def parse_yaml(text: str, file: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{file} is not valid YAML: {error}") from None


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
