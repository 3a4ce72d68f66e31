"""The baseline, as people write it by hand: a container for each cell, with torchrun and pytest inside.

It gets the same image, bytecode, mounts, thread settings, scheduling policy and checks as trainmatrix's own cells.
"""

import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from trainmatrix.base.errors import UsageError
from trainmatrix.config.settings import load_settings
from trainmatrix.config.stacks import Stack
from trainmatrix.config.suites import Suite
from trainmatrix.planning.plan import Build, Plan, PlannedCell
from trainmatrix.results.junit import read_checks
from trainmatrix.results.record import CHECK_WENT_WRONG, Check
from trainmatrix.runtimes import open_runtime
from trainmatrix.runtimes.containers.engine import Engine
from trainmatrix.runtimes.containers.launching import created
from trainmatrix.runtimes.containers.runtime import ContainerEnvironment
from trainmatrix.stacks.needs import Needs, RuntimeOptions

# An image without torchrun gets a loop in its place, which is faster than any framework's launcher.
_SCRIPT = """
export PYTEST='python -m pytest -p trainmatrix_kit.plugin -p no:cacheprovider'
PYTEST=$PYTEST' -k "$KEYWORD" --junitxml=/tmp/${RANK:-0}.xml'
if [ "$LAUNCH" = single ]; then
    sh -c "$PYTEST $PRELOAD"
elif command -v torchrun; then
    torchrun --nproc-per-node "$TRAINMATRIX_DEVICES" --master-addr 127.0.0.1 --no-python sh -c "$PYTEST"
else
    export WORLD_SIZE=$TRAINMATRIX_DEVICES MASTER_ADDR=127.0.0.1 MASTER_PORT=29500
    for rank in $(seq 0 $((WORLD_SIZE - 1))); do RANK=$rank LOCAL_RANK=$rank sh -c "$PYTEST" & done
    wait
fi >&2
for report in /tmp/[0-9]*.xml; do cat $report; printf '\\0'; done
"""


def environment_of(suite: Suite, *overrides: str) -> ContainerEnvironment:
    options = RuntimeOptions(run="bench", accelerator="cpu", base_image=load_settings().base_image)
    with open_runtime("docker", options) as runtime:
        environment = runtime.prepare(Needs.of(Build(suite, Stack(overrides=overrides))), lambda _: None)
    assert isinstance(environment, ContainerEnvironment)
    return environment


def engine_of(environment: ContainerEnvironment) -> Engine:
    assert isinstance(environment.origin.store, Engine)
    return environment.origin.store


def in_container(environment: ContainerEnvironment, command: list[str], env: dict[str, str]) -> bytes:
    with created(engine_of(environment), environment.container(command, env, ())) as container:
        return subprocess.run(["docker", "start", "--attach", container], capture_output=True).stdout


def run(plan: Plan, jobs: int, without: Sequence[str] = ()) -> tuple[float, dict[str, list[Check]]]:
    """The seconds that the plan's cells took without these checks, and the checks of each."""
    environments = {name: environment_of(suite) for name, suite in plan.suites.items()}

    def run_cell(planned: PlannedCell) -> list[Check]:
        return _run_cell(environments[planned.cell.suite], plan.suites[planned.cell.suite], planned, without)

    began = time.perf_counter()
    with ExitStack() as engines, ThreadPoolExecutor(jobs) as pool:
        for environment in environments.values():
            engines.enter_context(closing(engine_of(environment).api))
        checks = list(pool.map(run_cell, plan.cells))
    return time.perf_counter() - began, {planned.id: own for planned, own in zip(plan.cells, checks, strict=True)}


def keyword(without: Sequence[str]) -> str:
    return " and ".join(f"not {name}" for name in without)


def of_all_ranks(ranks: Sequence[Sequence[Check]]) -> list[Check]:
    """Rank 0's checks, but a check that went wrong on any rank has gone wrong."""
    checks = {check.name: check for check in ranks[0]}
    for own in reversed(ranks):
        checks |= {check.name: check for check in own if check.outcome in CHECK_WENT_WRONG}
    return list(checks.values())


def _run_cell(
    environment: ContainerEnvironment, suite: Suite, planned: PlannedCell, without: Sequence[str]
) -> list[Check]:
    left_out = [glob.strip("*") or "test" for globs, _ in planned.skips for glob in globs]
    env = {
        **suite.env_on("cpu"),
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        "GLOO_SOCKET_IFNAME": "lo",
        "KEYWORD": keyword([*left_out, *without]),
        "LAUNCH": planned.launch,
        # A suite that forks its own workers counts on these imports.
        "PRELOAD": " ".join(f"-p {module}" for module in suite.preload if suite.launch == "single"),
        "TRAINMATRIX_CELL": planned.id,
        "TRAINMATRIX_DEVICES": str(planned.cell.devices),
        "TRAINMATRIX_LEADING_DEVICES": str(suite.leading_devices(planned.cell, "cpu")),
        "TRAINMATRIX_REFERENCES": "/tmp/references",
        "TRAINMATRIX_SCRATCH": "/tmp/scratch",
    }
    # Only against a hang: the cell's own limit was not meant to cover imports.
    command = ["timeout", f"{5 * planned.timeout:g}", "chrt", "--batch", "0", "sh", "-c", _SCRIPT]
    try:
        reports = in_container(environment, command, env).removesuffix(b"\0").split(b"\0")
        return of_all_ranks([read_checks(report, planned.id) for report in reports])
    except UsageError as error:
        return [Check(name="launch", outcome="error", message=str(error))]
