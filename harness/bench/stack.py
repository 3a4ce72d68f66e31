"""Planning against importing torch, all images against torch's, and what a change rebuilds."""

import compileall
import shutil
from pathlib import Path

from baseline import engine_of, environment_of, in_container
from figures import spread, trainmatrix

import trainmatrix as package
from trainmatrix.config.suites import find_suites
from trainmatrix.runtimes.containers.runtime import ContainerEnvironment

_IMPORT = "import time; began = time.perf_counter(); import torch; print(time.perf_counter() - began)"
_VERSION = "from importlib.metadata import version; print(version('lightning'))"
# Lightning is under 1% of its image, and torch or any of the CUDA libraries far more.
_OWN_LAYER = 0.02


def planning(rounds: int) -> None:
    # As torch is in its image. A checkout has no bytecode where PYTHONDONTWRITEBYTECODE is set.
    compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    torch = environment_of(next(suite for suite in find_suites() if suite.name == "torch"))
    shares = [
        trainmatrix("plan").seconds / float(in_container(torch, ["python", "-c", _IMPORT], {})) for _ in range(rounds)
    ]
    print(f"trainmatrix plan takes {spread(shares, 2)} of the time of import torch", flush=True)


def disk() -> None:
    """A layer counts once, however many images stand on it."""
    layers: dict[tuple[object, ...], int] = {}
    sizes = {}
    for suite in find_suites():
        own = _layers(environment_of(suite))
        layers |= {tuple(own[: height + 1]): size for height, (_, size) in enumerate(own)}
        sizes[suite.name] = sum(size for _, size in own)
    together = sum(layers.values())
    print(f"{len(sizes)} images take {together / 1e9:.1f} GB, {together / sizes['torch']:.2f} times the torch image")


def rebuilds(scratch: Path) -> bool:
    """Returns whether an edited test rebuilt nothing, and another release of Lightning nothing but Lightning."""
    suite = next(suite for suite in find_suites() if suite.name == "lightning")
    before = environment_of(suite)
    # With its siblings, whose reproducers its rules name.
    copy = Path(shutil.copytree(suite.directory.parent, scratch / "suites")) / suite.name
    with (copy / "test_fabric.py").open("a") as test:
        test.write("# edited\n")
    edited = environment_of(find_suites([copy])[0])
    version = in_container(before, ["python", "-c", _VERSION], {}).decode().strip()
    other = environment_of(suite, f"lightning<{version}")
    old, new = _layers(before), _layers(other)
    kept = new[: len(old)] == old
    added = sum(size for _, size in new[len(old) :]) / sum(size for _, size in old)
    print(f"an edited test rebuilds {'its image' if edited.built else 'nothing'}", end="; ")
    print(f"an earlier Lightning keeps {'every' if kept else 'NOT EVERY'} layer and adds {added:.1%} to the image")
    if other.built:
        engine_of(other).api.remove_image(other.name)
    return kept and added < _OWN_LAYER and not edited.built


def _layers(environment: ContainerEnvironment) -> list[tuple[int, int]]:
    """When each was made, and its size, from the lowest up."""
    history = engine_of(environment).api.history(environment.image_digest)  # type: ignore[no-untyped-call]
    return [(layer["Created"], layer["Size"]) for layer in reversed(history)]
