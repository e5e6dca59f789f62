"""`tokenlift bench sweep`, with the servers that it starts."""

import psutil

from tests.servers import BIN, launch
from tokenlift.bench.record import read_record


def test_a_sweep_measures_each_point_on_a_server_that_it_then_stops(tiny_model, tmp_path):
    line = (
        f"bench sweep --model {tiny_model} --set engine.max_batch_size=1,4 --concurrency 4 "
        f"--prompt-tokens 20 --output-tokens 20 --ttft-ms 60000 --tpot-ms 9000 --out {tmp_path}"
    )
    with launch(lambda home, port: [BIN / "tokenlift", *line.split()]) as sweep:
        sweep.wait_for_log("Warming up")
        started = sweep.processes()
        assert sweep.process.wait(240) == 0
    _, alive = psutil.wait_procs(started, timeout=15)
    assert started and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    record = read_record(tmp_path)
    assert [step.requests["completed"] for step in record.steps] == [16, 16]
    used = record.server["settings"]["engine"]["max_batch_size"]
    assert record.chosen == {"engine.max_batch_size": used}
