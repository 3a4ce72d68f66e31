"""A folder that shows one failure to someone who has no trainmatrix."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment as Templates
from jinja2 import StrictUndefined

from trainmatrix.base import resources
from trainmatrix.base.errors import MachineryError
from trainmatrix.base.files import digest, new_folder, walk_sources
from trainmatrix.base.secrets import Masker, mask_urls
from trainmatrix.base.text import first_line, first_lines, plural, some
from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import Suite
from trainmatrix.execution import by_hand
from trainmatrix.execution.executor import Assignment, run_request, start_request
from trainmatrix.planning.plan import Plan
from trainmatrix.results.record import CHECK_WENT_WRONG, WENT_WRONG, CellResult, Record, SuiteStack
from trainmatrix.runtimes.interface import Environment
from trainmatrix.stacks.frozen import torch_indexes
from trainmatrix.stacks.needs import Needs, Overrides
from trainmatrix.stacks.overrides import line_of
from trainmatrix.stacks.packages import Packages, Recipe, sources_of
from trainmatrix.stacks.sources import Source
from trainmatrix.stacks.tools import Tools
from trainmatrix_kit.wire.protocol import JOBS

_LARGEST_FILE = 10 * 2**20
_PRIVATE = re.compile(r"^id_\w+$|\.(pem|key|p12|env)$|(secret|credential|password)(?!.*\.py$)", re.IGNORECASE)
# The settings of a job that the cell's name does not give, and that most bugs turn on.
_TOLD = ("devices", "steps", "batch_size", "accumulation", "optimizer", "clip", "save_to", "resume_from", "traits")


@dataclass(frozen=True, kw_only=True)
class Reproducer:
    settings: Settings
    # Of the one cell.
    plan: Plan
    record: Record
    environment: Environment

    @property
    def cell(self) -> CellResult:
        return self.record.cells[0]

    @property
    def stack(self) -> SuiteStack:
        return self.record.stack.suites[self.plan.cells[0].cell.build]

    def failures(self) -> list[dict[str, Any]]:
        """Known issues count, since a report is what they need."""
        found = [
            {"check": check.name, "outcome": "fails", "message": check.message, "known": check.known_issue}
            for check in self.cell.checks
            if check.outcome in CHECK_WENT_WRONG
        ]
        stopped = {"check": self.settings.keyword or "the cell", "outcome": self.cell.outcome, "known": None}
        return found or [stopped | {"message": self.cell.reason}] * (self.cell.outcome in WENT_WRONG)

    def write(self, out: Path) -> None:
        masker = self.settings.masker(self.plan.suites.values())
        build = self.plan.builds[self.plan.cells[0].cell.build]
        try:
            with new_folder(out) as folder:
                _copy(resources.KIT, _sources(resources.KIT), folder / "kit" / resources.KIT.name)
                files, left_out = _suite_files(build.suite, [folder, self.settings.results], self.settings.mounts)
                _copy(build.suite.workdir, files, folder / "suite", masker)
                shutil.copyfile(resources.REPRO / "repro.py", folder / "repro.py")
                texts = {
                    "requirements.txt": "\n".join([*self._pins(Needs.of(build), folder), ""]),
                    "settings.json": json.dumps(self._settings(masker), indent=1) + "\n",
                    "launch.sh": "\n".join([*self._launch(masker), ""]),
                    "ISSUE.md": self._issue(left_out),
                }
                for name, text in texts.items():
                    (folder / name).write_text(masker.text(text), "utf-8")
        except OSError as error:
            raise MachineryError(f"cannot write the reproducer to {out}: {error}") from error

    def _pins(self, needs: Needs, folder: Path) -> list[str]:
        origin, packages = self.environment.origin, Packages(Tools())
        if origin.recipe and not self.settings.export:
            recipe = origin.recipe
        else:
            pins = {name: f"{name}=={version}" for name, version in self.stack.packages.items()}
            pins.pop("trainmatrix", None)
            given = [*needs.parsed_requirements(), *needs.parsed_overrides()]
            asked = packages.asked(given, needs, origin.target, lambda _: None) if origin.target else []
            local = [each for each in asked if isinstance(each.package, Source)]
            local = [each for each in local if self.settings.export or each.name in self.stack.added]
            pins |= {each.name: line_of(each.package) for each in local}
            recipe = Recipe(
                name="", parent=None, lock=(*pins.values(),), network=packages.network, sources=sources_of(local)
            )
        indexes = dict.fromkeys([*recipe.indexes, *torch_indexes(recipe.lock)])
        return [
            *(f"--extra-index-url {mask_urls(index)}" for index in indexes),
            *_with_wheels(recipe, packages.tools, folder),
        ]

    def _settings(self, masker: Masker) -> dict[str, Any]:
        planned = self.plan.cells[0]
        build = self.plan.builds[planned.cell.build]
        run = run_request(Assignment(ticket=1, planned=planned), self.plan, self.settings, ())
        env, secrets = _without_secrets(build.env_on(self.plan.hardware.accelerator), masker)
        run["env"], more = _without_secrets(run["env"], masker)
        return {
            "cell": self.cell.id,
            "jobs": self._jobs(),
            "imported": {name: self.stack.packages[name] for name in self.stack.imported},
            "env": env,
            "secrets": sorted({*secrets, *more}),
            "verdict": build.suite.verdict,
            "start": start_request(build, self.settings, Overrides(), max(planned.timeout, 120)),
            "run": run,
        }

    def _jobs(self) -> list[Any]:
        wrong = [check for check in self.cell.checks if check.outcome in CHECK_WENT_WRONG] or self.cell.checks
        # Ranks that disagree have their evidence by rank.
        listed = [
            next(iter(jobs.values())) if isinstance(jobs, dict) else jobs
            for jobs in (check.evidence.get(JOBS) for check in wrong)
        ]
        return [job for jobs in listed if isinstance(jobs, list) for job in jobs]

    def _launch(self, masker: Masker) -> Iterator[str]:
        planned = self.plan.cells[0]
        env, _ = _without_secrets(by_hand.variables(self.plan, self.settings, planned), masker)
        yield 'cd "$(dirname "$0")/suite" || exit 2'
        yield from (f"export {name}={shlex.quote(value)}" for name, value in env.items() if name.isidentifier())
        yield 'export PYTHONPATH="$PWD/../kit${PYTHONPATH:+:$PYTHONPATH}" PYTHONDONTWRITEBYTECODE=1'
        yield f"exec {by_hand.launch_line(self.plan, self.settings, planned)}"

    def _issue(self, left_out: Sequence[str]) -> str:
        planned, stack, failures = self.plan.cells[0], self.stack, self.failures()
        suite, cell, machine = self.plan.suites[planned.cell.suite], planned.cell, self.record.stack.machines[0]
        leading = [*self.environment.overrides.packages, *reversed(suite.frameworks), "torch"]
        names = [name for name in dict.fromkeys([*leading, *stack.imported]) if name in stack.packages]
        where = f"{cell.strategy} in {cell.precision} on {plural(cell.devices, 'device')}"
        title = f"{where}: {first_line(failures[0]['message'], 120)}" if failures else where
        environment = {
            "Python": stack.python,
            "platform": machine.platform,
            "devices": some(sorted({gpu.name for gpu in machine.gpus})) if self.cell.gpus else self.record.accelerator,
            "driver": machine.driver,
            "workarounds for CPU ranks": "; ".join(self.cell.shims),
            **{name: stack.packages[name] for name in names},
        }
        templates = Templates(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        return templates.from_string((resources.REPRO / "ISSUE.md.jinja").read_text("utf-8")).render(
            title=f"{names[0]} {stack.packages[names[0]]}, {title}" if names and names[0] in leading else title,
            cell=self.cell.id,
            failures=[each | {"message": "\n".join(first_lines(each["message"], 30))} for each in failures],
            fence="`" * 4,
            python=stack.python,
            launch=by_hand.launch_line(self.plan, self.settings, planned),
            left_out=some([*left_out, *(f"the mounted {path.name or 'folder'}" for path in self.settings.mounts)], 10),
            jobs=[
                ", ".join(f"`{name}={job[name]}`" for name in _TOLD if job[name] not in ("None", "()"))
                for job in self._jobs()
            ],
            environment={name: value for name, value in environment.items() if value},
        )


def _with_wheels(recipe: Recipe, tools: Tools, folder: Path) -> Iterator[str]:
    """The lock, with each local package as a file in `folder`. A checkout may hold anything, so it is built."""
    with recipe.staged() as staged:
        for line in (line.partition(" --hash")[0] for line in recipe.lock if not line.startswith("#")):
            source = next(
                (each for each in recipe.sources if each.path in line or line.endswith(str(Path(each.path).parent))),
                None,
            )
            if not source:
                yield line
                continue
            (into := folder / "sources" / digest(source.path)).mkdir(parents=True, exist_ok=True)
            if (staged / source.path).is_file():
                shutil.copy(staged / source.path, into)
            else:
                build = ["build", "--quiet", "--wheel", "--no-sources", "--out-dir", str(into), source.path]
                tools.uv("making a wheel", build, None, recipe.network, staged)
            (file,) = into.glob("[!.]*")
            yield (
                f"--find-links {into.relative_to(folder)}" if line.startswith("-") else f"./{file.relative_to(folder)}"
            )


def _without_secrets(env: Mapping[str, str], masker: Masker) -> tuple[dict[str, str], list[str]]:
    shown = masker.env(env)
    secrets = [name for name in env if shown[name] != env[name]]
    return {name: value for name, value in env.items() if name not in secrets}, secrets


def _sources(root: Path, others: Sequence[Path] = ()) -> list[Path]:
    """Without hidden files, which may hold secrets."""
    skipped = {other.resolve() for other in others}
    found = walk_sources(root, lambda inner: inner.name.startswith((".", "__pycache__")) or inner.resolve() in skipped)
    return [path for path in found if path.is_file() and (not path.name.startswith(".") or "pytest" in path.name)]


def _suite_files(suite: Suite, others: Sequence[Path], mounts: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Those to copy, and the names of those that stay behind. Of a script's folder, only what it names."""
    root = suite.workdir
    data = [path for path in map(Path.resolve, mounts) if not root.is_relative_to(path)]
    files = [
        file
        for file in _sources(root, [*others, *data])
        if file not in data and file.name not in ("suite.toml", "trainmatrix.toml")
    ]
    if suite.script:
        named = [Path(os.path.abspath(root / word.rpartition("=")[2])) for word in suite.script]
        named = [path for path in named if path != root and path.is_relative_to(root)]
        files = [file for file in files if file.suffix == ".py" or any(map(file.is_relative_to, named))]
    behind = [file for file in files if file.stat().st_size > _LARGEST_FILE or _PRIVATE.search(file.name)]
    return [file for file in files if file not in behind], [f"suite/{file.relative_to(root)}" for file in behind]


def _copy(root: Path, files: Sequence[Path], into: Path, masker: Masker | None = None) -> None:
    into.mkdir(parents=True)
    for file in files:
        (copy := into / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(masker.data(file.read_bytes()) if masker else file.read_bytes())
        shutil.copymode(file, copy)
