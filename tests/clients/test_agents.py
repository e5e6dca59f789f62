"""Agents at their defaults, set up as docs/clients.md says, each through a tool loop."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.servers import serve_run
from tokenlift.models.checkpoint.files import find_model

FOLDER = Path(__file__).parents[2] / "build/agents"
SMALL_MODEL = "ibm-granite/granite-4.0-350m"
LARGER_MODEL = "HuggingFaceTB/SmolLM3-3B"  # the small one loses its way in Codex's instructions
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
# The task names the model's own tags, since it often writes a call without them.
TASK = (
    "Call exec_command with cmd `cat note.txt`, inside <tool_call></tool_call> tags. "
    "Then show me the output."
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


@contextlib.contextmanager
def serving(**model):
    find_model(model["id"], None).weights()
    with serve_run({"KEY": KEY}, model=model, tenants=[{"name": "a", "api_key_env": "KEY"}]) as one:
        one.wait_for_log("Ready: ")
        yield one


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It is greedy by default. The clients send no seed, and one sample in nine calls no tool."""
    folder = tmp_path_factory.mktemp("greedy")
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    for file in find_model(SMALL_MODEL, None).weights()[0].parent.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    with serving(id=str(folder), served_name=SMALL_MODEL) as started:
        yield started


@pytest.fixture
def larger_server():
    with serving(id=LARGER_MODEL, quantization="int8") as started:
        yield started


def run(command, folder, **variables):
    return subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("client", LOOPS)
def test_a_library_finishes_a_tool_loop(server, tmp_path, client):
    script = f"{START}{LOOPS[client]}\nprint(json.dumps([cities, answer]))"
    done = run([FOLDER / "bin/python", "-c", script, server.url, KEY, SMALL_MODEL], tmp_path)
    assert done.returncode == 0, done.stderr
    cities, answer = json.loads(done.stdout.splitlines()[-1])
    assert "Paris" in cities[0] and "23" in answer
    last = server.logged_requests()[-1]
    assert last["id"].startswith("msg_" if client == "anthropic" else "resp_")
    assert last["cached_tokens"] > 100


@pytest.mark.timeout(1800)
def test_codex_completes_a_turn_with_a_command(larger_server, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "config.toml").write_text(
        CODEX_CONFIG.format(model=LARGER_MODEL, url=larger_server.url)
    )
    (tmp_path / "note.txt").write_text("The secret word is marmalade.\n")
    command = [FOLDER / "node_modules/.bin/codex", "exec", "--json", "--skip-git-repo-check", TASK]
    # Codex sends no seed, and so small a model may make up a result, or never stop thinking.
    for _ in range(3):
        done = run(command, tmp_path, CODEX_HOME=str(home), TOKENLIFT_KEY=KEY)
        events = [json.loads(line) for line in done.stdout.splitlines()]
        printed = "".join(one.get("item", {}).get("aggregated_output", "") for one in events)
        if printed and "max_output_tokens" not in done.stdout:
            break
    assert done.returncode == 0 and "marmalade" in printed, done.stdout + done.stderr
    assert events[-1]["type"] == "turn.completed"
    last = larger_server.logged_requests()[-1]
    assert last["cached_tokens"] > 0.9 * last["prompt_tokens"]
