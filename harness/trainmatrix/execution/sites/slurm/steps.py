"""The job step on one node, and the harness's connection to it."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque

from trainmatrix.execution.sites.nodes.cluster import SILENT_SECONDS
from trainmatrix.execution.sites.nodes.messages import Request
from trainmatrix.execution.sites.nodes.streams import LineStream
from trainmatrix.execution.sites.slurm.allocation import Allocation

# srun reads what salloc and sbatch have set as options of its own, and those describe the job and not one node of it.
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_JWT", "SLURM_TMPDIR")


class Step:
    def __init__(self, allocation: Allocation, node: str, arrived: threading.Event) -> None:
        """`arrived` is set whenever there is something to `collect`."""
        self.inbox: deque[bytes] = deque()
        self.broken: str | None = None
        share = allocation.nodes[node]
        command = [
            *("srun", f"--jobid={allocation.job}", f"--nodelist={node}", "--nodes=1", "--ntasks=1", "--quiet"),
            *("--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--job-name=trainmatrix"),
            *([f"--gpus={share.gpus}"] if share.gpus else []),
            *(sys.executable, "-P", "-m", "trainmatrix.execution.sites.nodes.process"),
        ]
        env = {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT or not name.startswith(("SLURM_", "SRUN_", "CUDA_VISIBLE_DEVICES"))
        }
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, since srun would take Ctrl-C for an order to kill the step.
        pipe = subprocess.PIPE
        self._srun = subprocess.Popen(
            command, env=env, stdin=pipe, stdout=pipe, stderr=self._log, start_new_session=True
        )
        assert self._srun.stdin and self._srun.stdout
        with self._srun.stdout as reading, self._srun.stdin as writing:
            self._stream = LineStream(reading.fileno(), writing.fileno(), arrived)

    def send(self, request: Request) -> None:
        self._stream.send_bytes(pickle.dumps(request))

    def collect(self) -> None:
        if self.broken:
            return
        try:
            while self._stream.poll(0):
                self.inbox.append(self._stream.recv_bytes())
        except EOFError:
            self.broken = f"its job step ended ({self._last_words()})"
        if not self.broken and self._stream.silent_for > SILENT_SECONDS:
            self.broken = f"it has not answered for {SILENT_SECONDS:.0f} s"

    def finish(self) -> None:
        """Ask the node to clean up and leave. One that is cut off does so unasked."""
        self._stream.send_bytes(b"")

    def close(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._srun.wait(0 if self.broken else max(deadline - time.monotonic(), 0))
        self._srun.kill()
        self._srun.wait()
        self.broken = self.broken or "it was closed"
        self._log.close()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._srun.wait(1)
        self._log.seek(0)
        lines = [line.strip()[:300] for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        own = [line for line in lines if not line.startswith("srun: ")]
        errors = [line for line in lines if line.startswith("srun: error")]
        return (own[-1:] or errors[:1] or ["with no message"])[0]
