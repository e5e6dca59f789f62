"""Two Ingresses and one small Decoder, with more asked of it than it can do."""

import contextlib
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import tiny
from tests.client import Stream, eventually
from tests.cluster.conftest import PACED, Witnesses
from tests.servers import serve_run
from tokenlift.scheduling.placement import SPARE_GRANTS

NUM_ROWS = 8
TENANTS = {
    "heavy": {"weight": 3},
    "light": {},
    "urgent": {"priority": 1},
    "impatient": {"max_queue_wait_s": 2},
}
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
SHORT = {**ENDLESS, "max_tokens": 30}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)
    with serve_run(
        variables={f"KEY_{name}": f"{name}-secret" for name in TENANTS},
        import_path=PACED,
        model={"id": str(folder)},
        engine={"threads": 2, "max_batch_size": NUM_ROWS},
        ingress={"replicas": 2},
        scheduling={"max_queue_wait_s": 100_000},
        tenants=[{"name": n, "api_key_env": f"KEY_{n}", **terms} for n, terms in TENANTS.items()],
    ) as started:
        started.wait_for_log("Ready: ")
        yield started
        assert "-secret" not in started.log


@contextlib.contextmanager
def streams(server, tenant, body, count):
    opened = [Stream(server, body, f"{tenant}-secret") for _ in range(count)]
    try:
        yield opened
    finally:
        for stream in opened:
            stream.leave()


def num_started(opened):
    return sum(bool(stream.chunks) for stream in opened)


def num_tokens(opened):
    return sum(len(stream.chunks) for stream in opened)


def is_degraded(server):
    """Of a tenant that holds its whole share already, as the urgent one does in these tests."""
    stream = Stream(server, {"prompt": "a", "max_tokens": 2}, "urgent-secret")
    stream.result()
    assert ("x-tokenlift-degraded" in stream.headers) == ("degraded" in stream.chunks[0])
    return "degraded" in stream.chunks[0]


def test_a_lone_user_never_trips_the_breaker(server):
    for _ in range(4):
        stream = Stream(server, {**ENDLESS, "max_tokens": 120}, "light-secret")
        stream.result()
        assert "x-tokenlift-degraded" not in stream.headers
    assert "breaker" not in server.log


def test_the_metrics_count_what_runs_and_what_waits(server):
    def gauges():
        text = server.call("/metrics", headers={"x-api-key": "light-secret"}).text
        families = text_string_to_metric_families(text)
        return {one.name: one.samples[0].value for one in families if one.samples}

    assert server.call("/metrics").status == 401
    eventually(lambda: gauges()["tokenlift_kv_cache_usage_ratio"] == 0)
    with streams(server, "heavy", ENDLESS, NUM_ROWS + SPARE_GRANTS + 5):
        counts = {"decoders": 1, "requests_running": NUM_ROWS + SPARE_GRANTS}
        counts = {f"tokenlift_{k}": v for k, v in {**counts, "requests_waiting": 5}.items()}
        eventually(lambda: counts.items() < gauges().items())
        assert 0 < gauges()["tokenlift_kv_cache_usage_ratio"] < 1
        serves_count = "serve_replica_processing_queries", 'deployment="Decoder"'
        eventually(lambda: server.ray_total(*serves_count) == NUM_ROWS + SPARE_GRANTS, 60)
    eventually(lambda: gauges()["tokenlift_requests_running"] == 0)


def test_the_breaker_trips_under_load_and_resets_after_it(server):
    with streams(server, "urgent", ENDLESS, NUM_ROWS // 2):
        with streams(server, "heavy", ENDLESS, 2 * NUM_ROWS):
            eventually(lambda: is_degraded(server), 60)
        eventually(lambda: not is_degraded(server))


def test_a_request_passes_another_tenants_two_hundred(server):
    with streams(server, "heavy", ENDLESS, NUM_ROWS + 202) as flood:
        eventually(lambda: num_started(flood) == NUM_ROWS)
        running = [stream for stream in flood if stream.chunks]
        time.sleep(3)  # nothing tells a client that it has been queued
        with streams(server, "light", ENDLESS, 1) as newcomer:
            time.sleep(1)
            for count, stream in enumerate(running[:3], NUM_ROWS + 1):
                stream.leave()
                eventually(lambda count=count: num_started(flood + newcomer) == count)
            assert num_started(newcomer) == 1


def test_backlogged_tenants_get_tokens_by_their_weights(server):
    with (
        streams(server, "light", SHORT, 100) as light,
        streams(server, "heavy", SHORT, 200) as heavy,
    ):
        eventually(lambda: num_tokens(heavy) > 1200)  # past the head start of the first
        before = num_tokens(heavy), num_tokens(light)
        eventually(lambda: num_tokens(heavy) > 5000, 120)
        ratio = (num_tokens(heavy) - before[0]) / (num_tokens(light) - before[1])
        assert num_started(light) < 100
    print(f"ratio: {ratio:.2f}")
    assert ratio == pytest.approx(3, rel=0.15)


def test_a_higher_priority_preempts_and_the_preempted_end_as_they_would_have(server, undisturbed):
    witnesses = Witnesses(server, undisturbed, NUM_ROWS, 400, "light-secret").under_way()
    with streams(server, "urgent", SHORT, 4) as urgent:
        assert all(stream.result() for stream in urgent)
    assert not any(stream.has_ended for stream in witnesses.streams)
    witnesses.check()


def test_a_flood_is_served_or_refused_and_gets_no_other_tenant_refused(server):
    with (
        streams(server, "impatient", SHORT, 150) as flood,
        streams(server, "light", SHORT, 10) as others,
    ):
        assert all(stream.result() for stream in others)
        eventually(lambda: all(stream.has_ended for stream in flood))
    refused = [stream for stream in flood if stream.status == 429]
    assert len(refused) > 50 and all(int(one.headers["retry-after"]) > 0 for one in refused)
    served = [stream.result() for stream in flood if stream not in refused]
    assert len(served) > NUM_ROWS
