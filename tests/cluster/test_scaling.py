"""The local cluster of cluster/local.py, whose worker nodes come and go with the Decoders."""

import contextlib
import itertools
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.client import eventually
from tests.cluster.conftest import PACED, Witnesses
from tests.generate import random_tokens
from tests.servers import ROOT, launch, write_config


@pytest.fixture(scope="module")
def server(tiny_model):
    def make_command(home, port):
        file = write_config(
            home,
            port,
            import_path=PACED,
            model={"id": str(tiny_model)},
            autoscaling={"min_replicas": 0, "upscale_delay_s": 2, "downscale_delay_s": 10},
        )
        return [sys.executable, ROOT / "cluster/local.py", file, "--idle", "3"]

    with launch(make_command) as started:
        started.wait_for_log("Ready: ")
        yield started
        assert started.stop() == []


def workers(server):
    found = []
    for process in server.processes("raylet/raylet "):
        with contextlib.suppress(psutil.NoSuchProcess):  # a node may end while it is looked at
            if "--head" not in process.cmdline():
                found.append(process)
    return found


def decoders_so_far(server):
    return set(re.findall(r"Decoder (\w+) takes requests", server.log))


def wait_for_size(server, count):
    server.wait_for_decoders(count)
    eventually(lambda: len(workers(server)) == count, 120)


@contextlib.contextmanager
def users(server, count, prompt_length):
    """Each sends one request after another. None may fail."""
    seeds, stop = itertools.count(), threading.Event()

    def user():
        while not stop.is_set():
            answer = server.complete(random_tokens(prompt_length, next(seeds), 300), max_tokens=4)
            assert answer.status == 200, answer.text

    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(user) for _ in range(count)]
        try:
            yield
        finally:
            stop.set()
        for one in running:
            one.result()


def test_from_zero_the_first_request_waits_and_is_served(server):
    wait_for_size(server, 0)
    assert server.call("/ready").status == 200
    assert server.complete().status == 200
    assert len(workers(server)) == 1


def test_a_flood_of_long_prompts_brings_a_second_node_which_goes_after_it(server):
    with users(server, 1, prompt_length=5):
        wait_for_size(server, 1)
        before = decoders_so_far(server)
        # They are far fewer than its rows: only their pending prefill can make them queue.
        with users(server, 24, prompt_length=900):
            wait_for_size(server, 2)
        wait_for_size(server, 1)
    assert len(decoders_so_far(server) - before) == 1
    assert ": moving " not in server.log


def test_streams_outlive_a_node(server, undisturbed):
    with users(server, 24, prompt_length=900):
        wait_for_size(server, 2)
    witnesses = Witnesses(server, undisturbed).under_way()
    node = workers(server)[0]
    for process in [node, *node.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    witnesses.check()
    assert ": moving " in server.log
