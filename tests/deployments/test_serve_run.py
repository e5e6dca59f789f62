"""The real model behind a real `serve run`, through the openai SDK."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch

from tests import tiny
from tests.client import eventually, joined
from tests.generate import random_tokens
from tests.servers import serve_run
from tokenlift.bench.record import read_record
from tokenlift.cli.main import main

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(smol_model):
    with serve_run(model={"id": tiny.SMOL}) as started:
        started.wait_for_log("Ready: ")
        yield started
        assert started.stop() == []


@pytest.fixture
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_sdk_streams_a_chat(sdk):
    (model,) = sdk.models.list()
    ask = {"model": model.id, "messages": QUESTION, "temperature": 0}
    *chunks, last = sdk.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert "Paris" in text and chunks[-1].choices[0].finish_reason == "stop"
    assert last.usage.completion_tokens == len(chunks) > 3
    assert sdk.chat.completions.create(**ask).choices[0].message.content == text


def test_the_sdks_stream_helper_gathers_choices_and_logprobs(sdk):
    ask = {"model": tiny.SMOL, "messages": QUESTION, "n": 2, "seed": 1, "max_tokens": 8}
    ask |= {"logprobs": True, "top_logprobs": 2}
    with sdk.chat.completions.stream(**ask) as stream:
        gathered = stream.get_final_completion().choices
    for ours, whole in zip(gathered, sdk.chat.completions.create(**ask).choices, strict=True):
        assert ours.message.content == whole.message.content
        assert ours.logprobs.content == whole.logprobs.content


def test_the_sdk_raises_the_right_errors(sdk):
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.completions.create(model=tiny.SMOL, prompt="a", top_p=7, stream=True)
    assert caught.value.param == "top_p"
    with pytest.raises(openai.NotFoundError):
        sdk.chat.completions.create(model="other", messages=QUESTION)


def test_served_logprobs_match_transformers(sdk, smol_model):
    tokens = random_tokens(100, seed=0, vocab_size=5000)
    reply = sdk.completions.create(model="", prompt=tokens, echo=True, logprobs=0, max_tokens=0)
    expected = tiny.reference_logprobs(smol_model, tokens)[torch.arange(99), tokens[1:]]
    served = torch.tensor(reply.choices[0].logprobs.token_logprobs[1:])
    assert (served - expected).abs().mean() < 0.015


def bench(server, folder, line):
    assert main(["bench", *line.split(), "--url", server.url, "--out", str(folder)]) == 0
    return read_record(folder)


def test_the_benchmark_records_the_server_and_its_cache(server, smol_model, tmp_path):
    record = bench(server, tmp_path, "prefix --prefix-tokens 160 --requests 4 --output-tokens 5")
    assert (record.input_tokens, record.output_tokens) == (4 * (160 + 32), 4 * 5)
    assert record.cache_hit_rate == 160 / 192 and record.latency_ms["queue"]
    assert record.server["model_revision"] == Path(smol_model).name
    assert [name for name, fact in record.server.items() if fact == "unknown"] == ["power_limit_w"]


def test_the_benchmarks_perplexity_is_that_of_transformers(server, smol_model, tmp_path):
    (file := tmp_path / "t.txt").write_text(text := "The cat sat on the mat, and then it slept.")
    quality = bench(server, tmp_path, f"quality --text {file}").quality
    tokens = server.call("/tokenize", {"prompt": text}).json["tokens"]
    logprobs = tiny.reference_logprobs(smol_model, tokens)[range(len(tokens) - 1), tokens[1:]]
    assert quality.perplexity == pytest.approx(float((-logprobs.mean()).exp()), rel=0.02)
    assert quality.accuracy > 0.7


def test_a_seeded_stream_is_the_same_alone_and_in_a_crowd(server):
    def run(seed):
        ask = {"seed": seed, "max_tokens": 24, "logprobs": 1, "stream": True}
        return [c["choices"] for c in server.complete(f"Story {seed}:" * 9, **ask).chunks]

    alone = [run(seed) for seed in range(3)]
    with ThreadPoolExecutor(80) as pool:  # more than there are batch rows
        assert list(pool.map(run, range(80)))[:3] == alone


def test_the_dashboard_shows_three_healthy_deployments(server):
    application = server.dashboard("/api/serve/applications/")["applications"]["tokenlift"]
    statuses = {name: one["status"] for name, one in application["deployments"].items()}
    assert statuses == dict.fromkeys(["Ingress", "Scheduler", "Decoder"], "HEALTHY")


def test_the_terminal_shows_loading_and_the_address(server):
    assert "Loaded 30 of 30 layers" in server.log and f"{server.url}/v1" in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory maps")
def test_only_decoders_load_torch(server):
    assert joined(server.chat(stream=True).chunks)
    with_torch = [
        p for p in server.processes() if any("libtorch" in m.path for m in p.memory_maps())
    ]
    assert with_torch == server.processes("tokenlift:Decoder") != []


def test_a_request_id_is_echoed_and_may_repeat(server):
    def run(seed):
        body = {"prompt": "Once", "seed": seed, "stream": True}
        answer = server.call("/v1/completions", body, headers={"X-Request-ID": "same"})
        return answer.headers["x-request-id"], joined(answer.chunks)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, range(6))) == [("same", run(seed)[1]) for seed in range(6)]


def test_an_oversized_body_gets_its_413_through_the_proxy(server):
    answer = server.call("/v1/completions", b"{", headers={"Content-Length": str(9 << 20)})
    assert (answer.status, answer.json["error"]["code"]) == (413, "request_too_large")


@pytest.mark.skipif(sys.platform != "linux", reason="Ray brings HAProxy only on Linux")
def test_haproxys_admin_socket_is_in_a_folder_that_no_other_user_can_enter(server):
    (admin_socket,) = server.home.glob("*/admin.sock")
    assert admin_socket.parent.stat().st_mode & 0o077 == 0


def test_the_request_log_is_private_and_outside_rays_temporary_folder(server):
    request_id, folder = server.chat().json["id"], server.home / "state/tokenlift/requests"
    (file,) = folder.iterdir()
    eventually(lambda: any(line["id"] == request_id for line in server.logged_requests()))
    assert server.logged_requests()[-1]["outcome"] == "completed"
    assert (folder.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)


def test_a_keyless_server_on_loopback_refuses_a_foreign_host(server):
    assert server.call("/server_info", headers={"Host": "page.example:8000"}).status == 403
