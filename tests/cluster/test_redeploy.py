"""A new configuration, sent to a running server as `serve deploy` sends it."""

import json

import pytest
import yaml

from tests import tiny
from tests.client import Stream, eventually, whole
from tests.cluster.conftest import PACED, Witnesses
from tests.servers import serve_run

ASK = {"prompt": [7, 8], "seed": 1, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve_run(
        import_path=PACED,
        model={"id": str(tiny_model)},
        engine={"threads": 1},
        autoscaling={"max_replicas": 1},
    ) as started:
        started.wait_for_log("Ready: ")
        yield started


def redeploy(server, **args):
    config = yaml.safe_load((server.home / "serve_config.yaml").read_text())
    config["applications"][0]["args"].update(args)
    server.dashboard("/api/serve/applications/", body=json.dumps(config).encode(), method="PUT")


def requests_until_replaced(server, old):
    """Many a second, so that some are granted just as the old Decoder begins to drain."""
    streams = []

    def is_replaced():
        if sum(not stream.has_ended for stream in streams) < 12:
            streams.append(Stream(server, ASK))
        return not any(process.is_running() for process in old)

    eventually(is_replaced, 200, pause_s=0.05)
    eventually(lambda: all(stream.has_ended for stream in streams), 120)
    return streams


def test_a_misspelled_key_leaves_the_old_version_serving_and_says_so(server):
    old = server.processes("ServeReplica")
    redeploy(server, slo={"tpot_msec": 60})
    server.wait_for_log(r"Did you mean tpot_ms\?.*\n.+\n")
    assert "The previous version is still serving" in server.log
    assert "did not start" not in server.log and "Ctrl-C" not in server.log
    assert server.complete().status == 200 and server.processes("ServeReplica") == old


def test_new_settings_lose_no_stream_and_no_request(server, undisturbed):
    witnesses = Witnesses(server, undisturbed, count=4, length=1000).under_way()
    old = server.processes("ServeReplica")
    redeploy(server, slo={"tpot_ms": 60})
    meanwhile = requests_until_replaced(server, old)
    witnesses.check()
    assert all(stream.result() == undisturbed([7, 8], 1, 20) for stream in meanwhile)


def test_a_stream_ends_on_the_weights_that_it_began_on(server, undisturbed, tmp_path):
    witnesses = Witnesses(server, undisturbed, count=4, length=1000).under_way()
    old = server.processes("ServeReplica")
    redeploy(server, model={"id": str(tiny.save_model(tmp_path, num_hidden_layers=3))})
    meanwhile = requests_until_replaced(server, old)
    witnesses.check()
    before, after = undisturbed([7, 8], 1, 20), whole(server.complete(**ASK).json)
    assert before != after
    refused = [stream for stream in meanwhile if stream.status == 503]
    assert all("model was changed" in stream.error()["message"] for stream in refused)
    served = [stream.result() for stream in meanwhile if stream not in refused]
    assert all(result in (before, after) for result in served)
    assert after in served and len(refused) < len(served)
