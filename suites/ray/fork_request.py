"""Ray starts this script for a worker or an agent. It hands over to a warm Python, which runs `fork_server.py`."""

import json
import os
import sys

PYTHON_VARIABLE = "TRAINMATRIX_RAY_PYTHON"

if __name__ == "__main__":
    python = json.loads(os.environ[PYTHON_VARIABLE])
    os.execv(python[0], [*python, os.path.join(os.path.dirname(__file__), "fork_server.py"), *sys.argv[1:]])
