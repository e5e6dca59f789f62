"""What a device can do at its peak."""

import time
from collections.abc import Callable
from typing import NamedTuple

from tokenlift.config.machine import this_machine
from tokenlift.models.shapes import SHAPES
from tokenlift.protocol.errors import SetupError

_NUM_LAYERS, _NUM_ROWS, _SIZE = 20, 192, 1536  # of the trial of a CPU


class Device(NamedTuple):
    name: str
    bytes_per_s: float
    flops_per_s: float
    num_bytes: float
    is_gpu: bool = True


# NVIDIA's figures for 16 bits without sparsity, and for the SXM form where there is one.
DEVICES = {
    "a100": Device("A100", 2.039e12, 312e12, 80e9),
    "h100": Device("H100", 3.35e12, 989e12, 80e9),
    "h200": Device("H200", 4.8e12, 989e12, 141e9),
    "l4": Device("L4", 0.3e12, 121e12, 24e9),
}


def measure_this_machine() -> Device:
    import torch

    machine = this_machine()
    if machine.num_gpus and machine.gpu_fault:
        raise SetupError(
            f"This machine's GPU can't be used: {machine.gpu_fault}. To measure the CPU, set "
            "CUDA_VISIBLE_DEVICES to nothing."
        )
    if machine.num_gpus:
        from tokenlift.engine.roofline import Roofline
        from tokenlift.engine.worker.gpu import open_device

        gpu = open_device()
        num_bytes = machine.gpu_bytes or gpu.free_bytes()
        return Device(gpu.name, *Roofline.measure(gpu, SHAPES["llama-3-8b"]), num_bytes)
    torch.set_num_threads(machine.num_cores)
    large = torch.ones(min(1 << 28, machine.available_bytes // 16))
    return Device(
        f"{machine.num_cores} core(s) of this machine",
        large.nbytes / _best_s(lambda: large.dot(large)),
        _kernel_flops_per_s(machine.num_cores),
        machine.available_bytes,
        is_gpu=False,
    )


def _kernel_flops_per_s(num_threads: int) -> float:
    """Of the engine's own matmul, which is several times as fast as torch's on some processors."""
    import torch

    from tokenlift_kernels.cpu import CpuBackend
    from tokenlift_kernels.ops import Ops, Rows
    from tokenlift_kernels.state import ForwardBatch

    backend = CpuBackend(num_threads, multiplies_in_int16=True)
    square = backend.matrix(torch.eye(_SIZE, dtype=torch.bfloat16))

    def forward(ops: Ops) -> Rows:
        rows = ops.embed(square)
        for _ in range(_NUM_LAYERS):
            rows = ops.linear(rows, square)
        return rows

    run = backend.record(forward, backend.state(1, _NUM_ROWS, 16), _NUM_ROWS)
    seconds = _best_s(run(ForwardBatch([(0, 0, _NUM_ROWS, 0)])))
    return 2 * _NUM_LAYERS * _NUM_ROWS * _SIZE**2 / seconds


def _best_s(work: Callable[[], object]) -> float:
    def once_s() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return min(once_s() for _ in range(6))
