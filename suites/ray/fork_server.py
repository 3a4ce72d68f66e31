"""Ray's Python processes as forks of a process that has imported the frameworks, in place of new interpreters.

A node has two agents, and a fit a process for each worker and three more. Each would spend longer on imports than a
whole cell does on training. A fork runs Ray's own script, with the arguments and variables that Ray gave.
"""

import argparse
import json
import os
import runpy
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fork_request import PYTHON_VARIABLE

from trainmatrix_kit.worker import processes
from trainmatrix_kit.worker.warm_python import WarmPython, open_warm_python


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Yields the script that Ray starts its processes with. Enter it before Ray has threads, which a fork loses.

    The worker's own warm Python would lack the patches that this process has made.
    """
    with open_warm_python(folder) as python:
        os.environ[PYTHON_VARIABLE] = json.dumps(python.command)
        server = processes.fork(partial(_serve, python))
    try:
        yield str(Path(__file__).with_name("fork_request.py"))
    finally:
        os.kill(server, signal.SIGKILL)
        os.waitpid(server, 0)


def _serve(python: WarmPython) -> int:
    processes.die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        python.serve_one(shut_down=False)


def _run_rays_script() -> None:
    """Stands in for Ray's `setup_worker.py`, which would start a new interpreter."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--language")
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    setup, sys.argv = parser.parse_known_args()
    os.environ.update(json.loads(setup.context).get("env_vars", {}))
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run_rays_script()
