"""Observes what a cell's processes imported: which packages, whether those of --with, and whether torch."""

import filecmp
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

# Some distributions install these by mistake, and a suite may well have its own.
_GENERIC_NAMES = frozenset({"test", "tests", "docs", "examples", "benchmarks", "scripts", "tools", "conftest", "setup"})
# In a RECORD file: a module or package at the top, or a package one level down, where namespaces keep theirs.
_OUTER_MODULE = re.compile(r"^(\w+)(?:\.py|\.[\w.-]*so|(/\w+)?/__init__\.py),", re.MULTILINE)


@cache
def distribution_of() -> dict[str, tuple[str, str]]:
    """For each outer module, its distribution and the folder that has it. An editable one has no such folder."""
    owners: dict[str, tuple[str, str]] = {}
    for distribution in importlib.metadata.distributions():
        found = _OUTER_MODULE.findall(distribution.read_text("RECORD") or "")
        modules = [top + below.replace("/", ".") for top, below in found if not top.startswith("__editable__")]
        folder = os.path.abspath(str(distribution.locate_file("")))
        for name in (distribution.metadata and distribution.metadata.get_all("Name")) or ():
            for module in modules or (distribution.read_text("top_level.txt") or name.replace("-", "_")).split():
                is_there = modules or any(os.path.exists(f"{folder}/{module}{end}") for end in (".py", "/__init__.py"))
                if module not in _GENERIC_NAMES:
                    owners.setdefault(module, (re.sub(r"[-_.]+", "-", name).lower(), folder if is_there else ""))
    return owners


def distributions() -> list[str]:
    """Those that this process has imported."""
    return sorted({name for module, (name, _) in distribution_of().items() if module in sys.modules} - hidden().keys())


def hidden() -> dict[str, str]:
    """The installed distributions in whose place this process has imported other code, each with that code's file."""
    found = {}
    for module, (name, folder) in distribution_of().items():
        # A package may put another module under one of its own names.
        spec = getattr(sys.modules.get(module), "__dict__", {}).get("__spec__")
        if folder and "." not in module and spec and spec.name == module and spec.has_location:
            file = Path(os.path.abspath(spec.origin))
            root = file.parents[file.stem == "__init__"]
            installed = Path(folder, file.relative_to(root))
            if any(root == Path(each) for each in map(os.path.abspath, sys.path)) and _differs(installed, file):
                found[name] = str(file)
    return found


def _differs(installed: Path, other: Path) -> bool:
    return not installed.is_file() or not _same(installed, other)


def absent(modules: Iterable[str]) -> list[str]:
    return [module for module in modules if module not in sys.modules and importlib.util.find_spec(module) is None]


class WatchedPackages:
    """The distributions that --with installed, and the modules that they are imported by."""

    def __init__(self, distributions: Sequence[str]) -> None:
        self._owners: dict[str, str] = {}
        self._files: dict[str, list[importlib.metadata.PackagePath]] = {}
        # A checkout in the suite's folder may have an egg-info of the same name.
        installed = [path for path in sys.path if path and os.path.realpath(path) != os.getcwd()]
        for name in distributions:
            distribution = next(iter(importlib.metadata.distributions(name=name, path=installed)), None)
            files = [file for file in (distribution and distribution.files) or () if file.suffix != ".pyc"]
            for module in _top_modules(files) - (_GENERIC_NAMES - {name}):
                self._owners[module] = name
                self._files[module] = [file for file in files if f"{_module_of(file)}.".startswith(f"{module}.")]
        self._found = {module: origin for module in self._owners if (origin := _would_import(module))}

    @property
    def modules(self) -> list[str]:
        return list(self._owners)

    def imported(self, seen: Mapping[str, str]) -> dict[str, bool]:
        """For each distribution that has modules, whether one of them is among those `seen`."""
        return dict.fromkeys(self._owners.values(), False) | {self._owners[module]: True for module in seen}

    def shadow(self, seen: Mapping[str, str]) -> str | None:
        """A message if a module was imported from other files than its distribution's. An identical copy is fine."""
        for module, origin in [*self._found.items(), *seen.items()]:
            depth = module.count(".") + (Path(origin).stem == "__init__")
            root = Path(origin).parents[depth]
            if not all(_same(Path(str(file.locate())), root / file) for file in self._files[module]):
                return (
                    f"--with installed {self._owners[module]}, but the tests import {module} from {origin}. "
                    "Move the suite into a folder of its own, or take that copy off the import path"
                )
        return None


def _module_of(file: importlib.metadata.PackagePath) -> str:
    return ".".join([*file.parts[:-1], file.name.partition(".")[0]]).removesuffix(".__init__")


def _top_modules(files: Sequence[importlib.metadata.PackagePath]) -> set[str]:
    """The outermost modules and packages. A namespace package has no file of its own, so its members count."""
    sources = (file for file in files if re.fullmatch(r"\w+(\.py|\.(cpython|abi3)[\w-]*\.so)", file.name))
    modules = {module for file in sources if all(map(str.isidentifier, (module := _module_of(file)).split(".")))}
    return {
        module
        for module in modules
        if not any(module.rsplit(".", up)[0] in modules for up in range(1, module.count(".") + 1))
    }


def _would_import(module: str) -> str | None:
    """The file that a process started in the suite's folder would import, found without running any code."""
    spec = None if "." in module else importlib.machinery.PathFinder.find_spec(module)
    return spec.origin if spec else None


def _same(installed: Path, other: Path) -> bool:
    return installed == other or (other.is_file() and filecmp.cmp(installed, other, shallow=False))


def origins(modules: Sequence[str]) -> dict[str, str]:
    """The file of each of these modules that this process has imported."""
    files = {module: getattr(sys.modules.get(module), "__file__", None) for module in modules}
    return {module: os.path.abspath(file) for module, file in files.items() if file}


def uses_torch() -> bool:
    return "torch" in sys.modules


def has_formed_process_group() -> bool:
    """Since torch 2.3, `init_process_group` installs an exception hook, which reveals even a destroyed group."""
    initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)
    return bool(initialized()) or getattr(sys.excepthook, "__module__", "").startswith("torch.distributed")
