import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tokenlift.bench.figures import summarize
from tokenlift.bench.record import read_record
from tokenlift.bench.schedule import Schedule
from tokenlift.bench.workload import load_workload
from tokenlift.cli.main import main
from tokenlift.config.settings import parse_settings
from tokenlift.models.shapes import SHAPES
from tokenlift.planner.calibration import calibrate, settings_of
from tokenlift.planner.devices import DEVICES
from tokenlift.planner.model_spec import find_spec
from tokenlift.planner.replica import Fit, Replica
from tokenlift.planner.simulation import Simulation
from tokenlift.protocol.errors import SetupError

H100 = "--model llama-3-8b --device h100"
ON_H100 = Replica(SHAPES["llama-3-8b"], DEVICES["h100"])


@pytest.fixture
def plan(capsys):
    def run(line, status=0):
        assert main(["plan", *line.split()]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else err if status else out

    return run


@pytest.mark.parametrize(
    ("context", "batch", "tpot_ms", "tokens_per_s", "fits"),
    [
        (2000, 1, 6.3, 159, True),
        (2000, 64, 12.5, 5139, True),
        (2000, 256, 31.2, 8196, False),
        (16_000, 64, 56.3, 1137, False),
    ],
)
def test_the_roofline_gives_the_figures_worked_out_by_hand(
    plan, context, batch, tpot_ms, tokens_per_s, fits
):
    (row,) = plan(f"{H100} --context {context} --batch {batch} --json")
    assert (row["batch"], row["fits"], row["is_estimate"]) == (batch, fits, True)
    assert row["tpot_ms"] == pytest.approx(tpot_ms, abs=0.051)
    assert row["tokens_per_s"] == pytest.approx(tokens_per_s, abs=1)


@pytest.mark.parametrize("batch", [1, 8, 64])
def test_a_step_reads_only_the_experts_that_its_batch_touches(plan, batch):
    """Qwen3-30B-A3B has 30.5 billion weights. Of those, 29.0 are in 128 experts a layer."""
    (row,) = plan(f"--model qwen3-30b-a3b --device h100 --context 1 --batch {batch} --json")
    num_read = 1.54e9 + 28.99e9 * (1 - (1 - 8 / 128) ** batch)
    assert row["tpot_ms"] == pytest.approx(2 * num_read / (0.8 * 3.35e12) * 1000 + 0.2, rel=0.005)
    assert row["memory_gb"] == pytest.approx(61.1, abs=0.1)


def test_each_request_of_a_hybrid_reads_and_holds_its_states(plan):
    """Qwen3.5-9B has 24 recurrent layers, each with 32 states of 128 by 128 floats."""
    one, many = plan("--model qwen3.5-9b --device h100 --context 1 --batch 1,101 --json")
    state_bytes = 24 * 32 * 128 * 128 * 4
    added_ms = 100 * state_bytes / (0.8 * 3.35e12) * 1000
    assert many["tpot_ms"] - one["tpot_ms"] == pytest.approx(added_ms, rel=0.03)
    assert many["memory_gb"] - one["memory_gb"] > 100 * state_bytes / 1e9


def test_a_large_batch_of_short_contexts_is_bound_by_compute(plan):
    (row,) = plan(f"{H100} --context 1 --batch 1000 --price 3.6 --json")
    step_ms = 2 * 7.505e9 * 1000 / (0.6 * 989e12) * 1000 + 0.2  # all but the embeddings
    assert row["tpot_ms"] == pytest.approx(step_ms, rel=0.002)
    assert row["cost_per_million_tokens"] == pytest.approx(step_ms / 1000, rel=0.002)


@pytest.mark.parametrize(
    ("flags", "memory_gb", "fits"),
    [("", 141.1, False), ("--tensor-parallel 2", 141.1, True), ("--quantization int4", 44.9, True)],
)
def test_70b_needs_two_devices_or_fewer_bits(plan, flags, memory_gb, fits):
    (row,) = plan(f"--model llama-3-70b --device h100 --context 1 --batch 1 {flags} --json")
    assert (row["memory_gb"], row["fits"]) == (pytest.approx(memory_gb, abs=0.06), fits)


def test_the_settings_that_are_printed_hold_the_largest_batch_under_the_slo(plan, tmp_path):
    text = plan(f"{H100} --tpot-ms 10 --rate 100 --output-tokens 200 --plot {tmp_path}/p.svg")
    settings = parse_settings(yaml.safe_load(text[text.index("engine:") :]))
    assert settings.engine.max_batch_size == 38  # (9.8 ms x 2.68 TB/s - 16.06 GB) / 262 MB
    assert settings.autoscaling.min_replicas == 13  # 100 x (49 + 200 x 9.9 / 38 ms) / 0.8
    plot = (tmp_path / "p.svg").read_text()
    assert text.startswith("Estimates") and "Estimates" in plot and "mathdefault" not in plot


def test_a_plot_overwrites_no_file_and_is_refused_before_the_slow_part(plan, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenlift.cli.plan.measure_this_machine", pytest.fail)
    for name in ("mine.svg", "mine.png"):
        (tmp_path / name).write_text("mine")
    complaints = {"mine.svg": "exists already", "mine": "must end in", "no/p.svg": "Can't write"}
    for name, complaint in complaints.items():  # matplotlib adds .png to a bare name
        for device in ("h100", "this"):
            line = f"--model llama-3-8b --device {device} --plot {tmp_path / name}"
            assert complaint in plan(line, status=1)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine", "mine"]


def test_a_folder_is_planned_on_this_machine(plan, tiny_model):
    rows = plan(f"--model {tiny_model} --context 100 --batch 1,8 --json")
    assert 0 < rows[0]["tokens_per_s"] < rows[1]["tokens_per_s"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model lama --device h100", "none of llama-3-8b"),
        (f"{H100} --tensor-parallel 3", "doesn't divide"),
        (f"{H100} --workload solo --batch 2", "not for a workload"),
        ("--model llama-3-70b --device l4 --workload solo", "too little"),
    ],
)
def test_a_question_without_an_answer_is_explained(plan, line, message):
    assert message in plan(line, status=1)


def simulate(replica=ON_H100, args=None, num_replicas=1, name=None, **flags):
    schedule = Schedule(load_workload(name, flags))
    results = Simulation(replica, parse_settings(args), num_replicas).play(schedule)
    return summarize(results, schedule.workload, None)


def test_a_lone_user_gets_the_rooflines_step():
    figures = simulate(prompt_tokens=2000, output_tokens=20)
    assert figures.latency_ms["tpot"].p99 == pytest.approx(6.29, abs=0.01)


def test_the_simulation_has_the_servers_cache_policies_and_refusals():
    assert simulate(name="prefix").cache_hit_rate > 0.9 > simulate(name="chat8").cache_hit_rate
    static, continuous = (
        simulate(args={"scheduling": {"batching": policy}}, name="bursty", rate=20).p95_ms("ttft")
        for policy in ("static", "continuous")
    )
    assert static > 10 * continuous
    flood = simulate(args={"scheduling": {"max_queue_wait_s": 1}}, rate=900, requests=900).requests
    assert flood["refused"] > 300 and flood["refused"] + flood["completed"] == 900
    assert simulate(output_tokens=500, give_up_s=1).requests["cancelled"] == 4


def test_two_hundred_replicas_share_a_load_evenly():
    figures = simulate(num_replicas=200, concurrency=400, requests=400, output_tokens=20)
    alone = simulate(concurrency=2, requests=2, output_tokens=20)
    assert figures.output_tokens_per_s == pytest.approx(200 * alone.output_tokens_per_s, rel=0.05)


def test_the_fewest_replicas_that_meet_the_slo_are_found(plan):
    line = (
        f"{H100} --workload mixed --rate 60 --requests 300 --prompt-tokens 2000 --output-tokens 9"
    )
    found = plan(f"{line} --price 2 --json")
    fewer = plan(f"{line} --replicas {found['replicas'] - 1} --json")
    assert found["slo_met_share"] >= 0.95 > fewer["slo_met_share"]
    assert found["cost"]["per_hour"] == 2 * found["replicas"]
    assert re.search(rf"min_replicas: {found['replicas']}\b", plan(line))


RECORDED = read_record(Path(__file__).parents[1] / "bench/record-1.json")


def record_of(replica, users, length):
    flags = {"concurrency": users, "prompt_tokens": length, "output_tokens": 20}
    figures = dict(simulate(replica, settings_of(RECORDED).model_dump(), **flags))
    workload = load_workload(None, flags).model_dump(mode="json")
    return RECORDED.model_copy(update={**figures, "workload": workload})


def test_a_machine_that_drifts_between_records_does_not_make_keys_free():
    usual, quick = (
        replace(ON_H100, fit=Fit(*(factor * s for s in ON_H100.roofline[:5]), 0.02))
        for factor in (1, 0.85)
    )
    records = [record_of(usual, 1, 50), record_of(usual, 32, 50), record_of(quick, 2, 3000)]
    fitted, _ = calibrate(ON_H100, records)
    assert fitted.fit.key == pytest.approx(usual.fit.key, rel=0.2)


def test_calibration_predicts_a_workload_that_it_has_not_seen():
    args = settings_of(RECORDED).model_dump()
    slower = [factor * s for factor, s in zip([1.5, 3, 9, 2, 2], ON_H100.roofline[:5], strict=True)]
    true = replace(ON_H100, fit=Fit(*slower, 0.02))
    records = [record_of(true, *shape) for shape in [(1, 50), (32, 50), (2, 3000)]]
    fitted, _ = calibrate(ON_H100, records)
    wanted, got, plain = (simulate(one, args, name="chat8") for one in (true, fitted, ON_H100))
    assert got.output_tokens_per_s == pytest.approx(wanted.output_tokens_per_s, rel=0.05)
    assert got.p95_ms("ttft") == pytest.approx(wanted.p95_ms("ttft"), rel=0.1)
    assert plain.output_tokens_per_s > 1.4 * wanted.output_tokens_per_s


def test_a_simulated_prefill_leaves_out_the_way_to_the_engine():
    replica = replace(ON_H100, fit=Fit(*ON_H100.roofline[:5], 0.02))
    latency_ms = simulate(replica, {}, prompt_tokens=3000, output_tokens=2).latency_ms
    assert latency_ms["ttft"].mean - latency_ms["prefill"].mean == pytest.approx(20, abs=0.01)


def folder_with(tmp_path, **config):
    sizes = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    sizes |= {"num_hidden_layers": 6, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {**sizes, "max_position_embeddings": 8192, "dtype": "bfloat16", **config}
    (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v}))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "num_tables"),
    [("gemma3_text", 1), ("llama", 2), ("vaultgemma", 1), ("stablelm", 2), ("unheard_of", 2)],
)
def test_embeddings_are_tied_if_the_family_ties_them_by_default(tmp_path, model_type, num_tables):
    spec = find_spec(folder_with(tmp_path, model_type=model_type))
    in_a_layer = 64 * (64 + 32 + 32 + 64) + 3 * 64 * 128
    assert spec.weight_bytes == pytest.approx(2 * (6 * in_a_layer + num_tables * 64_000), rel=0.01)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"model_type": "phimoe", "num_local_experts": 8}, "mixture of experts"),
        ({"hidden_size": None}, "not built like Llama: its config has no 'hidden_size'"),
        ({"model_type": "llama", "hidden_size": "wide"}, "config.json is not valid"),
    ],
)
def test_a_config_that_the_planner_cannot_use_is_refused(tmp_path, config, complaint):
    with pytest.raises(SetupError, match=complaint):
        find_spec(folder_with(tmp_path, **config))


def test_a_multimodal_config_that_is_silent_on_tying_follows_its_text_config(tmp_path):
    folder, file = folder_with(tmp_path, model_type="mistral"), tmp_path / "config.json"
    alone = find_spec(folder)
    file.write_text(
        json.dumps({"model_type": "mistral3", "text_config": json.loads(file.read_text())})
    )
    assert find_spec(folder).weight_bytes == alone.weight_bytes


def test_a_layer_with_a_window_holds_only_that_window(tmp_path):
    spec = find_spec(folder_with(tmp_path, model_type="gemma3_text", sliding_window=100))
    replica, layer_bytes = Replica(spec, DEVICES["h100"]), 2 * 2 * 16 * 2
    assert replica.cache_bytes(50) == 6 * 50 * layer_bytes
    assert replica.cache_bytes(800) == (800 + 5 * 100) * layer_bytes
    # A server keeps room for two steps of prefill too, and half of a large cache for prefixes.
    assert replica.pool_bytes(1, 8000) == (8000 + 5 * (100 + 2 + 2 * 2048)) * layer_bytes
    assert replica.pool_bytes(10, 8000) == (80_000 + 5 * (80_000 - 8192) // 2) * layer_bytes
