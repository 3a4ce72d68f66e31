"""The `cell` fixture: which point of the matrix this is, and what its ranks can do together."""

import math
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmatrix_kit import machine
from trainmatrix_kit.exchange import SHARED_SCRATCH, FileExchange
from trainmatrix_kit.launcher import LAUNCHER_VARIABLES, WARM_PYTHON
from trainmatrix_kit.wire.names import CellName
from trainmatrix_kit.wire.protocol import UNITS, Unit

#: The note in which a check that fails leaves more messages, by label. Each is judged apart against known issues.
FURTHER_FAILURES = "further"
#: The note of a check that failed only because the framework raised.
ONLY_RAISED = "raised"
#: The note of a check that failed after every rank had finished every job, so the same ranks can run the next check.
IN_STEP = "in step"
#: The note of a check that started a launcher, whose ranks form a process group of their own.
LAUNCHED = "launched"


@dataclass(frozen=True, kw_only=True)
class Cell(FileExchange):
    id: str
    strategy: str
    precision: str
    devices: int
    accelerator: str
    seed: int
    #: True on CUDA, and with `--thorough`: the checks then include what takes long on CPU ranks.
    thorough: bool = False
    #: Of this strategy's cells, only those with this many devices try traits, unless they are thorough. 0 means all.
    leading_devices: int = 0
    #: The values of the cell's further axes, such as those of `[matrix.axes]`.
    axes: Mapping[str, str] = field(default_factory=dict, compare=False)
    #: What the report will show for the current check.
    notes: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_environment(cls, env: Mapping[str, str] = os.environ) -> "Cell":
        if not (name := CellName.parse(env["TRAINMATRIX_CELL"])):
            raise ValueError(f"TRAINMATRIX_CELL is {env['TRAINMATRIX_CELL']!r}, and not a name such as mine/ddp/fp32/2")
        # Under a plain launcher such as torchrun, the ranks share a parent and a port, so those name the scratch
        # folder.
        shared = f"trainmatrix-{os.getppid() if 'RANK' in env else os.getpid()}-{env.get('MASTER_PORT', 0)}"
        return cls(
            id=env["TRAINMATRIX_CELL"],
            strategy=name.strategy,
            precision=name.precision,
            devices=int(env.get("TRAINMATRIX_DEVICES", name.devices)),
            axes=name.axes,
            accelerator=env.get("TRAINMATRIX_ACCELERATOR", "cpu"),
            rank=int(env.get("RANK", 0)),
            processes=int(env.get("WORLD_SIZE", 1)),
            seed=int(env.get("TRAINMATRIX_SEED", 0)),
            thorough=env.get("TRAINMATRIX_ACCELERATOR") == "cuda" or env.get("TRAINMATRIX_THOROUGH") == "1",
            leading_devices=int(env.get("TRAINMATRIX_LEADING_DEVICES", 0)),
            scratch=Path(env.get("TRAINMATRIX_SCRATCH") or Path(tempfile.gettempdir(), shared)),
            nodes=name.nodes,
            shared=Path(env[SHARED_SCRATCH]) if env.get(SHARED_SCRATCH) else None,
        )

    def begin_check(self) -> None:
        super().begin_check()
        for key in self.notes.keys() - {"shims"}:
            del self.notes[key]

    def launcher_environment(self) -> dict[str, str]:
        """The environment for a launcher that a test starts: this process's, without torchrun's rank variables."""
        self.notes[LAUNCHED] = True
        return {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}

    def python_for(self, launcher: str, *, cold: bool = False) -> str:
        """The Python with which to start this launcher and its ranks. The report says whether it was warm.

        A warm one forks the worker, so the suite's `preload` is imported already, under the worker's variables.
        """
        warm = None if cold else os.environ.get(WARM_PYTHON)
        how = "warm ranks, which are forks of the worker" if warm else "cold ranks, which import everything anew"
        self.notes.setdefault("remarks", []).append(f"{launcher} started {how}")
        self.notes[LAUNCHED] = True
        return warm or sys.executable

    @property
    def shares_devices(self) -> bool:
        """Whether more processes can start on the GPUs that this cell's ranks hold."""
        return not os.environ.get("TRAINMATRIX_EXCLUSIVE_GPUS")

    def require_shared_devices(self) -> None:
        """Skip the check if it cannot start more processes on the GPUs that this cell's ranks hold."""
        if not self.shares_devices:
            import pytest

            pytest.skip("it starts more ranks on the same GPUs, which EXCLUSIVE_PROCESS mode forbids")

    def require(self, wrong: list[str], *circumstances: str) -> None:
        """If anything is wrong, fail the check with those lines and then the circumstances.

        Call it once every rank has finished every collective of the check, as the same ranks then run the next one.
        """
        if wrong:
            import pytest

            self.notes[IN_STEP] = True
            pytest.fail("\n".join([*wrong, *circumstances]), pytrace=False)

    def record(self, **evidence: object) -> None:
        """Show these values with the current check in the report. They must be serializable as JSON."""
        self.notes.setdefault("evidence", {}).update(evidence)

    def track(self, name: str, value: float, *, tolerance: float) -> None:
        """Keep a number for comparison. It may differ by this share of itself in another run or on another stack."""
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"the tolerance of {name} must be a number from 0 up, not {tolerance!r}")
        number = float(value) if math.isfinite(value) else None
        self.notes.setdefault("tracked", {})[name] = {"value": number, "tolerance": tolerance}

    def measure(self, name: str, value: float, unit: Unit) -> None:
        """Keep a time in "s", a bandwidth in "GB/s" or memory in "MiB". Of the ranks' values, the worst counts."""
        if unit not in UNITS or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a number above 0 in {', '.join(UNITS)}, not {value!r} {unit}")
        self.notes.setdefault("speed", {})[name] = {"value": float(value), "unit": unit}

    def hosts(self) -> list[str]:
        """The machine that each rank finds itself on. Every rank must call this."""
        return machine.names(self.gather(machine.identity()))

    def shim(self, description: str) -> None:
        """Name, in the report, a workaround without which this cell would not run on CPU."""
        if self.accelerator == "cuda":
            raise RuntimeError(f"a shim must never be active on CUDA: {description}")
        if description not in self.notes.setdefault("shims", []):
            self.notes["shims"].append(description)
