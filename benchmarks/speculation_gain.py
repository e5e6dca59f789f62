"""What a draft model gains a bare engine: python benchmarks/speculation_gain.py MODEL DRAFT PROMPTS

PROMPTS has a line {"kind": ..., "prompt": ...} for each message. Prints one user's greedy tokens a
second after the first, without and with drafts.
"""

import argparse
import json
from pathlib import Path

from transformers import AutoTokenizer
from turns import make_engine, take_turns

from tokenlift.protocol.request import Request, Sampling


def main(model: str, draft: str, prompts: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    sampling = Sampling(128, stop_tokens=(tokenizer.eos_token_id,))
    engines = [
        make_engine(model, method="none"),
        make_engine(model, method="draft", draft_model=draft),
    ]
    for line in map(json.loads, prompts.read_text().splitlines()):
        chat = [{"role": "user", "content": line["prompt"]}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(str(text), add_special_tokens=False)
        for engine in engines:
            engine.add(Request("user", prompt, sampling))
            while engine.has_work and not any(one.tokens for one in engine.step()):
                pass
        (plain, drafted), _ = take_turns(engines)
        print(f"{line['kind']}: {plain:.2f} {drafted:.2f} ({drafted / plain:.2f}x)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("prompts", type=Path)
    main(**vars(parser.parse_args()))
