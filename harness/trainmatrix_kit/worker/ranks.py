"""Starting a rank: forked, in a new interpreter, or as the suite's own command."""

import contextlib
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainmatrix_kit.launcher import expanded
from trainmatrix_kit.wire.protocol import Run
from trainmatrix_kit.worker import exits, processes
from trainmatrix_kit.worker.channel import Channel
from trainmatrix_kit.worker.logs import CappedLog


@dataclass(kw_only=True, eq=False)
class Rank:
    number: int
    pid: int
    files: Path
    channel: Channel | None = None
    code: int | None = None
    collected: bool = False
    # The exit code that the rank's check results explain. It is known once pytest has returned.
    expected: int | None = None

    @property
    def late_errors(self) -> Path:
        return Path(f"{self.files}.exit")


class Launcher:
    def __init__(self, run: Run, watched: list[str], *, cold: bool, close: Callable[[], None]) -> None:
        """A new rank calls `close` to close the descriptors that only the supervisor may hold."""
        self._run, self._watched, self._cold, self._close = run, watched, cold, close

    def start(
        self, number: int, files: Path, env: Mapping[str, str], log: CappedLog, ended: Sequence[str] | None
    ) -> Rank:
        """`ended` lists the checks to leave out. It is None for a resized job's extra rank, which reports nothing."""
        reports = ended is not None and not self._run["command"]
        ours, theirs = socket.socketpair() if reports else (None, None)

        def child() -> int:
            os.setsid()
            processes.die_with_parent()
            os.dup2(log.writable, 1)
            os.dup2(log.writable, 2)
            self._close()
            if ours:
                ours.close()
            os.environ.update(env, TRAINMATRIX_JUNIT=f"{files}.xml")
            if command := self._run["command"]:
                return _execute(expanded(command))
            return self._pytest(files, theirs.detach() if theirs else None, ended or [])

        rank = Rank(number=number, pid=processes.fork(child), files=files, channel=Channel(ours) if ours else None)
        if theirs:
            theirs.close()
        return rank

    def _pytest(self, files: Path, channel: int | None, ended: Sequence[str]) -> int:
        from trainmatrix_kit.worker import session

        settings = session.SessionSettings(
            channel=channel,
            files=str(files),
            keyword=self._run["keyword"],
            own_settings=self._run["own_settings"],
            skips=self._run["skips"],
            ended=list(ended),
            given=list(self._run["env"]),
            watched=self._watched,
            pytest_args=self._run.get("pytest_args", []),
            tests=self._run.get("tests", []),
            script=bool(self._run.get("script")),
        )
        if self._cold:
            if channel is not None:
                os.set_inheritable(channel, True)
            return _execute([sys.executable, "-u", "-m", session.__name__, json.dumps(settings)])
        shared, tempfile.tempdir = os.path.join(tempfile.gettempdir(), ""), None
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        code = session.run_session(settings)
        if channel is None:
            # Shutting torch down takes as long as a job. The cell's own ranks run the same code, and do shut it down.
            return code
        exits.shut_down(code, Path(f"{files}.exit"), shared)


def _execute(command: Sequence[str]) -> int:
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127


def stacks_of(ranks: Sequence[Rank]) -> dict[str, str]:
    """The current stack trace of each Python rank that is still alive."""
    from trainmatrix_kit.worker.session import STACK_SIGNAL

    files = {rank.number: Path(f"{rank.files}.stack") for rank in ranks if rank.code is None}
    files = {number: file for number, file in files.items() if file.exists()}
    for rank in ranks:
        if rank.number in files:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, STACK_SIGNAL)
    stacks: dict[str, str] = {}
    deadline = time.monotonic() + 2
    while files and time.monotonic() < deadline:
        time.sleep(0.05)
        earlier, stacks = stacks, {str(number): file.read_text(errors="replace") for number, file in files.items()}
        if stacks == earlier and all(stacks.values()):
            break
    return {number: stack or "it did not answer the signal that asks for its stack" for number, stack in stacks.items()}
