"""The environment variables of a worker and of a rank."""

import json
import os
import tempfile
from pathlib import Path

from trainmatrix_kit.launcher import LAUNCHER_VARIABLES
from trainmatrix_kit.wire.names import CellName
from trainmatrix_kit.wire.protocol import SCRIPT, Run


def prepare_worker(home: Path) -> None:
    for name in LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    # Each rank gets one thread, as under torchrun. A thread pool would also not survive the fork.
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, os.environ.get("OMP_NUM_THREADS", "1"))
    loopback = "lo" if Path("/proc/self").is_dir() else "lo0"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        os.environ.setdefault(name, loopback)
    os.environ["TRAINMATRIX_REFERENCES"] = str(home / "references")
    # Ranks have a folder of their own, so this one holds only what the imports make.
    (home / "t").mkdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(home / "t")


def cell_variables(run: Run, scratch: Path) -> dict[str, str]:
    return {
        **{name: value for name, value in run["env"].items() if name != "PYTHONOPTIMIZE"},
        "CUDA_VISIBLE_DEVICES": ",".join(run["gpus"]),
        "TMPDIR": str(scratch),
        **CellName.from_json(run["cell"]).variables(),
        "TRAINMATRIX_ACCELERATOR": run["accelerator"],
        "TRAINMATRIX_SEED": str(run["seed"]),
        "TRAINMATRIX_THOROUGH": str(int(run["thorough"])),
        "TRAINMATRIX_LEADING_DEVICES": str(run["leading_devices"]),
        "TRAINMATRIX_SCRATCH": str(scratch),
        **({SCRIPT: json.dumps(run["script"])} if run.get("script") else {}),
    }
