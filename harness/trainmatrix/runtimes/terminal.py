"""Handing this process's terminal to another program."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainmatrix.errors import MachineryError


def run_in_foreground(command: Sequence[str], variables: Mapping[str, str] | None, directory: Path | None) -> int:
    """Its exit code, as a shell would give it. Ctrl-C is the program's to answer."""
    try:
        process = subprocess.Popen(command, env=variables, cwd=directory)
    except OSError as error:
        raise MachineryError(f"cannot start {command[0]}: {error.strerror}") from error
    while True:
        try:
            code = process.wait()
        except KeyboardInterrupt:
            continue
        return code if code >= 0 else 128 - code
