"""Agents at their defaults, set up as docs/clients.md says, each through a tool loop."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.servers import serve_run
from tokenlift.models.checkpoint.files import find_model

FOLDER = Path(__file__).parents[2] / "build/agents"
# It calls tools, and its context holds Codex's instructions.
MODEL = "HuggingFaceTB/SmolLM3-3B"
KEY = "a-key-of-the-test"

START = """
import json, sys
url, key, model = sys.argv[1:]
QUESTION, cities = "What is the weather in Paris?", []
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ABOUT = {"name": "get_weather", "description": "Get the current weather in a city."}

def get_weather(city: str) -> str:
    "Get the current weather in a city."
    cities.append(city)
    return f"It is 23 degrees and sunny in {city}."
"""
LOOPS = {
    "openai": """
from openai import OpenAI

client = OpenAI(base_url=f"{url}/v1", api_key=key)
tools, turn = [{"type": "function", **ABOUT, "parameters": CITY}], {"input": QUESTION}
while turn["input"]:
    with client.responses.stream(model=model, tools=tools, **turn) as stream:
        response = stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id,
         "output": get_weather(**json.loads(call.arguments))}
        for call in response.output if call.type == "function_call"
    ]
    turn = {"input": results, "previous_response_id": response.id}
answer = response.output_text
""",
    "anthropic": """
from anthropic import Anthropic, beta_tool

client = Anthropic(base_url=url, api_key=key)
for stream in client.beta.messages.tool_runner(
    model=model, max_tokens=1024, tools=[beta_tool(get_weather)], stream=True,
    messages=[{"role": "user", "content": QUESTION}],
):
    message = stream.get_final_message()
answer = message.content[-1].text
""",
    "agents-sdk": """
import agents
from openai import AsyncOpenAI

agents.set_default_openai_client(AsyncOpenAI(base_url=f"{url}/v1", api_key=key))
agents.set_tracing_disabled(True)
agent = agents.Agent(
    name="Forecaster", model=f"openai/{model}", tools=[agents.function_tool(get_weather)]
)
answer = agents.Runner.run_sync(agent, QUESTION).final_output
""",
    "pydantic-ai": """
import os
from pydantic_ai import Agent

os.environ |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": key}
answer = Agent(f"openai:{model}", tools=[get_weather]).run_sync(QUESTION).output
""",
}
TASK = (
    "Call the exec_command tool once, with the command `cat note.txt`. As soon as you have seen "
    "its output, stop calling tools and tell me the secret word."
)
CODEX_CONFIG = """
model = "{model}"
model_provider = "tokenlift"
check_for_update_on_startup = false
analytics.enabled = false

[model_providers.tokenlift]
name = "Tokenlift"
base_url = "{url}/v1"
env_key = "TOKENLIFT_KEY"
"""


@pytest.fixture(scope="module")
def server():
    find_model(MODEL, None).weights()
    model, tenant = {"id": MODEL, "quantization": "int8"}, {"name": "a", "api_key_env": "KEY"}
    with serve_run({"KEY": KEY}, model=model, tenants=[tenant]) as started:
        started.wait_for_log("Ready: ")
        yield started


def logged(server):
    files = (server.home / "state").rglob("requests-*.jsonl")
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def run(command, folder, **variables):
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=480,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("client", LOOPS)
def test_a_library_finishes_a_tool_loop(server, tmp_path, client):
    script = f"{START}{LOOPS[client]}\nprint(json.dumps([cities, answer]))"
    output = run([FOLDER / "bin/python", "-c", script, server.url, KEY, MODEL], tmp_path)
    cities, answer = json.loads(output.splitlines()[-1])
    assert "Paris" in cities[0] and "23" in answer
    last = logged(server)[-1]
    assert last["id"].startswith("msg_" if client == "anthropic" else "resp_")
    assert last["cached_tokens"] > 100


@pytest.mark.timeout(1800)
def test_codex_completes_a_turn_with_a_command(server, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "config.toml").write_text(CODEX_CONFIG.format(model=MODEL, url=server.url))
    (tmp_path / "note.txt").write_text("The secret word is marmalade.\n")
    command = [FOLDER / "node_modules/.bin/codex", "exec", "--json", "--skip-git-repo-check", TASK]
    for _ in range(3):  # Codex sends no seed, and so small a model sometimes only makes up a reply
        output = run(command, tmp_path, CODEX_HOME=str(home), TOKENLIFT_KEY=KEY)
        events = [json.loads(line) for line in output.splitlines()]
        if commands := [one for one in events if one.get("item", {}).get("exit_code") == 0]:
            break
    assert "marmalade" in commands[0]["item"]["aggregated_output"], output
    assert events[-1]["type"] == "turn.completed"
    last = logged(server)[-1]
    assert last["cached_tokens"] > 0.9 * last["prompt_tokens"]
