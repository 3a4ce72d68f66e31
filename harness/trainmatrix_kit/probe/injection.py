"""Starts the probe. It imports no library before the script does, so variables that a script sets still count."""

import faulthandler
import functools
import importlib.util
import json
import os
import random
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trainmatrix_kit.probe.account import REQUEST, Request

STACK_SIGNAL = signal.SIGUSR2

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def inject() -> None:
    if not (text := os.environ.pop(REQUEST, None)):
        return
    request = Request(**json.loads(text))
    faulthandler.register(STACK_SIGNAL, file=os.open(f"{request.file}.stack", os.O_WRONLY | os.O_CREAT, 0o600))
    sys.meta_path.insert(0, _Finder())
    random.seed(request.seed)
    when_imported("numpy.random", lambda module: module.seed(request.seed))
    when_imported("torch", lambda _: importlib.import_module("trainmatrix_kit.probe.observer").Observer(request))


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(action)


def before(owner: object, name: str, action: Callable[..., None]) -> None:
    """Call `action` with the arguments of each call of that function, if this release of its library has it."""
    if not (original := getattr(owner, name, None)):
        return

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, call)


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                for action in _waiting.pop(module.__name__, []):
                    action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
