"""The cores, memory and GPUs that this process may use."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from tokenlift.config.gpus import find_gpus


@dataclass(frozen=True)
class Machine:
    num_cores: int  # physical: a second thread on a core adds no arithmetic
    num_cpus: int  # logical, as Ray counts them
    available_bytes: int
    num_gpus: int = 0
    gpu_bytes: int | None = None  # of the smallest, where that is known
    gpu_fault: str | None = None  # why its GPUs can't be used


def this_machine(cgroup: Path = Path("/sys/fs/cgroup")) -> Machine:
    affinity = getattr(os, "sched_getaffinity", None)
    num_cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    quota = _numbers(cgroup / "cpu.max") or (
        _numbers(cgroup / "cpu/cpu.cfs_quota_us") + _numbers(cgroup / "cpu/cpu.cfs_period_us")
    )
    if len(quota) == 2:
        num_cpus = min(num_cpus, max(1, quota[0] // quota[1]))

    available = psutil.virtual_memory().available
    for folder, limit_file, in_use in [
        (cgroup, "memory.max", "anon"),
        (cgroup / "memory", "memory.limit_in_bytes", "total_rss"),
    ]:
        if limit := _numbers(folder / limit_file):
            # The page cache counts against the limit too, but gives way.
            words = _words(folder / "memory.stat")
            used = int(dict(zip(words[::2], words[1::2], strict=True)).get(in_use, 0))
            available = min(available, limit[0] - used)
    num_cores = min(num_cpus, psutil.cpu_count(logical=False) or num_cpus)
    return Machine(num_cores, num_cpus, available, *find_gpus())


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _numbers(file: Path) -> list[int]:
    """Empty where the file is missing or sets no limit."""
    words = _words(file)
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
