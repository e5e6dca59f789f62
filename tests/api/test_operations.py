"""Metrics, timings, progress comments and the diagnosis, as clients and operators get them."""

import asyncio
import json
import re

import pytest

from tests.client import Stream, eventually, joined, whole
from tests.metrics import Metrics
from tokenlift.cli.main import main
from tokenlift.protocol.errors import Refused, Unavailable

PROGRESS = {"stream": True, "stream_options": {"include_progress": True}}


@pytest.fixture
def shared(make_server, monkeypatch):
    """A server on which each of three tenants has been served."""
    names = ["ops", "alice", 'b"ob\n']
    for index in range(3):
        monkeypatch.setenv(f"KEY_{index}", f"api-key-{index}")
    tenants = [
        {"name": name, "api_key_env": f"KEY_{index}", "operator": index == 0}
        for index, name in enumerate(names)
    ]
    server = make_server(tenants=tenants)
    for index in range(3):
        body = {"prompt": "a", "max_tokens": 1 + index, "ignore_eos": True}
        server.call("/v1/completions", body, headers={"x-api-key": f"api-key-{index}"})
    return server


def test_the_counts_are_the_clients(make_server):
    server, prompt = make_server(limits={"max_beam_width": 2}), "the quick brown fox " * 20
    usages = [
        server.complete(prompt, max_tokens=5, ignore_eos=True).json["usage"],
        server.complete([prompt, "a"], n=2, max_tokens=70, ignore_eos=True).json["usage"],
        server.chat(stream=True, stream_options={"include_usage": True}).chunks[-1]["usage"],
        server.complete(use_beam_search=True, n=2).json["usage"],
    ]
    assert server.complete(max_tokens=-1).status == 400

    async def fail():
        raise error

    server.decoders.before_admission = fail
    error = Unavailable("down")
    assert server.chat().status == 503
    error = Refused("full", retry_after_s=1)
    assert server.chat().status == 429
    expected = {
        "prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
        "output_tokens_total": sum(usage["completion_tokens"] for usage in usages),
        "cached_tokens_total": sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages),
        "requests_total": 7,
        "time_to_first_token_seconds_count": 4,
        "request_duration_seconds_count": 4,
    }
    eventually(lambda: Metrics(server)("requests_total") == 7)
    metrics = Metrics(server)
    assert {name: metrics(name) for name in expected} == expected and all(expected.values())
    outcomes = {"completed": 4, "invalid": 1, "failed": 1, "refused": 1, "cancelled": 0}
    assert {name: metrics("requests_total", outcome=name) for name in outcomes} == outcomes
    assert metrics("queue_seconds_count", output_length="65-512") == 1
    assert metrics("batch_size_count") == metrics("steps_total") > 70


def test_a_client_that_leaves_is_billed_for_what_it_got(make_server):
    server = make_server()
    body = {"prompt": [[5, 6, 7]] * 64, "n": 8, "max_tokens": 400, "ignore_eos": True}
    stream = Stream(server, body)
    eventually(lambda: stream.chunks)
    stream.leave()
    eventually(lambda: server.request_stats)
    (stats,) = server.request_stats
    assert stats.outcome == "cancelled" and len(stream.chunks) <= stats.tokens.output
    assert 3 <= stats.tokens.prompt < 3 * 64


def test_no_label_comes_from_a_request(make_server):
    server = make_server()
    server.complete("marker", user="marker", model="marker")
    server.call("/v1/completions?marker", {"prompt": "marker"}, headers={"x-api-key": "marker"})
    server.call("/marker")
    eventually(lambda: Metrics(server)("requests_total") == 2)
    assert "marker" not in Metrics(server).text


def test_only_an_operator_is_told_the_settings_and_nobody_where_keys_are(shared):
    told = [shared.call("/server_info", headers={"x-api-key": f"api-key-{n}"}) for n in range(2)]
    assert [tenant["name"] for tenant in told[0].json["settings"]["tenants"]][:2] == [
        "ops",
        "alice",
    ]
    assert "KEY_" not in told[0].text and "key-" not in told[0].text
    assert told[1].json["settings"] is None and told[1].json["replicas"] == 1
    assert shared.call("/server_info").status == 401


def test_a_tenant_learns_nothing_of_the_model_behind_a_served_name(
    make_server, tiny_model, monkeypatch
):
    tenants = [{"name": n, "api_key_env": n, "operator": n == "ops"} for n in ("ops", "guest")]
    for tenant in tenants:
        monkeypatch.setenv(tenant["name"], f"api-key-{tenant['name']}")
    model = {"served_name": "house", "chat_template": "{{ messages[0].content }} house rules"}
    server = make_server(model=model, tenants=tenants, metrics={"require_key": False})

    def told(name):
        paths = ["/server_info", "/metrics", "/console/state", "/diagnosis", "/"]
        answers = [server.call(path, headers={"x-api-key": f"api-key-{name}"}) for path in paths]
        assert all(one.headers["cache-control"] == "no-store" for one in answers[:3])
        secrets = [tiny_model.name, "house rules", server.config.checkpoint.identity]
        return [any(secret in answer.text for answer in answers) for secret in secrets]

    assert (told("ops"), told("guest")) == ([True] * 3, [False] * 3)


def test_the_gateways_aliases_are_there(server):
    aliases = {s.name: s.labels for s in Metrics(server).samples if s.name.startswith("vllm:")}
    names = ["num_requests_waiting", "num_requests_running", "kv_cache_usage_perc"]
    assert aliases == {f"vllm:{name}": {"model_name": "tiny"} for name in names}


def test_counters_are_still_served_while_the_scheduler_is_down(make_server):
    async def silent(*_):
        raise Unavailable("no answer")

    server = make_server()
    server.complete()
    eventually(lambda: Metrics(server)("requests_total") == 1)
    server.decoders.status = silent
    metrics = Metrics(server)
    assert (metrics("scheduler_up"), metrics("requests_total")) == (0, 1)


def test_timings_put_a_wait_in_the_queue_and_end_every_kind_of_reply(make_server):
    server = make_server()
    server.decoders.before_admission = lambda: asyncio.sleep(0.3)
    chunks = server.complete(stream=True, n=2, ignore_eos=True).chunks
    with_usage = server.chat(stream=True, stream_options={"include_usage": True}).chunks
    assert not any("timings" in chunk for chunk in chunks[:-1])
    for last in (server.complete(ignore_eos=True).json, chunks[-1], with_usage[-1]):
        timings = last["timings"]
        assert timings["queue_ms"] >= 299 and timings["prefill_ms"] > 0 <= timings["decode_ms"]


def test_progress_comments_come_only_on_request_and_change_no_text(server):
    plain, told = server.complete(seed=1, stream=True), server.complete(seed=1, **PROGRESS)
    assert not re.search("^:", plain.text, re.M)
    comment, _, told.text = told.text.partition("\n\n")
    assert comment == ": reading the prompt"
    assert joined(told.chunks) == joined(plain.chunks) == whole(server.complete(seed=1).json)


def test_only_an_operator_sees_other_tenants(shared):
    def state(key):
        return shared.call("/console/state?by=tenant", headers={"x-api-key": key})

    eventually(lambda: len(state("api-key-0").json["cohorts"]) == 3)
    assert Metrics(shared, "api-key-0")("output_tokens_total", tenant='b"ob\n') == 3
    assert len(state("api-key-0").json["decoders"][0]["timelines"]) == 3
    own, metrics = state("api-key-1"), Metrics(shared, "api-key-1")
    assert [cohort["name"] for cohort in own.json["cohorts"]] == ["alice"]
    assert len(own.json["decoders"][0]["timelines"]) == 1 and own.json["diagnosis"] is None
    assert metrics("output_tokens_total") == 2
    assert metrics("recent_request_duration_seconds", tenant="alice") > 0
    for text in (own.text, metrics.text):
        assert '"ops"' not in text and json.dumps('b"ob\n') not in text
    assert shared.call("/diagnosis", headers={"x-api-key": "api-key-1"}).status == 403


@pytest.mark.parametrize("query", ["window_s=4", "window_s=301", "window_s=%C2%B2", "by=user"])
def test_a_bad_query_is_named(server, query):
    answer = server.call(f"/console/state?{query}")
    assert (answer.status, answer.json["error"]["param"]) == (400, query.partition("=")[0])


def test_the_console_may_load_nothing_from_elsewhere(server):
    page = server.call("/")
    assert page.headers["content-security-policy"].startswith("default-src 'self'")
    links = re.findall(r'(?:src|href)="([^"]+)"', page.text)
    assert len(links) > 2 and all(server.call(f"/{link}").status == 200 for link in links)


def test_diagnose_says_that_all_is_well_or_exits_with_3(make_server, capsys):
    server = make_server(slo={"ttft_ms": 60_000, "tpot_ms": 60_000})
    server.complete()
    eventually(lambda: "1 of 1" in server.call("/diagnosis").json["summary"])
    assert main(["diagnose", f"{server.url}/v1/"]) == 0
    assert capsys.readouterr().out.startswith("All is well. 1 of 1 requests met the SLO")

    server = make_server(slo={"tpot_ms": 0.0001})
    server.complete(ignore_eos=True)
    eventually(lambda: server.call("/diagnosis").json["findings"])
    with pytest.raises(SystemExit, match="3"):
        main(["diagnose", server.url])
    assert re.search("too slow here\n  - .*Try: ", capsys.readouterr().out, re.S)


def test_diagnose_says_what_it_lacks(shared, capsys, monkeypatch):
    def complaint(*arguments):
        assert main(["diagnose", *arguments]) == 1
        return capsys.readouterr().err

    monkeypatch.setenv("TOKENLIFT_API_KEY", "api-key-1")
    assert "operator: true" in complaint(shared.url)
    monkeypatch.setenv("TOKENLIFT_API_KEY", "api-key-0")
    assert "from 5 to 300" in complaint(shared.url, "--window", "1")
    assert "Is it a Tokenlift server" in complaint(f"{shared.url}/elsewhere")
    assert "no http" in complaint("file:///nowhere")
