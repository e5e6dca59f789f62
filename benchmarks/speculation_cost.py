"""What speculation costs where it can't help: python benchmarks/speculation_cost.py MODEL [DRAFT]

Prints the speed with it over the speed without. One user's text has no token twice, so that the
lookup predicts nothing, and the draft model is one of the same shape with random weights.
"""

import argparse
import tempfile

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from turns import compare, make_engine

from tokenlift.engine.engine import Engine
from tokenlift.protocol.request import Sampling


def main(model: str, draft: str | None, runs: int) -> None:
    plain = make_engine(model, method="none")

    def report(drafted: Engine, num_users: int, num_tokens: int, runs: int) -> None:
        sampling = Sampling(num_tokens, temperature=1.0)
        if num_users == 1:  # greedy, because shared noise lets any draft model guess some samples
            sampling = Sampling(num_tokens, presence_penalty=100.0)
        print(compare([(plain, sampling), (drafted, sampling)], num_users, runs), flush=True)

    if draft is None:
        report(make_engine(model), 40, 150, runs)
        report(make_engine(model), 1, 150, 5 * runs)
        return
    report(make_engine(model, method="draft", draft_model=draft), 40, 20, runs)
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.from_pretrained(draft)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
        AutoTokenizer.from_pretrained(draft).save_pretrained(folder)
        report(make_engine(model, method="draft", draft_model=folder), 1, 150, runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft", nargs="?")
    parser.add_argument("--runs", type=int, default=3)
    main(**vars(parser.parse_args()))
