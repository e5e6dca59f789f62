import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tokenlift.cli.config_file import default_text
from tokenlift.cli.main import main
from tokenlift.config import DEFAULT_MODEL, Settings

ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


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
    ],
)
def test_check_names_what_is_wrong_with_a_file(check, old, new, complaint):
    code, message = check(old, new)
    assert code == 1 and complaint in message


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
