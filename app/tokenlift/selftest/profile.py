"""Where the GPU's time goes, by kernel."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import profiler

from tokenlift.selftest.report import Row, Skipped

_NUM_LISTED, _NAME_WIDTH = 8, 48
IDLE = "(idle)"


def profile(name: str, steps: Iterable[object]) -> Iterator[Row]:
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
        num_steps = sum(1 for _ in steps)
        torch.cuda.synchronize()
    spans = [
        (event.time_range.start, event.time_range.end, event.name[:_NAME_WIDTH])
        for event in trace.events()
        if event.device_type == profiler.DeviceType.CUDA
    ]
    if not spans:
        raise Skipped("torch's profiler may not trace this GPU")
    times_us = time_by_kernel(spans)
    total_us = sum(times_us.values())
    longest = sorted(times_us.keys() - {IDLE}, key=times_us.__getitem__, reverse=True)
    for kernel in [*longest[:_NUM_LISTED], IDLE]:
        time_us = times_us[kernel]
        yield {
            "load": name,
            "kernel": kernel,
            "percent": 100 * time_us / total_us,
            "ms_a_step": time_us / num_steps / 1000,
        }


def time_by_kernel(spans: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """A kernel that starts early, and waits for the one before, is charged from that one's end."""
    ordered, times = sorted(spans), defaultdict[str, float](float)
    busy_until = ordered[0][0]
    for start, end, name in ordered:
        times[IDLE] += max(0.0, start - busy_until)
        times[name] += max(0.0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
    return times
