"""Apptainer, which runs an image that is a file, as the user who starts it. It builds nothing from a Dockerfile."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from trainmatrix.base.errors import BuildError, NoEngineError
from trainmatrix.base.files import digest, files_digest
from trainmatrix.base.resources import IMAGES
from trainmatrix.base.text import first_line, without_escapes
from trainmatrix.config.stacks import Stack
from trainmatrix.runtimes.containers.commands import CommandLauncher
from trainmatrix.runtimes.containers.engine import connect
from trainmatrix.runtimes.containers.engines import DockerRuntime, EngineRuntime, PodmanRuntime
from trainmatrix.runtimes.containers.runtime import ContainerRuntime
from trainmatrix.runtimes.containers.specs import (
    HOSTS,
    OPERATORS,
    ContainerImage,
    ContainerSpec,
    bind_sources,
    mount_option,
)
from trainmatrix.runtimes.interface import Origin
from trainmatrix.runtimes.operators import store_folder
from trainmatrix.stacks.cache import building, cache_folder, using
from trainmatrix.stacks.exports import ARCHIVE, Entry, Export
from trainmatrix.stacks.needs import Needs, Overrides, Progress, RuntimeOptions

FOLDER = "sif"
# Not under /home, all of which it would hide, with any environment that an image keeps there.
_HOME = "/trainmatrix-home"
_DRIVER_LIBRARIES = "/.singularity.d/libs"
_NO_NETWORK = ("--net", "--network=none", "--hostname=trainmatrix")


class Apptainer(CommandLauncher):
    def __init__(self) -> None:
        if not shutil.which("apptainer"):
            raise NoEngineError("apptainer is not on the PATH; load its module, or use --runtime venv")
        self._modes: dict[str, tuple[str, ...]] = {}

    def _mode(self, image: str) -> tuple[str, ...]:
        """Sites differ in whether Apptainer needs a user namespace, and in whether it may make one for the network."""
        errors = []
        for mode in (_NO_NETWORK, ("--userns", *_NO_NETWORK), (), ("--userns",)) if image not in self._modes else ():
            command = ["apptainer", "--silent", "exec", "--containall", *mode, image, "true"]
            tried = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
            )
            # An image with no shell has no `true` either.
            if not tried.returncode or '"true": executable file not found' in tried.stderr:
                return self._modes.setdefault(image, mode)
            errors.append(first_line(without_escapes(tried.stderr), 400))
        if errors:
            raise BuildError("\n  ".join([f"Apptainer cannot start {image}:", *dict.fromkeys(errors)]))
        return self._modes[image]

    @contextmanager
    def _prepared(self, spec: ContainerSpec) -> Iterator[tuple[list[str], dict[str, str]]]:
        mode = [option for option in self._mode(spec.image) if not (spec.spans and option in _NO_NETWORK)]
        with tempfile.TemporaryDirectory(prefix="trainmatrix-", ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            binds = bind_sources(spec, scratch)
            if "--net" in mode:
                hosts = ["localhost:127.0.0.1", "localhost:::1", *HOSTS]
                binds["/etc/hosts"] = scratch / "hosts"
                binds["/etc/hosts"].write_text("".join("{1} {0}\n".format(*each.split(":", 1)) for each in hosts))
            for folder in ("home", "work"):
                (scratch / folder).mkdir()
            yield ["apptainer", "--silent", "exec", *mode, *options(spec, binds, scratch)], variables(spec)


def options(spec: ContainerSpec, binds: dict[str, Path], scratch: Path) -> list[str]:
    return [
        # Without --workdir, /tmp would be a few megabytes of memory.
        *("--containall", "--no-eval", f"--workdir={scratch}/work", f"--home={scratch}/home:{_HOME}"),
        *(mount_option(target, source) for target, source in binds.items()),
        *([mount_option(str(spec.shared), spec.shared.resolve(), writable=True)] if spec.shared else []),
        *([mount_option(OPERATORS, store_folder(spec.operators), writable=True)] if spec.operators else []),
        *(f"--bind={device}" for device in spec.infiniband()),
        *(["--nv"] if spec.gpus else []),
        f"--pwd={spec.workdir or '/'}",
        spec.image,
        *spec.command,
    ]


def variables(spec: ContainerSpec) -> dict[str, str]:
    """Those of the `apptainer` command. It hands on only what has its prefix."""
    # --nv shows every card of the machine.
    inside = {"CUDA_VISIBLE_DEVICES": ",".join(spec.gpus), **spec.variables()}
    inside.pop("HOME", None)
    if "LD_LIBRARY_PATH" in inside:
        inside["LD_LIBRARY_PATH"] = ":".join(filter(None, [inside["LD_LIBRARY_PATH"], _DRIVER_LIBRARIES]))
    own = {
        name: value for name, value in os.environ.items() if not name.startswith(("APPTAINERENV_", "SINGULARITYENV_"))
    }
    return own | {f"APPTAINERENV_{name}": value for name, value in inside.items()}


class ApptainerRuntime(ContainerRuntime):
    name = "apptainer"

    def __init__(self, options: RuntimeOptions, images: Path = IMAGES) -> None:
        super().__init__(Apptainer(), options, images)
        self._images = images
        self._engine: EngineRuntime | None = None

    def build(self, needs: Needs, progress: Progress) -> tuple[ContainerImage, Origin, Overrides]:
        image, origin, overrides = self._maker("build an image").build(needs, progress)
        return self._from_engine(image, origin, progress), origin, overrides

    def take(self, name: str, progress: Progress) -> tuple[ContainerImage, Origin]:
        path = Path(name).expanduser().absolute()
        if "://" in name:
            file, _ = self._converted(digest(name), lambda _: name, name, progress)
        elif not path.exists() and Stack(image=name).image_is_file:
            raise BuildError(f"there is no image at {path}")
        elif not path.exists():
            image, origin = self._maker(f"find {name}, which is no file. For a registry's, write docker://{name}").take(
                name, progress
            )
            return self._from_engine(image, origin, progress), origin
        elif path.suffix == ".tar":
            file, _ = self._converted(files_digest([path], ""), partial(_one_image, path, None), name, progress)
        else:
            file = path
        # A SIF's header has an id of its own. A sandbox is a folder, and has none.
        identity = f"sif:{files_digest([file], '')}" if file.is_file() else f"sandbox:{digest(str(file))}"
        return ContainerImage(tag=name, id=identity, variables={}, file=str(file)), Origin()

    def load(self, export: Export, entry: Entry, progress: Progress) -> ContainerImage:
        assert entry.image
        source = partial(_one_image, export.folder / ARCHIVE, entry.image)
        file, made = self._converted(digest(entry.image_id), source, entry.image, progress)
        return ContainerImage(tag=entry.image, id=entry.image_id, variables=entry.variables, built=made, file=str(file))

    def cancel(self) -> None:
        super().cancel()
        if self._engine:
            self._engine.cancel()

    def _maker(self, purpose: str) -> EngineRuntime:
        for opened in (lambda *given: DockerRuntime(connect(), *given), PodmanRuntime):
            with suppress(NoEngineError):
                if not self._engine:
                    self._engine = opened(self._options, self._images)
                    self._held.callback(self._engine.close)
                return self._engine
        raise BuildError(
            f"Apptainer needs Docker or Podman to {purpose}. Give a SIF with --image, or run `trainmatrix build "
            "--export DIR` on a machine that has one of them, and give --from DIR here"
        )

    def _from_engine(self, image: ContainerImage, origin: Origin, progress: Progress) -> ContainerImage:
        def saved(scratch: Path) -> str:
            assert origin.store
            command = [*origin.store.command, "save", "--output", str(scratch / ARCHIVE), image.id]
            self._tools.run(f"saving {image.tag}", command, env=origin.store.environ)
            layout = _one_image(scratch / ARCHIVE, None, scratch)
            (scratch / ARCHIVE).unlink()
            return layout

        file, made = self._converted(digest(image.id), saved, image.tag, progress)
        return replace(image, file=str(file), built=made)

    def _converted(self, key: str, source: Callable[[Path], str], what: str, progress: Progress) -> tuple[Path, bool]:
        """The SIF in the cache, and whether it was made just now. `source` gets a folder that it may fill."""
        file = cache_folder(FOLDER) / f"{key}.sif"
        self._held.enter_context(using(file.name))
        with building(file.name, progress, self._tools.cancelled):
            if file.exists():
                return file, False
            progress(f"making a SIF of {what}")
            # Beside the cache, since /tmp is often too small for an unpacked image.
            with tempfile.TemporaryDirectory(prefix=f"{file.name}.", dir=file.parent) as scratch:
                variables = {
                    "APPTAINER_TMPDIR": scratch,
                    "APPTAINER_MKSQUASHFS_ARGS": "-all-root -Xcompression-level 1",
                }
                command = ["apptainer", "build", "--disable-cache", f"{scratch}/image.sif", source(Path(scratch))]
                self._tools.run(f"making a SIF of {what}", command, env=variables | os.environ)
                Path(scratch, "image.sif").rename(file)
        return file, True


def _one_image(archive: Path, tag: str | None, scratch: Path) -> str:
    """One image of a `docker save` archive, as an OCI layout.

    Apptainer reads such an archive only if it has a single image, and then spends most of its time compressing it.
    """
    (blobs := scratch / "layout/blobs/sha256").mkdir(parents=True)

    def blob(content: IO[bytes] | None, kind: str) -> dict[str, object]:
        assert content
        with (blobs / "new").open("w+b") as copy:
            shutil.copyfileobj(content, copy)
            size, _ = copy.tell(), copy.seek(0)
            name = hashlib.file_digest(copy, "sha256").hexdigest()
        (blobs / "new").rename(blobs / name)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{name}", "size": size}

    try:
        with tarfile.open(archive) as saved:
            listed = json.load(saved.extractfile("manifest.json") or io.BytesIO())
            (found,) = (
                each for each in listed if not tag or _short_name(tag) in map(_short_name, each["RepoTags"] or ())
            )
            config = blob(saved.extractfile(found["Config"]), "config.v1+json")
            layers = [blob(saved.extractfile(name), "layer.v1.tar") for name in found["Layers"]]
    except (FileNotFoundError, tarfile.TarError, LookupError, ValueError) as error:
        raise BuildError(f"{archive} is damaged, or is no `docker save` of {tag or 'a single image'}") from error
    manifest = json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()
    index = {"schemaVersion": 2, "manifests": [blob(io.BytesIO(manifest), "manifest.v1+json")]}
    (scratch / "layout/index.json").write_text(json.dumps(index))
    (scratch / "layout/oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{scratch / 'layout'}"


def _short_name(tag: str) -> str:
    """As people write it, and without what the engines add."""
    return re.sub(r"^(localhost/|docker\.io/(library/)?)|:latest$", "", tag)
