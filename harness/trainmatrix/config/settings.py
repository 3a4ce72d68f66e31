"""Settings: flags first, then TRAINMATRIX_* variables, then trainmatrix.toml or [tool.trainmatrix].

Each setting is declared once, as a field of `Settings`. Its flag, its variable, its key, the commands that take it and
its place in a stored run all follow from that field.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from trainmatrix.base.errors import UsageError
from trainmatrix.base.secrets import Masker, secret_arguments
from trainmatrix.config.rules import ACCELERATORS
from trainmatrix.config.stacks import Env, Overrides, Python, Stack, Stacks, Versions, absolute_paths, stacks_of
from trainmatrix.config.suites import MAX_DEVICES, MAX_STEPS, Suite, command_words
from trainmatrix.config.tables import (
    BadKeyError,
    FilePath,
    Flag,
    Positive,
    Several,
    Table,
    Text,
    UnknownKeyError,
    as_list,
    as_text,
    must,
    one_of,
    read_toml,
    usage_error,
    whole,
)

RUNTIMES = ("auto", "docker", "podman", "apptainer", "venv", "current", "path")
MAX_SHARDS = 10_000
# Of the launches that time a cell: the fewest that give an interval, and how many a bound on speed gets by default.
LEAST_LAUNCHES, _USUAL_LAUNCHES = 3, 6

# The variables of these axes tell a cell which one it is, and tables fit into no variable.
_AXES = ("devices", "precision", "strategy")
WITHOUT_VARIABLE = (*_AXES, "stack")

_SOURCES = ("image", "python", "requirements")

_PREFIX = "TRAINMATRIX_"
_WHAT, _SCRIPT, _WHERE, _HOW = "What to run", "Your own script", "What to run it on", "How to run it"
# The commands that take an option. `plan` takes all that `run` does, so a command line can be tried with it first.
_RUN = "run plan check"
_BISECT = f"{_RUN} bisect repro"
_CELLS = f"{_BISECT} selftest scan"
_SHELL = f"{_CELLS} shell"
_BUILD = f"{_SHELL} build"
_DOCTOR = f"{_BUILD} doctor"
_STACKS = f"{_RUN} repro shell build"
_SITES = f"{_RUN} selftest"


@dataclass(frozen=True)
class Option:
    """How a setting appears on the command line. `usage` is its flags, and then the name of its value if it has one."""

    usage: str
    help: str
    panel: str | None
    commands: str
    # Whether the option is part of the command that repeats a cell.
    repeated: bool = False
    # Whether --resume refuses another value.
    fixed: bool = False

    @property
    def flag(self) -> str:
        return re.split("[ /]", self.usage)[0] if self.usage.startswith("-") else "A pattern"


@cache
def _keyword(keyword: str) -> str:
    """Has pytest check the expression now, so that a mistyped one does not crash every cell after the builds."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with tempfile.TemporaryDirectory(prefix="trainmatrix-") as empty:
        command = [sys.executable, "-m", "pytest", "--color=no", "--noconftest", "-c", os.devnull, "--rootdir=."]
        tried = subprocess.run(
            [*command, f"-k={keyword}"], cwd=empty, env=variables, capture_output=True, errors="replace", check=False
        )
    if tried.returncode == 4:  # pytest's code for bad usage
        why = tried.stderr.strip().partition(f"{keyword}: ")[2]
        raise ValueError(f"is not an expression such as 'reference and not resume': {why}.")
    return keyword


def _shard(given: object) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9}) */ *(\d{1,9})", text := as_text(given))
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MAX_SHARDS:
        raise ValueError(f"must be K/N, with K from 1 to N and N at most {MAX_SHARDS}, such as 2/4; not {text!r}.")
    return int(found[1]), int(found[2])


def _joined(words: Sequence[str]) -> str:
    """For a string that is itself put in single quotes, so it quotes no more than it must."""
    return " ".join(word if re.fullmatch(r"[^\s'\"\\]+", word) else shlex.quote(word) for word in words)


def _commas(given: object) -> list[Any]:
    return [part for item in as_list(given) for part in (item.split(",") if isinstance(item, str) else [item])]


_Shard = Annotated[tuple[int, int], BeforeValidator(_shard), PlainSerializer(lambda shard: "{}/{}".format(*shard))]
_Cuda = Annotated[
    Text, must(re.compile(r"\d+(\.\d+){0,2}").fullmatch, "must be a version such as 12.8 or 13.0.2, not {!r}.")
]
_Keyword = Annotated[Text, AfterValidator(_keyword)]
_Accelerator = Annotated[str, one_of(("auto", *ACCELERATORS))]
_Script = Annotated[tuple[str, ...], BeforeValidator(command_words)]
_Counts = Annotated[Several[Annotated[int, whole(1, MAX_DEVICES)]], BeforeValidator(_commas)]
_Names = Annotated[Several[Text], BeforeValidator(_commas)]
# For an option that bears on the cells' results.
_Decisive = partial(Option, repeated=True, fixed=True)


class Settings(Table):
    patterns: Annotated[
        Several[Text], Option("[PATTERN]...", "Cell names with globs. Missing parts mean *.", None, "run plan selftest")
    ] = ()
    suites: Annotated[
        Several[FilePath],
        Option(
            "--suites DIR",
            "A suite or a folder of suites, in place of the built-in ones.",
            _WHAT,
            _BUILD.replace("check", "").replace("scan", ""),
            repeated=True,
        ),
    ] = ()
    keyword: Annotated[
        _Keyword | None,
        Option("-k EXPR", "Only these checks, as in pytest.", _WHAT, f"{_BISECT} shell scan", fixed=True),
    ] = None
    quick: Annotated[
        Flag, Option("--quick/--no-quick", "Few cells that still cover every value of each suite's axes.", _WHAT, _RUN)
    ] = False
    shard: Annotated[
        _Shard | None, Option("--shard K/N", "A deterministic, balanced share of the plan.", _WHAT, _RUN, fixed=True)
    ] = None
    script: Annotated[
        _Script | None,
        _Decisive(
            "--script COMMAND",
            "A script with its arguments, as after `check --`, in one string.",
            _SCRIPT,
            "run plan bisect repro",
        ),
    ] = None
    devices: Annotated[
        _Counts | None,
        _Decisive("--devices N,M", "The device counts to run the script on. Default: 1,2.", _SCRIPT, _BISECT),
    ] = None
    precision: Annotated[
        _Names | None,
        _Decisive(
            "--precision A,B", "The script's precisions: fp32, tf32, bf16 or fp16. Default: fp32.", _SCRIPT, _BISECT
        ),
    ] = None
    strategy: Annotated[
        _Names | None, _Decisive("--strategy A,B", "Names of your choice, for placeholders.", _SCRIPT, _BISECT)
    ] = None
    steps: Annotated[
        Annotated[int, whole(1, MAX_STEPS)] | None,
        _Decisive("--steps N", "The optimizer steps that are observed. Default: 4.", _SCRIPT, _BISECT),
    ] = None
    runtime: Annotated[
        str,
        one_of(RUNTIMES),
        _Decisive(
            "--runtime NAME",
            f"Where packages live: {', '.join(RUNTIMES)}. auto takes Docker when an engine answers, else venv; "
            "and path for a script.",
            _WHERE,
            _DOCTOR,
        ),
    ] = "auto"
    accelerator: Annotated[
        _Accelerator,
        _Decisive(
            "--accelerator auto|cuda|cpu|mps", "auto takes CUDA when a GPU is usable, else the CPU.", _WHERE, _DOCTOR
        ),
    ] = "auto"
    image: Annotated[
        Text | None,
        _Decisive("--image IMAGE", "Your container image, as it is, with its own Python and packages.", _WHERE, _BUILD),
    ] = None
    python: Annotated[
        Python | None,
        _Decisive(
            "--python PATH|VERSION",
            "Your interpreter, as it is; or the version that environments and images are made with.",
            _WHERE,
            _BUILD,
        ),
    ] = None
    requirements: Annotated[
        FilePath | None,
        _Decisive(
            "--requirements FILE", "The packages of a requirements file or a pip freeze, and no lock.", _WHERE, _BUILD
        ),
    ] = None
    overrides: Annotated[
        Overrides,
        _Decisive(
            "--with REQUIREMENT", "Override or add a package: a version, wheel, folder or git URL.", _WHERE, _BUILD
        ),
    ] = ()
    versions: Annotated[
        Versions | None,
        _Decisive(
            "--versions PACKAGE=V1,V2", "One stack for each version. The first is the baseline.", _WHERE, _STACKS
        ),
    ] = None
    stack_names: Annotated[
        Several[Text],
        Field(alias="stacks"),
        Option(
            "--stack NAME",
            "Only this stack of the settings or the suite.",
            _WHERE,
            f"{_STACKS} bisect scan",
            fixed=True,
        ),
    ] = ()
    stack: Annotated[
        Stacks, Option("stack", "Named stacks, which only a settings file gives.", None, "", fixed=True)
    ] = {}
    env: Annotated[
        Env, _Decisive("--env NAME=VALUE", "Set in every cell, and in its worker before any import.", _WHERE, _SHELL)
    ] = {}
    base_image: Annotated[Text | None, _Decisive("--base-image IMAGE", "The image to build on.", _WHERE, _DOCTOR)] = (
        None
    )
    cuda: Annotated[_Cuda | None, _Decisive("--cuda VERSION", "The CUDA version to build on.", _WHERE, _DOCTOR)] = None
    mounts: Annotated[
        Several[FilePath],
        Field(alias="mount"),
        _Decisive("--mount PATH", "Make this path readable, at the same place, in containers.", _WHERE, _SHELL),
    ] = ()
    export: Annotated[
        FilePath | None,
        Field(alias="from"),
        _Decisive("--from DIR", "Take images and packages from what `build --export` wrote.", _WHERE, _BUILD),
    ] = None
    ray: Annotated[
        Text | None,
        Option(
            "--ray ADDRESS",
            "Spread the cells over this Ray cluster: auto, HOST:PORT or ray://HOST:PORT.",
            _WHERE,
            f"{_SITES} scan",
        ),
    ] = None
    slurm: Annotated[
        Flag,
        Option(
            "--slurm/--no-slurm",
            "Spread the cells over the Slurm allocation that this runs in.",
            _WHERE,
            f"{_SITES} scan",
        ),
    ] = False
    nodes: Annotated[
        _Counts | None,
        Option(
            "--nodes N,M",
            "Spread each cell's ranks evenly over this many nodes. Default: 1.",
            _WHERE,
            _SITES,
            fixed=True,
        ),
    ] = None
    shared: Annotated[
        FilePath | None,
        Option(
            "--shared DIR",
            "A folder that all nodes see, for the checkpoints of cells that span them.",
            _WHERE,
            _SITES,
            repeated=True,
        ),
    ] = None
    results: Annotated[
        FilePath,
        Option("--results DIR", "Where runs are kept. Default: results.", _HOW, f"{_CELLS} report doctor clean"),
    ] = Path("results")
    jobs: Annotated[
        Annotated[int, whole(1, 4096)] | None,
        Option("--jobs -j N", "Cells at once. Default: what fills the machine.", _HOW, _CELLS),
    ] = None
    timeout: Annotated[
        Positive | None,
        Option("--timeout SECONDS", "The limit for a cell, in place of its suite's.", _HOW, _CELLS, repeated=True),
    ] = None
    retries: Annotated[
        int,
        whole(0, 100),
        Option("--retries N", "More attempts for a cell that goes wrong. Default: 0.", _HOW, _BISECT),
    ] = 0
    isolate: Annotated[
        Flag,
        Option("--isolate/--no-isolate", "A new container or interpreter for each cell.", _HOW, _BISECT, repeated=True),
    ] = False
    seed: Annotated[
        int,
        whole(0, 2**32 - 1),
        _Decisive("--seed N", "Another draw of the workload's weights and data.", _HOW, _SHELL),
    ] = 0
    thorough: Annotated[
        Flag,
        _Decisive(
            "--thorough/--no-thorough", "Check on CPU as on CUDA: the wide workload, and more traits.", _HOW, _SHELL
        ),
    ] = False
    launches: Annotated[
        Annotated[int, whole(LEAST_LAUNCHES, 100)] | None,
        Option(
            "--launches N",
            "After the checks, launch each cell N more times, one at a time, to compare its speed.",
            _HOW,
            _RUN,
            fixed=True,
        ),
    ] = None
    max_slowdown: Annotated[
        Positive | None,
        Option(
            "--max-slowdown PERCENT",
            "A cell fails if it is this much slower than on the first stack.",
            _HOW,
            _RUN,
            fixed=True,
        ),
    ] = None
    strict: Annotated[
        Flag, Option("--strict/--no-strict", "A cell that is skipped or flaky fails the run.", _HOW, _RUN)
    ] = False

    @property
    def stacks(self) -> tuple[Stack, ...]:
        """All that the settings name, also those that --stack leaves out."""
        return stacks_of(self.common_stack, self.stack, self.versions)

    @property
    def common_stack(self) -> Stack:
        return Stack(
            overrides=self.overrides, env=self.env, image=self.image, python=self.python, requirements=self.requirements
        )

    def stacks_for(self, suite: Suite) -> tuple[Stack, ...]:
        """A suite's own stacks count unless the settings name some."""
        return stacks_of(self.common_stack, self.stack or suite.stack, self.versions)

    def absolute(self) -> "Settings":
        """With paths that mean the same in another working directory."""
        return self.replace(
            suites=tuple(path.resolve() for path in self.suites),
            mounts=tuple(path.absolute() for path in self.mounts),
            shared=self.shared and self.shared.absolute(),
            export=self.export and self.export.absolute(),
            **absolute_paths(self.common_stack, Path.cwd()),
        )

    def selects(self, stack: Stack) -> bool:
        return not self.stack_names or stack.name.lower() in map(str.lower, self.stack_names)

    @property
    def site(self) -> str:
        return "ray" if self.ray else "slurm" if self.slurm else "local"

    @property
    def timed_launches(self) -> int:
        return self.launches or (_USUAL_LAUNCHES if self.max_slowdown else 0)

    @property
    def installs(self) -> bool:
        """False where the runtime is taken as it is."""
        return self.runtime not in ("current", "path")

    def masker(self, suites: Collection[Suite] = ()) -> Masker:
        stacks = [*self.stacks, *(stack for suite in suites if suite.stack for stack in self.stacks_for(suite))]
        urls = [text for stack in stacks for text in stack.overrides]
        urls += [text for suite in suites for text in (*suite.requirements, *(suite.command or suite.script or ()))]
        variables = [*(env for suite in suites for env in suite.env.values()), *(stack.env for stack in stacks)]
        variables += [secret_arguments(suite.script) for suite in suites if suite.script]
        return Masker(self.env, os.environ, urls, variables)

    def repeating(self, masker: Masker) -> Iterator[str]:
        """The options that bear on a cell's result, quoted for a shell. A secret comes from the shell's variables."""
        for name, (_, option) in OPTIONS.items():
            if not option.repeated or (value := getattr(self, name)) == Settings.model_fields[name].default:
                continue
            if isinstance(value, dict):
                for variable, shown in masker.env(value).items():
                    hidden = shown != value[variable] and variable.isidentifier()
                    given = f'{variable}="${variable}"' if hidden else shlex.quote(f"{variable}={shown}")
                    yield f"{option.flag} {given}"
            elif name == "script":
                yield f"{option.flag} {shlex.quote(masker.text(_joined(value)))}"
            elif "," in option.usage and isinstance(value, tuple):
                yield f"{option.flag} {shlex.quote(','.join(map(str, value)))}"
            elif value is True:
                yield option.flag
            else:
                texts = (f"{item:g}" if isinstance(item, float) else item for item in as_list(value))
                yield from (f"{option.flag} {shlex.quote(str(masker.value(text)))}" for text in texts)


# For each field of Settings, its key in files and its option.
OPTIONS: dict[str, tuple[str, Option]] = {
    name: (info.alias or name, next(each for each in info.metadata if isinstance(each, Option)))
    for name, info in Settings.model_fields.items()
}


class _Variables(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_prefix_target="all", env_ignore_empty=True)


class _Environment(EnvSettingsSource):
    """Lists are split as a shell splits words, and folders as PATH is."""

    def prepare_field_value(self, field_name: str, field: FieldInfo, value: Any, value_is_complex: bool) -> Any:
        key, option = OPTIONS[field_name]
        # pydantic-settings would take any letter case.
        if f"{_PREFIX}{key.upper()}" not in os.environ or key in WITHOUT_VARIABLE:
            return None
        if not value or not isinstance(field.default, tuple | dict):
            return value
        if option.usage.endswith("DIR"):
            return [value] if Path(value).is_dir() else [part for part in value.split(os.pathsep) if part]
        try:
            return shlex.split(value)
        except ValueError as error:
            raise UsageError(f"{_PREFIX}{key.upper()} cannot be split into words: {error}.") from None


def load_settings(flags: Mapping[str, Any] | None = None, inherited: Mapping[str, Any] | None = None) -> Settings:
    """`flags` are named as the fields of Settings; None and empty lists count as not given.

    `inherited` holds an earlier run's settings, which only flags override. `env` is merged name by name.
    """
    given = {OPTIONS[name][0]: value for name, value in (flags or {}).items() if value not in (None, [], ())}
    flag_of = {key: option.flag for key, option in OPTIONS.values()}
    file, place = _file(Path.cwd())
    layers = [
        (given, flag_of.__getitem__),
        (_keys(inherited or {}, "the latest run"), "the latest run: {}".format),
        (_Environment(_Variables)(), lambda key: f"{_PREFIX}{key.upper()}"),
        (file, lambda key: place + key),
    ]
    chosen: dict[str, Any] = {}
    env: dict[str, str] = {}
    for values, where in layers:
        # A flag's --requirements replaces the file's image, as its --image would.
        if Stack(
            image=chosen.get("image"), python=chosen.get("python"), requirements=chosen.get("requirements")
        ).brings_packages:
            keeps_version = "requirements" in chosen and Stack(python=str(values.get("python"))).python_version
            values = {key: values[key] for key in values if key not in _SOURCES or (key == "python" and keeps_version)}
        try:
            layer = Settings.model_validate({key: values[key] for key in values if key not in chosen or key == "env"})
        except ValidationError as error:
            first = error.errors()[0]
            key, *inner = map(str, first["loc"])
            cause = first["ctx"]["error"]
            within = [*inner, *([cause.key] if isinstance(cause, BadKeyError) else [])] if key == "stack" else []
            unknown = "is no key of a stack. " if isinstance(cause, UnknownKeyError) else ""
            raise UsageError(f"{'.'.join([where(key), *within])} {unknown}{cause}") from None
        chosen |= {OPTIONS[name][0]: getattr(layer, name) for name in layer.model_fields_set}
        env = layer.env | env
    # A site on the command line takes the place of the other kind, which a file or the latest run may name.
    if bool(given.get("ray")) != bool(given.get("slurm")):
        chosen.pop("slurm" if given.get("ray") else "ray", None)
    if "script" in chosen and "suites" in given:
        if "script" in given:
            raise UsageError("--script takes the place of --suites. Give one of them.")
        del chosen["script"]
    if not chosen.get("script") and (stray := [axis for axis in _AXES if axis in given]):
        raise UsageError(
            f"--{stray[0]} is for a script. A suite's cells are chosen with a pattern, such as '*/ddp/bf16/2'."
        )
    kept = {key: value for key, value in chosen.items() if "script" in chosen or key not in _AXES}
    return Settings.model_construct(None, **kept | {"env": env})


def _file(folder: Path) -> tuple[dict[str, Any], str]:
    """The values of the settings file, and the start of a message about one of its keys."""
    own, project = folder / "trainmatrix.toml", folder / "pyproject.toml"
    if own.is_file():
        return _keys(read_toml(own), own), f"{own}: "
    tools = read_toml(project).get("tool") if project.is_file() else None
    table = tools.get("trainmatrix", {}) if isinstance(tools, dict) else {}
    return _keys(table, project, "tool.trainmatrix"), f"{project}: tool.trainmatrix."


def _keys(values: object, source: object, *within: str) -> dict[str, Any]:
    try:
        return Settings.normalized(values)
    except ValueError as error:
        raise usage_error(error, source, *within) from None
