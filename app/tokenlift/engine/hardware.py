"""What a Decoder runs on, how much of its memory is taken, and how busy it is."""

import contextlib
import logging
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenlift.protocol.scheduling import Memory

log = logging.getLogger(__name__)


class Hardware:
    """A GPU, as NVML sees it. Otherwise the processor, and this process's share of the memory."""

    def __init__(self, gpu_uuid: str | None) -> None:
        import psutil  # the selftest uses this module where there is none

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


class Share:
    """The share of time in which a clock has run, between one reading and the next."""

    def __init__(self, clock_s: Callable[[], float], now: float) -> None:
        self._clock_s = clock_s
        self._last = clock_s(), now

    def read(self, now: float) -> float:
        (was, then), self._last = self._last, (self._clock_s(), now)
        return max(0.0, (self._last[0] - was) / (now - then))


class Utilization:
    """NVML's reading on a GPU. On a CPU, or where NVML can't answer, the step loop's busy share."""

    def __init__(self, busy: Share, gpu_uuid: str | None) -> None:
        self._busy = busy
        self._read_gpu = _nvml_reader(gpu_uuid) if gpu_uuid else None

    def read(self, now: float) -> float:
        busy = min(1.0, self._busy.read(now))
        if self._read_gpu:
            try:
                return self._read_gpu()
            except Exception as error:  # as on a MIG device, which doesn't answer this query
                self._read_gpu = None
                _warn(error)
        return busy


def nvml_device(uuid: str) -> tuple[Any, Any]:
    """The library, and its handle of the device."""
    import pynvml

    pynvml.nvmlInit()
    # NVML's indices need not match CUDA's, and torch gives the UUID without NVML's prefix.
    name = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
    return pynvml, pynvml.nvmlDeviceGetHandleByUUID(name)


def _nvml_reader(uuid: str) -> Callable[[], float] | None:
    try:
        nvml, device = nvml_device(uuid)
    except Exception as error:
        _warn(error)
        return None
    return lambda: float(nvml.nvmlDeviceGetUtilizationRates(device).gpu) / 100


def _warn(error: Exception) -> None:
    log.warning(
        "NVML gives no utilization (%s): the breaker uses the step loop's busy share", error
    )
