"""`make serve`, on a machine where another Ray already runs."""

import sys
import time
from pathlib import Path

import pytest
import yaml

from tests import tiny
from tests.servers import BIN, ROOT, launch, write_config

KEY = "the-key-of-web"


@pytest.fixture(scope="module")
def neighbour():
    script = ROOT / "tests/cluster/neighbour.py"
    with launch(lambda home, port: [sys.executable, script, str(port)]) as started:
        started.wait_for_log("The neighbour is up")
        yield started


@pytest.fixture(scope="module")
def server(neighbour, tmp_path_factory):
    folder = tiny.save_model(
        tmp_path_factory.mktemp("long"), max_position_embeddings=200_000, num_hidden_layers=8
    )

    def make_command(home, port):
        file = write_config(
            home,
            port,
            model={"id": str(folder)},
            limits={"max_output_tokens": 200_000},
            tenants=[{"name": "web", "api_key_env": "WEB_KEY"}],
        )
        config = yaml.safe_load(file.read_text())
        config["http_options"]["request_timeout_s"] = 4
        config["applications"][0] |= {
            "route_prefix": "/llm",
            "runtime_env": {"env_vars": {"WEB_KEY": KEY}},
        }
        file.write_text(yaml.safe_dump(config))
        no_setup = f"VENV={BIN.parent}", f"--old-file={BIN.parent}/.installed"
        return ["make", "-C", ROOT, "serve", f"CONFIG={file}", *no_setup]

    # As in a shell of the neighbour's user, from which `serve run` would join that Ray.
    (gcs,) = neighbour.processes("gcs/gcs_server")
    port = next(c.laddr.port for c in gcs.net_connections() if c.status == "LISTEN")
    shell = dict.fromkeys(["HOME", "RAY_TMPDIR"], str(neighbour.home))
    with launch(make_command, RAY_ADDRESS=f"127.0.0.1:{port}", **shell) as started:
        started.wait_for_log("Ready: ")
        yield started


def complete(server, path="/llm/v1/completions", key=KEY, **body):
    return server.call(path, {"prompt": "a", "max_tokens": 2, **body}, headers={"x-api-key": key})


def test_route_prefix_and_the_applications_variables_are_honoured(server):
    assert complete(server).status == 200 and f"{server.url}/llm/v1" in server.log
    assert complete(server, key="another-key").status == 401
    assert complete(server, "/v1/completions").status == 404


def test_a_plain_file_is_built_without_a_worker_and_rays_agent_misses_no_dashboard(server):
    assert "GiB of weights" in server.log and "build_serve_application" not in server.log
    (agent,) = server.processes("DashboardAgent")
    (log,) = {file.path for file in agent.open_files() if file.path.endswith("dashboard_agent.log")}
    # It looks each second. The address is set a moment after the agent starts.
    looks_before = Path(log).read_text().count("Get dashboard http address failed")
    time.sleep(2.5)
    assert Path(log).read_text().count("Get dashboard http address failed") == looks_before


def test_request_timeout_s_is_honoured(server):
    assert complete(server, max_tokens=190_000, ignore_eos=True).status == 408


def test_another_application_is_untouched_by_the_start_and_by_the_stop(neighbour, server):
    replicas = neighbour.processes("ServeReplica")
    assert len(replicas) == 1 and neighbour.call("/").text == "hello"
    assert server.processes("gcs/gcs_server") and server.stop() == []
    assert neighbour.processes("ServeReplica") == replicas and neighbour.call("/").text == "hello"
