"""`tokenlift selftest`: its sections, in order."""

import contextlib
import gc
import platform
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import torch

from tokenlift.config.engine_config import EngineConfig
from tokenlift.engine.roofline import Roofline
from tokenlift.engine.worker.gpu import open_device, open_gpu
from tokenlift.models.checkpoint.random_weights import RandomCheckpoint
from tokenlift.models.model import shape_of
from tokenlift.models.shapes import CONFIGS, SHAPES
from tokenlift.protocol.errors import SetupError
from tokenlift.selftest.kernels import attention_choices
from tokenlift.selftest.other_ops import other_ops
from tokenlift.selftest.parity import parity
from tokenlift.selftest.report import Report, Row
from tokenlift.selftest.speed import Sizes, Speed
from tokenlift_kernels.cuda.backend import CudaBackend
from tokenlift_kernels.cuda.check import Verdict
from tokenlift_kernels.cuda.device import Device
from tokenlift_kernels.state import GPU_PAGE_SIZE, GPU_STEP_TOKENS
from tokenlift_kernels.weight_types import MADE_AT_LOAD

_BATCHES = (1, 2000), (16, 2000), (64, 2000), (128, 2000), (256, 500)
_SIZES = Sizes(_BATCHES, num_steps=96, prompts=(2000, 16_000), num_mixed=1000, mixed_median=140)
_TINY_SIZES = Sizes(((1, 8), (3, 8)), num_steps=2, prompts=(20,), num_mixed=4, mixed_median=2)


def selftest(
    shape: str, dtype: str | None, quantization: str, kernels: str, report: Path | None
) -> None:
    device, spec = open_device(), SHAPES[shape]
    spec = replace(spec, weight_dtype=dtype or spec.weight_dtype).quantized(quantization)
    model = f"{shape} in {spec.weight_dtype}" + f" with {quantization} weights" * (
        quantization != "none"
    )
    file = report or Path(time.strftime("selftest-%Y%m%d-%H%M%S.json"))
    results = Report(file, {"model": model, "kernels": kernels, **_environment(device)})
    print(f"{model} on {device.name}, torch {torch.__version__}", flush=True)
    is_tiny = shape.startswith("tiny")
    sizes = _TINY_SIZES if is_tiny else _SIZES
    config = EngineConfig(
        checkpoint=RandomCheckpoint(spec),
        num_rows=sizes.batches[-1][0],
        max_context=max(sizes.prompts) + GPU_PAGE_SIZE,
        max_step_tokens=8 if is_tiny else GPU_STEP_TOKENS,
        page_size=GPU_PAGE_SIZE,
        num_pages=None,
    )
    backends: list[CudaBackend] = []
    results.run("kernels", "The check at start-up", _check(config, kernels, device, backends))
    for backend in backends:  # none, if no kernel can replace a failed one
        title = "Logprobs, against transformers in fp32"
        num_output = 3 if is_tiny else 48
        results.run("parity", title, parity(config, CONFIGS[shape], backend, num_output))
        _time(results, config, backend, device, sizes)
        # After the timings: a kernel that a server would never load may leave CUDA unusable.
        batch, widths = sizes.batches[len(sizes.batches) // 2], shape_of(spec, spec.vocab_size)
        choices = attention_choices(device, backend.dtype, widths, batch, sizes.prompts[0])
        results.run("attention", "Each choice of attention, in one layer", choices)
        others = other_ops(device, backend.dtype, kernels, MADE_AT_LOAD.get(quantization), is_tiny)
        results.run("other_ops", "The ops of other families, in one layer", others)
        # Last, because the profiler's hooks stay, and slow every later launch.
        results.run(
            "profile", "The GPU's time, by kernel", Speed(config, backend, sizes).profiles()
        )

    print(f"\nThe report is in {file}.")
    if failed := results.names("failed"):
        raise SetupError(f"These sections failed: {', '.join(failed)}.")
    print("Every kernel passed the check.")


def _check(
    config: EngineConfig, kernels: str, device: Device, backends: list[CudaBackend]
) -> Iterator[Row]:
    verdicts: list[Verdict] = []
    try:
        backends.append(open_gpu(config, kernels, False, device, note=verdicts.append))
    finally:
        yield from (verdict._asdict() for verdict in verdicts)


def _time(
    results: Report, config: EngineConfig, backend: CudaBackend, device: Device, sizes: Sizes
) -> None:
    def release() -> None:
        """Gives back the last engine's memory, since the next one takes all that is free."""
        gc.collect()
        device.release_unused()

    rooflines: list[Roofline] = []

    def limits() -> Iterator[Row]:
        release()
        rooflines.append(roofline := Roofline.measure(device, config.model))
        yield {
            "copy_gb_per_s": roofline.bytes_per_s / 1e9,
            "tflop_per_s": roofline.flops_per_s / 1e12,
        }

    results.run("roofline", "A large copy, and a large matmul", limits())
    for roofline in rooflines:
        gc.freeze()  # as a Decoder does: a full collection would take as long as many steps
        speed = Speed(config, backend, sizes)
        results.run("decode", "Decoding, with top_p 0.95 and no drafts", speed.decode(roofline))
        results.run("prefill", "One prompt", speed.prefill())
        results.run("saturated", "Requests of mixed lengths, all at once", speed.saturated())
        results.run("nvml", "NVML's readings", speed.nvml())
        speed = Speed(replace(config, max_drafts=8), backend, sizes)
        release()
        results.run("ngram_decode", "Decoding, with ngram drafts", speed.decode(roofline))
        results.run("ngram_saturated", "Mixed lengths, with ngram drafts", speed.saturated())
        results.run("ngram_repeats", "One request that repeats a token", speed.repeats())
        del speed
        gc.unfreeze()
        release()


def _environment(device: Device) -> dict[str, object]:
    found: dict[str, object] = {"device": device.name, "python": platform.python_version()}
    found["cuda"] = torch.version.cuda
    for package in ("tokenlift", "torch", "triton", "transformers", "xformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
