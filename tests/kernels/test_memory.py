"""Where the CPU back end's memory is placed."""

import mmap
from pathlib import Path

import numpy as np
import pytest

from tokenlift_kernels import _native, memory


def policy_of(array):
    """As the kernel reports it, for the mapping that holds the array."""
    lines = [line.split() for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    return [words[1] for words in lines if int(words[0], 16) <= array.ctypes.data][-1]


def test_only_the_nodes_of_the_allowed_cpus_count(tmp_path):
    for cpu, node in enumerate([0, 0, 1, 10]):
        (tmp_path / f"cpu{cpu}" / f"node{node}").mkdir(parents=True)
    assert memory.numa_nodes([0, 1], tmp_path) == [0]
    assert memory.numa_nodes([3, 1, 2], tmp_path) == [0, 1, 10]
    assert memory.numa_nodes([7], tmp_path) == []


@pytest.mark.parametrize(("nodes", "policy"), [([0], "default"), ([0, 1], "interleave:0")])
def test_memory_is_interleaved_when_threads_run_on_several_nodes(monkeypatch, nodes, policy):
    """The kernel leaves out a node that the machine lacks, so this runs on one node too."""
    if not _native.interleave(np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8), [0]):
        pytest.skip("This system lets no process choose its NUMA nodes.")
    monkeypatch.setattr(memory, "numa_nodes", lambda cpus: nodes)
    assert policy_of(memory.Arena()(1000)).startswith(policy)
