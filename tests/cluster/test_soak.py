"""Twenty thousand requests of every kind leave nothing behind."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client import Stream, eventually
from tests.cluster.conftest import PACED
from tests.generate import random_tokens
from tests.servers import serve_run

NUM_ROWS, NUM_REQUESTS, NUM_USERS = 48, 20_000, 64
PROXY, INGRESS = "haproxy -", "tokenlift:Ingress"
NAMES = [PROXY, INGRESS, "tokenlift:Scheduler", "tokenlift:Decoder"]


@pytest.fixture
def server(tiny_model):
    with serve_run(
        variables={"STEP_S": "0.002", "TOKEN_S": "0"},
        import_path=PACED,
        model={"id": str(tiny_model)},
        engine={"threads": 1, "max_batch_size": NUM_ROWS, "kv_cache_tokens": 8192},
        autoscaling={"max_replicas": 1},
    ) as started:
        started.wait_for_log("Ready: ")
        yield started


def send(server, seed):
    chance = random.Random(seed)
    prompt = random_tokens(chance.choice([1, 8, 40, 200]), chance.randrange(2000), 300)
    body = {"prompt": prompt, "max_tokens": chance.randint(1, 12)}
    kind = chance.randrange(10)
    if kind == 0:  # leaves before it has an answer
        server.send("/v1/completions", {**body, "max_tokens": 700, "ignore_eos": True}).close()
    elif kind == 1:  # leaves in the middle
        stream = Stream(server, {**body, "max_tokens": 700, "ignore_eos": True})
        eventually(lambda: stream.chunks)
        stream.leave()
    elif kind == 2:
        assert server.complete(**body, top_p=7).status == 400
    elif kind == 3:
        assert server.chat(f"number {seed}", stop="e", stream=True).chunks
    elif kind == 4:
        assert server.complete(**body, n=2, logprobs=2, echo=True).status == 200
    else:
        assert server.complete(**body, stream=kind > 6).status == 200


def num_connections(caller, listener):
    """Those that both ends hold open. One that either end has leaked is not among them."""
    calls = {(one.laddr, one.raddr) for one in caller.net_connections() if one.raddr}
    return sum((one.raddr, one.laddr) in calls for one in listener.net_connections())


def soak(server, seeds):
    """The memory and the descriptors of each process afterwards."""
    with ThreadPoolExecutor(NUM_USERS) as pool:
        list(pool.map(lambda seed: send(server, seed), seeds))
    # A grant or a row that was never freed would keep one of these waiting.
    probes = [
        Stream(server, {"prompt": "a", "max_tokens": 1000, "ignore_eos": True})
        for _ in range(NUM_ROWS)
    ]
    eventually(lambda: all(probe.chunks for probe in probes))
    assert not any(probe.has_ended for probe in probes)
    processes = {name: server.processes(name)[0] for name in NAMES}
    # HAProxy keeps some idle connections to the Ingress, never more than were in use at once.
    num_pooled = num_connections(processes[PROXY], processes[INGRESS])
    assert NUM_ROWS <= num_pooled <= NUM_ROWS + NUM_USERS
    sizes = {
        name: (p.memory_full_info().uss, p.num_fds() - num_pooled * (name in (PROXY, INGRESS)))
        for name, p in processes.items()
    }
    for probe in probes:
        probe.leave()
    return sizes


@pytest.mark.timeout(1200)
def test_memory_descriptors_and_grants_stay_flat(server):
    warm = soak(server, range(NUM_REQUESTS // 4))
    late = soak(server, range(NUM_REQUESTS // 4, NUM_REQUESTS))
    print({name: (warm[name], late[name]) for name in NAMES})
    for name in NAMES:
        assert late[name][0] < 1.1 * warm[name][0], name
        assert late[name][1] <= warm[name][1] + 2, name
    assert ": moving " not in server.log
