"""Which NUMA nodes this process may run on, and on which of them each kernel thread belongs."""

import os
from collections import defaultdict
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")


def cpus_by_node() -> dict[int, list[int]]:
    """Empty on a system that doesn't say."""
    affinity = getattr(os, "sched_getaffinity", None)
    nodes = defaultdict(list)
    for cpu in sorted(affinity(0)) if affinity else []:
        for link in (_CPUS / f"cpu{cpu}").glob("node[0-9]*"):
            nodes[int(link.name.removeprefix("node"))].append(cpu)
    return dict(sorted(nodes.items()))


def cpus_of_each_thread(num_threads: int) -> list[list[int]]:
    """Gives each node a run of neighbouring threads, in proportion to its cores.

    It is empty where threads should run anywhere: on one node, or where other Decoders have room
    beside this one. Each of those would choose the same nodes, and could overload them.
    """
    nodes = list(cpus_by_node().values())
    if len(nodes) < 2:
        return []
    of_each_core = [cpus for cpus in nodes for _ in range(_num_cores(cpus))]
    if 2 * num_threads <= len(of_each_core):
        return []
    return [of_each_core[index * len(of_each_core) // num_threads] for index in range(num_threads)]


def _num_cores(cpus: list[int]) -> int:
    files = (_CPUS / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus)
    return len({file.read_text() if file.exists() else file for file in files})
