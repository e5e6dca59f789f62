import asyncio
import json
import os
import re
import signal
from pathlib import Path

import pytest

from tests.bench.mock import Mock, frame
from tokenlift.bench.record import read_record
from tokenlift.cli.main import main

SMALL = "--prompt-tokens 20 --output-tokens 11"
RELEASED = Path(__file__).with_name("record-1.json")


def is_measured(body):
    return body["max_tokens"] == 11


def percentiles(record, latency):
    return [record["latency_ms"][latency][name] for name in ("p50", "p95", "p99")]


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_known_delays_are_reported_as_they_are(bench, api):
    mock = Mock(first_s=0.2, gap_s=0.03, template_tokens=7)
    run = bench(mock, f"--concurrency 4 --requests 8 {SMALL} --api {api} --price 3.6 --json")
    assert (run.status, json.loads(run.out)) == (0, run.record)
    for latency, ms in {"ttft": 200, "tpot": 30, "itl": 30, "e2e": 500}.items():
        assert percentiles(run.record, latency) == pytest.approx([ms] * 3)
    assert run.record["output_tokens_per_s"] == pytest.approx(88)  # 8 x 11 in two rounds of 0.5 s
    assert run.record["input_tokens"] == 8 * 20
    costs = [3.6, 0.001 / 8, 1000 / 160, 1000 / 88]
    assert list(run.record["cost"].values()) == pytest.approx(costs)


def test_what_a_server_does_not_reveal_is_unknown(bench):
    record = bench(Mock(has_usage=False), f"--requests 1 {SMALL}").record
    assert set(record["server"].values()) == {"unknown"}
    assert record["cache_hit_rate"] == record["utilization"] == "unknown"
    assert record["output_tokens"] == 11
    assert "reports no usage" in record["warnings"][0]


def test_an_open_loop_keeps_sending_to_a_server_that_falls_behind(bench):
    Path("t.csv").write_text("time_s\n0\n0.1\n0.2\n")
    lines = bench(Mock(num_rows=1), f"t.csv {SMALL}").record["lines"]
    assert [line["sent_s"] for line in lines] == [0, 0.1, 0.2]
    assert [line["ttft_s"] for line in lines] == [0.2, 0.6, 1.0]


def test_a_late_send_counts_from_the_time_that_was_planned(bench):
    def stall(number, body):
        if is_measured(body) and not any(map(is_measured, mock.seen[:-1])):
            asyncio.get_running_loop().now += 1

    Path("t.csv").write_text("time_s\n0\n0.25\n")
    record = bench(mock := Mock(fault=stall), f"t.csv {SMALL}").record
    assert record["lines"][1]["ttft_s"] == 0.95
    assert "short of processor time" in record["warnings"][0]


@pytest.mark.parametrize(
    ("fault", "outcome", "error"),
    [
        (429, "refused", "429: <b>no</b>"),
        (500, "failed", "500: <b>no</b>"),
        (
            frame({"error": {"message": "lost"}}) + b"data: [DONE]\n\n",
            "failed",
            "error frame: lost",
        ),
        (b'error: {"message": "lost"}\n\n', "failed", "error frame"),
        (frame({"choices": [{"finish_reason": "abort"}]}), "failed", "the reason abort"),
        (b"data: [DONE]\n\n", "failed", "without a finish reason"),
        (b"data: [1]\n\n", "failed", "not a chunk"),
    ],
)
def test_a_request_that_goes_wrong_stays_in_the_accounts(bench, fault, outcome, error):
    mock = Mock(fault=lambda number, body: fault if is_measured(body) and number % 2 else None)
    run = bench(mock, f"--requests 4 {SMALL}")
    counts = {name: count for name, count in run.record["requests"].items() if count}
    assert counts == {"sent": 4, "completed": 2, outcome: 2}
    assert (run.record["slo_met_share"], run.record["output_tokens"]) == (0.5, 22)
    ((message, count),) = run.record["errors"].items()
    assert error in message and count == 2
    assert "<b>" not in (run.folder / "report.html").read_text()


def test_a_client_that_gives_up_is_cancelled_and_its_wait_counts(bench):
    record = bench(
        Mock(num_rows=1), f"--concurrency 3 --requests 3 {SMALL} --give-up-s 0.65"
    ).record
    assert (record["requests"]["completed"], record["requests"]["cancelled"]) == (1, 2)
    assert record["latency_ms"]["ttft"]["max"] == pytest.approx(650)


def test_the_warm_up_lasts_until_latency_settles(bench):
    mock = Mock(slow_start_s=(9, 0, 4, 2, 1, 0.5))  # the first two only find the tokens' size
    record = bench(mock, f"--requests 2 {SMALL}").record
    assert record["warm_up"] == {"requests": 7, "is_stable": True}
    assert record["latency_ms"]["ttft"]["max"] == pytest.approx(200)


def test_a_cold_cache_has_seen_no_prompt_and_a_warm_one_has_seen_the_prefix(bench):
    mock, starts = Mock(), []
    for cache in ("cold", "cold", "warm"):
        mock.seen = []
        run = bench(mock, f"--requests 3 {SMALL} --prefix-tokens 50 --cache {cache}")
        (start,) = {tuple(one["text"].split()[:50]) for one in mock.seen if is_measured(one)}
        earlier = {tuple(one["text"].split()[:50]) for one in mock.seen if not is_measured(one)}
        assert (run.record["cache"], start in earlier) == (cache, cache == "warm")
        starts.append(start[:4])
    assert len(set(starts)) == 3


def test_each_tenant_has_its_key_and_its_figures_and_no_key_is_written(bench, monkeypatch):
    monkeypatch.setenv("A", "secret-a")
    monkeypatch.setenv("B", "secret-b")
    Path("w.yaml").write_text(
        "requests: 12\ntenants: [{name: a, api_key_env: A}, {name: <i>$b$, api_key_env: B}]"
    )
    run = bench(Mock(keys=("secret-a",)), f"w.yaml {SMALL}")
    a, b = (run.record["groups"][f"tenant {name}"]["requests"] for name in ("a", "<i>$b$"))
    assert a["completed"] == a["sent"] > 0 and b["failed"] == b["sent"] == 12 - a["sent"] > 0
    written = run.out + run.err + "".join(file.read_text() for file in run.folder.iterdir())
    assert "[key] is no key" in written and "secret" not in written


def test_a_missing_key_is_explained_and_leaves_no_folder(bench):
    run = bench(Mock(keys=("k",)), "solo")
    assert run.status == 1 and "TOKENLIFT_API_KEY" in run.err and not run.folder.exists()


def test_an_interruption_keeps_what_was_measured(bench):
    def interrupt(number, body):
        if sum(map(is_measured, mock.seen)) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    run = bench(mock := Mock(fault=interrupt), f"--requests 50 {SMALL}")
    assert (run.status, run.record["warnings"]) == (130, ["The run was interrupted."])
    assert [line["outcome"] for line in run.record["lines"]] == [*["completed"] * 2, "cancelled"]


def test_the_report_needs_no_other_file(bench):
    page = (bench(Mock(), f"--requests 2 {SMALL}").folder / "report.html").read_text()
    assert "<svg" in page and "First token" in page
    assert not re.search(r"<script|<link|src=|href=\"[^#]", page)


def test_servers_take_turns_and_are_compared(bench):
    run = bench([Mock(), Mock(first_s=0.4, gap_s=0.06)], f"--requests 2 {SMALL} --runs 3")
    assert [len(record["steps"]) for record in run.records] == [3, 3]
    assert re.search(r"Against the first +1\.00x +0\.50x", run.out)


def test_compare_says_where_conditions_differ(bench, capsys):
    runs = [bench(Mock(), f"--requests 2 {SMALL} --concurrency {count}") for count in (1, 2)]
    assert main(["bench", "compare", "--json", *(str(run.folder) for run in runs)]) == 0
    differences = json.loads(capsys.readouterr().out)["differences"]
    assert differences["workload.concurrency"] == ["1", "2"]
    assert differences["server.hardware"] == ["unknown", "unknown"]
    assert "workload.requests" not in differences


def test_a_record_of_version_1_opens_whole():
    def holds(new, old):
        if not isinstance(old, dict):
            return new == old
        return all(holds(new[key], value) for key, value in old.items())

    assert holds(read_record(RELEASED).model_dump(mode="json"), json.loads(RELEASED.read_text()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:99], "is not a record"),
        (lambda text: "[]", "is not a record"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade Tokenlift"),
        (lambda text: text.replace('"duration_s"', '"x"'), "duration_s is missing"),
    ],
)
def test_a_file_that_is_no_such_record_is_explained(tmp_path, capsys, change, message):
    (file := tmp_path / "r.json").write_text(change(RELEASED.read_text()))
    assert main(["bench", "compare", str(file)]) == 1
    assert message in capsys.readouterr().err
