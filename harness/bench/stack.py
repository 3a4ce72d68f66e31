"""Planning against importing torch, and all images against torch's."""

from baseline import environment_of, in_container
from figures import spread, trainmatrix

from trainmatrix.suites import find_suites

_IMPORT = "import time; began = time.perf_counter(); import torch; print(time.perf_counter() - began)"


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
