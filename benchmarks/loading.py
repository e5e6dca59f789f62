"""The peak of memory while a model loads, on Linux: python benchmarks/loading.py MODEL"""

import re
import sys
import time
from pathlib import Path

from tokenlift.config.settings import ModelSettings
from tokenlift.models.spec import describe_model
from tokenlift.models.transformer import Transformer
from tokenlift.models.weights import Weights
from tokenlift_kernels.cpu import CpuBackend


def resident_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kib)


if __name__ == "__main__":
    spec = describe_model(ModelSettings(id=sys.argv[1]))
    weights, backend = Weights(spec), CpuBackend(2, multiplies_in_int16=True)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, started = resident_bytes("VmRSS"), time.perf_counter()
    model = Transformer(spec, weights, backend, spec.max_positions, spec.vocab_size)
    peak, after = ((resident_bytes(key) - before) / spec.weight_bytes for key in ("VmHWM", "VmRSS"))
    print(
        f"{time.perf_counter() - started:.1f} s; of its weights: peak {peak:.3f}, after {after:.3f}"
    )
