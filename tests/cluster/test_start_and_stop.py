import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests import tiny
from tests.client import Stream, eventually
from tests.servers import BIN, launch, write_config
from tokenlift.cli.config_file import default_text, serve_mode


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


@pytest.mark.parametrize("flags", [[], ["--dashboard"]], ids=["plain", "dashboard"])
def test_a_deployments_overrides_apply_and_the_dashboard_starts_only_when_asked(tiny_model, flags):
    def make_command(home, port):
        config = yaml.safe_load((file := write_config(home, port)).read_text())
        config["applications"][0]["deployments"] = [{"name": "Ingress", "num_replicas": 2}]
        file.write_text(yaml.safe_dump(config))
        return [BIN / "tokenlift", "serve", tiny_model, "--config", file, *flags]

    with launch(make_command) as server:
        server.wait_for_log("Ready: ")
        assert server.complete().status == 200
        assert len(server.processes("tokenlift:Ingress")) == 2
        for script in ("dashboard/dashboard.py", "/monitor.py"):
            assert bool(server.processes(script)) == bool(flags)
        if flags:
            applications = server.dashboard("/api/serve/applications/")["applications"]
            assert applications["tokenlift"]["status"] == "RUNNING"


def test_a_decoder_that_cannot_start_is_tried_once_and_ends_the_command_with_the_cause(
    tiny_model, tmp_path
):
    # No check of the model's files can foresee this fault: only a Decoder imports torch.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "class Broken:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name == 'tokenlift.engine.start':\n"
        "            raise RuntimeError('the device is on fire')\n"
        "sys.meta_path.insert(0, Broken())\n"
    )
    with tokenlift_serve(tiny_model, PYTHONPATH=str(tmp_path)) as server:
        assert server.process.wait(240) == 1
        assert server.log.count("tokenlift: Loading ") == 1
        assert "error: The server did not start: the device is on fire\n" in server.log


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


def test_serve_run_refuses_a_bad_setting_and_a_keyless_public_address_in_plain_words():
    def make_command(home, port):
        file = write_config(home, port, engine={"thread": 1})
        config = yaml.safe_load(file.read_text())
        del config["http_options"]["host"]
        keyless = {"name": "keyless", "route_prefix": "/keyless", "args": {}}
        config["applications"].append({**config["applications"][0], **keyless})
        file.write_text(yaml.safe_dump(config))
        return [BIN / "serve", "run", file]

    with launch(make_command) as server:
        server.wait_for_log("(?s)The server did not start.*(The server did not start|Ready: )")
        assert (
            "ERROR tokenlift: engine.thread is not a setting. Did you mean threads?" in server.log
        )
        assert "ERROR tokenlift: The server would listen on every interface" in server.log
        assert not server.processes("ServeReplica")
        # No Ingress has run, so HAProxy's own process has closed its folder.
        modes = [path.parent.stat().st_mode & 0o777 for path in server.home.glob("*/admin.sock")]
        assert modes == [0o700] * (sys.platform == "linux")
