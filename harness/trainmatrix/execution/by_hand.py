"""How a person starts one cell with no worker: its variables, and the line to type."""

import shlex

from trainmatrix.base.errors import UsageError
from trainmatrix.config.scripts import known_values
from trainmatrix.config.settings import Settings
from trainmatrix.planning.plan import Plan, PlannedCell
from trainmatrix_kit.wire.placeholders import fill


def only_cell(plan: Plan, pattern: str) -> PlannedCell:
    if len(plan.cells) != 1:
        example = next((planned for planned in plan.cells if planned.runs), plan.cells[0])
        raise UsageError(f"{pattern!r} matches {len(plan.cells)} cells. Name one, such as {example.id}.")
    return plan.cells[0]


def variables(plan: Plan, settings: Settings, planned: PlannedCell) -> dict[str, str]:
    build, accelerator = plan.builds[planned.cell.build], plan.hardware.accelerator
    return {
        "OMP_NUM_THREADS": "1",
        "PYTEST_PLUGINS": "trainmatrix_kit.plugin",
        "PYTEST_ADDOPTS": "-p no:cacheprovider",
        **({"ACCELERATE_USE_CPU": "true"} if build.suite.script and accelerator == "cpu" else {}),
        **build.env_on(accelerator),
        **planned.env,
        **planned.cell.variables(),
        "TRAINMATRIX_ACCELERATOR": accelerator,
        "TRAINMATRIX_SEED": str(settings.seed),
        "TRAINMATRIX_THOROUGH": str(int(settings.thorough)),
        "TRAINMATRIX_LEADING_DEVICES": str(build.suite.leading_devices(planned.cell, accelerator)),
    }


def launch_line(plan: Plan, settings: Settings, planned: PlannedCell) -> str:
    """For the suite's folder, with `variables` set. A script is started as it is, without the probe."""
    suite, devices = plan.suites[planned.cell.suite], str(planned.cell.devices)
    torchrun = ["torchrun", "--nproc-per-node", devices]
    if suite.script:
        values = planned.cell.values | {"seed": str(settings.seed), "scratch": "/tmp/scratch"}
        return shlex.join([*torchrun, *fill(suite.script, values, known_values(suite, settings))])
    # After a failure the ranks are out of step, so they stop at the first.
    pytest = ["-m", "pytest", "-x", *suite.pytest_args, *(["-k", settings.keyword] if settings.keyword else [])]
    command = list(suite.command or ["python", *pytest, *suite.tests])
    if planned.launch != "ranks" and not any("$" in word for word in command):
        return shlex.join(command)
    if not suite.command and planned.launch == "ranks" and "torch" in (suite.image, *suite.frameworks):
        return shlex.join([*torchrun, *command[1:]])
    return shlex.join(["python", "-m", "trainmatrix_kit.launcher", str(planned.ranks), *command])
