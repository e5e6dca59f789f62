"""What does speculative decoding gain, and what does it cost where it can't help?"""

import statistics
import tempfile
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness import SMOL_1_7B, SMOL_135M
from harness.command_line import run_measurements
from harness.engines import Engine, Sampling, compare, make_engine
from harness.peers import serve_peer
from harness.servers import serve

_WORKLOAD = Path(__file__).with_name("speculation.yaml")
_PROMPTS = Path(__file__).with_name("speculation_prompts.jsonl")


def gain(
    model: str = SMOL_1_7B,
    draft_model: str = SMOL_135M,
    prompts: Path = _PROMPTS,
    temperatures: tuple[float, ...] = (0.0, 0.8),
    peer: str = "",
    runs: int = 3,
) -> None:
    """One user's tokens a second after the first, on servers without and with a draft model.

    The prompts' file has a line {"kind": ..., "prompt": ...} for each chat message. A peer is
    a command that starts another server on {port}. It is asked afterwards, with greedy decoding.
    """
    with (
        serve(model={"id": model}, speculation={"method": "none"}) as plain,
        serve(
            model={"id": model}, speculation={"method": "draft", "draft_model": draft_model}
        ) as drafted,
    ):
        for temperature in temperatures:
            arguments = _WORKLOAD, "--trace", prompts, "--temperature", temperature
            turns = [
                [one.bench(*arguments)["groups"] for one in (plain, drafted)] for _ in range(runs)
            ]
            for kind in turns[0][0]:
                pairs = [[one[kind]["decode_tokens_per_s"] for one in turn] for turn in turns]
                slow, fast = map(statistics.median, zip(*pairs, strict=True))
                ratios = ", ".join(f"{drafts / none:.2f}" for none, drafts in pairs)
                print(
                    f"{kind}, temperature {temperature}: {slow:.1f} tok/s without drafts, "
                    f"{fast:.1f} with ({fast / slow:.2f}x; the turns gave {ratios})"
                )
    if peer:
        with serve_peer(peer) as other:
            for kind, group in other.bench(_WORKLOAD, "--trace", prompts)["groups"].items():
                print(f"{kind}, temperature 0, peer: {group['decode_tokens_per_s']:.1f} tok/s")


def ngram_cost(model: str = SMOL_135M, output_tokens: int = 150, runs: int = 3) -> None:
    """The speed with `ngram` over the speed without, where its drafts can't help."""
    plain = make_engine(model)
    for num_users, num_runs in [(40, runs), (1, 5 * runs)]:
        drafted = make_engine(model, speculation={"method": "ngram"})
        _print_cost(plain, drafted, num_users, output_tokens, num_runs)


def draft_cost(
    model: str = SMOL_1_7B, draft_model: str = SMOL_135M, output_tokens: int = 150, runs: int = 1
) -> None:
    """The same for `draft`. The lone user's draft model has random weights, so it always misses."""

    def drafted_by(draft: str) -> Engine:
        return make_engine(model, speculation={"method": "draft", "draft_model": draft})

    plain = make_engine(model)
    _print_cost(plain, drafted_by(draft_model), 40, min(20, output_tokens), runs)
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.from_pretrained(draft_model)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
        AutoTokenizer.from_pretrained(draft_model).save_pretrained(folder)
        _print_cost(plain, drafted_by(folder), 1, output_tokens, runs)


def _print_cost(plain: Engine, drafted: Engine, num_users: int, num_tokens: int, runs: int) -> None:
    sampling = Sampling(num_tokens, temperature=1.0)
    if num_users == 1:
        # The penalty keeps any token from coming twice, so the lookup predicts nothing. Decoding
        # is greedy because a draft model shares the sampler's noise, and would guess some samples.
        sampling = Sampling(num_tokens, presence_penalty=100.0)
    print("with over without,", compare((plain, sampling), (drafted, sampling), num_users, runs))


if __name__ == "__main__":
    run_measurements(__doc__, gain, ngram_cost, draft_cost)
