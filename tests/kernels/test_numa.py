"""Where the CPU back end's memory and threads are placed."""

import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tokenlift_kernels import _native, memory, numa
from tokenlift_kernels.cpu import CpuBackend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux places them.")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes a machine as Linux does, from the node and the core of each CPU."""

    def describe(nodes, cores, allowed=None):
        for cpu, (node, core) in enumerate(zip(nodes, cores, strict=True)):
            (tmp_path / f"cpu{cpu}/node{node}").mkdir(parents=True)
            (tmp_path / f"cpu{cpu}/topology").mkdir()
            siblings = ",".join(str(other) for other, own in enumerate(cores) if own == core)
            (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings)
        monkeypatch.setattr(numa, "_CPUS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed or range(len(nodes)))

    return describe


@pytest.fixture
def policy_of():
    """As the kernel reports it. It leaves out a node that the machine lacks, so one will do."""
    if not _native.interleave(np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8), [0]):
        pytest.skip("This system lets no process choose its NUMA nodes.")

    def find(array):
        lines = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
        return [words[1] for words in lines if int(words[0], 16) <= array.ctypes.data][-1]

    return find


def test_only_the_nodes_of_the_allowed_cpus_count(machine):
    machine([0, 0, 1, 10, 2], range(5), allowed={3, 1, 2, 7})
    assert numa.cpus_by_node() == {0: [1], 1: [2], 10: [3]}


def test_neighbouring_threads_share_a_node_unless_another_decoder_has_room(machine):
    machine([0, 0, 0, 0, 1, 1] * 2, [*range(6)] * 2)
    first, second = [0, 1, 2, 3, 6, 7, 8, 9], [4, 5, 10, 11]
    assert numa.cpus_of_each_thread(6) == [first] * 4 + [second] * 2
    assert numa.cpus_of_each_thread(12) == [first] * 8 + [second] * 4
    assert numa.cpus_of_each_thread(4) == [first] * 3 + [second]
    assert numa.cpus_of_each_thread(3) == []


def test_threads_run_anywhere_on_one_node(machine):
    machine([0] * 4, range(4))
    assert numa.cpus_of_each_thread(4) == []


@pytest.mark.parametrize(("nodes", "policy"), [([0], "default"), ([0, 1], "interleave:0")])
def test_memory_is_interleaved_over_several_nodes(policy_of, nodes, policy):
    assert policy_of(memory.Arena(nodes)(1000)).startswith(policy)


@pytest.mark.parametrize(("num_threads", "policy"), [(1, "interleave:0"), (2, "default")])
def test_weights_are_left_to_the_first_touch_where_threads_stay_on_their_nodes(
    machine, policy_of, num_threads, policy
):
    affinity = os.sched_getaffinity
    if not affinity(0) >= {0, 1}:
        pytest.skip("This needs CPUs 0 and 1.")
    machine([0, 1], [0, 1])
    before = set(Path("/proc/self/task").iterdir())
    backend = CpuBackend(num_threads)
    workers = set(Path("/proc/self/task").iterdir()) - before
    assert [affinity(int(one.name)) for one in workers] == [{1}] * (num_threads - 1)
    assert policy_of(backend.matrix(torch.ones(4, 4)).panels).startswith(policy)
