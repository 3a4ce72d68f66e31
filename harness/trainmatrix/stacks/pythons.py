"""Asking a user's interpreter, on this machine or in an image, what it is and what it has."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from packaging.version import Version

from trainmatrix.base.errors import BuildError
from trainmatrix.base.files import digest

OLDEST = "3.10"
_MARK = "trainmatrix-python:"

# Runs on any Python, however old, and imports no package. Its arguments are the modules to look for.
_PROGRAM = f"""
import json, os, platform, re, sys
sys.path = [each for each in sys.path if each]
packages, modules = dict(), []
wanted = "PATH$|PYTHON|PYTEST_|PY_|TORCH_EXTENSIONS_DIR$|TRITON_(CACHE_DIR|HOME)$"
variables = dict((name, value) for name, value in os.environ.items() if re.match(wanted, name))
if variables.get("PYTHONPATH"):
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, variables["PYTHONPATH"].split(os.pathsep)))
if sys.version_info >= (3, 8):
    import importlib.metadata, importlib.util
    for each in importlib.metadata.distributions():
        for name in (each.metadata and each.metadata.get_all("Name")) or ():
            packages.setdefault(re.sub(r"[-_.]+", "-", name).lower(), each.version)
    modules = [name for name in sys.argv[1:] if getattr(importlib.util.find_spec(name), "origin", None)]
print("\\n{_MARK}" + json.dumps(dict(
    path=sys.executable, prefix=sys.prefix, version=".".join(map(str, sys.version_info[:3])),
    machine=platform.machine(), glibc=platform.libc_ver()[1], packages=packages, modules=modules,
    variables=variables,
)))
"""
# Where images keep a Python that only their entrypoint, or a login shell, puts on the PATH.
_SEARCH = """
for python in "$(command -v python)" "$(command -v python3)" "$VIRTUAL_ENV/bin/python" "$CONDA_PREFIX/bin/python" \\
    "$PWD"/.venv/bin/python "$PWD"/venv/bin/python /*/bin/python /*/.venv/bin/python /*/venv/bin/python \\
    /opt/*/bin/python /opt/*/.venv/bin/python /opt/*/venv/bin/python /*/envs/*/bin/python /opt/*/envs/*/bin/python \\
    /root/*/bin/python /root/*/envs/*/bin/python /root/.conda/envs/*/bin/python /home/*/*/bin/python \\
    /home/*/.venv/bin/python /home/*/*/envs/*/bin/python /home/*/.conda/envs/*/bin/python \\
    /usr/local/bin/python3 /usr/bin/python3; do
    if [ -x "$python" ]; then "$python" -B -c "$0" "$@" </dev/null; fi
done
exit 0
"""


@dataclass(frozen=True, kw_only=True)
class Python:
    # The interpreter or the image, as the user named it.
    where: str
    path: str
    prefix: str
    version: str
    machine: str
    glibc: str
    packages: Mapping[str, str]
    # Those of the modules that were looked for which it has.
    modules: Sequence[str]
    variables: Mapping[str, str]

    @property
    def identity(self) -> str:
        return digest(self.path, self.version, self.machine, self.glibc, json.dumps(self.packages, sort_keys=True))


def question(python: str, modules: Sequence[str]) -> list[str]:
    return [python, "-B", "-c", _PROGRAM, *modules]


def search(modules: Sequence[str]) -> list[str]:
    """The command that asks every Python of an image, beginning with that of its PATH."""
    return ["sh", "-c", _SEARCH, _PROGRAM, *modules]


def answers(output: Iterable[bytes], where: str) -> list[Python]:
    """One for each environment that answered."""
    found: dict[str, Python] = {}
    for line in output:
        with suppress(ValueError):
            if line.startswith(_MARK.encode()):
                python = Python(where=where, **json.loads(line[len(_MARK) :]))
                found.setdefault(python.prefix, python)
    return list(found.values())


def choose(found: Sequence[Python], frameworks: Sequence[str], start: Sequence[str] = ()) -> Python:
    """The Python of an image that has most of the frameworks. `start` is its entrypoint and its command.

    Of several, it is the one that `start` names, by its folder or as conda does, or else that of the PATH.
    """
    most, text = max(len(python.modules) for python in found), " ".join(start)
    best = [python for python in found if len(python.modules) == most]
    # A base environment may only be what starts another.
    for python in sorted(best, key=lambda python: -len(python.prefix)):
        name = re.escape(os.path.basename(python.prefix))
        if re.search(
            rf"{re.escape(python.prefix)}/bin/(?!(ba)?sh|conda|tini|env)|(-n|--name|activate)[ =]{name}(?![\w.-])", text
        ):
            return python
    on_path = os.path.dirname(best[0].path) in best[0].variables.get("PATH", "").split(":")
    if most and not on_path and len(best) > 1:
        raise BuildError(
            f"{found[0].where} has {frameworks[0]} in {' and '.join(python.path for python in best)}, and neither is "
            "on its PATH. Name one with --python"
        )
    return best[0]


def require_recent(version: str, where: str) -> None:
    if Version(version) < Version(OLDEST):
        raise BuildError(f"{where} is Python {version}, and the checks need {OLDEST} or newer")
