"""Podman, through its own command, which needs no service and no root."""

import json
import os
import resource
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainmatrix.base.errors import MachineryError, NoEngineError
from trainmatrix.base.text import first_line
from trainmatrix.runtimes.containers.commands import CommandLauncher
from trainmatrix.runtimes.containers.launching import OWNER_LABEL, RUN_LABEL, owner, shared_memory
from trainmatrix.runtimes.containers.specs import (
    CDI_KIND,
    HOSTNAME,
    HOSTS,
    OPERATORS,
    ContainerSpec,
    bind_sources,
    mount_option,
)


class Podman(CommandLauncher):
    """Both a store of images and a launcher."""

    command, podman, context = ("podman",), True, ""

    def __init__(self) -> None:
        if not shutil.which("podman"):
            raise NoEngineError("podman is not on the PATH; install it, or use --runtime venv")
        self.environ = dict(os.environ)
        # Podman takes its logins from there, and refuses a folder that has none.
        if not os.path.isfile(Path(self.environ.get("DOCKER_CONFIG", ""), "config.json")):
            self.environ.pop("DOCKER_CONFIG", None)
        answer = self.call("info", "--format=json")
        if answer.returncode:
            raise NoEngineError(f"podman does not work here: {first_line(answer.stderr)}; see `podman info`")
        info = json.loads(answer.stdout)
        self.version: str = info["version"]["Version"]
        self.rootless: bool = info["host"]["security"]["rootless"]
        self.memory: int = info["host"]["memTotal"]

    def call(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.command, *arguments],
            env=self.environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            check=False,
            start_new_session=True,
        )

    @property
    def limits(self) -> list[str]:
        """This process's own. Podman's defaults are higher, which not every machine allows."""
        kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC, "memlock": resource.RLIMIT_MEMLOCK}
        limits = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items()}
        # Podman lowers its own limit to this as it starts.
        with suppress(OSError):
            most = int(Path("/proc/sys/kernel/pid_max").read_text())
            limits["nproc"] = most if limits["nproc"] < 0 else min(most, limits["nproc"])
        return [f"--ulimit={name}={limit}:{limit}" for name, limit in limits.items()]

    def inspect(self, name: str) -> dict[str, Any] | None:
        answer = self.call("image", "inspect", "--", name)
        if answer.returncode and "image not known" not in answer.stderr and self.call("info").returncode:
            raise MachineryError(f"podman could not look up the image {name}: {first_line(answer.stderr)}")
        return None if answer.returncode else json.loads(answer.stdout)[0]

    @contextmanager
    def _prepared(self, spec: ContainerSpec) -> Iterator[tuple[list[str], dict[str, str]]]:
        name = f"trainmatrix-{uuid.uuid4().hex}"
        with tempfile.TemporaryDirectory(prefix="trainmatrix-") as scratch:
            # Values stay off the command line, where every user of the machine could read them.
            variables = {**spec.variables(), "NVIDIA_VISIBLE_DEVICES": "void"}
            long = {name: value for name, value in variables.items() if "\n" in value or "\r" in value}
            lines = [name if name in long else f"{name}={value}" for name, value in variables.items()]
            (file := Path(scratch, "variables")).write_bytes(os.fsencode("\n".join(lines)))
            options = self.options(spec, bind_sources(spec, Path(scratch)))
            command = [*self.command, "run", f"--name={name}", f"--env-file={file}", *options, spec.image]
            try:
                yield [*command, *spec.command[1:]], self.environ | long
            finally:
                with suppress(OSError):
                    self.call("rm", "--force", "--time=0", "--ignore", name)

    def options(self, spec: ContainerSpec, binds: dict[str, Path]) -> list[str]:
        user = spec.user(rootless=self.rootless)
        alone = ("--network=none", f"--hostname={HOSTNAME}", *(f"--add-host={host}" for host in HOSTS))
        return [
            *("--rm", "--interactive", "--pull=never", "--log-driver=none", "--no-healthcheck", "--http-proxy=false"),
            *(("--network=host", "--uts=host") if spec.spans else alone),
            *(f"--device={device}" for device in spec.infiniband()),
            *([mount_option(str(spec.shared), spec.shared.resolve(), writable=True)] if spec.shared else []),
            # U gives the volume to the container's user.
            *([f"--volume={spec.operators}:{OPERATORS}:U"] if spec.operators else []),
            # Under SELinux a container could read a mount only if the user's files were labelled anew.
            *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--security-opt=label=disable"),
            *(["--cap-add=DAC_OVERRIDE"] if spec.has_own_files else []),
            *(f"--shm-size={shared_memory(self.memory)}", "--pids-limit=-1", *self.limits),
            *(f"--label={RUN_LABEL}={spec.run}", f"--label={OWNER_LABEL}={owner()}"),
            *(mount_option(target, source) for target, source in binds.items()),
            *(f"--device={CDI_KIND}={gpu}" for gpu in spec.gpus),
            *(f"--group-add={group}" for group in spec.groups(rootless=self.rootless)),
            *([f"--user={user}"] if user else []),
            *([f"--workdir={spec.workdir}"] if spec.workdir else []),
            *(["--tty"] if spec.tty else []),
            f"--entrypoint={json.dumps(spec.command[:1])}",
        ]
