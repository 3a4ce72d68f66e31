"""Packing suites and local packages for the nodes, which need share no file system with the harness."""

import io
import os
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trainmatrix.base.errors import BuildError
from trainmatrix.base.files import walk_sources
from trainmatrix.config.settings import Settings
from trainmatrix.config.suites import FILE, Suite
from trainmatrix.execution.sites.nodes.messages import SuiteArchive
from trainmatrix.planning.plan import Build
from trainmatrix.stacks.freezes import Freeze, read_freeze
from trainmatrix.stacks.needs import Needs
from trainmatrix.stacks.requirements import Git, Local, parse_requirement
from trainmatrix.stacks.sources import Source, git_source, local_source
from trainmatrix.stacks.tools import Tools

MOST_BYTES = 2**30
_ROOT = "{root}"
_NOT_PACKED = (".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".nox", ".tox")


class Packer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        for text in (text for stack in settings.stacks for text in stack.overrides):
            parse_requirement(text, Path.cwd())  # A mistyped --with is a usage error, as on one machine.
        # Git is read here and once: the credentials stay on this machine, and every node gets the same commit.
        self._fetched: dict[Git, Source] = {}

    def pack(self, build: Build) -> SuiteArchive:
        """Raises BuildError if this suite cannot be sent."""
        suite, needs = build.suite, Needs.of(build)
        own = needs.parsed_requirements() if self._settings.runtime != "current" else []
        try:
            with tempfile.TemporaryDirectory(prefix="trainmatrix-") as staged:
                requirements = tuple(self._stage(*each, suite, Path(staged)) for each in own)
                overrides = tuple(self._stage(*each, suite, Path(staged)) for each in needs.parsed_overrides())
                frozen = build.stack.requirements
                freeze = self._freeze(read_freeze(frozen), suite, Path(staged)) if frozen else None
                files = [(path, Path("suite", suite.name, name)) for path, name in self._files(suite.workdir)]
                files += [(path, path.relative_to(staged)) for path in Path(staged).rglob("*")]
                return SuiteArchive(
                    content=_archive(suite, files), requirements=requirements, overrides=overrides, freeze=freeze
                )
        except OSError as error:
            raise BuildError(f"cannot pack {suite.name} for the nodes: {error}") from error

    def _freeze(self, freeze: Freeze, suite: Suite, staged: Path) -> str:
        (staged / "constraints.txt").write_text("\n".join(freeze.constraints))
        lines = [f"--constraint {_ROOT}/constraints.txt", *freeze.option_lines()]
        for text, wanted in freeze.entries:
            lines.append(" --hash=".join([self._stage(text, wanted, suite, staged), *freeze.hashes[text]]))
        return "\n".join(lines)

    def _stage(self, text: str, wanted: object, suite: Suite, staged: Path) -> str:
        if isinstance(wanted, Local):
            source = local_source(wanted, suite.directory)
        elif isinstance(wanted, Git):
            if wanted not in self._fetched:
                self._fetched[wanted] = git_source(wanted, Tools(), lambda _: None)
            source = self._fetched[wanted]
        else:
            return text
        source.copy_into(staged)
        marker = f" ; {wanted.marker}" if wanted.marker else ""
        return f"{_ROOT}/{source.path}{source.extras}{marker}"

    def _files(self, directory: Path) -> Iterator[tuple[Path, Path]]:
        """Links are followed, since what they point at is not on the nodes."""
        results = self._settings.results.resolve()
        found = walk_sources(directory, lambda inner: inner.name in _NOT_PACKED or inner.resolve() == results)
        return ((path, path.relative_to(directory)) for path in found)


def _archive(suite: Suite, files: Sequence[tuple[Path, Path]]) -> bytes:
    files = [(path, name) for path, name in files if path.exists()]
    if (size := sum(path.stat().st_size for path, _ in files)) > MOST_BYTES:
        largest = max(files, key=lambda file: file[0].stat().st_size)[1]
        raise BuildError(
            f"{suite.name} and its local packages are {size / 2**20:,.0f} MiB, and at most {MOST_BYTES // 2**20:,} are "
            f"sent to a node. The largest file is {largest.name}; keep data outside {suite.workdir}."
        )
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1, dereference=True) as archive:
        for path, name in files:
            archive.add(path, name, recursive=False)
    return buffer.getvalue()


def landmarks(builds: Iterable[Build]) -> dict[Path, int | None]:
    """By these a node can tell whether it sees this machine's suites, and not an old copy at the same path."""
    paths = [Path.cwd()]
    for build in builds:
        suite = build.suite
        own = [suite.directory / name for name in (FILE, *(suite.script or ())[:1])]
        paths += [suite.workdir, *filter(os.path.isfile, own), *filter(None, [build.stack.requirements])]
    return {path: stamp(path) for path in paths}


def stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.is_file() else None


def unpack(packed: SuiteArchive, build: Build, root: Path) -> Build:
    """The same build, with the paths that its suite and its packages have on this node."""
    with tarfile.open(fileobj=io.BytesIO(packed.content)) as archive:
        # Extraction filters came with Python 3.11.4. The archive is the harness's own, and has no links.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(root)

    def placed(texts: Sequence[str]) -> tuple[str, ...]:
        return tuple(f"{root}{text.removeprefix(_ROOT)}" if text.startswith(_ROOT) else text for text in texts)

    folder, stack = root / "suite" / build.suite.name, replace(build.stack, overrides=placed(packed.overrides))
    if packed.freeze and stack.requirements:
        (file := root / "freeze" / stack.requirements.name).parent.mkdir()
        file.write_text(packed.freeze.replace(_ROOT, str(root)))
        stack = replace(stack, requirements=file)
    return Build(build.suite.replace(directory=folder, project=None, requirements=placed(packed.requirements)), stack)
