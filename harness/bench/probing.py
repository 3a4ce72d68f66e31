"""A script of 100 million parameters under the probe, against the same script under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from figures import spread

from trainmatrix.base.errors import MachineryError
from trainmatrix.runtimes.interpreter import LocalEnvironment
from trainmatrix.runtimes.venv import VenvRuntime
from trainmatrix.stacks.needs import Needs, RuntimeOptions
from trainmatrix_kit.ports import reserve_ports

_SCRIPT = Path(__file__).with_name("large_script.py")
# The probe never returns from its last step, so that one is left out of both times.
_STEPS = 5
_MOST = 1.5


def large_model(rounds: int, scratch: Path) -> bool:
    """Returns whether time and memory stayed within 1.5 times, and no rank gathered the model."""
    runtime = VenvRuntime(RuntimeOptions(run="bench", accelerator="cpu"))
    environment = runtime.prepare(Needs(suite="torch", directory=scratch, image="torch"), lambda _: None)
    assert isinstance(environment, LocalEnvironment)
    python = environment.python
    env = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def measure(strategy: str, devices: int, *, probed: bool, **more: str) -> dict[str, Any]:
        check = [sys.executable, "-m", "trainmatrix", "check", "--runtime=path", "--accelerator=cpu", "-ktest_trains"]
        check += [f"--devices={devices}", f"--steps={_STEPS}", "--"]
        with reserve_ports() as port:
            torchrun = [str(python), "-m", "torch.distributed.run", f"--nproc-per-node={devices}"]
            torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
            command = [*(check if probed else torchrun), str(_SCRIPT), strategy, str(scratch), str(_STEPS)]
            ended = subprocess.run(command, cwd=scratch, env=env | more, capture_output=True, text=True)
        if ended.returncode:
            raise MachineryError(f"{_SCRIPT.name} failed:\n{ended.stdout}{ended.stderr}")
        ranks = [json.loads((scratch / f"{rank}.json").read_text()) for rank in range(devices)]
        seconds = max(sum(rank["seconds"][: _STEPS - 1]) for rank in ranks)
        return ranks[0] | {"seconds": seconds, "peak": max(rank["peak"] for rank in ranks)}

    within = True
    for strategy, devices in (("ddp", 1), ("fsdp2", 2)):
        times, peaks = [], []
        for number in range(rounds):
            order = (False, True) if number % 2 else (True, False)
            found = {probed: measure(strategy, devices, probed=probed) for probed in order}
            times.append(found[True]["seconds"] / found[False]["seconds"])
            peaks.append(found[True]["peak"] / found[False]["peak"])
        print(
            f"{strategy} on {devices}, {found[True]['parameters'] / 1e6:.0f} million parameters: a probed step takes "
            f"{spread(times, 2)} times as long, and a rank's peak memory is {spread(peaks, 2)} times as large",
            flush=True,
        )
        within &= max(*times, *peaks) <= _MOST
    # glibc keeps freed memory, and how much is chance. With a fixed threshold the peak is what a rank really holds.
    plain, probed = (measure("fsdp2", 2, probed=one, MALLOC_MMAP_THRESHOLD_="131072") for one in (False, True))
    extra = (probed["peak"] - plain["peak"]) / (4 * plain["parameters"])
    print(f"with freed memory given back, a probed rank of fsdp2 holds {extra:.2f} of the model's weights more")
    runtime.close()
    return within and extra < 0.25
