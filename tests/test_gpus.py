"""What NVML shows of the GPUs, and that one which can't be used never means a start on the CPU."""

from types import SimpleNamespace

import pynvml
import pytest

from tokenlift.config.machine import this_machine
from tokenlift.config.resolve import resolve_config
from tokenlift.config.settings import parse_settings
from tokenlift.deployments import application
from tokenlift.protocol.errors import SetupError

GIB = 2**30


def refuse(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def nvml(monkeypatch):
    """Two cards with a driver for CUDA 13, and a torch to match. Returns a way to change that."""

    def change(**answers):
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, answer)

    change(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda index: f"GPU-{index}abc",
        nvmlDeviceGetMemoryInfo=lambda index: SimpleNamespace(total=[80, 40][index] * GIB),
        nvmlDeviceGetCudaComputeCapability=lambda index: (8, 0),
        nvmlSystemGetCudaDriverVersion_v2=lambda: 13000,
    )
    monkeypatch.setattr("runpy.run_path", lambda _: {"cuda": "13.2"})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    return change


@pytest.fixture
def device_for(tiny_model):
    def find(device="auto"):
        settings = parse_settings({"model": {"id": str(tiny_model)}, "engine": {"device": device}})
        return resolve_config(
            settings, *application._decoder_machines(settings)
        ).settings.engine.device

    return find


@pytest.mark.parametrize(
    ("visible", "count", "size"),
    [(None, 2, 40), ("0", 1, 80), ("GPU-0", 1, 80), ("", 0, 40), ("-1", 0, 40)],
)
def test_gpus_are_counted(nvml, monkeypatch, device_for, visible, count, size):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (this_machine().num_gpus, this_machine().gpu_bytes) == (count, size * GIB)
    assert device_for() == ("cuda" if count else "cpu")


def test_a_mig_partition_is_used_though_its_card_hides_its_memory(nvml, device_for):
    nvml(nvmlDeviceGetMemoryInfo=refuse(pynvml.NVML_ERROR_NO_PERMISSION))
    assert device_for() == "cuda"


def test_a_machine_without_a_driver_takes_the_cpu(nvml, device_for):
    nvml(nvmlInit=refuse(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert device_for() == "cpu"


def test_a_driver_that_is_not_loaded_matters_only_beside_a_card(
    nvml, device_for, monkeypatch, tmp_path
):
    def plug_in(vendor, kind):
        (slot := tmp_path / f"{vendor}{kind}").mkdir()
        (slot / "vendor").write_text(f"{vendor}\n")
        (slot / "class").write_text(f"{kind}\n")

    nvml(nvmlInit=refuse(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    monkeypatch.setattr("tokenlift.config.gpus._PCI_DEVICES", tmp_path)
    plug_in("0x8086", "0x030000")
    plug_in("0x10de", "0x060400")
    assert device_for() == "cpu"
    plug_in("0x10de", "0x030200")
    with pytest.raises(SetupError, match="Driver Not Loaded"):
        device_for()


FAULTS = {
    "has CUDA 12. Install driver 580": {"nvmlSystemGetCudaDriverVersion_v2": lambda: 12080},
    "predates the A100": {"nvmlDeviceGetCudaComputeCapability": lambda index: (7 + index, 5)},
    "version mismatch": {"nvmlInit": refuse(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)},
    "GPU is lost": {"nvmlDeviceGetHandleByIndex": refuse(pynvml.NVML_ERROR_GPU_IS_LOST)},
}


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_gpu_that_cannot_be_used_is_an_error_with_its_cause(nvml, device_for, cause, device):
    nvml(**FAULTS[cause])
    with pytest.raises(SetupError, match=f"{cause}.*engine.device: cpu"):
        device_for(device)
    assert device_for("cpu") == "cpu"


def test_so_is_a_torch_without_cuda(nvml, monkeypatch, device_for):
    monkeypatch.setattr("runpy.run_path", lambda _: {"cuda": None})
    with pytest.raises(SetupError, match="built without CUDA"):
        device_for()


def test_so_is_a_broken_driver_behind_which_ray_counts_no_gpu(nvml, monkeypatch, device_for):
    nvml(**FAULTS["version mismatch"])
    monkeypatch.setattr(application, "_node_resources", lambda: [{"CPU": 2.0}])
    with pytest.raises(SetupError, match="version mismatch"):
        device_for()


def test_an_old_card_can_be_left_out(nvml, monkeypatch, device_for):
    nvml(**FAULTS["predates the A100"])
    with pytest.raises(SetupError, match=r"Set CUDA_VISIBLE_DEVICES=GPU-1abc\."):
        device_for()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1abc")
    assert device_for() == "cuda"
