"""One training that each device does alone, from the same weights and data."""

import hashlib
import platform
import re
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn import functional

from trainmatrix_kit import Job, pytorch, traits
from trainmatrix_kit.workloads import IGNORE


@dataclass(frozen=True)
class Result:
    #: A hash of each tensor after training.
    bits: dict[str, str]
    moved: bool
    fastest_step: float


def train(precision: str, seed: int, device: torch.device) -> Result:
    job = Job(strategy="single", precision=precision, devices=1, accelerator=device.type, seed=seed, steps=8)
    # A GPU needs large matrices before it uses its tensor cores, and most of its other ones.
    job = traits.WIDE.change(job) if device.type == "cuda" else job
    model = pytorch.Transformer(job).to(device)
    optimizer, before, seconds = pytorch.optimizer_for(job, model.parameters()), _bits(model), []
    # On a busy host every step may wait for a core, which says nothing about the CPU.
    clock = time.thread_time if device.type == "cpu" else time.perf_counter
    torch.use_deterministic_algorithms(True)
    try:
        for step in job.schedule():
            (batch,) = step.batches
            tokens, labels = (torch.from_numpy(array).to(device) for array in (batch.tokens, batch.labels))
            began = clock()
            optimizer.zero_grad()
            with torch.autocast(device.type, pytorch.DTYPES[precision], enabled=precision != "fp32"):
                logits = model(tokens)
            functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), ignore_index=IGNORE).backward()
            optimizer.step()
            synchronize(device)
            seconds.append(clock() - began)
    finally:
        torch.use_deterministic_algorithms(False)
    finite = all(bool(parameter.isfinite().all()) for parameter in model.parameters())
    return Result(bits := _bits(model), finite and bits != before, min(seconds))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _bits(model: torch.nn.Module) -> dict[str, str]:
    return {
        name: hashlib.sha256(array.tobytes()).hexdigest()
        for name, array in pytorch.arrays(model.named_parameters()).items()
    }


def kind_of(device: torch.device) -> str:
    """All that may rightly change the bits: devices of one kind run the same kernels."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name} with {card.multi_processor_count} SMs, torch {torch.__version__}"
    described = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    model = re.search(r"^(?:model name|CPU part)\s*: (.*)", described, re.MULTILINE)
    # A hypervisor may give several processors one name, and kernels are chosen by the instructions.
    features = re.search(r"^(?:flags|Features)\s*: (.*)", described, re.MULTILINE)
    vector = sorted(re.findall(r"\b(?:avx|amx|fma|f16c|sve|bf16|asimd)\w*", features[1] if features else ""))
    instructions = (
        f"{torch.backends.cpu.get_cpu_capability()} {hashlib.sha256(' '.join(vector).encode()).hexdigest()[:4]}"
    )
    name = model[1] if model else platform.machine()
    return f"{name} ({instructions}, {torch.get_num_threads()} threads), torch {torch.__version__}"
