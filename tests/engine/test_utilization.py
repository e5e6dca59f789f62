import sys
from types import SimpleNamespace

import pynvml
import pytest

from tokenlift.engine.hardware import Hardware, Share, Utilization


class Nvml:
    """Stands in for the library, with two devices."""

    def __init__(self):
        self.is_started = False
        self.percent = {"GPU-aa": 12, "GPU-bb": 97, "MIG-cc": None}

    def nvmlInit(self):
        self.is_started = True

    def nvmlDeviceGetHandleByUUID(self, uuid):
        if not self.is_started or uuid not in self.percent:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return SimpleNamespace(uuid=uuid)

    def nvmlDeviceGetUtilizationRates(self, device):
        if self.percent[device.uuid] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return pynvml.c_nvmlUtilization_t(gpu=self.percent[device.uuid], memory=1)

    def nvmlDeviceGetName(self, device):
        return f"card {device.uuid}"

    def nvmlDeviceGetEnforcedPowerLimit(self, device):
        return 700_000

    def nvmlDeviceGetMemoryInfo(self, device):
        if self.percent[device.uuid] is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return pynvml.c_nvmlMemory_t(total=100, used=self.percent[device.uuid])


def readings(uuid):
    busy_clock = iter([10.0, 10.25, 11.0])
    utilization = Utilization(Share(lambda: next(busy_clock), now=0), uuid)
    return [utilization.read(now=1), utilization.read(now=2)]


def test_the_stand_in_has_the_librarys_names():
    assert {name for name in vars(Nvml) if name.startswith("nvml")} <= vars(pynvml).keys()


@pytest.mark.parametrize(("uuid", "expected"), [("bb", 0.97), ("GPU-aa", 0.12)])
def test_a_gpu_is_found_by_its_uuid(monkeypatch, uuid, expected):
    monkeypatch.setitem(sys.modules, "pynvml", Nvml())
    assert readings(uuid) == [expected] * 2


@pytest.mark.parametrize(
    ("library", "uuid"), [(Nvml(), None), (Nvml(), "MIG-cc"), (Nvml(), "dd"), (None, "aa")]
)
def test_without_an_answer_from_nvml_it_is_the_busy_share(monkeypatch, caplog, library, uuid):
    monkeypatch.setitem(sys.modules, "pynvml", library)
    assert readings(uuid) == [0.25, 0.75]
    assert len(caplog.records) == (uuid is not None)


@pytest.mark.parametrize(
    ("uuid", "name", "memory"),
    [("bb", "card GPU-bb", (97, 100)), ("MIG-cc", "card MIG-cc", (0, 0)), ("dd", "GPU", (0, 0))],
)
def test_a_gpus_name_and_memory_are_nvmls_and_never_the_hosts(monkeypatch, uuid, name, memory):
    monkeypatch.setitem(sys.modules, "pynvml", Nvml())
    hardware = Hardware(uuid)
    assert (hardware.name, hardware.memory()) == (name, memory)
    assert hardware.power_limit_w == (None if name == "GPU" else 700)
