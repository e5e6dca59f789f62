"""A key goes only to the server that it is for, and no secret goes beside a record."""

import asyncio
import http.server
import sys
import threading
from pathlib import Path

import pytest
import yaml

from tests.bench.conftest import listening
from tests.bench.mock import Mock
from tokenlift.bench.client import Client, open_session
from tokenlift.bench.result import Result
from tokenlift.bench.schedule import Call
from tokenlift.bench.workload import Workload
from tokenlift.cli.config_file import default_text
from tokenlift.cli.main import main

SMALL = "--requests 4 --prompt-tokens 20 --output-tokens 3"
TENANTS = "tenants: [{name: web, api_key_env: A}, {name: batch, api_key_env: B}]"


@pytest.fixture
def keys(bench, monkeypatch):
    for variable in ("A", "B", "C", "TOKENLIFT_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(variable, f"secret-{variable}")


def keys_seen(*mocks):
    return [{request["key"] for request in mock.seen} for mock in mocks]


def all_text(folder):
    return "".join(file.read_text() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("command", [SMALL, "context --bands 99 --depths 0"])
def test_of_several_servers_each_gets_only_the_key_that_follows_its_url(bench, keys, command):
    a, b, c = Mock(), Mock(), Mock()
    bench([a, "--key-env A", b, c, "--key-env C"], command)
    assert keys_seen(a, b, c) == [{"secret-A"}, {""}, {"secret-C"}]


def test_the_environments_key_goes_to_a_lone_server_and_to_neither_of_two(bench, keys):
    lone, a, b = Mock(), Mock(), Mock(keys=("secret-TOKENLIFT_API_KEY",))
    bench(lone, SMALL)
    run = bench([a, b], SMALL)
    assert keys_seen(lone, a, b) == [{"secret-TOKENLIFT_API_KEY"}, {""}, {""}]
    assert run.status == 1 and "after its --url, add --key-env" in run.err


def test_a_workloads_keys_go_only_to_the_server_that_is_named_for_them(bench, keys):
    Path("w.yaml").write_text(TENANTS)
    a, b = Mock(), Mock()
    run = bench([a, b], f"w.yaml {SMALL}")
    assert keys_seen(a, b) == [set(), set()] and "--key-env web=A" in run.err
    bench([a, b, "--key-env web=A --key-env batch=B"], f"w.yaml {SMALL}")
    assert keys_seen(a, b) == [{""}, {"secret-A", "secret-B"}]


def test_no_key_follows_a_redirect_and_openais_is_never_sent(bench, keys, monkeypatch):
    monkeypatch.delenv("TOKENLIFT_API_KEY")
    elsewhere = Mock()
    run = bench([elsewhere, Mock(redirect=elsewhere), "--key-env A"], SMALL)
    assert keys_seen(elsewhere) == [{""}] and "307" in run.err


def test_one_servers_cookie_does_not_reach_another_on_its_host():
    async def ask_both():
        async with open_session() as session, listening(a) as one, listening(b) as other:
            for url in (one, other):  # aiohttp keeps no cookies for a bare IP address
                client = Client(session, url.replace("127.0.0.1", "localhost"), Workload())
                await client.send("hello", Result(Call(1, 1), 0.0))

    a, b = Mock(first_s=0), Mock(first_s=0)
    asyncio.run(ask_both())
    assert [request["cookies"] for request in b.seen] == [{}]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--key-env A --url 127.0.0.1:1/a --url 127.0.0.1:1/b", "after the --url"),
        ("--url 127.0.0.1:1 --key-env A --key-env B", "twice"),
        ("--url 127.0.0.1:1 --key-env secret-A", "not the key itself"),
        ("--url 127.0.0.1:1 --key-env wbe=A", "a tenant of the workload's"),
        ("--url 127.0.0.1:1 --key-env UNSET", "UNSET must hold one key"),
        ("--url http://me:secret-A@127.0.0.1:1", "Put the key in"),
        ("--url http://127.0.0.1:1/v1?key=secret-A", "Put the key in"),
        ("--url http://127.0.0.1:1/v1#secret-A", "Put the key in"),
        ("--url http://127.0.0.1:1/secret-A/v1 --key-env A", "a key in its path"),
    ],
)
def test_a_key_in_the_wrong_place_is_explained_and_not_repeated(bench, keys, flags, message):
    run = bench([], f"solo {flags}")
    assert run.status == 1 and message in run.err and "secret" not in run.err


def test_a_key_in_a_workloads_body_is_sent_and_not_recorded(bench):
    Path("w.yaml").write_text("body: {api_key: secret-1, x: [{hf_token: secret-2}], stop: [end]}")
    run = bench(mock := Mock(), f"w.yaml {SMALL}")
    assert mock.seen[-1]["api_key"] == "secret-1" and "secret" not in all_text(run.folder)
    assert run.record["workload"]["body"]["stop"] == ["end"]


def test_diagnose_gives_its_key_to_no_proxy_and_follows_no_redirect(keys, monkeypatch, capsys):
    class Redirect(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(302)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    seen = []
    with http.server.HTTPServer(("127.0.0.1", 0), Redirect) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("http_proxy", url := f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "")
        assert main(["diagnose", url]) == 1
        server.shutdown()
    # A request to a proxy has the whole URL for its path.
    assert seen == [("/diagnosis?window_s=60", "Bearer secret-TOKENLIFT_API_KEY")]
    assert "redirects to /elsewhere" in capsys.readouterr().err


def test_a_sweep_keeps_no_secret_of_its_config_even_if_a_server_prints_them(
    tmp_path, monkeypatch, capsys
):
    config = yaml.safe_load(default_text())
    application = config["applications"][0]
    application["runtime_env"]["env_vars"] |= {"KEYS": "secret-1 secret-2", "PIN": "q7z"}
    application["runtime_env"]["pip"] = ["https://me:secret-3@127.0.0.1/private.whl"]
    actor = {"runtime_env": {"env_vars": {"HF_TOKEN": "secret-4"}}}
    application["deployments"] = [{"name": "Decoder", "ray_actor_options": actor}]
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    # In place of `python -m tokenlift serve --config FILE`, this prints the file and fails.
    (server := tmp_path / "server").write_text(
        f'#!/bin/sh\necho "$5" > {tmp_path}/path\ntee {tmp_path}/given < "$5"\necho bad secret-2'
    )
    server.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(server))
    monkeypatch.setattr("tokenlift.deployments.config_checks.tokenlift_args", lambda _: [{}])
    line = f"bench sweep --config {file} --set engine.max_batch_size=3 --out {tmp_path}/out"
    assert main(line.split()) == 1

    shared = all_text(tmp_path / "out") + capsys.readouterr().err
    assert "secret-" not in shared and "q7z" not in shared and "bad ***" in shared
    kept = yaml.safe_load((tmp_path / "out/server-1.yaml").read_text())["applications"][0]
    assert kept["args"] == {"engine": {"max_batch_size": 3}}
    assert kept["runtime_env"] == yaml.safe_load(default_text())["applications"][0]["runtime_env"]
    given = yaml.safe_load((tmp_path / "given").read_text())["applications"][0]
    assert given["runtime_env"] == application["runtime_env"]
    private = Path((tmp_path / "path").read_text().strip()).parent
    assert not private.exists() and Path(given["args"]["request_log"]["folder"]).parent == private
