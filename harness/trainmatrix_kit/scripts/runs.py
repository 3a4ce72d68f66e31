"""The three runs of a script that a cell needs: its own, the reference on one device, and the plain run."""

import fcntl
import hashlib
import json
import os
import pickle
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from trainmatrix_kit.cell import Cell
from trainmatrix_kit.exchange import FileExchange, write_atomically
from trainmatrix_kit.judges.probed.training import Training
from trainmatrix_kit.probe.account import Account, Request
from trainmatrix_kit.scripts.launching import ScriptError, from_all, run_script
from trainmatrix_kit.wire import placeholders
from trainmatrix_kit.wire.names import CellName
from trainmatrix_kit.wire.protocol import SCRIPT, Script
from trainmatrix_kit.worker import processes

# fp32 has 23 bits. Its plain run is coarser, so that it meets the rare ReLU that fp32's own rounding flips.
_MANTISSA = {"fp32": 16, "tf32": 10, "fp16": 10, "bf16": 7}
# Unlike a seed that a script would choose, so that the probe can tell whether it chose one.
_FIRST_SEED = 1_000_003
# Seconds before the cell's limit at which the script is stopped, which leaves time to ask where it is.
_MARGIN = 3.0

_Orders = Sequence[tuple[int, list[int]]]


class Runs:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._script: Script = json.loads(os.environ[SCRIPT])
        name = CellName.parse(cell.id)
        assert name
        self._name, self._single = name, replace(name, precision="fp32", devices=1).on_nodes(1)
        limit = self._script["timeout"]
        self._deadline = float(os.environ["TRAINMATRIX_DEADLINE"]) - min(_MARGIN, limit / 2)
        #: What the probe changed, beyond what it always does.
        self.changes: list[str] = []
        self.steps = self._script["steps"]
        processes.adopt_orphans()

    @property
    def has_precision_placeholder(self) -> bool:
        return self._words(self._name, "") != self._words(replace(self._name, precision="fp32"), "")

    @cached_property
    def own(self) -> Training:
        return self._own(alike=False)

    @cached_property
    def seeded_alike(self) -> Training:
        """For a script that seeds nothing. One seed for all would hide ranks that start apart, so `own` has none."""
        self.changes.append("all ranks got one seed for the comparison with one device")
        return self._own(alike=True)

    @cached_property
    def reference(self) -> Training:
        return self._reference()

    @cached_property
    def plain(self) -> Training:
        return self._plain()

    def in_order(self, orders: _Orders) -> tuple[Training, Training]:
        """The reference and the plain run, with their samplers in the ranks' orders."""
        self.changes.append("the script shuffles differently on one device, so that run was given the ranks' order")
        return self._reference(orders), self._plain(orders)

    def _reference(self, orders: _Orders = ()) -> Training:
        return self._shared("the reference, on one device in fp32", None, orders)

    def _plain(self, orders: _Orders = ()) -> Training:
        precision = self._cell.precision
        return self._shared(f"the plain {precision} run, on one device", _MANTISSA[precision], orders)

    def _own(self, *, alike: bool) -> Training:
        accounts = self._run(self._name, "this cell's run", alike=alike)
        if scales := [account.overflowed for account in accounts if account.overflowed]:
            # A skipped step uses up a batch, so the later steps would be others than the reference's.
            scale = min(scales) / 4
            self.changes.append(f"the loss scale started at {scale:g}, because the script's first steps overflow")
            accounts = self._run(self._name, "this cell's run", alike=alike, loss_scale=scale)
        return Training(accounts)

    def _shared(self, title: str, mantissa: int | None, orders: _Orders) -> Training:
        first_node = self._cell.rank == 0
        return Training(from_all(self._cell, lambda: self._cached(title, mantissa, orders) if first_node else []))

    def _cached(self, title: str, mantissa: int | None, orders: _Orders) -> list[Account]:
        """Cells of one worker share these runs. One makes it while the others wait."""
        key = json.dumps([self._single.id, self._script["words"], self.steps, self._cell.seed, mantissa, orders])
        folder = Path(os.environ["TRAINMATRIX_REFERENCES"])
        folder.mkdir(exist_ok=True)
        file = folder / hashlib.sha256(key.encode()).hexdigest()
        with open(f"{file}.lock", "w") as lock:
            print(f"[trainmatrix] waiting for {title}", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                try:
                    write_atomically(file, self._run(self._single, title, mantissa=mantissa, orders=orders, eager=True))
                except ScriptError as error:
                    raise ScriptError(f"in {title}, {error.message}", error.status) from None
        return pickle.loads(file.read_bytes())

    def _words(self, name: CellName, scratch: str) -> list[str]:
        values = name.values | {"seed": str(self._cell.seed), "scratch": scratch}
        return placeholders.fill(self._script["words"], values, self._script["known"])

    def _run(
        self,
        name: CellName,
        title: str,
        *,
        alike: bool = False,
        eager: bool = False,
        mantissa: int | None = None,
        loss_scale: float | None = None,
        orders: _Orders = (),
    ) -> list[Account]:
        variables = name.variables()
        if self._cell.accelerator == "cpu" and "ACCELERATE_USE_CPU" not in os.environ:
            variables["ACCELERATE_USE_CPU"] = "true"  # as `accelerate launch --cpu` does
        if self._cell.accelerator == "cuda":
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[: name.devices])
            if name.precision == "fp32":
                variables["NVIDIA_TF32_OVERRIDE"] = "0"  # cuDNN's convolutions use tf32 unasked
        if eager:
            variables["TORCHDYNAMO_DISABLE"] = "1"
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            nodes = self._cell if name.nodes > 1 else FileExchange(rank=0, processes=1, scratch=Path(folder))
            scratch = nodes.directory("scratch") if nodes.shared else Path(folder, "scratch")
            scratch.mkdir(exist_ok=True)
            words = self._words(name, str(scratch))
            print(f"[trainmatrix] {title}: {shlex.join(words)}", flush=True)
            seed = (_FIRST_SEED + 1024 * self._cell.seed) % (2**32 - 1024)
            request = Request(file=folder, steps=self.steps, seed=seed, mantissa=mantissa, loss_scale=loss_scale)
            if orders:
                (file := Path(folder, "orders")).write_text(json.dumps(orders))
                request = replace(request, orders=str(file))
            variables["TRAINMATRIX_SCRATCH"] = str(scratch)
            return run_script(words, name.devices, variables, request, self._deadline, alike=alike, nodes=nodes)
