"""What do banned phrases and grammars cost, to their own request and to the others?"""

import asyncio
import random
import re
import secrets
import time
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from harness import SMOL_135M
from harness.command_line import run_measurements
from harness.engines import Sampling, compare, make_engine, schema_grammar
from harness.servers import Connection, connect, disconnect, serve

_FIELDS = {
    "name": {"type": "string", "maxLength": 20},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
    "note": {"type": "string"},
}
_PERSON = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_PEOPLE = {"type": "array", "items": {"type": "object", **_PERSON}, "minItems": 20}


def cost(model: str = SMOL_135M, output_tokens: int = 150) -> None:
    """The speed with banned phrases or a schema, over the speed without.

    Speculation is off, so that both engines do the same work.
    """
    words = _one_token_words(model)
    phrases = ["".join(random.choices(words, k=1 + index % 3)) for index in range(10_000)]
    sampling, plain = Sampling(output_tokens, temperature=0.8, top_p=0.95), make_engine(model)
    for name, safety, grammar in [
        ("10,000 phrases", {"banned_phrases": phrases}, ""),
        ("10,000 whole words", {"banned_phrases": phrases, "whole_words": True}, ""),
        ("a schema", None, schema_grammar(_PEOPLE)),
    ]:
        steered = make_engine(model, safety=safety)
        for num_users, runs in [(1, 5), (40, 3)]:
            ratios = compare((plain, sampling), (steered, sampling), num_users, runs, grammar)
            print(f"{name}, {ratios}")


def _one_token_words(model: str) -> list[str]:
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    words = [text for text in texts if re.fullmatch(" [a-z]{5,}", text)]
    return [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]


async def heavy_grammars(runs: int = 3) -> None:
    """A stream's longest pause beside a plain request, and beside each kind of heavy grammar."""
    with serve() as server:
        async with connect(server, temperature=1) as connection:
            for _ in range(runs):
                for name, constraint in _heavy_constraints().items():
                    print(f"{name:28}{await _send_beside_a_stream(connection, constraint)}")


def _heavy_constraints() -> dict[str, dict[str, Any]]:
    """Values of `structured_outputs`. They differ in each call, so that none is cached."""
    names = [secrets.token_hex(4) for _ in range(15_000)]
    fields = {name: {"type": "string", "maxLength": 9 + i} for i, name in enumerate(names[:2000])}
    branches = [{"type": "string", "pattern": f"{name}.*{name}"} for name in names[:60]]
    return {
        "no grammar": {},
        "2,000 optional properties": {"json": {"type": "object", "properties": fields}},
        "an enum of 15,000": {"json": {"type": "array", "items": {"enum": names}, "minItems": 50}},
        "60 patterns at once": {"json": {"anyOf": branches}},
        "180 kB of forced text": {"regex": f"(ab ){{60000}}{names[0]}"},
        "an exponential regex": {"regex": f"(.*[aeiou].{{40}}){{20}}{names[0]}"},
        "an ambiguous grammar": {"grammar": f'start: e "{names[0]}"\ne: e e | e e e | /[a-z ]/'},
    }


async def _send_beside_a_stream(connection: Connection, constraint: dict[str, Any]) -> str:
    bystander = connection.start(20, 4000)
    await asyncio.sleep(0.5)
    body = {"prompt": "Data:", "max_tokens": 100, "ignore_eos": True}
    body["structured_outputs"] = constraint
    started = time.perf_counter()
    async with connection.session.post(f"{connection.url}/v1/completions", json=body) as response:
        error = (await response.json()).get("error", {}).get("message", "")
    ended = time.perf_counter()
    await asyncio.sleep(0.2)
    pauses_s = bystander.pauses_s(started)
    await disconnect([bystander])
    return (
        f"longest pause {1000 * max(pauses_s):3.0f} ms, "
        f"mean {1000 * sum(pauses_s) / len(pauses_s):.1f} ms; "
        f"{response.status} after {ended - started:.1f} s {error[:90]}"
    )


if __name__ == "__main__":
    run_measurements(__doc__, cost, heavy_grammars)
