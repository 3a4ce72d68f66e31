"""What a run and its suites ask of a runtime, and what became of the run's overrides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainmatrix.base.errors import BuildError, UsageError
from trainmatrix.config.stacks import Stack
from trainmatrix.planning.hardware import Hardware
from trainmatrix.planning.nvidia import Gpu
from trainmatrix.planning.plan import Build
from trainmatrix.stacks.requirements import Wanted, parse_requirement

Progress = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """What a run asks of every runtime."""

    run: str
    accelerator: str
    base_image: str | None = None
    cuda: str | None = None
    driver: str | None = None
    # The newest CUDA that the driver supports.
    driver_cuda: str | None = None
    gpus: tuple[Gpu, ...] = ()
    mounts: tuple[Path, ...] = ()
    # The folder that cells which span nodes may write into.
    shared: Path | None = None
    # The folder that `build --export` wrote, in place of every index and registry.
    export: Path | None = None

    @property
    def hardware(self) -> Hardware:
        """What images and wheels must be able to run on."""
        if self.accelerator != "cuda":
            return Hardware(accelerator=self.accelerator)
        return Hardware(accelerator="cuda", driver=self.driver, cuda=self.driver_cuda, gpus=self.gpus)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a suite on one stack asks of its runtime.

    Relative paths start at `directory` in the requirements, and at the working directory in the overrides.
    """

    suite: str
    directory: Path
    image: str | None = None
    requirements: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    # Where the packages come from, if not from `image`.
    stack: Stack = field(default_factory=Stack)
    # The modules that its cells import. Those of its rules come last.
    frameworks: tuple[str, ...] = ()
    project: Path | None = None
    script: bool = False

    @property
    def workdir(self) -> Path:
        return self.project or self.directory

    @classmethod
    def of(cls, build: Build) -> "Needs":
        suite = build.suite
        of_rules = [module for rule in suite.rules for module in rule.frameworks]
        return cls(
            suite=suite.name,
            directory=suite.directory,
            image=suite.image or ("torch" if suite.script and not suite.requirements else None),
            requirements=suite.requirements,
            overrides=build.stack.overrides,
            stack=build.stack,
            frameworks=(*(suite.frameworks or (["torch"] if suite.script else [])), *of_rules),
            project=suite.project,
            script=bool(suite.script),
        )

    def parsed_requirements(self) -> list[tuple[str, Wanted]]:
        return _parsed(self.requirements, self.directory, self.directory / "suite.toml")

    def parsed_overrides(self) -> list[tuple[str, Wanted]]:
        return _parsed(self.overrides, Path.cwd(), "--with")


def _parsed(texts: Sequence[str], start: Path, source: object) -> list[tuple[str, Wanted]]:
    try:
        return [(text, parse_requirement(text, start)) for text in texts]
    except UsageError as error:
        raise BuildError(f"{source}: {error}") from error


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What became of the run's --with options in one environment."""

    # Those in effect: the canonical name of the distribution that is installed, and the option's text as given.
    packages: Mapping[str, str] = field(default_factory=dict)
    # The texts that a later --with of the same package replaced.
    displaced: tuple[str, ...] = ()
    # The distributions that are there beyond the user's own packages, or in place of one of them.
    added: tuple[str, ...] = ()
    # Sentences for the record, about what differs from what the user may expect. URLs in them are masked.
    notes: tuple[str, ...] = ()
