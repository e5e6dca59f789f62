"""`bench` leaves the user's files as they are."""

import pytest

from tests.bench.mock import Mock
from tokenlift.bench.record import read_record

SMALL = "--requests 1 --prompt-tokens 20 --output-tokens 3"
MINE = '"mine"'


def put(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(MINE)
    return file


@pytest.mark.parametrize("command", [SMALL, f"capacity {SMALL}", "context --bands 99", "quality"])
@pytest.mark.parametrize("name", ["record.json", "report.html", "plot.svg", "2/plot.svg", "1"])
def test_a_file_in_the_way_is_refused_before_any_request(bench, tmp_path, command, name):
    file, mocks = put(tmp_path / "out" / name), [Mock(), Mock()]
    run = bench(mocks, command, tmp_path / "out")
    assert run.status == 1 and f"{file} exists already" in run.err
    assert file.read_text() == MINE and not any(mock.seen for mock in mocks)


@pytest.mark.parametrize("name", ["report.html", "server-1.yaml", "server-2.log"])
def test_a_sweep_is_refused_before_any_server_starts(bench, tmp_path, name):
    file = put(tmp_path / "out" / name)
    run = bench(pytest.fail, f"sweep {SMALL} --set engine.max_batch_size=1,2", file.parent)
    assert run.status == 1 and f"{file} exists already" in run.err and file.read_text() == MINE


def test_a_link_is_neither_followed_nor_removed(bench, tmp_path):
    (link := tmp_path / "record.json").symlink_to(tmp_path / "elsewhere")
    assert bench(Mock(), SMALL, tmp_path).status == 1
    assert link.is_symlink() and not link.exists()


def test_a_file_that_appears_during_the_run_stays_and_so_does_the_record(bench, tmp_path):
    file = tmp_path / "out/report.html"
    run = bench(Mock(fault=lambda *_: put(file) and None), SMALL, file.parent)
    assert run.status == 0 and file.read_text() == MINE
    assert str(record := file.parent / "run/record.json") in run.err
    assert read_record(record).requests["completed"] == 1


def test_other_files_are_no_obstacle_and_the_users_empty_folder_stays(bench, tmp_path):
    file = put(tmp_path / "out/notes.txt")
    assert bench(Mock(), SMALL, file.parent).status == 0 and file.read_text() == MINE
    (empty := tmp_path / "empty").mkdir()
    assert bench(Mock(keys=("k",)), SMALL, empty).status == 1 and empty.is_dir()
