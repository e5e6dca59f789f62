"""`tokenlift bench sweep`, with the servers that it starts."""

import psutil
import yaml

from tests.servers import BIN, launch
from tokenlift.bench.record import read_record
from tokenlift.cli.config_file import default_text

KEY = "the-tenants-key"


def test_a_sweep_measures_each_point_on_a_server_that_it_then_stops(
    tiny_model, tmp_path, tmp_path_factory
):
    config, own = yaml.safe_load(default_text()), tmp_path_factory.mktemp("config")
    application = config["applications"][0]
    application["runtime_env"]["env_vars"]["WEB_KEY"] = KEY
    application["args"]["tenants"] = [{"name": "web", "api_key_env": "WEB_KEY", "operator": True}]
    application["args"]["request_log"] = {"folder": str(own / "bills")}
    (own / "config.yaml").write_text(yaml.safe_dump(config))
    line = (
        f"bench sweep --model {tiny_model} --set engine.max_batch_size=1,4 --concurrency 4 "
        f"--prompt-tokens 20 --output-tokens 20 --ttft-ms 60000 --tpot-ms 9000 --out {tmp_path} "
        f"--config {own}/config.yaml"
    )
    with launch(
        lambda home, port: [BIN / "tokenlift", *line.split()], TOKENLIFT_API_KEY=KEY
    ) as sweep:
        sweep.wait_for_log("Warming up")
        started = sweep.processes()
        assert sweep.process.wait(240) == 0
    _, alive = psutil.wait_procs(started, timeout=15)
    assert started and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    record = read_record(tmp_path)
    assert [step.requests["completed"] for step in record.steps] == [16, 16]
    used = record.server["settings"]["engine"]["max_batch_size"]
    assert record.chosen == {"engine.max_batch_size": used}
    assert "Ready: " in (tmp_path / "server-2.log").read_text()
    assert not any(KEY in file.read_text() for file in tmp_path.iterdir())
    assert not (own / "bills").exists()
