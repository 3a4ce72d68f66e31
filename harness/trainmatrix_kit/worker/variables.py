"""The environment variables of a worker and of a rank."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from trainmatrix_kit.launcher import LAUNCHER_VARIABLES
from trainmatrix_kit.wire.names import CellName
from trainmatrix_kit.wire.protocol import SCRIPT, SCRIPT_PYTHON, Run


def prepare_worker(home: Path) -> None:
    for name in LAUNCHER_VARIABLES:
        os.environ.pop(name, None)
    # Each rank gets one thread, as under torchrun. A thread pool would also not survive the fork.
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, os.environ.get("OMP_NUM_THREADS", "1"))
    if SCRIPT_PYTHON not in os.environ:
        _claim_python(home / "bin")
    os.environ["TRAINMATRIX_REFERENCES"] = str(home / "references")
    # Ranks have a folder of their own, so this one holds only what the imports make.
    (home / "t").mkdir()
    os.environ["TMPDIR"] = tempfile.tempdir = str(home / "t")


def forget_graph_cache(home: Path) -> None:
    """Let each cell keep its compiled graphs in its own temporary folder, unless the user has chosen a place.

    On import, torch's compiler writes the worker's folder into this variable. Its cache has been blind to autocast's
    dtype, so an fp16 cell would get the graphs of the bf16 cell before it.
    """
    if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")).is_relative_to(home):
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


def keep_to_loopback() -> None:
    loopback = "lo" if Path("/proc/self").is_dir() else "lo0"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        os.environ.setdefault(name, loopback)


def _claim_python(folder: Path) -> None:
    """Make `python` start this interpreter. Debian's has no such name, and one further down the PATH would answer."""
    for name in ("python", "python3"):
        if not (found := shutil.which(name)) or not _is_this_python(found):
            folder.mkdir(exist_ok=True)
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
            (folder / name).chmod(0o755)
    if folder.exists():
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


def _is_this_python(path: str) -> bool:
    def identity(python: str) -> Path:
        """The pythons of all venvs lead to one file, so a venv is known by its folder."""
        folder = Path(python).parent.parent
        return (folder if (folder / "pyvenv.cfg").exists() else Path(python)).resolve()

    return identity(path) == identity(sys.executable)


def foreign_launcher(program: str) -> str | None:
    """A message if a command begins with a launcher that this stack lacks, and that another environment has."""
    if program not in ("torchrun", "accelerate", "deepspeed", "pytest") or not (path := shutil.which(program)):
        return None
    with open(path, "rb") as file:
        python = re.match(r"#!(/.*/python[\d.]*)\s", os.fsdecode(file.readline(4096)))
    if not python or _is_this_python(python[1]):
        return None
    return f"its command's {program} is {path}, which runs on {python[1]} and not on this stack's {sys.executable}"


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
