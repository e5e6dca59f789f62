"""Opens the GPU, with the kernels that pass the check."""

import logging

import torch

from tokenlift.engine.blueprint import Blueprint
from tokenlift.engine.loading import out_of_memory
from tokenlift.errors import SetupError
from tokenlift.models.model import shape_of
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.check import Unusable, Verdict, check
from tokenlift_kernels.cuda.device import Device, find_device

log = logging.getLogger(__name__)


def open_device() -> Device:
    if device := find_device():
        return device
    reason = "sees no GPU" if torch.version.cuda else "was built without CUDA"
    raise SetupError(f"The CUDA back end can't start: torch {torch.__version__} {reason}.")


def open_gpu(
    blueprint: Blueprint,
    preference: str,
    is_strict: bool,
    device: Device | None = None,
    num_shards: int = 1,
) -> CudaBackend:
    failures: list[str] = []

    def tell(verdict: Verdict) -> None:
        if verdict.fault is None:
            log.info("Kernel check passed: %s", verdict.name)
            return
        log.error("KERNEL CHECK FAILED: %s will not be used. %s", verdict.name, verdict.fault)
        if is_strict:
            raise SetupError(
                f"{verdict.name} failed its check on this GPU, and engine.strict_kernels allows "
                "no fallback. Turn that off, or choose other engine.gpu_kernels."
            )
        failures.append(verdict.name)

    device, target = device or open_device(), blueprint.model.spec
    dtype = getattr(torch, target.weight_dtype)
    if dtype == torch.float32:
        log.warning("float32 uses none of the GPU's tensor cores: set a 16-bit model.dtype.")
    specs = [target.shard(num_shards), *(spec for spec, _ in blueprint.sources[1:])]
    shapes = dict.fromkeys(shape_of(spec, target.vocab_size) for spec in specs)
    try:
        with out_of_memory("checking its kernels", "End the other programs that use it."):
            choices = {shape: check(device, dtype, shape, preference, tell) for shape in shapes}
    except Unusable as error:
        raise SetupError(
            f"The kernel check can't go on: {error}. Try engine.gpu_kernels: torch, or another "
            "model.dtype."
        ) from None
    return CudaBackend(device, dtype, choices, tuple(failures))
