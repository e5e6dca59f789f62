"""A Decoder of two shards, through a real `serve run`."""

import psutil
import pytest

from tests.client import Stream, eventually, whole
from tests.cluster.conftest import PACED
from tests.generate import generate, random_tokens, request
from tests.servers import serve_run

SHARD = "ray::Shard"


@pytest.fixture(scope="module")
def server(tiny_model):
    model = {"id": str(tiny_model), "dtype": "float32", "tensor_parallel": 2}
    with serve_run(import_path=PACED, model=model, engine={"threads": 1}) as started:
        started.wait_for_log("Ready: ")
        yield started
        assert started.stop() == []


def test_two_shards_give_the_logprobs_of_one(server, make_engine):
    one = request(0, random_tokens(50, 1), 20, num_logprobs=0)
    (expected,) = generate(make_engine(dtype="float32"), [one])
    ask = {"max_tokens": 20, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    found = server.complete(list(one.prompt), **ask).json["choices"][0]["logprobs"]
    wanted = [logprobs.chosen for logprobs in expected.logprobs]
    assert found["token_logprobs"] == pytest.approx(wanted, abs=1e-4)
    assert server.call("/server_info").json["tensor_parallel"] == 2


@pytest.mark.parametrize("victim", [SHARD, "tokenlift:Decoder"])
def test_a_shards_death_loses_no_stream_and_leaves_no_process(server, victim):
    server.wait_for_decoders(1)
    old = [*server.processes(SHARD), *server.processes("tokenlift:Decoder")]
    asks = [{"prompt": "a", "max_tokens": 150, "ignore_eos": True, "seed": n} for n in range(4)]
    streams = [Stream(server, ask) for ask in asks]
    eventually(lambda: all(len(stream.chunks) > 10 for stream in streams))
    assert len(old) == 2 and not any(stream.has_ended for stream in streams)
    server.processes(victim)[0].kill()
    results = [stream.result() for stream in streams]
    calm = [server.send("/v1/completions", ask) for ask in asks]
    assert results == [whole(server.read(one).json) for one in calm]
    assert psutil.wait_procs(old, timeout=10)[1] == []


def test_an_idle_decoder_goes_with_its_shard(server):
    server.wait_for_decoders(1)
    (decoder,) = server.processes("tokenlift:Decoder")
    server.processes(SHARD)[0].kill()
    assert psutil.wait_procs([decoder], timeout=30)[1] == []
    server.wait_for_log("Shard 1 has ended")
    assert server.complete().status == 200
