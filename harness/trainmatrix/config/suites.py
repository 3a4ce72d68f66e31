"""Finding suites and reading their suite.toml."""

import itertools
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from trainmatrix.base import resources
from trainmatrix.base.errors import UsageError
from trainmatrix.base.text import suggest
from trainmatrix.config.pytest_settings import project_of
from trainmatrix.config.rules import ACCELERATORS, Launch, Module, Rule, mistake_in
from trainmatrix.config.stacks import Stacks
from trainmatrix.config.tables import (
    BadKeyError,
    Positive,
    Several,
    Table,
    Text,
    as_list,
    as_text,
    as_variables,
    must,
    one_of,
    read_toml,
    whole,
)
from trainmatrix_kit.wire.names import AXES, AXIS_NAME, FAULT, NODES, STACK, CellName, axis_variable, precision_name
from trainmatrix_kit.wire.placeholders import PRECISIONS

FILE = "suite.toml"
MAX_CELLS = 100_000
MAX_DEVICES = 1024
MAX_NAME = 100
MAX_AXES = 8
# In bytes. A cell's further axes are all part of the name of the folder that holds its logs.
MAX_SUFFIX = 200
DEFAULT_TIMEOUT = 300.0
# A script's cell may start it three times.
SCRIPT_TIMEOUT = 900.0
MAX_STEPS = 100

_NEARLY_FILE = re.compile(r"\s*\.?suites?\s*\.(to?ml|tmol)(\.(txt|toml))?\s*", re.IGNORECASE)
_FORBIDDEN = re.compile(r"[/\\*?\[\]\x00-\x1f\x7f]|^\.+$")
_FORBIDDEN_IN_AXES = re.compile(rf"[+=]|{_FORBIDDEN.pattern}")
_LAUNCHERS = ("python", "python3", "torchrun", "accelerate", "deepspeed")
_NOT_EMPTY = must(len, "is empty, so the suite has no cells. Name at least one.")


def _name(name: str, forbidden: re.Pattern[str] = _FORBIDDEN) -> str:
    if bad := forbidden.search(name):
        better = forbidden.sub("-", name).strip("-") or "default"
        raise ValueError(f"has {name!r}, but a name cannot hold {bad[0]!r}. Did you mean {better!r}?")
    if len(name.encode()) > MAX_NAME:
        raise ValueError(f"has a name longer than {MAX_NAME} bytes. Shorten {name[:30]!r}...")
    return name


def _axis_names(table: object) -> dict[str, object]:
    if not isinstance(table, dict):
        raise ValueError('must be a table: [matrix.axes], then attention = ["eager", "sdpa"].')
    if len(table) > MAX_AXES:
        raise ValueError(f"has {len(table):,} axes, and the limit is {MAX_AXES}.")
    axes: dict[str, object] = {}
    for written, values in table.items():
        if (axis := written.strip().lower()) in (*AXES, STACK, NODES, FAULT):
            advice = "Move it to [matrix]." if axis in AXES[1:] else "Give yours another name."
            raise BadKeyError(written, f"is an axis of trainmatrix's own. {advice}")
        if not re.fullmatch(AXIS_NAME, axis):
            raise BadKeyError(written, "cannot name an axis. Start with a letter, and use letters, digits, - and _.")
        if axis_variable(axis) in map(axis_variable, axes):
            raise BadKeyError(written, "is given twice. Keep one.")
        axes[axis] = values
    return dict(sorted(axes.items()))


def _image(image: str) -> str:
    known = sorted(child.name for child in resources.IMAGES.glob("*/"))
    if known and image.lower() not in known:
        raise ValueError(f"cannot be {image!r}: it names a built-in image. {suggest(image, known)}")
    return image.lower()


def command_words(given: object) -> tuple[str, ...]:
    try:
        words = shlex.split(given) if isinstance(given, str) else as_list(given)
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {error}.") from None
    if not words or not words[0] or not all(isinstance(word, str | int | float) for word in words):
        raise ValueError('must be a list of words, such as ["./run.sh", "--fast"].')
    return tuple(map(str, words))


def _env(table: object) -> dict[str, object]:
    """The variables by accelerator, or by "AXIS=VALUE". Those for every cell have the empty name as their key."""
    if not isinstance(table, dict):
        raise ValueError('must be a table: [env], then NAME = "value".')
    nested: dict[str, object] = {}
    for name, values in ((name.lower(), values) for name, values in table.items() if isinstance(values, dict)):
        if values and all(isinstance(each, dict) for each in values.values()):
            spell = precision_name if name == "precision" else str.lower
            nested |= {f"{name}={spell(value)}": variables for value, variables in values.items()}
        elif name in ACCELERATORS:
            nested[name] = values
        else:
            advice = f"For the value of an axis, write [env.AXIS.{name}]."
            raise BadKeyError(name, f"is not an accelerator. {suggest(name, ACCELERATORS)} {advice}")
    return {"": as_variables({name: value for name, value in table.items() if not isinstance(value, dict)}), **nested}


_Name = Annotated[Text, AfterValidator(str.lower), AfterValidator(_name)]
# A further axis keeps the letter case of its values, since tests hand them on to a library.
_AxisValue = Annotated[
    str,
    BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else as_text(value)),
    AfterValidator(partial(_name, forbidden=_FORBIDDEN_IN_AXES)),
]
_DISTINCT = must(
    lambda values: len({value.lower() for value in values}) == len(values),
    "has values that differ only in letter case, which no pattern could tell apart. Rename one.",
)


class Matrix(Table):
    strategy: Annotated[Several[_Name], _NOT_EMPTY] = ("default",)
    precision: Annotated[Several[Annotated[_Name, AfterValidator(precision_name)]], _NOT_EMPTY] = ("fp32",)
    devices: Annotated[Several[Annotated[int, whole(1, MAX_DEVICES)]], _NOT_EMPTY] = (1,)
    # Further device counts, for cells that span nodes.
    across_nodes: Several[Annotated[int, whole(2, MAX_DEVICES)]] = ()
    axes: Annotated[dict[str, Annotated[Several[_AxisValue], _NOT_EMPTY, _DISTINCT]], BeforeValidator(_axis_names)] = {}

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        if self.size > MAX_CELLS:
            raise ValueError(f"has {self.size:,} cells, and the limit is {MAX_CELLS:,}. Shorten its lists.")
        longest = [max(len(f"+{axis}={value}".encode()) for value in values) for axis, values in self.axes.items()]
        if sum(longest) > MAX_SUFFIX:
            raise BadKeyError("axes", f"would add more than {MAX_SUFFIX} bytes to a cell's name. Shorten its names.")
        return self

    @property
    def values(self) -> dict[str, Sequence[str]]:
        """Of every axis."""
        return {
            "strategy": self.strategy,
            "precision": self.precision,
            "devices": [*map(str, (*self.devices, *self.across_nodes))],
            **self.axes,
        }

    @property
    def size(self) -> int:
        return math.prod(map(len, [self.strategy, self.precision, self.devices, *self.axes.values()]))


class SuiteFile(Table):
    """What a suite.toml says. The suite's folder is the context of its validation."""

    requirements: Several[Text] = ()
    image: Annotated[Text, AfterValidator(_image)] | None = None
    frameworks: Several[Module] = ()
    launch: Launch = "ranks"
    preload: Several[Text] = ()
    command: Annotated[tuple[str, ...], BeforeValidator(command_words)] | None = None
    verdict: Annotated[str, one_of(("junit", "exit-code"))] = "junit"
    tests: Several[Text] = ()
    pytest_args: Annotated[tuple[str, ...], BeforeValidator(command_words)] = ()
    script: Annotated[tuple[str, ...], BeforeValidator(command_words)] | None = None
    steps: Annotated[int, whole(1, MAX_STEPS)] = 4
    timeout: Positive = DEFAULT_TIMEOUT
    env: Annotated[dict[str, Annotated[Mapping[str, str], BeforeValidator(as_variables)]], BeforeValidator(_env)] = {}
    stack: Stacks = {}
    matrix: Matrix
    rules: Annotated[tuple[Rule, ...], BeforeValidator(as_list), Field(alias="rule")] = ()

    @model_validator(mode="before")
    @classmethod
    def _has_its_matrix(cls, values: object) -> dict[str, Any]:
        given = cls.normalized(values)
        if "matrix" not in given:
            raise BadKeyError("matrix", "is missing. Add a [matrix] table with strategy, precision and devices.")
        for key in (field.alias or name for name, field in SuiteFile.model_fields.items()):
            if isinstance(given["matrix"], dict) and key in given["matrix"]:
                raise BadKeyError(f"matrix.{key}", "is not an axis. Move it above [matrix].")
        if "verdict" in given and "command" not in given:
            raise BadKeyError("verdict", "is for a command, and this suite has none.")
        for key, runner in itertools.product(("tests", "pytest_args"), ("command", "script")):
            if key in given and runner in given:
                raise BadKeyError(key, f"has no meaning beside {runner}. Keep one.")
        if "script" in given:
            if other := next((key for key in ("command", "launch", "preload") if key in given), None):
                raise BadKeyError(other, "has no meaning beside script. Keep one.")
            return {"timeout": SCRIPT_TIMEOUT, "launch": "single", **given}
        if "steps" in given:
            raise BadKeyError("steps", "is for a script, and this suite has none.")
        return given

    @model_validator(mode="after")
    def _script_can_start(self, info: ValidationInfo) -> Self:
        if not self.script:
            return self
        first, folder = self.script[0], info.context
        if any(rule.launch for rule in self.rules):
            raise BadKeyError("rule", "cannot set launch for a script, whose ranks the probe starts.")
        if other := [precision for precision in self.matrix.precision if precision not in PRECISIONS]:
            raise BadKeyError("precision", f"cannot be {other[0]!r} for a script. {suggest(other[0], PRECISIONS)}")
        if first in _LAUNCHERS and not Path(str(folder), first).is_file():
            raise BadKeyError("script", f"begins with {first}. Give only the script and its arguments.")
        if first.startswith("-") and (first != "-m" or len(self.script) < 2):
            raise BadKeyError("script", f"begins with {first}. Begin with a file, or with -m and a module.")
        if first != "-m" and "{" not in first and not Path(str(folder), first).exists():
            raise BadKeyError("script", f"names {first}, which is not in {folder}.")
        return self

    @model_validator(mode="after")
    def _tests_exist(self, info: ValidationInfo) -> Self:
        for test in self.tests:
            if not os.path.exists(path := os.path.abspath(Path(str(info.context), test.partition("::")[0]))):
                raise BadKeyError("tests", f"names {test}, but there is no {path}.")
        return self

    @model_validator(mode="after")
    def _variables_fit_the_axes(self) -> Self:
        axes = self.matrix.values
        for key in (key for key in self.env if "=" in key):
            axis, _, value = key.partition("=")
            if axis not in axes:
                raise BadKeyError(f"env.{axis}", f"is not an axis of the matrix. {suggest(axis, axes)}")
            if value not in map(str.lower, axes[axis]):
                raise BadKeyError(f"env.{axis}.{value}", f"is not a value of {axis}. {suggest(value, axes[axis])}")
            if path := next((name for name in ("PATH", "PYTHONPATH") if name in self.env[key]), None):
                raise BadKeyError(f"env.{axis}.{value}", f"cannot set {path}, which cells share. Move it to [env].")
        return self

    @model_validator(mode="after")
    def _rules_fit_the_suite(self, info: ValidationInfo) -> Self:
        for number, rule in enumerate(self.rules, 1):
            folder: Path = info.context  # type: ignore[assignment]
            for pattern in rule.cells:
                if mistake := mistake_in(pattern, {"suite": [folder.name], **self.matrix.values}):
                    raise BadKeyError(f"rule[{number}].cells", mistake)
            if rule.reproducer and not (folder / rule.reproducer).is_file():
                problem = f"names {rule.reproducer}, which is not a file in {folder}."
                raise BadKeyError(f"rule[{number}].reproducer", problem)
        return self


class Suite(SuiteFile):
    name: str
    directory: Path
    # The project that its `tests` belong to. Their paths start there.
    project: Path | None = None

    @property
    def workdir(self) -> Path:
        """Where its ranks start, and all that they see of this machine from a container."""
        return self.project or self.directory

    def devices_on(self, nodes: int) -> list[int]:
        """A count of `across_nodes` is left out where a node would get more ranks than one machine ever does."""
        matrix = self.matrix
        more = [count for count in matrix.across_nodes if count % nodes == 0 and count // nodes <= max(matrix.devices)]
        return list(dict.fromkeys([*matrix.devices, *more] if nodes > 1 else matrix.devices))

    def cells(self, nodes: int = 1) -> Iterator[CellName]:
        matrix = self.matrix
        further = itertools.product(*([(axis, value) for value in values] for axis, values in matrix.axes.items()))
        points = itertools.product(matrix.strategy, list(further), matrix.precision, self.devices_on(nodes))
        cells = (CellName(self.name, strategy, precision, count, axes) for strategy, axes, precision, count in points)
        return cells if nodes == 1 else (cell.on_nodes(nodes) for cell in cells)

    def leading_devices(self, cell: CellName, accelerator: str) -> int:
        """The fewest devices, and if possible more than one, on which the rules allow the cell's other values."""

        def allowed(devices: int) -> bool:
            sibling = replace(cell, devices=devices)
            return not any(rule.unsupported and rule.holds(sibling, accelerator) for rule in self.rules)

        counts = [count for count in self.devices_on(cell.nodes) if count % cell.nodes == 0]
        return min(filter(allowed, counts), key=lambda count: (count == 1, count), default=cell.devices)

    def env_on(self, accelerator: str) -> dict[str, str]:
        return {**self.env.get("", {}), **self.env.get(accelerator, {})}

    def env_of(self, cell: CellName) -> dict[str, str]:
        """The variables for the cell's values. Of two tables that set one, the later wins."""
        own = {f"{axis}={value.lower()}" for axis, value in cell.values.items()}
        return {name: value for key, table in self.env.items() if key in own for name, value in table.items()}


def find_suites(places: Sequence[Path] = ()) -> list[Suite]:
    """The suites in these folders, each a suite or a folder of suites. With none, the built-in ones."""
    found: dict[str, Suite] = {}
    for place in places or [resources.SUITES]:
        for directory in _suite_folders(place):
            suite = load_suite(directory)
            other = found.setdefault(suite.name.lower(), suite)
            if other.directory != suite.directory:
                raise UsageError(f"{other.directory} and {directory} are both named {suite.name!r}. Rename one.")
    return list(found.values())


def _suite_folders(place: Path) -> list[Path]:
    try:
        if place.is_file() and place.name == FILE:
            return [place.parent]
        if not place.is_dir():
            raise UsageError(f"There is no folder {place} to take suites from.")
        if _is_suite(place):
            return [place]
        folders = sorted(child for child in place.iterdir() if child.is_dir() and _is_suite(child))
    except OSError as error:
        raise UsageError(f"Cannot look for suites in {place}: {error.strerror}.") from error
    if not folders:
        raise UsageError(f"No {FILE} is in {place} or in its folders. `trainmatrix init DIR` writes one.")
    return folders


def _is_suite(folder: Path) -> bool:
    """A misnamed suite.toml is an error, since silently leaving its folder out would look like a pass."""
    if os.path.lexists(folder / FILE):
        return True
    if misnamed := sorted(name for name in os.listdir(folder) if _NEARLY_FILE.fullmatch(name)):
        raise UsageError(f"{folder} has {misnamed[0]!r}, but a suite's file is named {FILE}. Rename it.")
    return False


def passed_over(places: Sequence[Path]) -> list[Path]:
    """The folders among suites that hold tests, or suites further down, and are no suite themselves."""
    folders = [child for place in places if not os.path.lexists(place / FILE) for child in sorted(place.glob("[!.]*/"))]
    given = {place.resolve() for place in places}
    return [
        folder
        for folder in folders
        if not os.path.lexists(folder / FILE)
        and given.isdisjoint(path.resolve() for path in (folder, *folder.glob("*/")))
        and any(any(folder.glob(pattern)) for pattern in ("test_*.py", "*_test.py", "tests/", f"{FILE}*", f"*/{FILE}"))
    ]


def load_suite(directory: Path) -> Suite:
    directory = directory.resolve()
    source = str(directory / FILE)
    if re.search(r"[\ud800-\udfff]", source) or not directory.name.isprintable():
        raise UsageError(f"The path {source!r} is not printable UTF-8, so no report could name it. Rename it.")
    file = SuiteFile.read(read_toml(directory / FILE), source, context=directory)
    stack = {name: table.placed(directory) for name, table in file.stack.items()}
    suite = Suite.model_construct(name=directory.name, directory=directory, **dict(file)).replace(stack=stack)
    if not suite.tests:
        return suite
    parts = [test.partition("::") for test in suite.tests]
    paths = [(directory / path).resolve() for path, _, _ in parts]
    project = directory if all(path.is_relative_to(directory) for path in paths) else project_of(paths)
    tests = (f"./{path.relative_to(project)}{''.join(rest)}" for path, (_, *rest) in zip(paths, parts, strict=True))
    return suite.replace(project=project, tests=tuple(tests))
