"""A training script under the real launchers. A launch is slow, so the checks of a cell share one of each kind."""

import functools
import json
import math
import subprocess
from pathlib import Path

import pytest

from trainmatrix_kit.adapter import EVALUATION_SAMPLES
from trainmatrix_kit.ports import reserve_ports
from trainmatrix_kit.pytorch import DTYPES

SHARDED_CELLS = ("*/fsdp-full-shard/*16/2", "*/fsdp-shard-grad-op/*16/2")
#: In this cell the launchers and their ranks are new interpreters. Older GPUs have no bf16 cells.
COLD = ("fsdp-full-shard", "fp16")
SCRIPT = Path(__file__).with_name("finetune.py")
STEPS_PER_EPOCH = 3


def torchrun(cell, port):
    return [
        "torch.distributed.run",
        f"--nproc-per-node={cell.devices}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def accelerate_launch(cell, port):
    # `--cpu` would start MPI. The script asks for the CPU itself, and `--multi_gpu` only selects how ranks are started.
    ranks = ["--multi_gpu", f"--num_processes={cell.devices}", "--num_machines=1"]
    return ["accelerate.commands.launch", *ranks, "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]


@pytest.fixture(scope="module")
def launch(cell):
    """Runs the script, and returns each of its ranks' accounts."""
    cell.require_shared_devices()

    def run(launcher, arguments, folder):
        python = cell.python_for(launcher.__name__.replace("_", " "), cold=(cell.strategy, cell.precision) == COLD)
        env = cell.launcher_environment() | {"PYTHON_EXEC": python}
        with reserve_ports() as port:
            command = [python, "-m", *launcher(cell, port), str(SCRIPT), str(folder), *arguments]
            ended = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(ended.stdout)
        return ended.returncode, ended.stdout

    @functools.cache
    def launched(launcher, *arguments):
        folder = cell.directory(launcher.__name__)
        return folder, *cell.once(lambda: run(launcher, arguments, folder))

    def accounts(launcher, *arguments):
        folder, code, output = launched(launcher, *arguments)
        if code:
            errors = [line for line in output.splitlines() if "Error" in line]
            pytest.fail(f"{launcher.__name__} exited with {code}: {(errors or [output[-2000:]])[0]}", pytrace=False)
        by_rank = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(cell.devices)]
        for run in (account[name] for account in by_rank for name in ("unbroken", "resumed")):
            assert run["matmul dtypes"] == [str(DTYPES[cell.precision])]
            assert cell.precision != "fp16" or min(run["loss scales"], default=0) > 1, "fp16 ran without loss scaling"
        return by_rank

    return accounts


@pytest.mark.cells(*SHARDED_CELLS, "*/fsdp-offload/*16/2")
def test_trains_under_torchrun(cell, launch):
    """A training script started by the real torchrun shards, trains and evaluates."""
    runs = [account["unbroken"] for account in launch(torchrun, "FULL_STATE_DICT")]
    cell.record(**runs[0])
    for run in runs:
        assert run["share of parameters"] == pytest.approx(1 / cell.devices, abs=0.1)
        assert run["parameters on"] == ["cpu" if cell.strategy == "fsdp-offload" else cell.accelerator]
        assert set(run["offloads"]) == {cell.strategy == "fsdp-offload"}
        # A key's bias has no gradient.
        assert [name for name in run["unchanged"] if not name.endswith("key.bias")] == []
        assert len(run["losses"]) == 2 * STEPS_PER_EPOCH
        assert sum(run["losses"][STEPS_PER_EPOCH:]) < sum(run["losses"][:STEPS_PER_EPOCH])
        assert run["evaluation"]["eval_results"] == EVALUATION_SAMPLES
        assert math.isfinite(run["evaluation"]["eval_loss"])
        assert run["evaluation"]["eval_loss"] == runs[0]["evaluation"]["eval_loss"]


@pytest.mark.cells(*SHARDED_CELLS)
@pytest.mark.parametrize(
    ("launcher", "state_dict_type", "layout"),
    [
        (torchrun, "FULL_STATE_DICT", ["pytorch_model_fsdp.bin", "optimizer.bin"]),
        (accelerate_launch, "SHARDED_STATE_DICT", ["pytorch_model_fsdp_0/.metadata", "optimizer_0/.metadata"]),
    ],
    ids=["full-torchrun", "sharded-accelerate"],
)
def test_resumes_from_fsdp_checkpoint(cell, launch, launcher, state_dict_type, layout):
    """Resumed after the first of two epochs, a run logs the cosine learning rates and losses of the unbroken one."""
    accounts = launch(launcher, state_dict_type)
    checkpoint = Path(accounts[0]["checkpoint"])
    files = sorted(str(file.relative_to(checkpoint)) for file in checkpoint.rglob("*") if file.is_file())
    cell.record(files=files)
    assert not set(layout) - set(files), f"the checkpoint has {files}"
    for unbroken, resumed in ((account["unbroken"], account["resumed"]) for account in accounts):
        rates = unbroken["learning rates"]
        cosine = [rates[0] * (1 + math.cos(math.pi * step / len(rates))) / 2 for step in range(2 * STEPS_PER_EPOCH)]
        assert rates == pytest.approx(cosine)
        assert resumed["learning rates"] == rates[STEPS_PER_EPOCH:]
        assert resumed["losses"] == unbroken["losses"][STEPS_PER_EPOCH:]
        assert resumed["evaluation"]["eval_loss"] == unbroken["evaluation"]["eval_loss"]


@pytest.mark.cells("*/fsdp-offload/fp16/2")
def test_offloads_with_default_backend(launch):
    """Under torchrun, offload also trains in the process group that the Trainer forms when it is asked for none."""
    for account in launch(torchrun, "FULL_STATE_DICT", "default-backend"):
        assert len(account["unbroken"]["losses"]) == 2 * STEPS_PER_EPOCH
