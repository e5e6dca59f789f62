"""cluster/monitoring/, in a real Prometheus that scrapes a real server."""

import contextlib
import json
import math
import re
import shutil
import subprocess
from urllib.parse import urlencode

import pytest
import yaml

from tests.client import Client, eventually
from tests.dashboards.conftest import load
from tests.metrics import Metrics
from tests.servers import ROOT
from tokenlift.cli.ports import free_port

FOLDER = ROOT / "cluster/monitoring"
DASHBOARD = json.loads((FOLDER / "grafana.json").read_text())
(RULES,) = (
    group["rules"] for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
)


def promtool(*arguments, text=None):
    return subprocess.run(["promtool", *arguments], input=text, text=True, capture_output=True)


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Asks a Prometheus that has watched some load."""
    folder, client = tmp_path_factory.mktemp("prometheus"), Client(free_port())
    text = (FOLDER / "prometheus.yaml").read_text()
    for old, new in [
        ("15s", "1s"),
        (":8000", f":{server.port}"),
        ("# authorization", "authorization"),
        ("/etc/prometheus", str(folder)),
    ]:
        text = text.replace(old, new)
    (folder / "prometheus.yaml").write_text(text)
    (folder / "tokenlift-key").write_text("operator-key\n")
    shutil.copy(FOLDER / "alerts.yaml", folder)

    def ask(expression):
        answer = client.call(f"/api/v1/query?{urlencode({'query': expression})}")
        assert answer.status == 200, answer.text
        return [float(one["value"][1]) for one in answer.json["data"]["result"]]

    def is_scraping():
        with contextlib.suppress(OSError):
            return client.call("/-/ready").status == 200 and ask("up") == [1]

    options = ["--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{client.port}"]
    command = ["prometheus", *options, f"--storage.tsdb.path={folder}/data"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            eventually(is_scraping, 60)
            for _ in range(2):  # a rate needs a series to be there before it grows
                with load(server, 6, 100) as streams:
                    assert all(stream.result() for stream in streams)
                ended = [Metrics(server, "operator-key")("requests_total")]
                eventually(lambda ended=ended: ask("sum(tokenlift_requests_total)") >= ended)
            yield ask
        finally:
            process.terminate()


def test_every_query_of_the_dashboard_returns_data(query):
    assert all(panel["description"] for panel in DASHBOARD["panels"])
    for target in (target for panel in DASHBOARD["panels"] for target in panel["targets"]):
        expression = target["expr"].replace("$model", "tiny").replace("$tenant", ".*")
        values = query(expression.replace("$__rate_interval", "5m"))
        assert any(map(math.isfinite, values)), expression
    for variable in DASHBOARD["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert query(f'{name}{{{label}!=""}}')


def test_the_dashboards_percentiles_are_within_5_percent_of_the_replies_own(query, server):
    key = {"x-api-key": "lone-key"}
    body = {"prompt": "a", "max_tokens": 60, "ignore_eos": True}
    replies = [server.call("/v1/completions", body, headers=key).json for _ in range(3)]
    longest_s = max(sum(reply["timings"].values()) for reply in replies) / 1000
    (panel,) = (one for one in DASHBOARD["panels"] if one["title"].startswith("Whole reply"))
    expression = panel["targets"][0]["expr"].replace("$model", "tiny")
    own = expression.replace("$tenant", "lone").replace("$__rate_interval", "5m")
    eventually(lambda: query(own) == [pytest.approx(longest_s, rel=0.05)])
    everybody = expression.replace("$tenant", ".*")
    assert query(f"max(count by (output_length) ({everybody}))") == [1]


def test_every_alert_reads_series_that_exist_and_says_what_to_do(query):
    for rule in RULES:
        selectors = re.findall(r"(?:\bup|tokenlift_\w+)(?:\{.*?\})?", rule["expr"])
        assert selectors and all(map(query, selectors)), rule
        assert rule["annotations"]["action"]
    assert not query('ALERTS{severity="critical"}')


def test_promtool_accepts_the_metrics_but_for_the_colon_that_the_aliases_must_have(server, query):
    text = Metrics(server, "operator-key").text
    own = "".join(line for line in text.splitlines(keepends=True) if "vllm:" not in line)
    assert promtool("check", "metrics", text=own).returncode == 0
    complaints = promtool("check", "metrics", text=text).stderr.splitlines()
    assert len(complaints) == 3
    assert all(re.fullmatch(r"vllm:\w+ .* should not contain ':'", line) for line in complaints)


def test_promtool_accepts_the_configuration_and_its_rules():
    checked = promtool("check", "config", FOLDER / "prometheus.yaml")
    assert checked.returncode == 0 and f"{len(RULES)} rules found" in checked.stdout


WELL = {
    'up{job="tokenlift"}': "1x30",
    "tokenlift_scheduler_up": "1x30",
    "tokenlift_decoders": "0x30",  # scaled to zero
    'tokenlift_requests_total{outcome="completed",slo="met"}': "0+100x30",
    'tokenlift_preemptions_total{cause="priority"}': "0+50x30",
    "tokenlift_failovers_total": "7x30",
}
TROUBLES = {
    None: {},
    "TokenliftUnreachable": {'up{job="tokenlift"}': "0x30"},
    "TokenliftSchedulerDown": {"tokenlift_scheduler_up": "0x30"},
    "TokenliftNoDecoder": {"tokenlift_requests_waiting": "2x30"},
    "TokenliftRequestsFail": {'tokenlift_requests_total{outcome="failed",slo="missed"}': "0+2x30"},
    "TokenliftSloMissed": {'tokenlift_requests_total{outcome="completed",slo="missed"}': "0+9x30"},
    "TokenliftRefusing": {'tokenlift_requests_total{outcome="refused",slo="missed"}': "0+2x30"},
    "TokenliftCachePressure": {'tokenlift_preemptions_total{cause="cache"}': "0+5x30"},
    "TokenliftBreakerStaysTripped": {"tokenlift_breakers_tripped": "1x30"},
    "TokenliftDecodersDie": {"tokenlift_failovers_total": "7x20 9x10"},
    "TokenliftSlowKernels": {"tokenlift_kernel_fallbacks": "1x30"},
}


@pytest.mark.parametrize("alert", [None, *(rule["alert"] for rule in RULES)])
def test_each_trouble_fires_its_own_alert(alert, tmp_path):
    inputs = [{"series": name, "values": v} for name, v in (WELL | TROUBLES[alert]).items()]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    file = tmp_path / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": [case]}))
    result = promtool("test", "rules", file)
    assert result.returncode == 0, result.stdout + result.stderr
