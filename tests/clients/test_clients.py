"""Other projects' clients, set up as docs/clients.md says, against a real `serve run`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.servers import serve_run
from tokenlift.config.settings import DEFAULT_MODEL
from tokenlift.models.checkpoint.files import find_model

BIN = Path(__file__).parents[2] / "build/clients/bin"
# Some of these clients call out by default.
STAY_LOCAL = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
QUESTION = "What is the capital of France?"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Australia": "Canberra",
    "Canada": "Ottawa",
    "Turkey": "Ankara",
    "Brazil": "Brasília",
    "Nigeria": "Abuja",
    "Switzerland": "Bern",
    "Bhutan": "Thimphu",
    "Suriname": "Paramaribo",
    "Burundi": "Gitega",
    "Palau": "Ngerulmud",
}

LANGCHAIN = """
import json, sys
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

url, model, question = sys.argv[1:]
chat = ChatOpenAI(base_url=url, api_key="unused", model=model, temperature=0, stream_usage=True)
first, *rest = chat.stream(question)
streamed = sum(rest, first)
try:
    chat.invoke("a " * 10_000)
except ContextOverflowError:
    tokens = streamed.usage_metadata["output_tokens"]
    print(json.dumps([chat.invoke(question).content, streamed.content, tokens]))
"""
ROUND_TRIP = """
import json, sys
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

@tool
def get_weather(city: str) -> str:
    "Get the current weather in a city."
    return f"It is 23 degrees and sunny in {city}."

url, model = sys.argv[1:]
chat = ChatOpenAI(base_url=url, api_key="unused", model=model, temperature=0)
chat, messages = chat.bind_tools([get_weather]), [HumanMessage("What is the weather in Paris?")]
first, *rest = chat.stream(messages)
messages.append(asking := sum(rest, first))
messages += [get_weather.invoke(call) for call in asking.tool_calls]
print(json.dumps([[call["args"] for call in asking.tool_calls], chat.invoke(messages).content]))
"""
LITELLM = """
import json, sys
import litellm

url, model, question = sys.argv[1:]
def ask(content, **options):
    return litellm.completion(
        model=f"openai/{model}", api_base=url, api_key="unused", temperature=0,
        messages=[{"role": "user", "content": content}], **options)

whole = ask(question)
streamed = "".join(chunk.choices[0].delta.content or "" for chunk in ask(question, stream=True))
try:
    ask("a " * 10_000)
except litellm.ContextWindowExceededError:
    print(json.dumps([whole.choices[0].message.content, streamed, whole.usage.completion_tokens]))
"""


@pytest.fixture(scope="module")
def server(smol_model):
    with serve_run(model={"id": tiny.SMOL, "dtype": "float32"}) as started:
        started.wait_for_log("Ready: ")
        yield started


@pytest.fixture
def run(tmp_path):
    def run(program, *arguments):
        environment = {**os.environ, **STAY_LOCAL, "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        done = subprocess.run(
            [BIN / program, *arguments], cwd=tmp_path, env=environment, capture_output=True
        )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout.decode()

    return run


@pytest.mark.parametrize("script", [LANGCHAIN, LITELLM], ids=["LangChain", "LiteLLM"])
def test_a_library_chats_streams_and_knows_a_prompt_that_is_too_long(server, run, script):
    output = run("python", "-c", script, f"{server.url}/v1", tiny.SMOL, QUESTION)
    reply = server.chat(QUESTION, temperature=0, max_tokens=None).json
    text, num_tokens = reply["choices"][0]["message"]["content"], reply["usage"]
    assert json.loads(output.splitlines()[-1]) == [text, text, num_tokens["completion_tokens"]]


def test_langchain_completes_a_tool_round_trip_on_the_default_model(run):
    find_model(DEFAULT_MODEL, None).weights()
    with serve_run(model={"id": DEFAULT_MODEL}) as server:
        server.wait_for_log("Ready: ")
        output = run("python", "-c", ROUND_TRIP, f"{server.url}/v1", DEFAULT_MODEL)
    calls, answer = json.loads(output.splitlines()[-1])
    assert calls == [{"city": "Paris"}] and "23" in answer


def test_guidellm_gets_every_token_that_it_asks_for(server, run, tmp_path):
    run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={server.url}"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=12"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=16"),
        *("--output", "kind=json,path=report.json", "--disable-console-interactive"),
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert requests["errored"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 12


def write_tasks(folder):
    cities = list(CAPITALS.values())
    rows = [
        {"country": country, "cities": cities, "city": f" {cities[index]}", "index": index}
        for index, country in enumerate(CAPITALS)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "cities",
            "doc_to_target": "index",
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "city",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 12, "temperature": 0},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **shared, **task}))


def test_lm_eval_scores_as_it_does_through_transformers(server, run, tmp_path):
    write_tasks(tmp_path)

    def evaluate(kind, options):
        run(
            *("lm_eval", "--model", kind, "--model_args", options, "--batch_size", "8"),
            *("--include_path", ".", "--tasks", "choose,write", "--device", "cpu"),
            *("--log_samples", "--output_path", kind),
        )
        (results,) = (tmp_path / kind).rglob("results_*.json")
        scores = json.loads(results.read_text())["results"]
        (samples,) = (tmp_path / kind).rglob("samples_choose_*.jsonl")
        answers = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
        logprobs = [float(logprob) for answer in answers for logprob, _ in answer]
        return (scores["choose"]["acc,none"], scores["write"]["exact_match,none"]), logprobs

    expected, expected_logprobs = evaluate("hf", f"pretrained={tiny.SMOL},dtype=float32")
    scores, logprobs = evaluate(
        "local-completions",
        f"model={tiny.SMOL},base_url={server.url}/v1/completions,"
        "tokenizer_backend=huggingface,max_length=8192",
    )
    print("through Tokenlift", scores, "through transformers", expected)
    assert scores == expected and 0 < min(scores) < 1
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)
