"""Random faults under mixed load, and then the loss of the head. CHAOS_SEED picks other faults."""

import contextlib
import itertools
import json
import os
import random
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.client import Client, Stream, eventually
from tests.cluster import resilient
from tests.cluster.conftest import PACED, Witnesses
from tests.generate import random_tokens
from tests.metrics import Metrics
from tests.schemas import Address
from tests.servers import launch, write_config

SEED = int(os.getenv("CHAOS_SEED", "0"))
SILENCE_S, NUM_USERS = 3, 10
VICTIMS = ["tokenlift:Decoder", "tokenlift:Decoder", "tokenlift:Scheduler", "ServeController"]
ADDRESSES = {"type": "array", "items": Address.model_json_schema(), "minItems": 3, "maxItems": 3}
TOOL = {"type": "function", "function": {"name": "post", "parameters": Address.model_json_schema()}}


@pytest.fixture(scope="module")
def cluster(tiny_model):
    def make_command(home, port):
        file = write_config(
            home,
            port,
            import_path=PACED,
            model={"id": str(tiny_model)},
            engine={"threads": 1, "max_batch_size": 8, "kv_cache_tokens": 16_384},
            ingress={"replicas": 2, "node_resource": "front"},
            autoscaling={"min_replicas": 2, "max_replicas": 2},
            scheduling={"max_queue_wait_s": 600},
            breaker={"enabled": False},  # it would change the text of a reply that had to wait
            failover={"silence_timeout_s": SILENCE_S},
            request_log={"folder": "~/bills"},
        )
        config = yaml.safe_load(file.read_text())
        config["applications"][0]["deployments"] = [{"name": "Ingress", "max_replicas_per_node": 1}]
        file.write_text(yaml.safe_dump(config))
        return [sys.executable, resilient.__file__, file]

    with launch(make_command, RAY_AUTH_MODE="token") as started:
        started.wait_for_log("Ready: ")
        yield started


@pytest.fixture(scope="module")
def fronts(cluster):
    ports = re.findall(r"A front node listens on (\d+)", cluster.log)
    wait_until_whole(clients := [Client(int(port)) for port in ports])
    assert len(clients) == 2
    return clients


def wait_until_whole(clients):
    def is_whole(client):
        with contextlib.suppress(OSError, AssertionError):
            return (metrics := Metrics(client))("decoders") == metrics("ingresses") == 2

    eventually(lambda: all(map(is_whole, clients)), 120, pause_s=0.5)


def mixed_requests():
    """Plain, drafted, constrained and tool-calling requests, streamed and whole."""
    for seed in range(6):
        options = {"seed": seed, "max_tokens": 120, "stream": seed != 0}
        options |= {"stream_options": {"include_usage": True}} if seed else {}
        text = {**options, "prompt": random_tokens(10 + 60 * seed, seed, 300)}
        chat = {**options, "messages": [{"role": "user", "content": f"Post it to {seed}"}]}
        yield "/v1/completions", {**text, "ignore_eos": True, "n": 1 + seed % 2}
        yield "/v1/completions", {**text, "temperature": 0.3, "logit_bias": {"20": 99, "21": 99}}
        yield "/v1/completions", {**text, "structured_outputs": {"json": ADDRESSES}}
        yield "/v1/chat/completions", {**chat, "tools": [TOOL], "tool_choice": "required"}


def reply_to(client, path, body):
    """What each choice says, however it was cut into chunks, and the number of tokens."""
    answer = client.call(path, body)
    assert answer.status == 200, answer.text
    chunks, said = answer.chunks if body["stream"] else [answer.json], {}
    assert "error" not in chunks[-1], chunks[-1]
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        part = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        calls = [text for call in part.get("tool_calls", []) for text in call["function"].values()]
        texts = [said.get(choice["index"]), part.get("content"), *calls, choice["finish_reason"]]
        said[choice["index"]] = "".join(filter(None, texts))
    return said, chunks[-1]["usage"]["completion_tokens"]


def cause_faults(cluster, chance):
    """Each victim is killed twice and frozen twice. Faults overlap."""
    faults, thaws = list(itertools.product(VICTIMS, ["kill", "freeze"] * 2)), []
    for name, how in chance.sample(faults, len(faults)):
        time.sleep(chance.uniform(2, 7))
        eventually(lambda name=name: cluster.processes(name), 120, pause_s=0.5)
        victims, which, frozen_s = cluster.processes(name), chance.random(), chance.uniform(1, 8)
        victim = victims[int(which * len(victims))]
        print(f"{time.strftime('%X')}: {how} {name} {victim.pid} ({frozen_s:.1f} s if frozen)")
        if how == "kill":
            signal_if_alive(victim.kill)
        else:
            signal_if_alive(victim.suspend)
            thaws.append(threading.Timer(frozen_s, signal_if_alive, [victim.resume]))
            thaws[-1].start()
    for thaw in thaws:
        thaw.join()


def signal_if_alive(send):
    with contextlib.suppress(psutil.NoSuchProcess):
        send()


@pytest.mark.timeout(900)
def test_random_faults_change_no_reply_and_no_count(cluster, fronts):
    requests, is_over = list(mixed_requests()), threading.Event()

    def user(number):
        chance, num_tokens = random.Random(f"{SEED} {number}"), []
        while not is_over.is_set():
            index = chance.randrange(len(requests))
            assert reply_to(chance.choice(fronts), *requests[index]) == calm[index], requests[index]
            num_tokens.append(calm[index][1])
        return num_tokens

    with ThreadPoolExecutor(NUM_USERS) as pool:
        calm = list(pool.map(lambda request: reply_to(fronts[0], *request), requests))
        assert calm[-1][0][0].startswith("post{") and calm[-2][0][0].startswith("[{")
        users = [pool.submit(user, number) for number in range(NUM_USERS)]
        try:
            cause_faults(cluster, random.Random(SEED))
            wait_until_whole(fronts)
        finally:
            is_over.set()
    num_tokens = [count for _, count in calm] + [count for one in users for count in one.result()]

    def counts(client):
        metrics = Metrics(client)
        names = "requests_total", "output_tokens_total", "requests_waiting", "requests_running"
        return [metrics("requests_total", outcome="completed"), *map(metrics, names)]

    expected = [len(num_tokens), len(num_tokens), sum(num_tokens), 0, 0]
    eventually(lambda: all(counts(client) == expected for client in fronts))
    files = (cluster.home / "bills").iterdir()
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert Counter(line["output_tokens"] for line in lines) == Counter(num_tokens)
    print(f"{len(num_tokens)} replies, {Metrics(fronts[0])('failovers_total')} failovers")
    assert Metrics(fronts[0])("failovers_total") > 0


@pytest.mark.timeout(900)
def test_the_heads_loss_cuts_only_its_own_connections(cluster, fronts, undisturbed):
    wait_until_whole([cluster, *fronts])
    replicas = cluster.processes("tokenlift:Ingress") + cluster.processes("tokenlift:Decoder")
    (head,), (driver,) = cluster.processes("ray start --head"), cluster.processes("serve run")
    doomed = [driver, head, *head.children(recursive=True)]

    @contextlib.contextmanager
    def streams_through_the_fronts(length):
        groups = [Witnesses(front, undisturbed, 4, length).under_way() for front in fronts]
        yield
        for group in [group.under_way() for group in groups]:
            group.check()

    def check_that_new_requests_are_served(seconds):
        for _ in range(seconds // 5):
            for front in fronts:
                Witnesses(front, undisturbed, count=2, length=20).check()
                assert [front.call(path).status for path in ("/ready", "/-/healthz")] == [200, 200]
            time.sleep(5)

    cut = Stream(cluster, {"prompt": "a", "max_tokens": 1000, "ignore_eos": True})
    eventually(lambda: cut.chunks)
    with streams_through_the_fronts(300):  # a lost machine falls silent
        for process in doomed:
            signal_if_alive(process.suspend)
    check_that_new_requests_are_served(seconds=15)
    with streams_through_the_fronts(300):
        for process in doomed:
            signal_if_alive(process.kill)
    eventually(lambda: cut.has_ended)
    assert not cut.is_done
    check_that_new_requests_are_served(seconds=30)  # in all, past Ray's usual timeout of a minute
    assert not cluster.processes("gcs_server") and not cluster.processes("ServeController")

    with streams_through_the_fronts(1000):
        (cluster.home / "new head").touch()
    wait_until_whole([cluster, *fronts])
    assert len(replicas) == 4 and all(one.is_running() for one in replicas)

    # The new head replaces a lost Decoder, as the old one did.
    (lost := cluster.processes("tokenlift:Decoder")[0]).kill()
    eventually(lambda: len(set(cluster.processes("tokenlift:Decoder")) - {lost}) == 2, 120, 0.5)
    wait_until_whole(fronts)
