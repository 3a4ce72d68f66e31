"""What `doctor` examines. Nothing here builds an image or starts a container."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from docker.errors import APIError, NotFound

from trainmatrix.base.errors import MachineryError, NoEngineError
from trainmatrix.base.resources import IMAGES
from trainmatrix.config.settings import Settings
from trainmatrix.planning.cuda import (
    cuda_of_lock,
    cuda_release,
    default_base_image,
    expected_variables,
    image_problem,
    least_capability,
    remedy,
    wheel_problem,
)
from trainmatrix.planning.hardware import Hardware
from trainmatrix.runtimes import runtime_on
from trainmatrix.runtimes.containers.engine import IMAGE_LABEL, Engine, asking, connect
from trainmatrix.runtimes.containers.launching import created, shared_memory
from trainmatrix.runtimes.containers.podman import Podman
from trainmatrix.runtimes.containers.specs import ContainerSpec, image_variables
from trainmatrix.runtimes.venv import FOLDER
from trainmatrix.stacks.cache import cache_root
from trainmatrix.stacks.images import image_names, load_image
from trainmatrix.stacks.indexes import find_network
from trainmatrix.stacks.tools import ToolFailedError, Tools

_GB = 10**9
# The disk space for all built-in suites: the CUDA base image and the layers on it, or the environments.
_IMAGES_GB, _ENVIRONMENTS_GB, _RESULTS_GB = 25, 10, 1
_NEEDS_NVCC = "checks that compile CUDA operators, such as a fused Adam, cannot run"
_CDI = "`nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"


@dataclass(frozen=True)
class Finding:
    """A warning is something that only some runs need, or that runs can do without."""

    subject: str
    verdict: Literal["ok", "warning", "problem"]
    seen: str
    fix: str = ""


def diagnose(settings: Settings, hardware: Hardware) -> Iterator[Finding]:
    runtime, engine = runtime_on(hardware.accelerator, settings.runtime), None
    if runtime in ("auto", "docker"):
        try:
            engine = connect()
            kind = "Podman" if engine.podman else "Docker"
            yield Finding("engine", "ok", f"{kind} {engine.version}{', rootless' if engine.rootless else ''}")
        except MachineryError as error:
            seen, _, fix = str(error).partition("; ")
            if runtime == "auto" and isinstance(error, NoEngineError):
                yield Finding("engine", "warning", f"{seen}, so runs use uv environments", fix)
            else:
                yield Finding("engine", "problem", seen, fix)
    yield from _gpus(settings, hardware)
    if engine:
        yield from _containers(engine, settings, hardware)
    elif runtime in ("podman", "apptainer"):
        yield from _own_podman(hardware) if runtime == "podman" else [_apptainer()]
        yield from _wheels(_locked_cuda(settings), hardware, None) if hardware.gpus else ()
    else:
        locked = None if runtime in ("current", "path") else _locked_cuda(settings)
        if hardware.gpus:
            yield from _wheels(locked, hardware, None)
            yield _nvcc_here(locked)
        yield _compiler()
        yield from _shared_memory(Path("/dev/shm"))
    if runtime != "current":
        yield _index(_built(engine))
        yield _folder("cache", cache_root(), _RESULTS_GB if engine else _ENVIRONMENTS_GB, "set TRAINMATRIX_CACHE")
    yield _folder("results", settings.results.absolute(), _RESULTS_GB, "choose another --results")


def _gpus(settings: Settings, hardware: Hardware) -> Iterator[Finding]:
    fix = "install the NVIDIA driver, and check that `nvidia-smi` lists the cards"
    if hardware.problems:
        yield from (Finding("GPUs", "problem", *problem.split("; ", 1)) for problem in hardware.problems)
    elif hardware.gpus:
        yield Finding("GPUs", "ok", f"{hardware.describe()}, driver {hardware.driver}")
    elif settings.accelerator in ("cpu", "mps"):
        yield Finding("GPUs", "ok", f"not looked for, as the accelerator is {settings.accelerator}")
    elif settings.accelerator == "cuda":
        yield Finding("GPUs", "problem", f"none: {hardware.why_no_gpu}", fix)
    else:
        yield Finding("GPUs", "warning", f"none ({hardware.why_no_gpu}), so cells run on CPU ranks", fix)
    yield from (Finding("GPUs", "warning", note) for note in hardware.notes)
    if instances := sum(gpu.is_mig for gpu in hardware.gpus):
        seen = f"NCCL cannot join the {instances} MIG instances, so they serve only cells of one device"
        yield Finding("MIG", "warning", seen, "to run the others, turn MIG off with `nvidia-smi -mig 0`")
    if any(gpu.exclusive for gpu in hardware.gpus):
        seen = "EXCLUSIVE_PROCESS, so checks that start more ranks on the same cards are skipped"
        yield Finding("compute mode", "warning", seen, "`nvidia-smi --compute-mode=DEFAULT`")


def _containers(engine: Engine, settings: Settings, hardware: Hardware) -> Iterator[Finding]:
    yield _podman() if engine.podman else _buildx()
    yield from _base_image(engine, settings, hardware)
    yield _toolkit(engine, hardware)
    yield Finding("shared memory", "ok", f"each container gets up to {shared_memory(engine.memory) / _GB:.0f} GB")
    if engine.shares_files:
        store = _nearest(engine.image_store)
        yield _disk("disk for images", store, _IMAGES_GB, f"move {engine.image_store} to a larger disk")


def _locked_cuda(settings: Settings) -> str | None:
    """The CUDA that the locked wheels bring. `--cuda` chooses the locks, and those of one choice agree."""
    locks = (load_image(IMAGES, name).lock(cuda_release(settings.cuda)) for name in image_names(IMAGES))
    return next(filter(None, map(cuda_of_lock, locks)), None)


def _wheels(cuda: str | None, hardware: Hardware, image: Mapping[str, str] | None) -> Iterator[Finding]:
    if cuda is None:
        return
    fix = remedy(hardware, contained=image is not None)
    if why := wheel_problem(cuda, hardware, image):
        yield Finding("driver", "problem", f"a locked package {why}", fix)
        return
    lent = ", through the base image's newer driver library" if wheel_problem(cuda, hardware) else ""
    yield Finding("driver", "ok", f"{hardware.driver} can run the locked packages' CUDA {cuda}{lent}")
    if old := sorted({gpu.name for gpu in hardware.gpus if gpu.capability < least_capability(cuda)}):
        yield Finding("GPUs", "warning", f"CUDA {cuda} has no kernels for {', '.join(old)}, which will stay idle", fix)


def _podman() -> Finding:
    if path := shutil.which("podman"):
        return Finding("podman", "ok", path)
    return Finding("podman", "problem", "the podman command, which builds the images, is not on PATH", "install it")


def _own_podman(hardware: Hardware) -> Iterator[Finding]:
    try:
        podman = Podman()
    except NoEngineError as error:
        yield Finding("engine", "problem", *str(error).split("; ", 1))
        return
    yield Finding("engine", "ok", f"Podman {podman.version}{', rootless' if podman.rootless else ''}")
    if hardware.gpus and not _has_cdi():
        yield Finding(
            "NVIDIA toolkit", "problem", "Podman knows no GPU", f"install nvidia-container-toolkit, run {_CDI}"
        )


def _has_cdi() -> bool:
    return any(any(Path(folder).glob("*nvidia*")) for folder in ("/etc/cdi", "/var/run/cdi"))


def _apptainer() -> Finding:
    if not shutil.which("apptainer"):
        return Finding("engine", "problem", "apptainer is not on the PATH", "load its module, or use --runtime venv")
    asked = subprocess.run(["apptainer", "--version"], capture_output=True, text=True, check=False)
    return Finding("engine", "problem" if asked.returncode else "ok", (asked.stdout or asked.stderr).strip())


def _buildx() -> Finding:
    if not shutil.which("docker"):
        return Finding("buildx", "problem", "the docker command is not on PATH", "install Docker's client and buildx")
    asked = subprocess.run(["docker", "buildx", "version"], capture_output=True, text=True, check=False)
    if asked.returncode != 0:
        return Finding(
            "buildx", "problem", "`docker buildx` is missing", "install docker-buildx-plugin or docker-buildx"
        )
    return Finding("buildx", "ok", " ".join(asked.stdout.split()[1:2]))


def _base_image(engine: Engine, settings: Settings, hardware: Hardware) -> Iterator[Finding]:
    release = cuda_release(settings.cuda)
    name = settings.base_image or default_base_image(release, hardware.accelerator)
    found = engine.inspect(name)
    # Of a user's own image, nothing is known until it is pulled.
    image = image_variables(found) if found else {} if settings.base_image else expected_variables(release)
    if hardware.gpus and (why := image_problem(image, hardware)):
        fix = remedy(hardware, contained=True, own_base=bool(settings.base_image))
        yield Finding("driver", "problem", f"{name} {why}", fix)
        return
    yield Finding("base image", "ok", name) if found else _registry(engine, name)
    if hardware.gpus:
        yield from _wheels(_locked_cuda(settings), hardware, image)
        if found:
            yield _nvcc_in(engine, name, image)


def _registry(engine: Engine, name: str) -> Finding:
    fix = "to build on another: --base-image"
    # Podman cannot be asked about an image that it has not pulled.
    if not engine.podman:
        with asking(f"look for {name}"):
            try:
                engine.api.inspect_distribution(name)  # type: ignore[no-untyped-call]
            except APIError as error:
                return Finding("base image", "problem", f"the engine cannot pull {name}: {error.explanation}", fix)
    return Finding("base image", "warning", f"the first run will pull {name}", fix)


def _toolkit(engine: Engine, hardware: Hardware) -> Finding:
    if not hardware.gpus:
        return Finding("NVIDIA toolkit", "ok", "not needed without a GPU")
    if engine.drops_gpus:
        seen = f"Podman {engine.version} cannot hand GPUs to these containers"
        return Finding("engine", "problem", seen, "upgrade to 5.4, or use --runtime podman")
    if engine.podman:
        ready, steps = _has_cdi(), _CDI
    else:
        ready = bool(engine.has_nvidia_runtime or engine.cdi_devices or shutil.which("nvidia-container-runtime-hook"))
        steps = "`nvidia-ctk runtime configure --runtime=docker`, restart the engine"
    if ready:
        return Finding("NVIDIA toolkit", "ok", "installed")
    fix = f"install nvidia-container-toolkit, run {steps}"
    return Finding("NVIDIA toolkit", "problem", "the engine cannot hand GPUs to containers", fix)


def _nvcc_in(engine: Engine, name: str, image: Mapping[str, str]) -> Finding:
    spec = ContainerSpec(image=name, command=["true"], run="doctor", folders={}, env={})
    with created(engine, spec) as container, asking(f"look into {name}"):
        for path in _nvcc_places(image):
            with suppress(NotFound):
                b"".join(engine.api.get_archive(container, path)[0])
                return Finding("nvcc", "ok", f"{path} in the base image")
    return Finding("nvcc", "warning", f"{name} has none, so {_NEEDS_NVCC}", "build on one of NVIDIA's devel images")


def _nvcc_here(cuda: str | None) -> Finding:
    """`cuda` is that of the wheels, if it is known. Operators must be compiled by the same major version."""
    major = cuda.split(".")[0] if cuda else None
    fix = f"install the CUDA {f'{major} ' if major else ''}toolkit and set CUDA_HOME, or use --runtime docker"
    path = next(filter(shutil.which, _nvcc_places(os.environ)), None)
    if path is None:
        return Finding("nvcc", "warning", f"not found, so {_NEEDS_NVCC}", fix)
    printed = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
    if not (release := re.search(r"release ((\d+)\.\d+)", printed)):
        return Finding("nvcc", "warning", f"{path} does not tell its version", fix)
    if major and release[2] != major:
        seen = f"{path} is CUDA {release[1]} and the locked packages use {cuda}, so {_NEEDS_NVCC}"
        return Finding("nvcc", "warning", seen, fix)
    return Finding("nvcc", "ok", f"CUDA {release[1]} at {path}")


def _nvcc_places(variables: Mapping[str, str]) -> list[str]:
    """Where frameworks look for the compiler, in their order."""
    if home := variables.get("CUDA_HOME") or variables.get("CUDA_PATH"):
        return [f"{home}/bin/nvcc"]
    return [f"{folder}/nvcc" for folder in [*variables.get("PATH", "").split(":"), "/usr/local/cuda/bin"] if folder]


def _built(engine: Engine | None) -> list[str]:
    """The names of the images or environments with packages that earlier runs have left."""
    if engine is None:
        names = {link.name.rpartition("-")[0] for link in (cache_root() / FOLDER).glob("*") if link.is_symlink()}
    else:
        with asking("list its images"):
            images = engine.api.images(filters={"label": IMAGE_LABEL})
        names = {re.split("[/:]", image["Labels"][IMAGE_LABEL])[1] for image in images} - {"system", "compose"}
    return sorted(names)


def _index(built: Sequence[str]) -> Finding:
    """uv itself is asked, so that the proxy, mirrors and credentials are those of a build."""
    network = find_network(os.environ)
    network = replace(network, variables={**network.variables, "UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "15"})
    with tempfile.TemporaryDirectory(prefix="trainmatrix-") as folder:
        Path(folder, "wanted.in").write_text("pytest")
        arguments = ["pip", "compile", "--quiet", "--no-cache", "--no-deps", "--python", sys.executable, "wanted.in"]
        try:
            Tools().uv("asking the index", arguments, None, network, Path(folder))
        except ToolFailedError as error:
            output = " ".join(" ".join(error.output).split())[:400]
        else:
            return Finding("package index", "ok", "it answers")
    fix = "connect this machine, or name a mirror in UV_DEFAULT_INDEX"
    if built:
        return Finding("package index", "warning", f"only what is built can run ({', '.join(built)}): {output}", fix)
    return Finding("package index", "problem", f"nothing is built yet, and nothing can be fetched: {output}", fix)


def _compiler() -> Finding:
    headers = Path(sysconfig.get_path("include"), "Python.h")
    if shutil.which("c++") and headers.exists():
        return Finding("compiler", "ok", "c++ and Python's headers")
    seen = "c++ or Python's headers are missing, and some frameworks compile their operators"
    return Finding("compiler", "warning", seen, "install g++ and python3-dev")


def _shared_memory(folder: Path) -> Iterator[Finding]:
    if folder.is_dir():
        free = shutil.disk_usage(folder).free
        if free >= _GB:
            yield Finding("shared memory", "ok", f"{free / _GB:.0f} GB free in {folder}")
        else:
            fix = f"`mount -o remount,size=8g {folder}`, or give this container --shm-size=8g"
            yield Finding("shared memory", "warning", f"only {free // 10**6} MB free in {folder}", fix)


def _folder(subject: str, path: Path, wanted_gb: int, elsewhere: str) -> Finding:
    existing = _nearest(path)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Finding(subject, "problem", f"{existing} is not a folder that this user can write", elsewhere)
    return _disk(subject, existing, wanted_gb, elsewhere)


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _disk(subject: str, path: Path, wanted_gb: int, elsewhere: str) -> Finding:
    free = shutil.disk_usage(path).free / _GB
    if free >= wanted_gb:
        return Finding(subject, "ok", f"{free:.0f} GB free in {path}")
    seen = f"{free:.1f} GB free in {path}, and a first run of every suite may take {wanted_gb} GB"
    return Finding(subject, "warning" if free >= 1 else "problem", seen, f"`trainmatrix clean`, or {elsewhere}")
