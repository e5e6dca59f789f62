"""What bans and a schema cost the engine: python benchmarks/steering.py MODEL

Prints the speed with each over the speed without. Speculation is off, so that both sides do the
same work.
"""

import random
import re
import sys

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from turns import compare, make_engine

from tokenlift.api.grammar_check import check
from tokenlift.protocol.request import Sampling
from tokenlift.text.reply.grammar import json_grammar
from tokenlift.text.schema.branches import reduce_schema

_FIELDS = {
    "name": {"type": "string", "maxLength": 20},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
    "note": {"type": "string"},
}
_PERSON = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_PEOPLE = {"type": "array", "items": {"type": "object", **_PERSON}, "minItems": 20}


def long_words(model: str) -> list[str]:
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    words = [text for text in texts if re.fullmatch(" [a-z]{5,}", text)]
    return [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]


def main(model: str) -> None:
    words = long_words(model)
    phrases = ["".join(random.choices(words, k=1 + index % 3)) for index in range(10_000)]
    sampling, plain = Sampling(150, temperature=0.8, top_p=0.95), make_engine(model, method="none")
    for name, safety, grammar in [
        ("10,000 phrases", {"banned_phrases": phrases}, ""),
        ("10,000 whole words", {"banned_phrases": phrases, "whole_words": True}, ""),
        ("a schema", None, check("lark", *json_grammar(reduce_schema(_PEOPLE, is_strict=True)))),
    ]:
        sides = [(plain, sampling), (make_engine(model, safety, method="none"), sampling)]
        for num_users, runs in [(1, 5), (40, 3)]:
            print(f"{name},", compare(sides, num_users, runs, grammar), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
