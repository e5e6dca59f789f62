"""The cores, memory and GPUs that this process may use."""

import contextlib
import importlib.util
import os
import runpy
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml


@dataclass(frozen=True)
class Machine:
    num_cores: int  # physical: a second thread on a core adds no arithmetic
    num_cpus: int  # logical, as Ray counts them
    available_bytes: int
    num_gpus: int = 0
    gpu_bytes: int | None = None  # of the smallest, where that is known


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
    gpus = _gpus()
    num_gpus = len(gpus) if (names := _visible_gpus()) is None else min(len(gpus), len(names))
    return Machine(num_cores, num_cpus, available, num_gpus, min(gpus)[0] if gpus else None)


def suits_cuda() -> bool:
    """Whether torch was built for CUDA, and no GPU here is too old for bfloat16. Loads no torch."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin):
        return False
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    return bool(version.get("cuda")) and all(generation >= 8 for _, generation in _gpus())


def _visible_gpus() -> set[str] | None:
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if names is None else set(names.split(",")) - {"", "-1"}


def _gpus() -> list[tuple[int, int]]:
    """The memory, and the major number of the compute capability, of each visible one.

    Where none is known to be visible, as in a Ray task that asked for none, of all.
    """
    found = {}
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # one broken card hides no other
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                found[str(index), pynvml.nvmlDeviceGetUUID(device)] = (
                    pynvml.nvmlDeviceGetMemoryInfo(device).total,
                    pynvml.nvmlDeviceGetCudaComputeCapability(device)[0],
                )
    visible = _visible_gpus() or set()
    return [gpu for names, gpu in found.items() if visible & set(names)] or list(found.values())


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _numbers(file: Path) -> list[int]:
    """Empty where the file is missing or sets no limit."""
    words = _words(file)
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
