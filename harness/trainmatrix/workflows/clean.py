"""Finding and removing the runs, containers, images, environments and operators that this tool made, and no others."""

import json
import math
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from docker.errors import APIError

from trainmatrix.results import journal
from trainmatrix.results.store import LATEST, is_run_name
from trainmatrix.runtimes import operators
from trainmatrix.runtimes.containers import apptainer
from trainmatrix.runtimes.containers.engine import IMAGE_LABEL, Engine, asking
from trainmatrix.runtimes.containers.launching import orphaned_containers, remove
from trainmatrix.runtimes.containers.podman import Podman
from trainmatrix.runtimes.venv import FOLDER
from trainmatrix.stacks import additions
from trainmatrix.stacks.cache import cache_root, last_use, unused

_ENVIRONMENT = re.compile(r"(?P<name>.+-[0-9a-f]{16})\.\w+")
_MADE = re.compile(r"(?P<name>[0-9a-f]{16}(\.sif)?)(?P<partial>\.\w+)?")


@dataclass(frozen=True, kw_only=True)
class Leftover:
    """`remove` must be called before the next one is asked for, and returns False if something still needs it."""

    kind: str
    name: str
    remove: Callable[[], bool]


def old_containers(engine: Engine) -> Iterator[Leftover]:
    def remove_container(container: str) -> bool:
        remove(engine, container)
        return True

    for container in orphaned_containers(engine):
        yield Leftover(kind="container", name=container[:12], remove=partial(remove_container, container))


def old_images(engine: Engine, before: float) -> Iterator[Leftover]:
    with asking("list its images"):
        images = engine.api.images(filters={"label": IMAGE_LABEL})
    for image in sorted(images, key=lambda image: image["Created"], reverse=True):
        tag = image["Labels"][IMAGE_LABEL]
        # Somebody's own image inherits the label from one of ours, but not the tag.
        tags = [re.sub(r"^(localhost|docker\.io)/", "", each) for each in image.get("RepoTags") or ()]
        if tag in tags and max(image["Created"], last_use(tag)) < before:
            with unused(tag) as free:
                if free:
                    yield Leftover(kind="image", name=tag, remove=partial(_unless_needed, tag, engine.api.remove_image))


def _unless_needed(name: str, remove_from_engine: Callable[[str], object]) -> bool:
    with asking(f"remove {name}"):
        try:
            remove_from_engine(name)
        except APIError as error:
            if error.status_code not in (404, 409):
                raise
            return False
    return True


def old_environments(before: float) -> Iterator[Leftover]:
    """The unused environments, and those that a killed run left half-built, whatever their age."""
    for folder in sorted((cache_root() / FOLDER).glob("*")):
        if folder.is_symlink() or not (match := _ENVIRONMENT.fullmatch(folder.name)):
            continue
        link = folder.with_name(match["name"])
        with unused(link.name) as free:
            whole = link.is_symlink() and link.readlink().name == folder.name
            if free and (not whole or last_use(link.name) < before):
                yield Leftover(
                    kind="environment", name=link.name, remove=partial(remove_folder, folder, link if whole else None)
                )


def old_podman_images(podman: Podman, before: float) -> Iterator[Leftover]:
    listed = podman.call("images", "--format=json", f"--filter=label={IMAGE_LABEL}").stdout
    images = {image["Id"]: image for image in json.loads(listed or "[]")}
    for image in sorted(images.values(), key=lambda image: image["Created"], reverse=True):
        tag = image["Labels"][IMAGE_LABEL]
        if (
            any(name.endswith(f"/{tag}") for name in image.get("Names") or ())
            and max(image["Created"], last_use(tag)) < before
        ):
            with unused(tag) as free:
                if free:
                    yield Leftover(kind="Podman image", name=tag, remove=partial(_remove_from_podman, podman, tag))


def _remove_from_podman(podman: Podman, tag: str) -> bool:
    return not podman.call("rmi", tag).returncode


def old_files(before: float) -> Iterator[Leftover]:
    """SIFs and folders of additions. What a killed run left half-made has the name that it was to get, and a suffix."""
    for kind, folder in (("SIF", apptainer.FOLDER), ("additions", additions.FOLDER)):
        for path in sorted((cache_root() / folder).glob("*")):
            if match := _MADE.fullmatch(path.name):
                with unused(match["name"]) as free:
                    if free and (match["partial"] or last_use(path.name) < before):
                        yield Leftover(kind=kind, name=path.name, remove=partial(_remove_path, path))


def _remove_path(path: Path) -> bool:
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    return True


def old_operator_folders(before: float) -> Iterator[Leftover]:
    root = cache_root() / operators.FOLDER
    return _old_stores((path.name for path in root.glob("*")), before, lambda name: remove_folder(root / name))


def old_operator_volumes(engine: Engine, before: float) -> Iterator[Leftover]:
    def remove_volume(name: str) -> bool:
        return _unless_needed(name, engine.api.remove_volume)

    with asking("list its volumes"):
        volumes = engine.api.volumes()["Volumes"] or ()
    return _old_stores((volume["Name"] for volume in volumes), before, remove_volume)


def old_podman_operator_volumes(podman: Podman, before: float) -> Iterator[Leftover]:
    names = podman.call("volume", "ls", "--quiet").stdout.split()
    return _old_stores(names, before, lambda name: not podman.call("volume", "rm", name).returncode)


def _old_stores(names: Iterable[str], before: float, remove_store: Callable[[str], bool]) -> Iterator[Leftover]:
    for name in sorted(filter(operators.STORE_NAME.fullmatch, names)):
        with unused(name) as free:
            # A store that this cache never used belongs to another, which may have used it a moment ago.
            if free and (0 < last_use(name) < before or before == math.inf):
                yield Leftover(kind="compiled operators", name=name, remove=partial(remove_store, name))


def old_clones(before: float) -> Iterator[Leftover]:
    for folder in sorted((cache_root() / "git").glob("*/objects")):
        with unused(folder.parent.name) as free:
            if free and last_use(folder.parent.name) < before:
                yield Leftover(kind="git clone", name=folder.parent.name, remove=partial(remove_folder, folder.parent))


def remove_folder(folder: Path, link: Path | None = None) -> bool:
    """The link goes first, so that nothing half-removed has a name."""
    if link:
        link.unlink()
    shutil.rmtree(folder)
    return True


def old_runs(results: Path, before: float, *, keep_latest: bool) -> Iterator[Leftover]:
    """A run is a folder with a name of this tool's making and a journal. One that was renamed is meant to be kept."""
    latest = results / LATEST
    for folder in sorted(results.iterdir()) if results.is_dir() else ():
        file = folder / journal.FILE
        if folder.is_symlink() or not is_run_name(folder.name) or not file.is_file():
            continue
        is_latest = latest.is_symlink() and latest.resolve() == folder.resolve()
        if file.stat().st_mtime < before and not journal.is_live(folder) and not (is_latest and keep_latest):
            yield Leftover(
                kind="run", name=str(folder), remove=partial(remove_folder, folder, latest if is_latest else None)
            )
