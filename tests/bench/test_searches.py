import math
import re

import pytest

from tests.bench.mock import Mock
from tokenlift.bench.quality import task
from tokenlift.bench.sweep import grid_of
from tokenlift.protocol.errors import SetupError

SMALL = "--prompt-tokens 20 --output-tokens 3"


@pytest.mark.parametrize("start", [1, 16])
def test_capacity_finds_the_number_of_rows(bench, start):
    run = bench(
        Mock(num_rows=5), f"capacity --concurrency {start} {SMALL} --ttft-ms 210 --step-s 1"
    )
    assert (run.status, run.record["chosen"]) == (0, {"concurrency": 5})
    verdicts = {step["name"]: step["passes"] for step in run.record["steps"]}
    assert verdicts["concurrency 5"] and not verdicts["concurrency 6"]


def test_capacity_finds_the_rate_at_which_a_queue_forms(bench):
    run = bench(Mock(num_rows=4), f"capacity --rate 4 {SMALL} --step-s 5")
    assert 6 < run.record["chosen"]["rate"] < 4 / 0.26


def test_capacity_says_when_no_load_meets_the_slo(bench):
    run = bench(Mock(), f"capacity --concurrency 2 {SMALL} --ttft-ms 100 --step-s 1")
    assert (run.status, run.record["chosen"]) == (3, {})
    assert "Not even at 1 user" in run.out


def by_batch_limit(args):
    num_rows = args["engine"]["max_batch_size"]
    if num_rows == 99:
        raise SetupError("It doesn't fit.")
    return Mock(num_rows=num_rows, gap_s=0.004 * num_rows)


@pytest.mark.parametrize(("headroom", "chosen"), [(0, 8), (25, 10), (100, None)])
def test_a_sweep_picks_the_point_that_bears_the_headroom(bench, headroom, chosen):
    axis = "--set engine.max_batch_size=4,8,10,12,16,99"
    line = f"sweep --concurrency 8 --requests 32 {SMALL} --ttft-ms 300 {axis} --headroom {headroom}"
    run = bench(by_batch_limit, line)
    assert run.record["chosen"].get("engine.max_batch_size") == chosen
    assert (run.status, len(run.record["steps"])) == (0 if chosen else 3, 5)
    assert run.record["warnings"] == ["max_batch_size 99 was not measured. It doesn't fit."]


def test_a_grid_is_checked_first_and_has_no_point_twice():
    axes = {
        "scheduling.batching": ["static", "continuous"],
        "scheduling.max_queue_delay_ms": [1, 2],
        "speculation.method": ["none"],
    }
    assert [point.name for point in grid_of({}, axes)] == [
        "batching static, max_queue_delay_ms 1",
        "batching static, max_queue_delay_ms 2",
        "batching continuous",
    ]
    with pytest.raises(SetupError, match="max_batch_size"):
        grid_of({}, {"engine.max_bach_size": [1]})


def test_context_finds_the_depths_that_a_short_memory_loses(bench):
    def recall(prompt):
        return "".join(re.findall(r"\d{5}", " ".join(prompt.split()[-600:]))) or "no"

    run = bench(Mock(answer=recall), "context --bands 500,1000")
    details = [step["detail"] for step in run.record["steps"]]
    assert (run.status, details) == (3, ["found 5 of 5", "found 3 of 5; not at 0%, 25%"])
    lengths = [step["input_tokens"] / 5 for step in run.record["steps"]]
    assert lengths == pytest.approx([500, 1000], rel=0.05)


@pytest.mark.parametrize(
    ("logprob", "num_wrong", "status"),
    [(-2.005, 1, 0), (-2.02, 0, 3), (-2.0, 2, 3), (None, 0, 3)],
)
def test_quality_is_judged_by_the_thresholds_given(bench, logprob, num_wrong, status):
    baseline = bench(
        Mock(answer=lambda prompt: dict(task()).get(prompt, ""), logprob=-2), "quality"
    )
    assert baseline.record["quality"]["perplexity"] == pytest.approx(math.e**2)
    assert baseline.record["quality"]["accuracy"] == 1
    known = dict(task()[num_wrong:])
    limits = f"--baseline {baseline.folder} --max-perplexity-rise 1 --max-accuracy-drop 3"
    run = bench(Mock(answer=lambda p: known.get(p, "no"), logprob=logprob), f"quality {limits}")
    assert (run.status, run.record["quality"]["max_perplexity_rise_percent"]) == (status, 1)


def test_a_baseline_needs_thresholds_and_the_same_text(bench, tmp_path):
    baseline = bench(Mock(logprob=-2), "quality").folder
    assert "go together" in bench(Mock(), f"quality --baseline {baseline}").err
    (tmp_path / "t.txt").write_text("Some other words.")
    limits = f"--baseline {baseline} --max-perplexity-rise 1 --max-accuracy-drop 3"
    assert "another text" in bench(Mock(), f"quality --text t.txt {limits}").err
