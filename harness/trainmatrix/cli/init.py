"""`trainmatrix init`"""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from trainmatrix import resources
from trainmatrix.errors import UsageError


def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The new suite's folder, which gives it its name.")],
) -> None:
    """Write a working suite to start from. Overwrites nothing."""
    name = Path(os.path.abspath(directory)).name
    templates = sorted(path for path in resources.TEMPLATE.iterdir() if path.suffix in (".py", ".toml"))
    if taken := [path.name for path in templates if os.path.lexists(directory / path.name)]:
        raise UsageError(f"{directory} already has {', '.join(taken)}, so nothing was written. Give another folder.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for template in templates:
            with (directory / template.name).open("xb") as file:
                file.write(template.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot write a suite to {directory}: {error.strerror}.") from error
    print(f"Wrote the suite {name} to {directory}: {', '.join(path.name for path in templates)}")
    print(f"Run it:  trainmatrix run --suites {shlex.quote(str(directory))}")
    print("Then name your package in suite.toml, and put your own training loop in adapter.py.")
