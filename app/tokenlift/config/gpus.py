"""This machine's NVIDIA GPUs as NVML shows them, and whether torch can use them. Loads no torch."""

import contextlib
import importlib.util
import os
import runpy
from pathlib import Path
from typing import NamedTuple

import pynvml

_LEAST_GENERATION = 8  # the A100's, which brought bfloat16
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DRIVER_FOR_CUDA = {12: 525, 13: 580}


class Gpus(NamedTuple):
    num_visible: int = 0  # those that this process may use
    num_bytes: int | None = None  # of the smallest, where that is known
    fault: str | None = None  # why they can't be used


class _Card(NamedTuple):
    number: int
    uuid: str
    generation: int
    num_bytes: int | None

    def is_named(self, name: str) -> bool:
        """In CUDA_VISIBLE_DEVICES, which takes the start of a UUID too."""
        return name == str(self.number) or (name.startswith("GPU-") and self.uuid.startswith(name))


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
    except pynvml.NVMLError_LibraryNotFound:
        return Gpus()
    except pynvml.NVMLError as error:
        # An image for GPUs has the library on machines without one too.
        if isinstance(error, pynvml.NVMLError_DriverNotLoaded) and not _has_a_card():
            return Gpus()
        return Gpus(num_usable(1), fault=f"NVIDIA's driver answers '{error}'. Try nvidia-smi")
    cards = [card for card in cards if any(map(card.is_named, visible))] or cards
    sizes = [card.num_bytes for card in cards if card.num_bytes]
    return Gpus(num_usable(len(cards)), min(sizes, default=None), _fault(cards, driver_cuda))


def _has_a_card() -> bool:
    """A display controller of NVIDIA's on the PCI bus, with or without a driver."""
    return any(
        vendor.read_text().strip() == "0x10de"
        and vendor.with_name("class").read_text()[:4] == "0x03"
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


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
            cards.append(_Card(index, pynvml.nvmlDeviceGetUUID(device), generation, num_bytes))
        except pynvml.NVMLError as error:
            failure = error
    if failure and not cards:
        raise failure
    return cards


def _fault(cards: list[_Card], driver_cuda: int) -> str | None:
    recent = [card.uuid for card in cards if card.generation >= _LEAST_GENERATION]
    if not recent:
        return "it predates the A100"
    if len(recent) < len(cards):  # by UUID, since CUDA and NVML number unlike cards differently
        return f"one predates the A100. Set CUDA_VISIBLE_DEVICES={','.join(recent)}"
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
