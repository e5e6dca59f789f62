import itertools

import numpy as np
import pytest

from tokenlift.bench.schedule import Schedule
from tokenlift.bench.trace import read_trace
from tokenlift.bench.workload import BUILT_IN, load_workload
from tokenlift.protocol.errors import SetupError

TRACE = "time_s,prompt_tokens,output_tokens,tenant\n0,1200,8,Zoë\n1.25,30,16,b\n"


def calls(name=None, **flags):
    return list(Schedule(load_workload(name, flags)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_seed_decides_a_built_in_workload(name):
    assert calls(name) == calls(name) != calls(name, seed=1)


def test_lengths_follow_their_distribution():
    skewed = {"median": 100, "p95": 400, "max": 600}
    drawn = calls(requests=5000, prompt_tokens=skewed, output_tokens="3-5")
    lengths = [call.prompt_tokens for call in drawn]
    assert np.percentile(lengths, [50, 95, 100]) == pytest.approx([100, 400, 600], rel=0.06)
    assert {call.output_tokens for call in drawn} == {3, 4, 5}


@pytest.mark.parametrize("burst", [1, 4])
def test_arrivals_are_poisson_at_the_rate(burst):
    times = [call.at_s for call in calls(rate=10, burst=burst, duration_s=2000)]
    assert len(times) == pytest.approx(20_000, rel=0.05)
    assert {len(list(group)) for _, group in itertools.groupby(times)} == {burst}
    gaps = np.diff(times[::burst])
    assert gaps.std() == pytest.approx(gaps.mean(), rel=0.05)


def test_a_flag_replaces_what_it_conflicts_with():
    workload = load_workload("bursty", {"concurrency": "3", "duration_s": "5", "tpot_ms": "9"})
    assert (workload.rate, workload.requests, workload.concurrency) == (None, None, 3)
    assert (workload.slo.ttft_ms, workload.slo.tpot_ms) == (1500, 9)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_workload_from_windows_finds_its_trace(tmp_path, encoding):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/t.csv").write_text(TRACE, encoding, newline="\r\n")
    (tmp_path / "w.yaml").write_text("trace: data\\t.csv\nspeed: 2\n", encoding, newline="\r\n")
    played = [(c.at_s, c.prompt_tokens, c.tenant) for c in calls(str(tmp_path / "w.yaml"))]
    assert played == [(0, 1200, "Zoë"), (0.625, 30, "b")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concurency: 8", "Did you mean concurrency"),
        ("rate: 1,5", "rate: .*'1,5'"),
        ("rate: 1\nconcurrency: 2", "not both"),
        ("rate: 1\nrate: 2", "set twice"),
        ("prompt_tokens: 0", "prompt_tokens: .*greater than 0"),
        ("prompt_tokens: {median: 9}", "needs a median, and a p95"),
        ("slo:\n\tttft_ms: 1", "not valid YAML"),
        ("tenants: [{name: a, api_key_env: sk-1}]", "not the key itself.$"),
        ("", "must hold keys and values"),
    ],
)
def test_a_wrong_workload_is_explained(tmp_path, text, message):
    (file := tmp_path / "w.yaml").write_text(text)
    with pytest.raises(SetupError, match=message):
        load_workload(str(file), {})


@pytest.mark.parametrize(
    "text",
    [
        TRACE,
        "sep=;\nTime (s);Prompt Tokens;Output Tokens;Tenant\n0;1.200;8;Zoë\n1,25;30;16,0;b\n;;;\n",
        'Mine\n\ntime_s,prompt_tokens,output_tokens,tenant,\n0,"1,200",8,Zoë,\n\n1.25, 30,16, b\n',
        "n\ttime_ms\tinput_tokens\toutput_tokens\ttenant\r1\t2250\t30\t16\tb\r2\t1000\t1200\t8\tZoë",
        "TIMESTAMP,ContextTokens,GeneratedTokens,tenant\n2026-01-31 23:59:59,1200,8,Zoë\n"
        "2026-02-01T01:00:00.25+01:00,30,16,b\n",
        '{"time_s": 0, "prompt_tokens": 1200.0, "output_tokens": "8", "tenant": "Zoë"}\r\n\r\n'
        '{"time_s": 1.25, "prompt_tokens": 30, "output_tokens": 16, "tenant": "b", "x": 1}',
    ],
)
def test_a_trace_is_the_same_however_it_was_saved(tmp_path, text):
    (file := tmp_path / "t.txt").write_bytes(text.encode())
    assert read_trace(file) == [(0, 1200, 8, None, "Zoë", None), (1.25, 30, 16, None, "b", None)]


@pytest.mark.parametrize(
    "times",
    [
        ("31/01/2026 23:59:59", "01/02/2026 00:00:00.25"),
        ("31.01.2026 23:59:59", "01.02.2026 00:00:00,25"),
        ("1/31/2026 11:59:59 PM", "2/1/2026 12:00:00.25 am"),
        ("1/31/26 23:59:59", "2/1/26 0:00:00.25"),
        ("2026/01/31 23:59:59", "2026/02/01 00:00:00.25"),
        ("2026-01-31 23:59:59 UTC", "2026-02-01 00:00:00.25 UTC"),
        ("31 JAN 2026 23:59:59", "February 1, 2026 00:00:00.25"),
        ("Sat Jan 31 2026 23:59:59 GMT+0000", "Sun Feb 01 2026 01:00:00.25 GMT+0100"),
    ],
)
def test_the_dates_of_a_trace_are_all_read_in_one_order(tmp_path, times):
    (file := tmp_path / "t.csv").write_text("Time;Label\n{};a\n{};b\n".format(*times))
    assert [(row.time_s, row.label) for row in read_trace(file)] == [(0, "a"), (1.25, "b")]


@pytest.mark.parametrize(
    "text",
    [
        'prompt\n"time, label; kind"\n',
        'Tenant;acme\n\nTime, s;Prompt\n0,5;"time, label; kind"\n',
        'My trace; the first, of many\nprompt|"Time\n(s)"\ntime, label; kind|0\n',
        'a;b|c,prompt\n1,"time, label; kind"\n',
        '"a;b","prompt"\n"1","time, label; kind"\n',
    ],
)
def test_delimiters_in_titles_names_and_prompts_do_not_mislead(tmp_path, text):
    (file := tmp_path / "t.csv").write_text(text)
    assert [row.prompt for row in read_trace(file)] == ["time, label; kind"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TRACE.encode("cp1252"), "not text in UTF-8"),
        (b"PK\x03\x04\0\0", "not text in UTF-8"),
        (b"time_s;prompt_tokens\n1,500;4\n", "line 2: time_s '1,500' can be read in two ways"),
        (b"time_s,prompt_tokens\n0,5,4\n", "line 2 has more cells"),
        (b"time_s,prompt_tokens\n0,4\n,4\n", "line 3: either every request has a time"),
        (b"time_s,prompt_tokens\n0,#N/A\n", "line 2: prompt_tokens must be a plain number"),
        (b"time_s,prompt_tokens\n0,2.5\n", "whole number"),
        (b"timestamp,prompt_tokens\n01/02/2026 10:00,4\n", "is no time like"),
        (b"timestamp\n01/02/2026 10:00\n02/02/2026 10:00\n", "line 2: .*read in two ways"),
        (b"timestamp\n26/01/31 10:00\n", "read in two ways"),
        (b"timestamp\n01 02 2026 10:00\n13 02 2026 10:00\n", "read in two ways"),
        (b"timestamp\n13/02/2026 10:00\n02/14/2026 10:00\n", "no one order of day, month"),
        (b"timestamp\n30/02/2026 10:00\n", "not a valid date"),
        (b"timestamp\n23:59:59\n00:00:01\n", "no full date"),
        (b"timestamp\n1 Nov 2026 01:30 EDT\n", "time zone EDT has no offset"),
        (b"timestamp,prompt_tokens\n1700,4\n", "name its unit"),
        (b"time_s,output_toks\n0,4\n", "rename it to output_tokens"),
        (b"time_s,prompt_tokens\n", "no request"),
        (b"0,4,4\n", "no header"),
        (b'[{"time_s": 0}]', "line 1 is not one JSON object"),
    ],
)
def test_a_trace_that_could_be_misread_is_refused_with_the_cause(tmp_path, data, message):
    (file := tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(SetupError, match=message):
        read_trace(file)
