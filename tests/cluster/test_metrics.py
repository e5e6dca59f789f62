"""The counts of two Ingresses and two Decoders, against a client's own."""

import itertools
import json
import random
import re
import statistics
import time
from collections import Counter

import pytest

from tests.client import Stream, eventually
from tests.cluster.conftest import PACED
from tests.metrics import Metrics
from tests.servers import serve_run


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve_run(
        variables={"STEP_S": "0.035"},
        import_path=PACED,
        model={"id": str(tiny_model)},
        engine={"threads": 1, "max_batch_size": 4},
        speculation={"method": "none"},
        ingress={"replicas": 2},
        autoscaling={"min_replicas": 2},
        scheduling={"max_queue_wait_s": 600},
        request_log={"folder": "~/bills"},
    ) as started:
        started.wait_for_log("Ready: ")
        started.wait_for_decoders(2)
        eventually(lambda: Metrics(started)("ingresses") == 2, 60)
        yield started


@pytest.fixture(scope="module")
def streams(server):
    """A known load, which has ended."""
    draw, sent = random.Random(0), []
    for _ in range(80):
        prompt = [7] * 40 + draw.choices(range(3, 300), k=draw.choice([5, 200]))
        body = {"prompt": prompt, "max_tokens": draw.choice([10, 20, 70]), "ignore_eos": True}
        sent_at = time.monotonic()
        sent.append(Stream(server, {**body, "stream_options": {"continuous_usage_stats": True}}))
        sent[-1].sent_at = sent_at
        time.sleep(0.05)
    assert all(stream.result() for stream in sent)
    assert [server.complete(max_tokens=-1).status for _ in range(3)] == [400] * 3
    return sent


def expected_counts(streams):
    usages = [stream.chunks[-1]["usage"] for stream in streams]
    prompt, output = (sum(u[f"{kind}_tokens"] for u in usages) for kind in ("prompt", "completion"))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached and output == sum(len(stream.chunks) for stream in streams)
    return {
        "requests_total": len(streams) + 3,
        "prompt_tokens_total": prompt,
        "cached_tokens_total": cached,
        "output_tokens_total": output,
        "computed_tokens_total": prompt - cached + output,
        "degraded_requests_total": sum("degraded" in stream.chunks[-1] for stream in streams),
        "time_to_first_token_seconds_count": len(streams),
        "inter_token_latency_seconds_count": output - len(streams),
    }


def counts(server, names):
    metrics = Metrics(server)
    return {name: metrics(name) for name in names}


def wait_for(server, expected):
    """Until whichever Ingress answers has them."""
    eventually(lambda: all(counts(server, expected) == expected for _ in range(6)))


def test_the_counts_are_the_clients_exactly(server, streams):
    wait_for(server, expected_counts(streams))
    metrics = Metrics(server)
    assert metrics("requests_total", outcome="completed") == len(streams)
    long = sum(stream.chunks[-1]["usage"]["prompt_tokens"] > 128 for stream in streams)
    assert metrics("prefill_seconds_count", prompt_length="129-512") == long > 0


@pytest.mark.parametrize("percent", [50, 95, 99])
def test_the_percentiles_are_the_clients_within_a_bucket(server, streams, percent):
    wait_for(server, expected_counts(streams))
    metrics = Metrics(server)
    for name, values in {
        "time_to_first_token_seconds": [one.times[0] - one.sent_at for one in streams],
        "request_duration_seconds": [one.times[-1] - one.sent_at for one in streams],
        "inter_token_latency_seconds": [
            b - a for one in streams for a, b in itertools.pairwise(one.times)
        ],
    }.items():
        own = statistics.quantiles(values, n=100, method="inclusive")[percent - 1]
        servers, clients = metrics.bucket_of(name, percent / 100, own)
        print(f"{name} p{percent}: buckets {servers} and {clients}")
        assert abs(servers - clients) <= 1


def test_the_logs_of_both_ingresses_have_one_line_for_each_request(server, streams):
    wait_for(server, expected_counts(streams))
    files = list((server.home / "bills").iterdir())
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len(files) == 2
    assert Counter(line["outcome"] for line in lines) == {"completed": len(streams), "invalid": 3}
    by_id = {line["id"]: line for line in lines}
    for last in (stream.chunks[-1] for stream in streams):
        line, usage = by_id[last["id"]], last["usage"]
        assert last["timings"].items() < line.items()
        billed = line["prompt_tokens"], line["output_tokens"]
        assert billed == (usage["prompt_tokens"], usage["completion_tokens"])


def test_rays_own_exporter_has_the_main_series(server, streams):
    def total(name):
        return server.ray_total(f"tokenlift_{name}")

    output = expected_counts(streams)["output_tokens_total"]
    eventually(lambda: (total("output_tokens_total"), total("decoders")) == (output, 2), 60)


def test_serves_own_counts_of_a_decoders_requests_are_true(tiny_model):
    """It has one Decoder. With two, a waiting request may move, and both would count it."""

    def of_decoder(name):
        return server.ray_total(f"serve_{name}", 'deployment="Decoder"')

    settings = {"engine": {"threads": 1, "max_batch_size": 4}, "autoscaling": {"max_replicas": 1}}
    with serve_run(model={"id": str(tiny_model)}, **settings) as server:
        server.wait_for_log("Ready: ")
        streams = [Stream(server, {"prompt": "a", "max_tokens": 20}) for _ in range(80)]
        assert all(stream.result() for stream in streams)
        eventually(lambda: of_decoder("deployment_request_counter_total") == len(streams), 60)
        assert of_decoder("replica_processing_queries") == 0


def test_each_deployments_log_is_in_rays_dashboard(server):
    applications = server.dashboard("/api/serve/applications/")["applications"]
    deployments = applications["tokenlift"]["deployments"]
    words = {"Ingress": "Requests are logged", "Scheduler": "has started", "Decoder": "Loading"}
    for name, expected in words.items():
        replica = deployments[name]["replicas"][0]
        file = f"node_id={replica['node_id']}&filename={replica['log_file_path'].lstrip('/')}"
        assert expected in server.dashboard(f"/api/v0/logs/file?{file}", is_json=False)


def test_the_counts_outlive_each_kind_of_replica(server, streams):
    wait_for(server, expected := expected_counts(streams))

    def is_whole():
        answers = [server.call("/metrics") for _ in range(4)]
        wanted = r"_decoders\S+ 2.*_ingresses\S+ 2"
        return all(re.search(wanted, answer.text, re.S) for answer in answers)

    for name in ("Decoder", "Ingress", "Scheduler"):
        doomed = server.processes(f"tokenlift:{name}")
        for process in doomed:
            process.kill()

        def are_replaced(name=name, doomed=doomed):
            return len(set(server.processes(f"tokenlift:{name}")) - set(doomed)) == len(doomed)

        eventually(are_replaced, 120)
        eventually(is_whole, 120)
        assert counts(server, expected) == expected, name
    server.complete(max_tokens=5, ignore_eos=True)
    wait_for(server, {"output_tokens_total": expected["output_tokens_total"] + 5})
