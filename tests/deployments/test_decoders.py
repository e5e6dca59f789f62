"""Two small Decoders, behind HAProxy and behind Serve's own proxy."""

import contextlib
import json
import re
import resource
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import tiny
from tests.client import Stream, eventually, joined, whole
from tests.servers import serve_run
from tokenlift.cli.ports import private_serve
from tokenlift.protocol.errors import SetupError

CONTEXT = 200_000
# It would run for far longer than any test waits, so a batch row that it leaks is missed.
ENDLESS = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "stream": True}
NUM_ROWS = 4


@pytest.fixture(scope="module", params=[True, False], ids=["fast path", "default proxy"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    tiny.save_model(folder, max_position_embeddings=CONTEXT, num_hidden_layers=8)
    with serve_run(
        fast_path=request.param,
        model={"id": str(folder)},
        engine={"threads": 1, "max_batch_size": NUM_ROWS // 2},
        autoscaling={"min_replicas": 2},
        scheduling={"max_queued": 30, "max_queue_wait_s": 1e9},
        limits={"max_output_tokens": CONTEXT},
    ) as started:
        started.wait_for_log("Ready: ")
        yield started


def open_streams(server, count):
    """Endless streams, each of which has had its first token."""
    connections = [server.send("/v1/completions", ENDLESS) for _ in range(count)]
    responses = [connection.getresponse() for connection in connections]
    assert [response.readline()[:6] for response in responses] == [b"data: "] * count
    return responses, connections


def close(*groups):
    for group in groups:
        for one in group:
            one.close()


def test_both_decoders_give_a_seed_the_same_text(server):
    def run(_):
        return joined(server.complete(seed=1, max_tokens=100, ignore_eos=True, stream=True).chunks)

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(run, range(48)))
    assert replies == [run(0)] * 48


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_leave_at_any_stage_free_their_rows(server, stream):
    decoding = open_streams(server, 2)
    prefilling = [
        server.send("/v1/completions", {**ENDLESS, "stream": stream, "prompt": [5 + i] * 100_000})
        for i in range(2)
    ]
    queued = [server.send("/v1/completions", {**ENDLESS, "stream": stream}) for _ in range(20)]
    for response in decoding[0] * 400:
        response.readline()
    close(queued, prefilling, *decoding)
    close(*open_streams(server, NUM_ROWS))


def test_a_client_that_sent_its_body_after_its_headers_is_seen_to_leave(server):
    body = json.dumps({**ENDLESS, "stream": False}).encode()
    headers = {"Content-Length": str(len(body))}
    connections = [server.send("/v1/completions", method="POST", headers=headers) for _ in "ab"]
    for connection in connections:
        assert server.complete().status == 200  # time passes
        connection.send(body)
    assert server.complete().status == 200
    close(connections)
    close(*open_streams(server, NUM_ROWS))


def test_a_stop_string_frees_the_row(server):
    for _ in range(2 * NUM_ROWS):
        assert (
            joined(server.call("/v1/completions", {**ENDLESS, "stop": "e"}).chunks)[0][1] == "stop"
        )
    close(*open_streams(server, NUM_ROWS))


def test_a_request_that_waits_in_one_decoder_moves_to_a_row_in_the_other(server):
    running = [Stream(server, ENDLESS) for _ in range(NUM_ROWS)]
    for _ in range(6):  # it waits in one of the two, and the row comes free in either
        eventually(lambda: all(stream.chunks for stream in running))
        running.append(Stream(server, ENDLESS))
        eventually(lambda: running[-1].status == 200)
        running.pop(0).leave()
    for stream in running:
        stream.leave()


def test_a_full_queue_answers_429(server):
    running = open_streams(server, NUM_ROWS)
    connections = [server.send("/v1/completions", ENDLESS) for _ in range(40)]

    def statuses():
        ready, _, _ = select.select([c.sock for c in connections], [], [], 0)
        return [sock.recv(12, socket.MSG_PEEK)[-3:] for sock in ready]

    # Each Decoder holds two beyond its rows, and thirty wait.
    eventually(lambda: statuses().count(b"429") >= 40 - 4 - 30)
    close(connections, *running)


def test_haproxy_forwards_to_no_port_that_another_server_could_take(server, tmp_path):
    if not server.processes("HAProxyManager"):
        pytest.skip("Serve's own proxy reaches a replica by its name")
    (file,) = server.home.glob("*/haproxy.cfg")
    used = {int(port) for port in re.findall(r"^ +server \S+ \S+:(\d+)", file.read_text(), re.M)}
    taken = {8500, *range(30_000, 31_000)}  # by a plain `serve run`
    with contextlib.ExitStack() as stack, contextlib.suppress(SetupError):
        while other := stack.enter_context(private_serve(tmp_path)):
            ends = "FALLBACK_PROXY_HTTP_PORT", "DIRECT_INGRESS_MAX_HTTP_PORT"
            taken.update(range(*(int(other[f"RAY_SERVE_{name}"]) for name in ends)))
    assert len(used) == 2 and len(taken) > 2000 and not used & taken


@contextlib.contextmanager
def full_disk(processes):
    """No file of theirs can grow. Unlike a small tmpfs, this needs no root."""
    limits = {process: process.rlimit(resource.RLIMIT_FSIZE) for process in processes}
    try:
        for process, (_, hard) in limits.items():
            process.rlimit(resource.RLIMIT_FSIZE, (0, hard))
        yield
    finally:
        for process, limit in limits.items():
            process.rlimit(resource.RLIMIT_FSIZE, limit)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the limits of other processes")
def test_a_full_disk_fails_no_request_and_loses_no_line_of_the_request_log(server):
    def logged():
        return {line["id"] for line in server.logged_requests()}

    with full_disk(server.processes("ServeReplica")):
        ids = {server.complete(max_tokens=2).json["id"] for _ in range(120)}
        assert len(ids) == 120 and not ids & logged()
    eventually(lambda: ids <= logged())


def test_a_lost_ingress_frees_its_rows(server):
    running = open_streams(server, NUM_ROWS)
    long = {**ENDLESS, "prompt": [5] * 100_000}  # each grant to these would idle a Decoder
    queued = [server.send("/v1/completions", long) for _ in range(24)]
    for response in running[0] * 400:
        response.readline()
    (ingress,) = server.processes("tokenlift:Ingress")
    ingress.kill()
    close(queued, *running)
    eventually(lambda: server.processes("tokenlift:Ingress") not in ([], [ingress]), 60)
    eventually(lambda: server.call("/ready").status == 200, 60)
    close(*open_streams(server, NUM_ROWS))


def test_a_lost_decoders_streams_go_on_with_the_same_text(server):
    ask = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True}
    asks = [{**ask, "seed": seed} for seed in range(NUM_ROWS)]
    streams = [Stream(server, one) for one in asks]
    eventually(lambda: all(stream.chunks for stream in streams))
    server.processes("tokenlift:Decoder")[0].kill()
    assert [stream.result() for stream in streams] == [
        whole(server.complete(**a).json) for a in asks
    ]
    assert "moving 2 request(s)" in server.log
