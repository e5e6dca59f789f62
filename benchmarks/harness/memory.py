"""A process's resident memory, from Linux's own record of its peak."""

import re
from collections.abc import Callable
from pathlib import Path


def watch_peak(pid: int) -> Callable[[], int]:
    """Returns a function that gives the most bytes that the process has held since this call."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")

    def peak_bytes() -> int:
        (kib,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        return 1024 * int(kib)

    return peak_bytes
