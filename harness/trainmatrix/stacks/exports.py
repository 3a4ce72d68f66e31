"""The folder that `build --export` writes, from which a machine with no network takes its images and packages."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from trainmatrix.base.errors import BuildError, UsageError
from trainmatrix.base.files import digest, read_file
from trainmatrix.base.secrets import mask_urls
from trainmatrix.base.text import some
from trainmatrix.stacks.freezes import read_freeze
from trainmatrix.stacks.needs import Needs, Overrides, RuntimeOptions
from trainmatrix.stacks.requirements import Local
from trainmatrix.stacks.sources import local_source

MANIFEST, ARCHIVE, WHEELS = "export.json", "images.tar", "wheels"


class Entry(BaseModel):
    """What one suite needs on one stack. Its paths start at the export's folder."""

    build: str
    overrides: Overrides
    python: str
    machine: str
    # The pins, and the paths of the wheels that were made from folders, archives and git.
    lock: list[str] = []
    image: str | None = None
    image_id: str = ""
    variables: dict[str, str] = {}
    interpreter: str | None = None
    additions: str | None = None


class Manifest(BaseModel):
    format: Literal[1] = 1
    accelerator: str
    # By `key_of`.
    entries: dict[str, Entry]


def key_of(needs: Needs, options: RuntimeOptions) -> str:
    """Holds all that decides the packages, and no path, since the folders lie elsewhere on the other machine."""

    def lines() -> Iterator[str]:
        freeze = read_freeze(stack.requirements) if stack.requirements else None
        if freeze:
            indexes = map(mask_urls, [freeze.index or "", *freeze.extra_indexes])
            yield from (*freeze.constraints, *freeze.options, *indexes, *chain(*freeze.hashes.values()))
        for given in (needs.parsed_requirements(), needs.parsed_overrides(), freeze.entries if freeze else []):
            yield ""
            for text, wanted in given:
                yield local_source(wanted, needs.directory).path if isinstance(wanted, Local) else mask_urls(text)

    stack = needs.stack
    image = Path(stack.image).name if stack.image and stack.image_is_file else stack.image
    python = f"the interpreter of {stack.name}" if stack.interpreter else stack.python
    # On a user's stack, the frameworks decide which Python is taken and what is added.
    suite = " ".join(needs.frameworks) if stack.brings_packages else needs.image
    return digest(*(each or "" for each in (suite, image, python, options.cuda)), *lines())


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: Manifest
    options: RuntimeOptions

    @property
    def has_images(self) -> bool:
        return any(entry.image for entry in self.manifest.entries.values())

    def entry(self, needs: Needs) -> Entry:
        if entry := self.manifest.entries.get(key_of(needs, self.options)):
            return entry
        held = some([entry.build for entry in self.manifest.entries.values()], 8)
        raise BuildError(
            f"the export in {self.folder} has nothing for {needs.suite} with these options and requirements. It holds "
            f"{held}. Give the stack options that it was made with, or export again"
        )


def open_export(options: RuntimeOptions) -> Export | None:
    if not options.export:
        return None
    folder = options.export.absolute()
    if not (folder / MANIFEST).is_file():
        raise UsageError(f"--from {options.export} has no {MANIFEST}. Name the folder that `build --export` wrote.")
    try:
        manifest = Manifest.model_validate_json(read_file(folder / MANIFEST, 2**26))
    except ValidationError as error:
        raise UsageError(f"{folder / MANIFEST} is damaged, or from a later trainmatrix. Export again.") from error
    if options.accelerator == "cuda" and manifest.accelerator != "cuda":
        raise UsageError(f"The export in {folder} is for CPUs. Export again with --accelerator cuda.")
    return Export(folder, manifest, options)
