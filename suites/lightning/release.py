"""What the installed release of Lightning has."""

import lightning
from packaging.version import Version


def at_least(version: str) -> bool:
    return Version(lightning.__version__).release >= Version(version).release
