"""The folders of images/: what each holds, and which other it is built on."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pydantic import BaseModel, ConfigDict, ValidationError

from trainmatrix.errors import BuildError
from trainmatrix.suggestions import suggest

BASE = "base"
REQUIREMENTS = "requirements.in"
LOCK = "requirements.lock"


class CudaVariant(BaseModel):
    """Packages that have another name, and another index, in their GPU build."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    replace: dict[str, str]
    index_variable: str
    index_hint: str

    def hint(self, cuda: str) -> str:
        return self.index_hint.format(cuda="".join(cuda.split(".")[:2]))


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    parent: str = BASE
    keep: tuple[str, ...] = ()
    cuda: CudaVariant | None = None


@dataclass(frozen=True, kw_only=True)
class Image:
    """`requirements` and `keep` include those of its ancestors."""

    folder: Path
    parent: "Image | None"
    requirements: tuple[str, ...]
    keep: tuple[str, ...]
    cuda: CudaVariant | None

    @property
    def name(self) -> str:
        return self.folder.name

    def lock(self) -> tuple[str, ...]:
        if not (self.folder / LOCK).is_file():
            raise BuildError(f"{self.folder} has no {LOCK}; write it with `nox -s lock -- {self.name}`")
        return significant_lines((self.folder / LOCK).read_text())


def image_names(root: Path) -> list[str]:
    return sorted(path.parent.name for path in root.glob(f"*/{REQUIREMENTS}"))


def load_image(root: Path, name: str, children: tuple[str, ...] = ()) -> Image:
    known = image_names(root)
    if name not in known:
        raise BuildError(f"there is no image {name!r}. {suggest(name, known)}")
    if name in children:
        raise BuildError(f"the image {name} is its own ancestor: {' -> '.join([*children, name])}")
    path = root / name / "image.toml"
    try:
        settings = _Settings.model_validate(tomllib.loads(path.read_text()) if path.exists() else {})
    except (tomllib.TOMLDecodeError, ValidationError) as error:
        raise BuildError(f"{path}: {error}") from error
    parent = None if name == BASE else load_image(root, settings.parent, (*children, name))
    own = significant_lines((root / name / REQUIREMENTS).read_text())
    return Image(
        folder=root / name,
        parent=parent,
        requirements=(*parent.requirements, *own) if parent else own,
        keep=(*parent.keep, *settings.keep) if parent else settings.keep,
        cuda=settings.cuda or (parent.cuda if parent else None),
    )


def significant_lines(text: str) -> tuple[str, ...]:
    """Without comments and blank lines, so that rewording a comment rebuilds nothing."""
    return tuple(line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#"))


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def pinned_version(requirement: str) -> str | None:
    exact = [each.version for each in Requirement(requirement).specifier if each.operator in ("==", "===")]
    return exact[0] if exact and "*" not in exact[0] else None
