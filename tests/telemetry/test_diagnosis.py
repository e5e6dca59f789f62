"""Each pattern is provoked in the real queue and batcher, on a simulated clock."""

import random
import re
from collections import Counter, defaultdict

import pytest

from tests.rig import COST
from tests.scheduling.simulation import Simulation
from tokenlift.config.settings import Settings
from tokenlift.engine.cost import Terms
from tokenlift.engine.metrics import StepMetrics
from tokenlift.protocol.request import Tenant
from tokenlift.telemetry import series
from tokenlift.telemetry.counts import Counts
from tokenlift.telemetry.diagnosis import diagnose
from tokenlift.telemetry.history import History
from tokenlift.telemetry.request_stats import RequestRecorder
from tokenlift.telemetry.store import MetricsStore, Snapshotter

ANYONE = Tenant("anyone", max_wait_s=30)


class Watched(Simulation):
    def __init__(self, **options):
        self._step_metrics, self._request_stats = defaultdict(StepMetrics), {}
        self._busy_s, self._work_s, self._last_shares = Counter(), Counter(), {}
        super().__init__(breaker={"enabled": False}, **options)
        self.counts, self._store, self._snapshotters = Counts(), MetricsStore("model"), {}
        self._recorder = RequestRecorder(self.counts, self.settings.slo, [])
        self.history = History(self.settings.slo.seconds, 0.0)

    def offer(self, per_s, seconds=90, tenant=ANYONE, prompts=(20,), outputs=(30,), seed=0):
        draw, start = random.Random(seed), self.now
        due_at = start + draw.expovariate(per_s)

        def arrive():
            nonlocal due_at
            while due_at <= self.now:
                self.send(tenant, draw.choice(prompts), draw.choice(outputs))
                due_at += draw.expovariate(per_s)

        for second in range(1, seconds + 1):
            self.run(start + second - self.now, arrive)
            self._note_a_second()
        return self

    def idle(self, seconds):
        return self.offer(1e-9, seconds)

    def drain(self):
        while self._request_stats:
            self.idle(1)
        return self

    def diagnosis(self, window_s=60):
        return diagnose(self.history.busy_window(window_s), self.settings)

    def causes(self, window_s=60):
        return [finding.pattern for finding in self.diagnosis(window_s).findings]

    def _note_a_second(self):
        for counts in (self.counts, *(metrics.counts for metrics in self._step_metrics.values())):
            snapshotter = self._snapshotters.setdefault(counts, Snapshotter(counts, "model"))
            self._store.merge([snapshotter.snapshot(self.now)], self.now)
        self.history.note(self.queue.status(self.now), self._store.take_delta(), self.now)
        for name in self.batchers:
            busy_s, work_s = self._busy_s.pop(name, 0), self._work_s.pop(name, 0)
            self._last_shares[name] = {"utilization": min(1, busy_s), "work_share": min(1, work_s)}

    def _shares(self, name, is_busy):
        return self._last_shares.get(name, {})

    def _enqueue(self, call, **flags):
        one = call.request
        stats = self._request_stats.setdefault(one.id, self._recorder.open(one.tenant, self.now))
        stats.longest_prompt = len(one.prompt)
        super()._enqueue(call, **flags)

    def _commit(self, name, batch):
        step_s, metrics = self._free_at[name] - self.now, self._step_metrics[name]
        self._busy_s[name] += step_s
        self._work_s[name] += step_s - self.cost.seconds.step
        progress = metrics.observe(batch, super()._commit(name, batch), step_s, self.now + step_s)
        metrics.note(self.batchers[name].stats)
        for one in (one for one in progress if one.tokens):
            self._request_stats[one.request_id].note_tokens(0, 1, one.prefill_s, self.now + step_s)
            if one.finish:
                self._close(one.request_id, "completed")
        return progress

    def _reject(self, rejections):
        for name in rejections:
            self._close(name, "refused")

    def _close(self, name, outcome):
        stats = self._request_stats.pop(name)
        stats.outcome = outcome
        self._recorder.close(stats, self.now)


def with_bursts(seed):
    watched = Watched(num_rows=16)
    for turn in range(3):
        watched.send(ANYONE, count=30)
        watched.offer(6, seconds=20, seed=10 * seed + turn)
    return watched


CAPPED = ANYONE._replace(max_concurrent=1)
WEIGHT_BOUND = Terms(step=0.02, token=0.0002, logit_row=0.0001, key=1e-7, pair=1e-8)
SLOW = COST._replace(step=0.12)
CASES = {
    "a tenant's cap": (
        lambda seed: Watched().offer(5, tenant=CAPPED, seed=seed),
        "idle_device",
        "max_concurrent_requests",
    ),
    "a long delay": (
        lambda seed: Watched(
            scheduling={
                "batching": "dynamic",
                "max_queue_delay_ms": 3000,
                "preferred_batch_sizes": [8],
            }
        ).offer(2, outputs=[5], seed=seed),
        "idle_device",
        "scheduling.max_queue_delay_ms",
    ),
    "static batches": (
        lambda seed: Watched(scheduling={"batching": "static"}).offer(
            3, outputs=[5, 5, 5, 200], seed=seed
        ),
        "idle_device",
        "scheduling.batching",
    ),
    "too few rows": (
        lambda seed: Watched(num_rows=2, cost=WEIGHT_BOUND).offer(6, seed=seed),
        "idle_device",
        "engine.max_batch_size",
    ),
    "long prompts": (
        lambda seed: Watched().offer(0.5, prompts=[20, 20, 900], outputs=[8], seed=seed),
        "long_prompts",
        "slo.ttft_ms",
    ),
    "a crowded batch": (
        lambda seed: Watched(num_rows=128, slo={"tpot_ms": 20, "ttft_ms": 2000}).offer(
            5.5, prompts=[4], outputs=[120], seed=seed
        ),
        "crowded_batch",
        "engine.max_batch_size",
    ),
    "bursts": (with_bursts, "bad_tail", "autoscaling.min_replicas"),
    "a small cache": (
        lambda seed: Watched(num_rows=32, num_pages=40).offer(2, outputs=[200], seed=seed),
        "cache_pressure",
        "engine.kv_cache_tokens",
    ),
    "too much": (
        lambda seed: Watched(num_rows=16).offer(40, seed=seed),
        "saturation",
        "autoscaling.max_replicas",
    ),
    "a slow model": (
        lambda seed: Watched(cost=SLOW).offer(0.3, seed=seed),
        "slow_model",
        "speculation.draft_model",
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", CASES)
def test_each_trouble_gets_its_own_diagnosis_and_no_other(case, seed):
    provoke, pattern, setting = CASES[case]
    diagnosis = provoke(seed).diagnosis()
    assert [finding.pattern for finding in diagnosis.findings] == [pattern], diagnosis
    assert setting in diagnosis.findings[0].advice and "well" not in diagnosis.summary
    for section, key in re.findall(r"\b([a-z]+)\.([a-z_]+)\b", str(diagnosis)):
        assert hasattr(getattr(Settings(), section), key)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("per_s", "num_decoders"), [(0.001, 1), (0.5, 1), (8, 1), (16, 2)])
def test_a_healthy_server_is_called_well_even_when_it_is_busy(per_s, num_decoders, seed):
    watched = Watched(num_decoders=num_decoders, num_rows=16)
    diagnosis = watched.offer(per_s, prompts=[10, 40], outputs=[10, 50], seed=seed).diagnosis()
    assert diagnosis.findings == [] and diagnosis.summary.startswith("All is well.")


def test_taking_the_advice_ends_the_trouble_and_time_ends_its_diagnosis():
    assert not Watched(num_rows=32, cost=WEIGHT_BOUND).offer(6).diagnosis().findings
    assert not Watched(num_rows=32).offer(2, outputs=[200]).diagnosis().findings
    overloaded = Watched(num_rows=16).offer(40, seconds=20)
    assert overloaded.diagnosis().findings
    assert not overloaded.offer(1, seconds=100).diagnosis().findings


def test_a_fault_is_named_even_while_requests_meet_the_slo():
    watched = Watched().offer(1, seconds=10)
    watched.counts.add(series.FAILOVERS, ("anyone",), 3)
    (finding,) = watched.offer(1, seconds=2).diagnosis().findings
    assert (finding.pattern, finding.figures) == ("faults", ["3 request(s) lost their Decoder."])
    watched.history.note(None, {}, watched.now + 1)
    assert "The Scheduler doesn't answer." in watched.diagnosis().findings[0].figures


PATIENT = ANYONE._replace(max_wait_s=600)


def overloaded(idle_before_s=0):
    """Short prompts pile up behind a long one, which itself finds the server empty."""
    watched = Watched(num_rows=16, slo={"tpot_ms": 500}).idle(idle_before_s)
    watched.send(PATIENT, prompt=3000, output=1500)
    watched.idle(1).send(PATIENT, prompt=100, output=20, count=120)
    return watched


def test_an_overload_keeps_its_cause_and_its_figures_while_idle_time_follows():
    watched = overloaded().drain()
    findings = watched.diagnosis().findings
    assert watched.causes() == ["saturation"]
    ended_at = watched.now
    while watched.idle(1).now < ended_at + 59:
        assert watched.diagnosis().findings == findings
    assert watched.idle(2).diagnosis() == ("All is well. No request ended in the last 60 s.", [])


def test_an_overload_keeps_its_cause_while_a_few_requests_break_the_idle_time():
    watched = overloaded().drain()
    for _ in range(11):
        watched.send(ANYONE, output=5)
        assert watched.idle(5).causes() == ["saturation"]


def test_idle_time_before_an_overload_changes_neither_its_cause_nor_its_throughput():
    def throughput(watched):
        (finding,) = watched.drain().diagnosis(300).findings
        return finding.pattern, int(re.search(r"wrote (\d+)", str(finding.figures))[1])

    pattern, tokens_per_s = throughput(overloaded())
    assert throughput(overloaded(100)) == (pattern, pytest.approx(tokens_per_s, rel=0.05))


def test_the_utilization_of_the_idle_time_before_a_short_overload_is_left_out():
    watched = Watched(num_rows=16).idle(5)
    watched.send(PATIENT, count=66)
    assert watched.drain().causes() == ["saturation"]


@pytest.mark.parametrize("window_s", [5, 20, 60])
def test_prefill_is_never_blamed_beside_a_longer_wait_in_the_queue(window_s):
    watched, blamed = overloaded(), set()
    for _ in range(50):
        blamed.update(watched.idle(1).causes(window_s))
        for finding in watched.diagnosis(window_s).findings:
            waits = re.findall(r"([\d.]+) s in the queue, and", str(finding.figures))
            prefills = re.findall(r"([\d.]+) s of prefill", str(finding.figures))
            assert max(map(float, waits), default=0) <= max(map(float, prefills), default=0)
    assert "saturation" in blamed and "idle_device" not in blamed
