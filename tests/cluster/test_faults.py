"""Two Ingresses and two Decoders, and the death of each kind of process."""

import json

import jsonschema
import pytest

from tests.banned import has_phrase
from tests.client import Answer, Stream, eventually, joined, whole
from tests.cluster.conftest import PACED, Witnesses
from tests.cluster.paced import HANGS, KILLS, KILLS_LATER
from tests.dialects import CHAT, MESSAGES, RESPONSES, gist, greeting, read
from tests.schemas import Address
from tests.servers import serve_run

NUM_ROWS = 32
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def started(tiny_model):
    with serve_run(
        import_path=PACED,
        model={"id": str(tiny_model)},
        engine={"threads": 1, "max_batch_size": NUM_ROWS // 2},
        ingress={"replicas": 2},
        autoscaling={"min_replicas": 2},
        limits={"max_beam_width": 3},
        failover={"silence_timeout_s": 3, "step_timeout_s": 3},
    ) as server:
        server.wait_for_log("Ready: ")
        yield server


@pytest.fixture
def server(started):
    started.wait_for_decoders(2)
    return started


def num_moves(server):
    return server.log.count("request(s)")


def test_streams_outlive_their_decoder(server, undisturbed):
    witnesses, before = Witnesses(server, undisturbed).under_way(), num_moves(server)
    server.processes("tokenlift:Decoder")[0].kill()
    witnesses.check()
    assert num_moves(server) > before


def test_a_stream_in_each_dialect_outlives_its_decoder(server):
    asks = [
        (path, {**greeting(path, max_tokens=250), "seed": seed, "ignore_eos": True})
        for path in (CHAT, RESPONSES, MESSAGES)
        for seed in range(2)
    ]
    before = num_moves(server)
    connections = [server.send(path, {**body, "stream": True}) for path, body in asks]
    streams = [connection.getresponse() for connection in connections]
    starts = [b"".join(stream.readline() for _ in range(40)) for stream in streams]
    for decoder in server.processes("tokenlift:Decoder"):
        decoder.kill()
    for (path, body), stream, start in zip(asks, streams, starts, strict=True):
        answer = Answer(stream.status, stream.headers, (start + stream.read()).decode())
        calm = server.call(path, body)
        if path == CHAT:
            assert joined(answer.chunks) == whole(calm.json)
        else:
            assert gist(read(path, answer)) == gist(calm.json)
    assert num_moves(server) > before


def test_every_ingress_continues_a_response_that_another_stored(server):
    previous, lengths, ids = None, [], set()
    for _ in range(12):
        body = {**greeting(RESPONSES, max_tokens=2), "previous_response_id": previous}
        reply = read(RESPONSES, server.call(RESPONSES, {**body, "stream": True}))
        ids.add(previous := reply["id"])
        lengths.append(reply["usage"]["input_tokens"])
    assert lengths == sorted(set(lengths))
    logs = [file.read_text() for file in (server.home / "state").rglob("requests-*.jsonl")]
    assert sum(any(one in log for one in ids) for log in logs) == 2


def test_a_drafted_stream_outlives_its_decoder(server):
    ask = {**LONG, "max_tokens": 600, "seed": 1, "logit_bias": {"20": 100, "21": 100}}
    ask |= {"temperature": 0.3}
    streams, before = [Stream(server, ask) for _ in range(4)], num_moves(server)
    eventually(lambda: all(len(stream.chunks) > 10 for stream in streams))
    server.processes("tokenlift:Decoder")[0].kill()
    calm = server.complete(**ask).json
    assert [stream.result() for stream in streams] == [whole(calm)] * 4
    assert calm["usage"]["draft_tokens_details"]["accepted_tokens"] > 50
    assert num_moves(server) > before


def test_schemas_bans_and_beams_outlive_their_decoder(server):
    schema = {"type": "array", "items": Address.model_json_schema(), "minItems": 9, "maxItems": 9}
    letters = server.call("/tokenize", {"prompt": "abB"}).json["tokens"]
    ask = {"prompt": "a", "max_tokens": 1000, "logit_bias": dict.fromkeys(map(str, letters), 7)}
    asks = [
        {**ask, "seed": seed, "structured_outputs": {"json": schema}, "bad_words": ["ab"]}
        for seed in range(6)
    ]
    search = {**LONG, "max_tokens": 200, "use_beam_search": True, "n": 3}
    streams, before = [Stream(server, one) for one in asks], num_moves(server)
    searches = [server.send("/v1/completions", search) for _ in range(2)]
    eventually(lambda: all(len(stream.chunks) > 30 for stream in streams))
    assert not any(stream.has_ended for stream in streams)
    for decoder in server.processes("tokenlift:Decoder"):
        decoder.kill()
    results = [stream.result() for stream in streams]
    for ((text, finish),) in results:
        assert finish == "stop" and not has_phrase(text, ["ab"]) and has_phrase(text, ["ba"])
        jsonschema.validate(json.loads(text), schema)
    assert results[0] == whole(server.complete(**asks[0]).json)
    calm = whole(server.complete(**search).json)
    assert [whole(server.read(one).json) for one in searches] == [calm] * 2
    assert num_moves(server) > before


def test_a_decoder_that_is_stopped_and_continued_sends_no_token_twice(server, undisturbed):
    witnesses, before = Witnesses(server, undisturbed).under_way(), num_moves(server)
    decoder = server.processes("tokenlift:Decoder")[0]
    decoder.suspend()
    try:
        eventually(lambda: num_moves(server) > before)
    finally:
        decoder.resume()
    witnesses.check()
    server.wait_for_decoders(2)
    assert decoder.is_running()


def test_a_decoder_that_stays_frozen_is_replaced(server, undisturbed):
    witnesses = Witnesses(server, undisturbed).under_way()
    decoder = server.processes("tokenlift:Decoder")[0]
    decoder.suspend()
    witnesses.check()
    eventually(lambda: decoder not in server.processes("tokenlift:Decoder"), 120)


def test_a_step_that_hangs_costs_its_decoder_and_no_stream(server, undisturbed):
    witnesses = Witnesses(server, undisturbed).under_way()
    cause = Stream(server, {"prompt": HANGS, "seed": 1, "max_tokens": 9, "ignore_eos": True})
    witnesses.check()
    assert cause.result() == undisturbed(HANGS, 1, 9)
    assert "failover.step_timeout_s" in server.log


def test_a_request_that_kills_decoders_fails_alone(server, undisturbed):
    witnesses = Witnesses(server, undisturbed, count=4, length=100).under_way()
    assert "Decoders kept dying" in Stream(server, {"prompt": KILLS}).error()["message"]
    witnesses.check()


def test_a_request_that_kills_in_the_middle_of_its_reply_is_found_by_halves(server, undisturbed):
    witnesses = Witnesses(server, undisturbed, count=3, length=150).under_way()
    cause = Stream(server, {**LONG, "prompt": KILLS_LATER, "seed": 1})
    assert "Decoders kept dying" in cause.error()["message"] and len(cause.chunks) > 10
    witnesses.check()


def test_twelve_streams_outlive_three_kills_and_stay_batched(server, undisturbed):
    witnesses = Witnesses(server, undisturbed, count=12, length=400)

    def wait_until_all_go_on():
        lengths = [len(stream.chunks) + 30 for stream in witnesses.streams]
        pairs = list(zip(witnesses.streams, lengths, strict=True))
        eventually(lambda: all(len(stream.chunks) > length for stream, length in pairs), 120)
        assert not any(stream.has_ended for stream in witnesses.streams)

    for _ in range(3):
        wait_until_all_go_on()
        for decoder in server.processes("tokenlift:Decoder"):
            decoder.kill()
    wait_until_all_go_on()  # none has had to wait for another's end
    witnesses.check()


def test_the_schedulers_death_loses_no_request_running_or_queued(server, undisturbed):
    witnesses = Witnesses(server, undisturbed, count=NUM_ROWS + 20, length=150)
    eventually(lambda: sum(bool(one.chunks) for one in witnesses.streams) == NUM_ROWS)
    server.processes("tokenlift:Scheduler")[0].kill()
    witnesses.check()
    assert server.log.count("The Scheduler has started") == 2


def test_the_schedulers_death_empties_the_store_and_an_old_id_gets_a_404(server):
    def ask(previous=None):
        body = {**greeting(RESPONSES, max_tokens=2), "previous_response_id": previous}
        return server.call(RESPONSES, body)

    eventually(lambda: ask().json["store"])
    old = ask().json["id"]
    assert ask(old).status == 200
    server.processes("tokenlift:Scheduler")[0].kill()
    eventually(lambda: ask(old).status == 404, 120)
    assert ask(old).json["error"]["code"] == "previous_response_not_found"
    eventually(lambda: ask(ask().json["id"]).status == 200)


def test_an_ingresses_death_leaks_no_row(server):
    doomed = [Stream(server, LONG) for _ in range(2 * NUM_ROWS)]
    eventually(lambda: sum(bool(stream.chunks) for stream in doomed) == NUM_ROWS)
    server.processes("tokenlift:Ingress")[0].kill()
    eventually(lambda: any(stream.has_ended for stream in doomed))
    for stream in doomed:
        stream.leave()
    fresh = [Stream(server, LONG) for _ in range(NUM_ROWS)]
    eventually(lambda: all(stream.chunks for stream in fresh))
    # The dead Ingress's requests would have held their rows for 1,000 steps.
    assert max(len(stream.chunks) for stream in fresh) < 500
    for stream in fresh:
        stream.leave()


def test_streams_and_new_requests_outlive_serves_controller(server, undisturbed):
    witnesses = Witnesses(server, undisturbed).under_way()
    (controller,) = server.processes("ServeController")
    controller.kill()
    newcomers = Witnesses(server, undisturbed, count=4)
    witnesses.check()
    newcomers.check()
    eventually(lambda: server.processes("ServeController") not in ([], [controller]), 120)


def test_a_request_waits_out_decoders_that_are_killed_while_they_load(server):
    def num_starts():
        return server.log.count("tokenlift: Loading ")

    (marker := server.home / "killed at start").touch()
    before = num_starts()
    for decoder in server.processes("tokenlift:Decoder"):
        decoder.kill()
    eventually(lambda: server.call("/ready").status == 503)
    waiting = Stream(server, {"prompt": "a", "max_tokens": 5})
    try:
        eventually(lambda: num_starts() >= before + 3, 120)
    finally:
        marker.unlink()
    assert waiting.result()
    server.wait_for_decoders(2)


def test_when_no_decoder_can_start_requests_learn_why(server):
    (server.home / "no start").touch()
    for decoder in server.processes("tokenlift:Decoder"):
        decoder.kill()
    eventually(lambda: server.call("/ready").status == 503)
    answer = server.complete(stream=True)
    assert answer.status == 503 and "the device is on fire" in answer.json["error"]["message"]
    assert server.call("/health").status == 200
    (server.home / "no start").unlink()
    eventually(lambda: server.call("/ready").status == 200, 120)
    assert server.complete().status == 200
