"""An image for each lock, and a container for each worker."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainmatrix.errors import BuildError, MachineryError
from trainmatrix.resources import IMAGES, KIT
from trainmatrix.runtimes.attached import AttachedWorker
from trainmatrix.runtimes.base import Environment, Needs, Progress, RuntimeOptions, WorkerProcess
from trainmatrix.runtimes.builder import Builder, BuiltImage
from trainmatrix.runtimes.container import BIN, ContainerSpec, created
from trainmatrix.runtimes.engine import Engine
from trainmatrix.runtimes.leftovers import orphaned_containers
from trainmatrix.runtimes.recipes import Recipes, Target
from trainmatrix.runtimes.streams import WORKER_ARGUMENTS, worker_variables
from trainmatrix.runtimes.terminal import run_in_foreground
from trainmatrix.runtimes.tools import Tools

_KIT_PARENT = "/opt/kit"
_PLATFORM = "import platform as p; print(p.python_version(), p.machine(), p.libc_ver()[1])"
_NEWEST_GLIBC = (2, 39)  # that uv has a platform for


@dataclass(frozen=True, kw_only=True)
class DockerEnvironment:
    engine: Engine
    image: BuiltImage
    needs: Needs
    run: str

    @property
    def name(self) -> str:
        return self.image.tag

    @property
    def image_digest(self) -> str:
        return self.image.id

    @property
    def built(self) -> bool:
        return self.image.built

    @contextmanager
    def worker(self, env: Mapping[str, str], gpus: Sequence[str]) -> Iterator[WorkerProcess]:
        spec = self.container([f"{BIN}/python", *WORKER_ARGUMENTS], env, gpus)
        with created(self.engine, spec) as container, closing(AttachedWorker(self.engine, container)) as worker:
            yield worker

    def shell(self, env: Mapping[str, str], gpus: Sequence[str]) -> int:
        with created(self.engine, self.container(["bash"], env, gpus, tty=sys.stdin.isatty())) as container:
            return run_in_foreground(["docker", "start", "--attach", "--interactive", container], None, None)

    def container(
        self, command: Sequence[str], env: Mapping[str, str], gpus: Sequence[str], *, tty: bool = False
    ) -> ContainerSpec:
        suite = f"/suites/{self.needs.suite}"
        return ContainerSpec(
            image=self.image.id,
            command=command,
            run=self.run,
            folders={f"{_KIT_PARENT}/{KIT.name}": KIT, suite: self.needs.directory},
            workdir=suite,
            env=worker_variables(
                env, kit=_KIT_PARENT, bin_folder=BIN, path=self.image.path.removeprefix(BIN + os.pathsep)
            ),
            gpus=gpus,
            tty=tty,
        )


class DockerRuntime:
    name = "docker"

    def __init__(self, engine: Engine, options: RuntimeOptions, images: Path = IMAGES) -> None:
        self._engine = engine
        self._run = options.run
        self._tools = Tools()
        self._recipes = Recipes(options, self._tools, images)
        self._builder = Builder(engine, options, self._tools, self._recipes, images)
        # A container that was never started cannot see that its harness was killed.
        for leftover in orphaned_containers(engine, status="created"):
            leftover.remove()

    def prepare(self, needs: Needs, progress: Progress) -> Environment:
        try:
            system = self._builder.system(progress)
            target = Target(name=system.tag, flags=partial(self._platform_flags, system))
            image = self._builder.image(self._recipes.of_suite(needs, target, progress), progress)
        except OSError as error:
            raise MachineryError(f"cannot make the image of {needs.suite}: {error}") from error
        return DockerEnvironment(engine=self._engine, image=image, needs=needs, run=self._run)

    def cancel(self) -> None:
        self._tools.cancel()

    def close(self) -> None:
        self.cancel()
        self._builder.close()
        self._engine.api.close()

    def _platform_flags(self, system: BuiltImage) -> list[str]:
        """Requirements are resolved on this machine, for the image's Python."""
        spec = ContainerSpec(image=system.id, command=["python", "-c", _PLATFORM], run=self._run, folders={}, env={})
        with created(self._engine, spec) as container, closing(AttachedWorker(self._engine, container)) as process:
            answer = b"".join(process.lines()).decode().split()
            if len(answer) != 3:
                raise BuildError(f"Python does not start in {system.tag}: {process.ending()}\n{process.log()}")
        python, machine, glibc = answer
        major, minor = min(tuple(map(int, glibc.split(".")[:2])), _NEWEST_GLIBC)
        return ["--python-version", python, "--python-platform", f"{machine}-manylinux_{major}_{minor}"]
