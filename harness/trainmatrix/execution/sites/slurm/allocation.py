"""What Slurm says of the job that the command runs in."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from trainmatrix.base.errors import MachineryError, UsageError
from trainmatrix.base.secrets import Masker
from trainmatrix.base.text import first_line

_ANSWER_SECONDS = 60
# Asked when a node is lost, which may be this one, and perhaps with only seconds left to write the reports.
_STATE_SECONDS = 5
_SHARE = re.compile(r" Nodes=(\S+) CPU_IDs=(\S+) Mem=\S+ GRES(?:_IDX)?=(\S*)")
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+|:\(null\))??:(\d+)(?=[(,]|$)")


@dataclass(frozen=True, kw_only=True)
class Share:
    """What the job holds of one node."""

    address: str
    cpus: int
    gpus: int
    # Whether the node has any, granted or not.
    has_gpus: bool


@dataclass(frozen=True)
class Allocation:
    job: str
    nodes: Mapping[str, Share]
    # The nodes that the job was given, and that Slurm has since taken from it.
    failed: tuple[str, ...]

    def ended_as(self) -> str | None:
        """The job's state, if Slurm says that it no longer runs."""
        with contextlib.suppress(MachineryError):
            state = _field("JobState", _scontrol("job", self.job, seconds=_STATE_SECONDS))
            return None if state == "RUNNING" else state
        return None


def current_allocation(nodes: int, accelerator: str) -> Allocation:
    """The arguments are for the advice that is given outside an allocation."""
    job = os.environ.get("SLURM_JOB_ID")
    described = _scontrol("job", job, "--details") if job else ""
    if not job or _field("JobState", described) != "RUNNING":
        resources = "--cpus-per-task 2" if accelerator == "cpu" else "--gpus-per-node 2"
        command = Masker({}, os.environ).text(shlex.join(["trainmatrix", *sys.argv[1:]]))
        raise UsageError(
            f"--slurm runs inside an allocation, and {f'job {job} has ended' if job else 'this is none'}. Type:\n"
            f"  salloc --nodes {nodes} {resources} --no-kill {command}\n"
            "To see the cells without one, use `trainmatrix plan --assume 4x8xH100`."
        )
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise UsageError(
            "srun has started several copies of trainmatrix. Start one, without srun: it calls srun itself."
        )
    lines = _scontrol("node", _field("NodeList", described)).splitlines()
    about = {_field("NodeName", line): line for line in lines if line.strip()}
    shares = {
        name: Share(
            address=_field("NodeAddr", about[name]) or name,
            cpus=_count(cpus),
            gpus=gpus_in(granted),
            has_gpus=gpus_in(_field("Gres", about[name])) > 0,
        )
        for names, cpus, granted in _SHARE.findall(described)
        for name in _names(names)
        if name in about
    }
    if not shares:
        raise MachineryError(f"`scontrol show job --details {job}` lists no node of the job.")
    given = _names(os.environ.get("SLURM_JOB_NODELIST", ""))
    return Allocation(job, shares, tuple(name for name in given if name not in shares))


def gpus_in(resources: str) -> int:
    """Of a list of generic resources, such as `gpu:h100:2(IDX:0-1),shard:4`."""
    return sum(map(int, _GPUS.findall(resources)))


def _count(ranges: str) -> int:
    """Of the numbers in `0-3,8`."""
    return sum(int(part.rpartition("-")[2]) - int(part.partition("-")[0]) + 1 for part in ranges.split(","))


def _names(hostlist: str) -> list[str]:
    return _scontrol("hostnames", hostlist).split() if "[" in hostlist else [*filter(None, hostlist.split(","))]


def _field(name: str, text: str) -> str:
    return found[1] if (found := re.search(rf"(?:^|\s){name}=(\S*)", text)) else ""


def _scontrol(kind: str, which: str, *options: str, seconds: float = _ANSWER_SECONDS) -> str:
    command = ["scontrol", "--oneliner", *options, "show", kind, which]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds, check=False
        )
    except FileNotFoundError:
        raise UsageError("--slurm needs Slurm's scontrol and srun on the PATH, and there is no scontrol.") from None
    except subprocess.TimeoutExpired:
        raise MachineryError(f"Slurm did not answer `{shlex.join(command)}` in {seconds:g} s.") from None
    if done.returncode:
        raise MachineryError(f"`{shlex.join(command)}` failed: {first_line(done.stderr or done.stdout)}")
    return done.stdout
