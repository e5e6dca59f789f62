"""Percentiles that are shown, against NumPy's of the same values."""

import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tokenlift.config.settings import Settings
from tokenlift.protocol.request import Tenant
from tokenlift.telemetry import exposition, series
from tokenlift.telemetry.console_state import console_state
from tokenlift.telemetry.counts import Counts, CountsView
from tokenlift.telemetry.diagnosis import duration
from tokenlift.telemetry.history import History
from tokenlift.telemetry.request_stats import RequestRecorder
from tokenlift.telemetry.store import MetricsStore, Snapshotter

SETTINGS = Settings()
PLAN = SimpleNamespace(served_name="model", settings=SETTINGS)
RELEASED_EDGES = [0.01, 0.015, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3]
RELEASED_EDGES += [5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, np.inf]


def true_percentiles(values):
    return list(np.percentile(values, [50, 95, 99], method="inverted_cdf"))


def window_of(requests, num_ingresses=3):
    """Each request is a tenant's name, its time to the first token, and one gap."""
    store, history = MetricsStore("model"), History(SETTINGS.slo.seconds, 0.0)
    for index in range(num_ingresses):
        recorder = RequestRecorder(counts := Counts(), SETTINGS.slo, [])
        for tenant, ttft_s, gap_s in requests[index::num_ingresses]:
            stats = recorder.open(Tenant(tenant), 0.0)
            for at in (ttft_s, ttft_s + gap_s):
                stats.note_tokens(0, 1, 0.0, at)
            stats.outcome = "completed"
            recorder.close(stats, ttft_s + gap_s)
        store.merge([pickle.loads(pickle.dumps(Snapshotter(counts, "model").snapshot(0.0)))], 0.0)
    history.note(None, store.take_delta(), 1.0)
    return history.window(60)


def consoles_cohort(requests):
    (cohort,) = console_state(PLAN, None, {}, window_of(requests), "tenant", "a")["cohorts"]
    return cohort


def samples(text, name):
    families = text_string_to_metric_families(text.decode())
    return [one for family in families for one in family.samples if one.name == name]


def test_a_lone_request_is_shown_with_its_own_times():
    cohort = consoles_cohort([("a", 15.7, 17.1)])
    for name, seconds in {"ttft": 15.7, "gap": 17.1, "total": 32.8}.items():
        assert cohort[name] == pytest.approx([seconds] * 3)


@pytest.mark.parametrize("count", [2, 7, 100, 1000])
@pytest.mark.parametrize("median_s", [2e-5, 0.0014, 0.05, 1.04, 33, 4000])
def test_the_consoles_percentiles_over_three_ingresses_are_within_5_percent(median_s, count):
    draw = random.Random(count)
    ttfts, itl = ([median_s * draw.lognormvariate(0, 1) for _ in range(count)] for _ in range(2))
    cohort = consoles_cohort([("a", *pair) for pair in zip(ttfts, itl, strict=True)])
    for name, values in {"ttft": ttfts, "gap": itl, "total": np.add(ttfts, itl)}.items():
        assert cohort[name] == pytest.approx(true_percentiles(values), rel=0.05)


def test_no_value_is_over_5_percent_off_once_it_is_rounded_for_the_diagnosis():
    for true_s in np.geomspace(1e-6, 1e5, 3000):
        counts = Counts()
        for _ in range(2):
            counts.observe(series.ITL, ("a", "0", "1-128", "1-64"), series.ITL.edges(), true_s)
        shown = duration(CountsView(counts.samples, ()).histogram(series.ITL).quantile(0.99))
        number, unit = shown.split()
        assert float(number) / {"ms": 1000, "s": 1}[unit] == pytest.approx(true_s, rel=0.05)


def test_a_percentile_is_on_the_same_side_of_the_slo_as_its_requests():
    assert consoles_cohort([("a", 0.399, 0.01)] * 2)["ttft"][0] <= 0.4
    assert consoles_cohort([("a", 0.401, 0.01)] * 2)["ttft"][0] > 0.4


def test_the_percentiles_of_a_batchs_size_are_within_5_percent_and_exact_when_small():
    for size in range(1, 600):
        counts = Counts()
        for _ in range(2):
            counts.observe(series.STEP_REQUESTS, (), series.STEP_REQUESTS.edges(), size)
        shown = CountsView(counts.samples, ()).histogram(series.STEP_REQUESTS).quantile(0.5)
        assert shown == pytest.approx(size, rel=0.05 if size > 12 else 0)


def test_metrics_has_percentiles_for_the_server_and_for_each_tenant():
    draw = random.Random(0)
    requests = [(name, draw.uniform(30, 50) * n, 1) for n, name in [(1, "a"), (9, "b")] * 50]
    text = exposition.percentiles_text(window_of(requests).table, "model")
    found = samples(text, "tokenlift_recent_queue_seconds")
    for tenant in (None, "a", "b"):
        shown = {s.labels["percentile"]: s.value for s in found if s.labels.get("tenant") == tenant}
        true = true_percentiles([ttft_s for name, ttft_s, _ in requests if tenant in (None, name)])
        assert shown == pytest.approx(dict(zip(["50", "95", "99"], true, strict=True)), rel=0.05)


def test_the_released_buckets_keep_their_edges_and_count_exactly():
    draw = random.Random(0)
    waits_s = [0, 0.4, *RELEASED_EDGES[:-1], *(draw.lognormvariate(0, 3) for _ in range(2000))]
    text = exposition.counts_text(window_of([("a", s, 1) for s in waits_s]).table, "model")
    found = samples(text, "tokenlift_time_to_first_token_seconds_bucket")
    expected = {le: sum(s <= le for s in waits_s) for le in [*RELEASED_EDGES, 0.4]}
    assert {float(one.labels["le"]): one.value for one in found} == expected


def test_a_window_that_is_polled_as_it_slides_holds_only_its_own_seconds():
    draw, history = random.Random(0), History((), 0.0)
    sizes = [draw.randint(1, 12) if second < 40 else 0 for second in range(60)]
    for second, size in enumerate(sizes, 1):
        counts = Counts()
        if size:
            counts.observe(series.STEP_REQUESTS, (), series.STEP_REQUESTS.edges(), size)
        history.note(None, counts.samples, second)
        inside = list(filter(None, sizes[max(0, second - 9) : second]))
        histograms = history.window(9).table.histograms(series.STEP_REQUESTS).values()
        expected = [(sum(inside), true_percentiles(inside)[0])] if inside else []
        assert [(one.sum, one.quantile(0.5)) for one in histograms] == expected
