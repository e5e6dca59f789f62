"""This machine's NVIDIA GPUs as NVML shows them, and whether torch can use them. Loads no torch."""

import contextlib
import importlib.util
import os
import runpy
from pathlib import Path
from typing import NamedTuple

import pynvml

_LEAST_GENERATION = 8  # the A100's, which brought bfloat16
_DRIVER_FOR_CUDA = {12: 525, 13: 580}


class Gpus(NamedTuple):
    num_visible: int = 0  # those that this process may use
    num_bytes: int | None = None  # of the smallest, where that is known
    fault: str | None = None  # why they can't be used


class _Card(NamedTuple):
    names: set[str]  # as CUDA_VISIBLE_DEVICES may give it
    generation: int
    num_bytes: int | None


def find_gpus() -> Gpus:
    """Where none is visible, as in a Ray task that asked for none, size and fault are of all."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = set((listed or "").split(",")) - {"", "-1"}

    def num_usable(count: int) -> int:
        return count if listed is None else min(count, len(visible))

    try:
        pynvml.nvmlInit()
        if not (cards := _cards()):
            return Gpus()
        driver_cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Gpus()
    except pynvml.NVMLError as error:
        return Gpus(num_usable(1), fault=f"NVIDIA's driver answers '{error}'. Try nvidia-smi")
    cards = [card for card in cards if visible & card.names] or cards
    sizes = [card.num_bytes for card in cards if card.num_bytes]
    return Gpus(num_usable(len(cards)), min(sizes, default=None), _fault(cards, driver_cuda))


def _cards() -> list[_Card]:
    """One broken card hides no other."""
    cards, failure = [], None
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            device, num_bytes = pynvml.nvmlDeviceGetHandleByIndex(index), None
            # Only a privileged process may ask this of a card that MIG has partitioned.
            with contextlib.suppress(pynvml.NVMLError_NoPermission, pynvml.NVMLError_NotSupported):
                num_bytes = pynvml.nvmlDeviceGetMemoryInfo(device).total
            generation, _ = pynvml.nvmlDeviceGetCudaComputeCapability(device)
            names = {str(index), pynvml.nvmlDeviceGetUUID(device)}
            cards.append(_Card(names, generation, num_bytes))
        except pynvml.NVMLError as error:
            failure = error
    if failure and not cards:
        raise failure
    return cards


def _fault(cards: list[_Card], driver_cuda: int) -> str | None:
    if any(card.generation < _LEAST_GENERATION for card in cards):
        return "a GPU predates the A100. Leave it out of CUDA_VISIBLE_DEVICES"
    if not (torch_cuda := _cuda_of_torch()):
        return "torch was built without CUDA. Install a CUDA build"
    if driver_cuda < torch_cuda:  # within one major version, any driver will do
        return (
            f"torch was built for CUDA {torch_cuda}, and the driver has CUDA {driver_cuda}. "
            f"Install {_driver_for(torch_cuda)}, or a torch for CUDA {driver_cuda}"
        )
    return None


def _driver_for(cuda: int) -> str:
    least = _DRIVER_FOR_CUDA.get(cuda)
    return f"driver {least} or later" if least else "a newer driver"


def _cuda_of_torch() -> int | None:
    """The major version."""
    torch = importlib.util.find_spec("torch")
    if not (torch and torch.origin):
        return None
    version = runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("cuda")
    return int(version.partition(".")[0]) if version else None
