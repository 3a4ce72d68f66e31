"""Turning requirements into a lock with uv, while moving as few existing pins as it can."""

import re
import sys
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainmatrix.stacks.images import name_of
from trainmatrix.stacks.indexes import Network
from trainmatrix.stacks.tools import ToolFailedError, Tools

# uv exits with 1 where no set of packages resolves or builds, and with 2 where it cannot try, as when an index is down.
UNSOLVABLE = 1


@dataclass(frozen=True, kw_only=True)
class Resolver:
    """`target` is uv's flags for the Python and platform to resolve for. Relative paths start at `folder`."""

    tools: Tools
    network: Network
    folder: Path
    target: Sequence[str]
    interpreter: str = sys.executable

    def resolve(
        self,
        requirements: Sequence[str],
        *,
        prefer: Sequence[str] = (),
        keep: Sequence[str] = (),
        limits: Sequence[str] = (),
    ) -> str:
        """A pin in `prefer` moves when something asks for it; one in `keep` only when nothing else solves.

        Those in `limits` always hold.
        """
        try:
            return self.compile(requirements, prefer, [*keep, *limits])
        except ToolFailedError as error:
            if not keep or error.code != UNSOLVABLE:
                raise
        return self.compile(requirements, prefer, limits)

    def name_of(self, requirement: str) -> str:
        """The name of a folder or an archive, which may have to be built to learn it."""
        (self.folder / "one.in").write_text(f"{requirement}\n")
        self._uv("reading a package's name", ["one.in", "--no-deps", "--output-file", "pylock.toml"])
        named = tomllib.loads((self.folder / "pylock.toml").read_text())["packages"][0]["name"]
        (self.folder / "pylock.toml").unlink()
        return name_of(named)

    def compile(
        self,
        requirements: Sequence[str],
        prefer: Sequence[str],
        keep: Sequence[str] = (),
        without: Collection[str] = (),
    ) -> str:
        """Every pin in `keep` holds. The packages in `without` are taken to be there already."""
        # uv takes what is already in its output file as preferences.
        files = {"wanted.in": requirements, "keep.in": keep, "without.in": sorted(without), "resolved.txt": prefer}
        for name, lines in files.items():
            (self.folder / name).write_text("".join(f"{line}\n" for line in lines))
        options = [*(["--constraint", "keep.in"] if keep else []), *(["--excludes", "without.in"] if without else [])]
        self._uv(
            "resolving the requirements", ["wanted.in", "--no-annotate", "--output-file", "resolved.txt", *options]
        )
        return (self.folder / "resolved.txt").read_text()

    def dependents(self, requirements: Sequence[str]) -> dict[str, set[str]]:
        """For each package of the solution that is taken from an index, the others that need it."""
        (self.folder / "wanted.in").write_text("".join(f"{line}\n" for line in requirements))
        self._uv("resolving the requirements", ["wanted.in", "--annotation-style=line", "--output-file", "graph.txt"])
        found = re.findall(r"^([\w.-]+)==.*# via (.*)", (self.folder / "graph.txt").read_text(), re.MULTILINE)
        return {name: set(via.strip().split(", ")) - {"-r wanted.in"} for name, via in found}

    def _uv(self, what: str, arguments: Sequence[str]) -> None:
        command = ["pip", "compile", "--quiet", "--no-header", "--no-sources"]
        command += ["--python", self.interpreter, *self.target, *arguments]
        self.tools.uv(what, command, None, self.network, self.folder)
