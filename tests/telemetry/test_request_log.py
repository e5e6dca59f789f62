import json
import resource

import pytest

from tokenlift.config.settings import parse_settings
from tokenlift.protocol.errors import SetupError
from tokenlift.protocol.request import Tenant
from tokenlift.telemetry.counts import Counts
from tokenlift.telemetry.request_log import RequestLog, check_folder
from tokenlift.telemetry.request_stats import RequestRecorder

SETTINGS = parse_settings({"request_log": {"max_bytes": 1024, "num_backups": 3}})


def write(file, ids, tenant="web", settings=SETTINGS):
    log, recorder = RequestLog(settings, "model", file), RequestRecorder(Counts(), SETTINGS.slo, [])
    for name in ids:
        stats = recorder.open(Tenant(tenant), 0.0)
        stats.id = name
        log.write(stats, 1.0)
    return log


def test_the_log_rotates_between_lines_and_keeps_the_latest(tmp_path):
    write(tmp_path / "new/requests.jsonl", range(100))
    files = sorted((tmp_path / "new").iterdir(), reverse=True)
    assert len(files) == 4 and all(file.stat().st_size <= 1024 for file in files)
    ids = [json.loads(line)["id"] for file in files for line in file.read_text().splitlines()]
    assert len(ids) > 6 and ids == list(range(100))[-len(ids) :]


def test_by_default_no_line_is_deleted_and_no_other_user_can_read_one(tmp_path):
    settings = parse_settings({"request_log": {"max_bytes": 1024}})
    write(tmp_path / "new/requests.jsonl", range(100), settings=settings)
    files = list((tmp_path / "new").iterdir())
    ids = [json.loads(line)["id"] for file in files for line in file.read_text().splitlines()]
    assert sorted(ids) == list(range(100))
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "new", *files])


def test_lines_that_a_full_disk_cut_short_are_written_whole_once_it_has_room(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenlift.telemetry.request_log.log.disabled", True)  # pytest's is a file
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        log = write(file := tmp_path / "log", range(3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [json.loads(line)["id"] for line in file.read_text().splitlines()] == [0]
    log.flush()
    assert [json.loads(line)["id"] for line in file.read_text().splitlines()] == [0, 1, 2]


def test_a_name_stays_text(tmp_path):
    write(tmp_path / "log", ["a"], tenant := 'é"\n%s\u2028{}')
    (line,) = (tmp_path / "log").read_text().splitlines()
    assert json.loads(line)["tenant"] == tenant


def test_a_line_that_cannot_be_written_goes_to_the_other_log(tmp_path, caplog):
    (tmp_path / "log").mkdir()
    write(tmp_path / "log", ["the-id"])
    assert "the-id" in caplog.text


def test_a_folder_that_cannot_be_made_is_reported_before_the_start(tmp_path):
    (tmp_path / "file").touch()

    def check(folder):
        check_folder(parse_settings({"request_log": {"folder": str(folder)}}).request_log)

    check(tmp_path / "not/yet")
    with pytest.raises(SetupError, match=r"request_log\.folder: .*file is no folder"):
        check(tmp_path / "file/logs")
