"""Writing what a machine with no network needs: the images or wheels of some suites, and trainmatrix's own wheels."""

import importlib.metadata
import os
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainmatrix import __version__
from trainmatrix.base import resources
from trainmatrix.base.errors import MachineryError
from trainmatrix.base.files import digest, new_folder, walk_sources
from trainmatrix.base.secrets import mask_urls
from trainmatrix.planning.plan import Build
from trainmatrix.runtimes.interface import Environment, Origin
from trainmatrix.stacks.exports import ARCHIVE, MANIFEST, WHEELS, Entry, Manifest, key_of
from trainmatrix.stacks.indexes import Index, find_network
from trainmatrix.stacks.needs import Needs, Overrides, Progress, RuntimeOptions
from trainmatrix.stacks.overrides import by_version
from trainmatrix.stacks.packages import Recipe
from trainmatrix.stacks.targets import Target
from trainmatrix.stacks.tools import Tools

OWN_WHEELS = "trainmatrix"
_TOLD_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "CUDA_", "NVIDIA_")


def export(
    out: Path, built: Mapping[str, tuple[Build, Environment]], options: RuntimeOptions, progress: Progress
) -> None:
    """`out` appears only once it is whole."""
    tools, entries = Tools(), {}
    try:
        with new_folder(out) as folder:
            for name, (build, environment) in built.items():
                progress(f"exporting {name}")
                entries[key_of(Needs.of(build), options)] = _entry(name, environment, folder, tools)
            _save_images([environment.origin for _, environment in built.values()], folder, tools, progress)
            progress("exporting trainmatrix itself")
            _own_wheels(folder / OWN_WHEELS, tools)
            manifest = Manifest(accelerator=options.accelerator, entries=entries)
            (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
    except OSError as error:
        raise MachineryError(f"cannot write the export to {out}: {error}") from error


def _entry(name: str, environment: Environment, folder: Path, tools: Tools) -> Entry:
    origin = environment.origin
    assert origin.target
    lock, additions = [], None
    if origin.recipe:
        lines = [line.partition(" --hash")[0] for line in origin.recipe.lock]
        lock = [line for line in lines if by_version(line)]
        lock += [] if origin.image else _wheels(origin.recipe, origin.target, folder, tools)
    if origin.additions:
        additions = f"additions/{origin.additions.name}"
        shutil.copytree(origin.additions, folder / additions, dirs_exist_ok=True)
    return Entry(
        build=name,
        overrides=_masked(environment.overrides),
        python=origin.target.python,
        machine=origin.target.markers["platform_machine"],
        lock=lock,
        image=_saved_as(origin),
        image_id=origin.image_id,
        # A user's image may have secrets among its others.
        variables={name: value for name, value in origin.variables.items() if name.startswith(_TOLD_VARIABLES)},
        interpreter=origin.interpreter,
        additions=additions,
    )


def _masked(overrides: Overrides) -> Overrides:
    packages = {name: mask_urls(text) for name, text in overrides.packages.items()}
    displaced, notes = (tuple(map(mask_urls, texts)) for texts in (overrides.displaced, overrides.notes))
    return replace(overrides, packages=packages, displaced=displaced, notes=notes)


def _saved_as(origin: Origin) -> str | None:
    """On the other machine, a user's own tag may name another image, which must neither run nor lose that name."""
    return f"trainmatrix/exported:{digest(origin.image_id)}" if origin.image and not origin.recipe else origin.image


def _save_images(origins: Sequence[Origin], folder: Path, tools: Tools, progress: Progress) -> None:
    """Into one archive, which holds the layers that they share once."""
    if not (store := next((origin.store for origin in origins if origin.store), None)):
        return
    progress("saving the images")
    images = {str(_saved_as(origin)): origin for origin in origins if origin.image}

    def engine(*arguments: str | Path) -> None:
        tools.run("saving the images", [*store.command, *arguments], env=store.environ)

    with ExitStack() as lent:
        for name, origin in images.items():
            if not store.inspect(name):
                engine("tag", origin.image_id, name)
                # Removing its only name would remove an image that the user knows by its id.
                if len((store.inspect(name) or {}).get("RepoTags") or ()) > 1:
                    lent.callback(engine, "rmi", name)
        engine("save", *(["--multi-image-archive"] if store.podman else []), "--output", folder / ARCHIVE, *images)
    (folder / ARCHIVE).chmod(0o644)


def _wheels(recipe: Recipe, target: Target, folder: Path, tools: Tools) -> list[str]:
    """Fetches or builds a wheel for each package. Returns the paths of those that no pin names."""
    options = [line for line in recipe.lock if line.startswith("-")]
    packages = [line for line in recipe.lock if not line.startswith(("-", "#"))]
    # Another build of one version, such as a checkout's, must not be taken for the index's.
    own = folder / WHEELS / digest(*packages)
    # pip wants hashes for all lines of a file, or for none.
    groups: dict[tuple[Path, bool], list[str]] = {}
    for line in packages:
        place = folder / WHEELS if by_version(line.partition(" --hash")[0]) else own
        groups.setdefault((place, " --hash" in line), []).append(line)
    with recipe.staged() as staged:
        for (place, _), lines in groups.items():
            _pip_wheel(tools, recipe, target.interpreter, [*options, *lines], place, staged)
    return [wheel.relative_to(folder).as_posix() for wheel in sorted(own.glob("*.whl"))]


def _pip_wheel(tools: Tools, recipe: Recipe, python: str, lines: Sequence[str], into: Path, staged: Path) -> None:
    """uv cannot save the wheels that it installs."""
    given = recipe.network.variables
    for_pip = {
        "PIP_INDEX_URL": Index.parse(given.get("UV_DEFAULT_INDEX", "")).url,
        "PIP_EXTRA_INDEX_URL": " ".join(Index.parse(each).url for each in given.get("UV_INDEX", "").split()),
        "PIP_FIND_LINKS": given.get("UV_FIND_LINKS", "").replace(",", " "),
        "PIP_CERT": str(recipe.network.certificates or ""),
    }
    network = recipe.network.with_variables({name: value for name, value in for_pip.items() if value})
    (staged / "wheels.txt").write_text("\n".join(lines))
    command = ["tool", "run", "--python", python, "pip", "wheel", "--quiet", "--no-deps", "--requirement", "wheels.txt"]
    tools.uv("fetching the wheels", [*command, "--wheel-dir", into], None, network, staged)


def _own_wheels(into: Path, tools: Tools) -> None:
    """Those of this very trainmatrix, and of the releases that it runs on."""
    own = importlib.metadata.distribution("trainmatrix")
    recipe = Recipe(name=OWN_WHEELS, parent=None, lock=(), network=find_network(os.environ))
    with tempfile.TemporaryDirectory(prefix="trainmatrix-") as staged:
        _pip_wheel(tools, recipe, sys.executable, sorted(set(_closure(own, {""}, set()))), into, Path(staged))
    info, package = f"trainmatrix-{__version__}.dist-info", resources.TEMPLATE.parent
    places = {"trainmatrix": package, resources.KIT.name: resources.KIT}
    places |= {"trainmatrix/data/images": resources.IMAGES, "trainmatrix/data/suites": resources.SUITES}
    with zipfile.ZipFile(into / f"trainmatrix-{__version__}-py3-none-any.whl", "w", strict_timestamps=False) as wheel:
        for name, root in places.items():
            for path in walk_sources(root, lambda inner: inner.name == "__pycache__" or inner == package / "data"):
                if path.is_file():
                    wheel.write(path, f"{name}/{path.relative_to(root)}")
        for name in ("METADATA", "WHEEL", "entry_points.txt"):
            wheel.writestr(f"{info}/{name}", own.read_text(name) or "")
        wheel.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in [*wheel.namelist(), f"{info}/RECORD"]))


def _closure(distribution: importlib.metadata.Distribution, extras: set[str], seen: set[str]) -> Iterator[str]:
    for needed in map(Requirement, distribution.requires or ()):
        key = f"{canonicalize_name(needed.name)}{sorted(needed.extras)}"
        if key not in seen and (not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in extras)):
            seen.add(key)
            installed = importlib.metadata.distribution(needed.name)
            yield f"{canonicalize_name(needed.name)}=={installed.version}"
            yield from _closure(installed, {"", *needed.extras}, seen)
