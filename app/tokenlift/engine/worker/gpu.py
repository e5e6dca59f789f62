"""Opens the GPU, with the kernels that pass the check."""

import logging
from collections.abc import Callable

import torch

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.worker.load import out_of_memory
from tokenlift.models.model import shape_of
from tokenlift.models.shards import Shards, within_deadline
from tokenlift.protocol.errors import SetupError
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.check import Unusable, Verdict, check
from tokenlift_kernels.cuda.device import Device, find_device

log = logging.getLogger(__name__)


def open_device() -> Device:
    if not (device := find_device()):
        raise SetupError(
            f"The CUDA back end can't start: torch {torch.__version__} {_why_no_gpu()}"
        )
    if device.generation < 8:
        raise SetupError(f"The {device.name} predates the A100: set engine.device to cpu.")
    return device


def _why_no_gpu() -> str:
    if not torch.version.cuda:
        return "was built without CUDA."
    try:
        torch.cuda.init()  # unlike `is_available`, it names the cause, such as an old driver
    except RuntimeError as error:
        return f"can't use CUDA {torch.version.cuda}. {error}"
    return "sees no GPU."


def open_gpu(
    config: EngineConfig,
    preference: str,
    is_strict: bool,
    device: Device | None = None,
    num_shards: int = 1,
    note: Callable[[Verdict], object] = lambda _: None,
) -> CudaBackend:
    failures: list[str] = []

    def on_verdict(verdict: Verdict) -> None:
        note(verdict)
        if verdict.fault is None:
            log.info("Kernel check passed: %s", verdict.name)
            return
        _report_failure(verdict, is_strict)
        failures.append(verdict.name)

    device, target = device or open_device(), config.model
    dtype = getattr(torch, target.weight_dtype)
    if dtype == torch.float32:
        log.warning("float32 uses none of the GPU's tensor cores: set a 16-bit model.dtype.")
    specs = [target.shard(num_shards), *filter(None, [config.draft_model])]
    shapes = dict.fromkeys(shape_of(spec, target.vocab_size) for spec in specs)
    try:
        with out_of_memory("checking its kernels", "End the other programs that use it."):
            choices = {
                shape: check(device, dtype, shape, preference, on_verdict) for shape in shapes
            }
    except Unusable as error:
        raise SetupError(
            f"The kernel check can't go on: {error}. Try engine.gpu_kernels: torch, or another "
            "model.dtype."
        ) from None
    return CudaBackend(device, dtype, choices, tuple(failures))


def check_collectives(backend: CudaBackend, shards: Shards, is_strict: bool) -> None:
    """Every shard runs this at once. If one can't sum in a graph, all launch op by op.

    They must agree, since a graph pads its step, and so sums more rows.
    """
    values, fault = torch.zeros(1, 8, device=backend.torch_device), None

    def sum_in_place() -> None:
        values.copy_(shards.sum(values))

    def replays_rightly() -> bool:
        values.fill_(1)
        replay()
        return bool((values == shards.count).all())

    try:
        replay = backend.device.capture(sum_in_place)
    except RuntimeError as error:
        fault = f"{type(error).__name__}: {error}"
    if not any(shards.gather_numbers(bool(fault))):
        if all(shards.gather_numbers(within_deadline(replays_rightly))):
            return
        fault = "A replayed sum was wrong."
    verdict = Verdict("collectives", "graphs", fault or "Another shard's capture failed.")
    _report_failure(verdict, is_strict)
    backend.give_up_graphs(verdict.name)


def _report_failure(verdict: Verdict, is_strict: bool) -> None:
    log.error("KERNEL CHECK FAILED: %s will not be used. %s", verdict.name, verdict.fault)
    if is_strict:
        raise SetupError(
            f"{verdict.name} failed its check on this GPU, and engine.strict_kernels allows "
            "no fallback. Turn that off, or choose other engine.gpu_kernels."
        )
