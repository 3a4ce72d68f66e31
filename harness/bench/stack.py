"""Planning against importing torch, all images against torch's, and what a change rebuilds."""

import shutil
from pathlib import Path

from baseline import environment_of, in_container
from figures import spread, trainmatrix

from trainmatrix.runtimes.docker import DockerEnvironment
from trainmatrix.suites import find_suites

_IMPORT = "import time; began = time.perf_counter(); import torch; print(time.perf_counter() - began)"
_VERSION = "from importlib.metadata import version; print(version('lightning'))"


def planning(rounds: int) -> None:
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
        environment = environment_of(suite)
        below: tuple[object, ...] = ()
        history = environment.engine.api.history(environment.image_digest)  # type: ignore[no-untyped-call]
        for layer in reversed(history):
            below = (*below, layer["Created"], layer["Size"])
            layers[below] = layer["Size"]
        sizes[suite.name] = sum(layer["Size"] for layer in history)
    together = sum(layers.values())
    print(f"{len(sizes)} images take {together / 1e9:.1f} GB, {together / sizes['torch']:.2f} times the torch image")


def rebuilds(scratch: Path) -> bool:
    """Returns whether an edited test rebuilt nothing, and another release of Lightning only that image's own layer."""
    suite = next(suite for suite in find_suites() if suite.name == "lightning")
    before = environment_of(suite)
    copy = Path(shutil.copytree(suite.directory, scratch / suite.name))
    with (copy / "test_fabric.py").open("a") as test:
        test.write("# edited\n")
    edited = environment_of(find_suites([copy])[0])
    version = in_container(before, ["python", "-c", _VERSION], {}).decode().strip()
    other = environment_of(suite, f"lightning<{version}")
    new = [len(set(_layers(environment)) - set(_layers(before))) for environment in (edited, other)]
    print(
        f"new layers, of {len(_layers(other))}: {new[0]} after editing a test, {new[1]} with an earlier Lightning",
        flush=True,
    )
    if other.built:
        other.engine.api.remove_image(other.name)
    return new == [0, 1] and not edited.built


def _layers(environment: DockerEnvironment) -> list[str]:
    image = environment.engine.api.inspect_image(environment.image_digest)  # type: ignore[no-untyped-call]
    return image["RootFS"]["Layers"]
