"""Python imports this as it starts, when its folder leads PYTHONPATH. That puts the probe into an unmodified script."""

import importlib
import os
import sys


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != folder]
    # Processes that the script starts are not probed.
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].removeprefix(folder + os.pathsep)
    from trainmatrix_kit.probe.injection import inject

    inject()
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the installation's own, which this one has hidden
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_start()
