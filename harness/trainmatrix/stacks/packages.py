"""From requirements as they were written to packages with names, and from those to a recipe that installs them."""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement

from trainmatrix.base.errors import MachineryError
from trainmatrix.base.files import digest, write_atomically
from trainmatrix.stacks.cache import cache_folder
from trainmatrix.stacks.images import LOCK, Image, name_of
from trainmatrix.stacks.indexes import Network, find_network
from trainmatrix.stacks.needs import Needs, Overrides, Progress
from trainmatrix.stacks.overrides import Asked, Package
from trainmatrix.stacks.requirements import Git, Local, Published, Wanted
from trainmatrix.stacks.resolver import Resolver
from trainmatrix.stacks.sources import Source, git_source, local_source
from trainmatrix.stacks.targets import Target
from trainmatrix.stacks.tools import Tools


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`parent` is the image that already has most of `lock`."""

    name: str
    parent: Image | None
    lock: tuple[str, ...]
    network: Network
    sources: tuple[Source, ...] = ()
    overrides: Overrides = field(default_factory=Overrides)
    # Indexes beyond this machine's own that the lock's packages come from.
    indexes: tuple[str, ...] = ()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder with the lock and all that it names."""
        with _staged(self.sources) as folder:
            (folder / LOCK).write_text("".join(f"{line}\n" for line in self.lock))
            yield folder


class Packages:
    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self.network = find_network(os.environ)
        # A branch is read once, so that all suites of a run get the same commit.
        self._fetched: dict[Git, Source] = {}
        self._fetching = threading.Lock()

    def asked(
        self, given: Sequence[tuple[str, Wanted]], needs: Needs, target: Target, progress: Progress
    ) -> list[Asked]:
        """The given requirements whose marker holds, each with its package."""
        found = []
        for text, wanted in given:
            if target.meets(wanted.marker):
                package = self.package(wanted, needs, progress)
                found.append(Asked(text=text, wanted=wanted, package=package, name=self._name(package, target)))
        return found

    def package(self, wanted: Wanted, needs: Needs, progress: Progress) -> Package:
        if isinstance(wanted, Local):
            return local_source(wanted, needs.directory)
        if isinstance(wanted, Git):
            with self._fetching:
                if wanted not in self._fetched:
                    self._fetched[wanted] = git_source(wanted, self.tools, progress)
                return self._fetched[wanted]
        return wanted

    def _name(self, package: Package, target: Target) -> str:
        """uv finds a name that the text lacks. A source's name is cached by its path, which holds a content hash."""
        if isinstance(package, Published):
            try:
                return name_of(package.text)
            except InvalidRequirement:
                with self.resolver((), self.network, target) as resolver:
                    return resolver.name_of(package.text)
        if package.path.endswith(".whl"):
            return name_of(Path(package.path).name.partition("-")[0])
        saved = cache_folder("resolved") / digest("name", package.path)
        if not saved.exists():
            with self.resolver([package], self.network, target) as resolver:
                write_atomically(saved, resolver.name_of(package.path).encode())
        return saved.read_text()

    @contextmanager
    def resolver(self, sources: Sequence[Source], network: Network, target: Target) -> Iterator[Resolver]:
        with _staged(sources) as folder:
            yield Resolver(
                tools=self.tools, network=network, folder=folder, target=target.flags, interpreter=target.interpreter
            )


def sources_of(asked: Sequence[Asked]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(each.package for each in asked if isinstance(each.package, Source)))


@contextmanager
def _staged(sources: Sequence[Source]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="trainmatrix-", ignore_cleanup_errors=True) as name:
        try:
            for source in sources:
                source.copy_into(Path(name))
        except OSError as error:
            raise MachineryError(f"cannot copy a package into {name}: {error}") from error
        yield Path(name)
