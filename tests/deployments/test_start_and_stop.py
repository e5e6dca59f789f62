import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.client import Stream, eventually
from tests.servers import BIN, launch, serve_run, write_config
from tokenlift.cli.config_file import default_text, serve_mode
from tokenlift.config import parse_settings
from tokenlift.deployments.status import _greet
from tokenlift.sizing import make_plan


def tokenlift_serve(folder, **variables):
    return launch(
        lambda home, port: [BIN / "tokenlift", "serve", folder, "--port", str(port)], **variables
    )


@pytest.mark.parametrize(
    ("how", "grace_s"), [(signal.SIGTERM, 6), (signal.SIGINT, 600)], ids=["SIGTERM", "Ctrl-C"]
)
def test_a_stop_lets_streams_finish_ends_the_rest_aloud_and_leaves_no_process(
    tmp_path, how, grace_s
):
    folder = tiny.save_model(tmp_path, max_position_embeddings=200_000, num_hidden_layers=8)

    def make_command(home, port):
        file = write_config(home, port, limits={"max_output_tokens": 200_000})
        return [BIN / "tokenlift", "serve", folder, "--config", file, "--grace", str(grace_s)]

    with launch(make_command) as server, ThreadPoolExecutor() as pool:
        server.wait_for_log("Ready: ")
        ask = {"prompt": "a", "ignore_eos": True}
        endless, short = (Stream(server, {**ask, "max_tokens": n}) for n in (190_000, 1500))
        eventually(lambda: endless.chunks and short.chunks)
        stopping = pool.submit(server.stop, how)
        eventually(lambda: server.call("/ready").status == 503)
        assert server.complete().status == 503
        if grace_s == 600:  # the short stream has all the time it needs, then a second Ctrl-C comes
            assert short.result()[0][1] == "length" and not endless.has_ended
            server.process.send_signal(how)
        assert "shutting down" in endless.error()["message"] and endless.is_done
        assert stopping.result() == [] and server.process.returncode == 0
        assert ": moving " not in server.log


def test_a_decoder_that_cannot_start_says_why_and_ends_the_command(tmp_path):
    weights = load_file(tiny.save_model(tmp_path) / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with tokenlift_serve(tmp_path) as server:
        assert server.process.wait(240) == 1
        assert "lack model.norm.weight" in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="Ray brings HAProxy only on Linux")
def test_a_proxy_that_cannot_start_is_reported_in_plain_words(tiny_model):
    with tokenlift_serve(tiny_model, RAY_SERVE_HAPROXY_BINARY_PATH="/bin/false") as server:
        assert server.process.wait(240) == 1
        assert f"proxy failed to start on 127.0.0.1:{server.port}" in server.log
        assert "in serve_until_interrupted" not in server.log


def test_a_slow_proxy_is_not_killed_while_the_start_still_waits_for_it():
    code = (
        "from ray.serve._private.constants import *;"
        "print(PROXY_HEALTH_CHECK_UNHEALTHY_THRESHOLD * PROXY_READY_CHECK_TIMEOUT_S,"
        " HTTP_PROXY_TIMEOUT)"
    )
    variables = os.environ | serve_mode(yaml.safe_load(default_text()))
    printed = subprocess.check_output([sys.executable, "-c", code], env=variables)
    killed_after_s, awaited_s = map(float, printed.split())
    assert killed_after_s >= awaited_s


@pytest.mark.parametrize(
    ("host", "num_tenants", "warns"),
    [
        ("0.0.0.0", 0, True),
        ("::", 0, True),
        ("0.0.0.0", 1, False),
        ("127.0.0.1", 0, False),
        ("localhost", 0, False),
    ],
)
def test_a_public_address_with_no_keys_is_warned_of(tiny_model, caplog, host, num_tenants, warns):
    tenants = [{"name": "a", "api_key_env": "KEY"}] * num_tenants
    _greet(
        make_plan(parse_settings({"model": {"id": str(tiny_model)}, "tenants": tenants})), host, 80
    )
    assert ("with no API keys" in caplog.text) == warns


def test_serve_run_shows_a_bad_setting_in_plain_words():
    with serve_run(engine={"thread": 1}) as server:
        server.wait_for_log("The server did not start")
        assert (
            "ERROR tokenlift: engine.thread is not a setting. Did you mean threads?" in server.log
        )
