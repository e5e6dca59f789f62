import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from tokenlift.cli.config_file import default_text
from tokenlift.cli.main import main
from tokenlift.config.settings import DEFAULT_MODEL, Settings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    """`serve` sets variables for the Ray that it starts, and no test here may get that far."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def check(folder, tmp_path, capsys):
    def run(old="", new="", encode=str.encode):
        text = default_text().replace(DEFAULT_MODEL, str(folder))
        assert old in text
        (tmp_path / "config.yaml").write_bytes(encode(text.replace(old, new)))
        code = main(["check", str(tmp_path / "config.yaml")])
        return code, capsys.readouterr().err

    return run


@pytest.mark.filterwarnings("error")
def test_init_writes_every_default_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init"]) == 0
    file = tmp_path / "serve_config.yaml"
    args = yaml.safe_load(file.read_text())["applications"][0]["args"]
    assert args == Settings().model_dump(mode="json")
    file.write_text("mine")
    assert main(["init"]) == 1 and file.read_text() == "mine"


def test_the_checkouts_file_is_the_one_that_init_writes_on_linux(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert (ROOT / "serve_config.yaml").read_text() == default_text()
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "HA_PROXY" not in default_text()


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_check_passes_a_good_file_however_it_was_saved(check, encode):
    assert check(encode=encode) == (0, "")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("prefix_cache:", "prefix_cash:", "Did you mean prefix_cache?"),
        ("kv_cache_tokens: auto", "kv_cache_tokens: 99999999999", "lower it"),
        ("http_options:", "http_option:", "Did you mean http_options?"),
        ("port: 8000", "port: high", "http_options.port"),
        ("  args:", "  arguments:", "arguments is not a key"),
        ("    tenants: []", "  tenants: []", "tenants belongs under"),
        ("  args:", "  deployments: [{name: Decoder, num_replica: 2}]\n  args:", "num_replicas?"),
        ("  args:", "  deployments: [{name: Decoders}]\n  args:", "Did you mean Decoder?"),
        ("    slo:", "    limits: {}\n    slo:", "limits is set twice"),
        ("tokenlift:build", "other:build", "import_path"),
        ("    model:", "\tmodel:", "not valid YAML"),
        ("port: 8000", "port: 8000\n  request_timeout: 5", "Did you mean request_timeout_s?"),
        ("enable_access_log:", "enable_acces_log:", "Did you mean enable_access_log?"),
        ("env_vars: *serve_mode", "env_var: *serve_mode", "Did you mean env_vars?"),
        ("env_vars: *serve_mode", "env_vars: {PORT: 1}", "env_vars.PORT must be text"),
        ("route_prefix: /", "route_prefix: null", "route_prefix: null"),
        ("http_options:", "proxy_location: Disabled\nhttp_options:", "proxy_location"),
        ("http_options:", "grpc_options: {port: 9001}\nhttp_options:", "grpc_options"),
        ("  args:", "  deployments: [{name: Ingress, user_config: {}}]\n  args:", "user_config"),
    ],
)
def test_check_names_what_is_wrong_with_a_file(check, old, new, complaint):
    code, message = check(old, new)
    assert code == 1 and complaint in message


@pytest.fixture
def run_on(tiny_model, tmp_path, capsys):
    """Runs a command on the default file, with these `http_options`, variables and `args`."""

    def run(command, http, variables=None, **args):
        config = {**yaml.safe_load(default_text()), "http_options": http}
        application = config["applications"][0]
        application["args"].update(args, model={"id": str(tiny_model)})
        application["runtime_env"] = {"env_vars": variables or {}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return main([*command.split(), str(tmp_path / "config.yaml")]), capsys.readouterr().err

    return run


@pytest.mark.parametrize("host", [None, "0.0.0.0", "::", "192.0.2.1", "llm.example"])
def test_check_refuses_a_public_address_unless_something_checks_keys(run_on, host):
    http = {"host": host} if host else {}
    code, message = run_on("check", http)
    assert code == 1 and "no API keys" in message and "ingress.gateway_checks_keys" in message
    assert run_on("check", http, ingress={"gateway_checks_keys": True}) == (0, "")
    tenants = [{"name": "web", "api_key_env": "WEB_KEY"}]
    assert run_on("check", http, {"WEB_KEY": "the-key-of-web"}, tenants=tenants) == (0, "")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_check_wants_no_keys_on_loopback(run_on, host):
    assert run_on("check", {"host": host}) == (0, "")


def test_serve_refuses_a_public_address_with_no_keys(run_on):
    for command, host in (("serve", "0.0.0.0"), ("serve --host 0.0.0.0", "127.0.0.1")):
        code, message = run_on(f"{command} --config", {"host": host})
        assert code == 1 and "no API keys" in message


@pytest.mark.parametrize("command", ["check", "serve --config"])
def test_tls_keys_are_refused_by_name(run_on, command):
    http = {"host": "127.0.0.1", "ssl_keyfile": "key.pem", "ssl_certfile": "cert.pem"}
    code, message = run_on(command, http)
    assert code == 1 and "http_options.ssl_keyfile, http_options.ssl_certfile" in message


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("is_missing", [True, False])
def test_check_finds_a_missing_or_cut_model_file(check, folder, name, is_missing):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if not is_missing:
        (folder / name).write_bytes(data[:-100])
    code, message = check()
    assert code == 1 and name.partition(".")[0] in message


def test_check_reports_a_model_that_it_cannot_get_and_loads_no_torch(tmp_path, tiny_model):
    def run(model):
        (tmp_path / "serve_config.yaml").write_text(default_text().replace(DEFAULT_MODEL, model))
        code = (
            "import sys; from tokenlift.cli.main import main; code = main(['check']);"
            "import ray; print(code, 'torch' in sys.modules, ray.is_initialized())"
        )
        options = {"env": {**os.environ, "HF_HUB_OFFLINE": "1"}, "cwd": tmp_path, "text": True}
        return subprocess.run([sys.executable, "-c", code], capture_output=True, **options)

    assert run(str(tiny_model)).stdout.endswith("0 False False\n")
    missing = run("nobody/nothing")
    assert missing.stdout == "1 False False\n" and "model.id: nobody/nothing" in missing.stderr


def test_serve_says_when_its_port_is_taken(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "Can't listen" in capsys.readouterr().err


def test_the_engine_runs_where_ray_is_not_installed():
    code = "import sys; sys.modules['ray'] = None; import tokenlift.engine.loop, tokenlift.api.app"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
