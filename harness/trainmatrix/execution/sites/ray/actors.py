"""The actors, which are all of trainmatrix that runs inside Ray's processes.

This module is pickled by value and imports nothing of trainmatrix, so that a node which lacks it can report that.
"""

import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe

_BATCH_BYTES = 8 * 2**20


class DeviceHolder:
    """Keeps a cell's devices reserved in Ray for as long as it lives."""

    def where(self) -> tuple[str, list[str]]:
        """The node's id, and the GPUs as CUDA_VISIBLE_DEVICES would name them there."""
        import ray

        return ray.get_runtime_context().get_node_id(), [str(gpu) for gpu in ray.get_gpu_ids()]


class Relay:
    """Carries frames between the harness and the node's process, which ends when this actor does."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # A suite that starts a Ray of its own must not find this one. Ray also hides the GPUs from an actor that
        # asked for none, and holds it to one thread.
        set_by_ray = ("RAY_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
        env = {name: value for name, value in os.environ.items() if not name.startswith(set_by_ray)}
        # Ray kills an actor's children outright. The shell exits at once, so the process is no child and can clean up.
        command = ["sh", "-c", '"$@" &', "sh", sys.executable, "-P", "-m", "trainmatrix.execution.sites.nodes.process"]
        with theirs:
            subprocess.run(
                [*command, str(theirs.fileno())],
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
                check=True,
            )

    def exchange(self, frames: list[bytes], seconds: float) -> tuple[list[bytes], str | None]:
        """Send these frames, and wait this long for answers. Once the process has ended, also return its last line."""
        received: list[bytes] = []
        try:
            for frame in frames:
                self._connection.send_bytes(frame)
            while sum(map(len, received)) < _BATCH_BYTES and self._connection.poll(0 if received else seconds):
                received.append(self._connection.recv_bytes())
        except (EOFError, OSError):
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            return received, lines[-1][:500] if lines else "no message"
        return received, None

    def finish(self) -> None:
        """Returns when the process has cleaned up and gone."""
        _, ended = self.exchange([b""], 1)
        while ended is None:
            _, ended = self.exchange([], 1)
