"""NVML's answers are made up here; its module, names and errors are the real ones."""

from types import SimpleNamespace

import pynvml
import pytest

from trainmatrix.errors import UsageError
from trainmatrix.hardware import detect

CARDS = ["GPU-aa11", "GPU-ab22", "GPU-split", "GPU-lost"]


def unless(wrong, code, value):
    if wrong:
        raise pynvml.NVMLError(code)
    return value


@pytest.fixture
def driver(monkeypatch):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.65.06",
        "nvmlSystemGetCudaDriverVersion": lambda: 12080,
        "nvmlDeviceGetCount": lambda: len(CARDS),
        "nvmlDeviceGetHandleByIndex": lambda index: unless(index == 3, pynvml.NVML_ERROR_GPU_IS_LOST, CARDS[index]),
        "nvmlDeviceGetCudaComputeCapability": lambda card: (8, 6),
        "nvmlDeviceGetUUID": lambda handle: handle,
        "nvmlDeviceGetName": lambda handle: "A10",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=2**34),
        "nvmlDeviceGetMigMode": lambda card: unless(card != "GPU-split", pynvml.NVML_ERROR_NOT_SUPPORTED, [1, 1]),
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda _, slot: unless(
            slot > 1, pynvml.NVML_ERROR_NOT_FOUND, f"MIG-{slot}"
        ),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_cards_and_mig_instances_are_found_and_a_lost_card_is_not(driver):
    machine = detect().machine()
    assert [gpu.uuid for gpu in machine.gpus] == ["GPU-aa11", "GPU-ab22", "MIG-0", "MIG-1"]
    assert (machine.driver, machine.cuda, machine.gpus[0].capability, machine.gpus[0].memory_mib) == (
        "580.65.06",
        "12.8",
        "8.6",
        16384,
    )
    assert detect("cpu").gpus == ()


@pytest.mark.parametrize(
    ("mask", "uuids"),
    [
        ("1, 0", ["GPU-ab22", "GPU-aa11"]),
        ("GPU-ab,MIG-1", ["GPU-ab22", "MIG-1"]),
        ("0,-1,1", ["GPU-aa11"]),
        ("GPU-a", []),
        ("", []),
    ],
)
def test_cuda_visible_devices_is_obeyed(driver, monkeypatch, mask, uuids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert [gpu.uuid for gpu in detect().gpus] == uuids


def test_cuda_without_a_gpu_is_an_error_and_auto_says_why_it_took_the_cpu(driver, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: unless(True, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, None))
    assert "no NVIDIA driver" in detect().describe()
    with pytest.raises(UsageError, match="no usable GPU: no NVIDIA driver"):
        detect("cuda")
