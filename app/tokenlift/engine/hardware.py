"""What a Decoder runs on, and how much of its memory is taken."""

import contextlib
import platform
import re
from pathlib import Path

import psutil

from tokenlift.engine.utilization import nvml_device
from tokenlift.protocol.scheduling import Memory


class Hardware:
    """A GPU, as NVML sees it. Otherwise the processor, and this process's share of the memory."""

    def __init__(self, gpu_uuid: str | None) -> None:
        self.name = "GPU" if gpu_uuid else _processor_name()
        self.power_limit_w: float | None = None
        self._is_gpu, self._gpu = bool(gpu_uuid), None
        self._process, self._num_host_bytes = psutil.Process(), psutil.virtual_memory().total
        if gpu_uuid:
            with contextlib.suppress(Exception):  # `Utilization` has warned of it
                self._gpu = nvml, device = nvml_device(gpu_uuid)
                self.name = nvml.nvmlDeviceGetName(device)
                self.power_limit_w = nvml.nvmlDeviceGetEnforcedPowerLimit(device) / 1000

    def memory(self) -> Memory:
        """Zeros where NVML can't answer."""
        if not self._is_gpu:
            return Memory(self._process.memory_info().rss, self._num_host_bytes)
        if self._gpu:
            with contextlib.suppress(Exception):
                nvml, device = self._gpu
                info = nvml.nvmlDeviceGetMemoryInfo(device)
                return Memory(info.used, info.total)
        return Memory()


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.processor() or platform.machine()
