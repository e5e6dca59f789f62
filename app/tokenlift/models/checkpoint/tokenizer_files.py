"""Loads a tokenizer and its chat template, from whichever files a repository ships."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenlift.models.torchless import torch_hidden
from tokenlift.protocol.errors import SetupError


@contextlib.contextmanager
def loading_a_tokenizer(location: str) -> Iterator[None]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the model's
    with torch_hidden():
        try:
            yield
        except SetupError:
            raise
        except Exception as error:  # each tokenizer class raises its own kinds
            raise SetupError(f"The tokenizer in {location} doesn't load: {error}") from None


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer, on the `tokenizers` library."""
    with loading_a_tokenizer(str(folder)):
        tokenizer = _load(folder)
        backend = tokenizer.backend_tokenizer
    # Without its files, transformers makes a tokenizer of the special tokens alone.
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise SetupError(
            f"model.id: {folder} has no tokenizer.json, tokenizer.model or tekken.json."
        )
    tokenizer.chat_template = tokenizer.chat_template or _processors_template(folder)
    return tokenizer


def _load(folder: Path) -> Any:
    if (tekken := folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        # Where the folder has no template, mistral-common writes the one for this tokenizer.
        tokenizer: Any = convert_tekken_tokenizer(str(tekken))
        tokenizer.add_bos_token = True  # Mistral's models are trained with one
        return tokenizer
    from transformers import AutoTokenizer

    # Some of Mistral's tokenizer.json files split text otherwise than their tekken.json does.
    fixes = {"fix_mistral_regex": True} if tekken.exists() else {}
    # Mistral's own format would give a tokenizer that has no `tokenizers` back end.
    return AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, mistral_format=False, **fixes
    )


def _processors_template(folder: Path) -> Any:
    """A multimodal model may keep its template where only transformers' processors look."""
    if not (file := folder / "chat_template.json").exists():
        return None
    try:
        return json.loads(file.read_bytes())["chat_template"]
    except (ValueError, KeyError, TypeError):
        raise SetupError(
            f"{file} is no JSON object with a chat_template: fetch it again."
        ) from None
