"""The trials behind the figures of docs/nodes.md, docs/scan.md and docs/slowdowns.md. Arguments name some of them.

Each prints what it saw, and the exit code is 1 if any saw something else than it should.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

from support.clusters import on_cluster
from support.runs import Project
from support.scans import with_bad_nodes

STRATEGIES = {
    "torch": ("ddp", "fsdp2"),
    "accelerate": ("ddp", "fsdp2"),
    "deepspeed": ("zero0", "zero3"),
    "lightning": ("ddp", "fsdp"),
    "transformers": ("ddp", "fsdp-full-shard"),
    "paddle": ("ddp",),
    "collectives": ("default",),
}
CELLS = [f"{suite}/{strategy}/fp32/4" for suite, strategies in STRATEGIES.items() for strategy in strategies]
ALLOCATED = "salloc --quiet --exclusive --no-kill"
VENV = "--runtime venv --accelerator cpu"
SCAN = f"{ALLOCATED} -N4 trainmatrix scan --slurm {VENV}"
TIMED = f"{ALLOCATED} -N2 trainmatrix run --slurm {VENV} --nodes 2 collectives/default/fp32/2 -k bandwidth --launches 6"


def records(project):
    """Of all its runs, from the first."""
    found = sorted(project.results.glob("2*/results.json"), key=lambda path: path.stat().st_mtime)
    return [json.loads(path.read_text()) for path in found]


def build(project, *words):
    built = project.command("build", "--accelerator", "cpu", *words)
    assert built.returncode == 0, built.stdout


def spanning(project, script, cells, runtime="venv"):
    build(project, *dict.fromkeys(cell.partition("/")[0] for cell in cells), "--runtime", runtime)
    options = f"--runtime {runtime} --accelerator cpu --nodes 2 --shared shared {' '.join(cells)}"
    on_cluster(project, 2, f"mkdir shared\n{script} {options} || true\nawait clean")
    (record,) = records(project)
    checks = Counter(check["outcome"] for cell in record["cells"] for check in cell["checks"])
    outcomes = Counter(cell["outcome"] for cell in record["cells"])
    return outcomes == {
        "passed": len(cells)
    }, f"cells {dict(outcomes)}, checks {dict(checks)}, {record['seconds']:.0f} s"


def slurm(project):
    return spanning(project, f"{ALLOCATED} -N2 trainmatrix run --slurm", CELLS)


def ray(project):
    return spanning(project, "with_ray 2\ntrainmatrix run --ray auto", CELLS)


def apptainer(project):
    return spanning(project, f"{ALLOCATED} -N2 trainmatrix run --slurm", CELLS[:2], "apptainer")


def many_ranks(project):
    """It needs 20 GB of memory."""
    build(project, "torch", "--runtime", "venv")
    run = f"{ALLOCATED} -N8 trainmatrix run --slurm {VENV} --jobs 1 -k 'matches_reference or took_effect or test_data'"
    on_cluster(project, 8, f"{run} --nodes 4 torch/ddp/fp32/32 || true\n{run} --nodes 8 torch/fsdp2/fp32/64 || true")
    cells = {cell["id"]: cell["reason"] or "passed" for run in records(project) for cell in run["cells"]}
    return [*cells.values()] == ["passed"] * 2, cells


def local_rank(project):
    build(project, "torch", "--runtime", "venv")
    words = f"--slurm {VENV} --nodes 1,2 torch/ddp/fp32/4 --env TRAINMATRIX_FAULT=local-rank-for-rank"
    on_cluster(project, 2, f"{ALLOCATED} -N2 trainmatrix run {words} || true")
    return [*project.outcomes().values()] == ["passed", "failed"], [
        cell["reason"] or "passed" for cell in project.cells().values()
    ]


def scanned(project, script, *expected):
    build(project, "collectives", "--runtime", "venv")
    on_cluster(project, 4, script)
    found = [([one["nodes"] for one in run["suspects"]], run["scan"]["undecided"]) for run in records(project)]
    said = [
        f"{run['scan']['rounds']} rounds, {run['seconds']:.0f} s: {run['suspects']} {run['scan']['undecided']}"
        for run in records(project)
    ]
    return found == [([[node] for node in nodes], []) for nodes in expected], "\n  ".join(["", *said])


def faulty(fault, node):
    return f"--env TRAINMATRIX_FAULT={fault} --env FAULTY_HOST={node}"


def wrong_node(project):
    faults = [faulty("one-device-rounds-apart", "node3"), faulty("one-bit-in-transit", "node1")]
    return scanned(project, "\n".join(f"{SCAN} {fault} || [ $? = 1 ]" for fault in faults), ["node3"], ["node1"])


def slow_node(project):
    return scanned(project, f"slow node2\n{SCAN} || [ $? = 1 ]", ["node2"])


def cut_off_node(project):
    """Once in the middle of a round, and once before the scan begins."""
    script = f"""
        {SCAN} &
        await checks 1
        cut_off node4
        wait $! || [ $? = 1 ]
        on node4 ip link set eth0 up
        await clean
        await sh -c '[ "$(sinfo --noheader --Node --states idle --responding | wc -l)" = 4 ]'
        {ALLOCATED} -N4 sh -c 'on node1 ip link set eth0 down; trainmatrix scan --slurm {VENV}' || [ $? = 1 ]
    """
    return scanned(project, script, ["node4"], ["node1"])


def three_at_once(project):
    scan = f"{SCAN} {faulty('one-device-rounds-apart', 'node3')}"
    script = f"slow node2\n{scan} &\nawait checks 1\ncut_off node4\nwait $! || [ $? = 1 ]"
    return scanned(project, script, ["node2", "node3", "node4"])


def scan_under_ray(project):
    scan = f"trainmatrix scan --ray auto {VENV}"
    script = f"with_ray 4\nslow node2\n{scan} &\nawait checks 1\ncut_off node4\nwait $! || [ $? = 1 ]"
    return scanned(project, script, ["node2", "node4"])


def healthy(project):
    return scanned(project, f"for _ in $(seq 10); do {SCAN} || true; done", *[[]] * 10)


def simulated(_):
    rounds, mistakes = Counter(), 0
    for count, seed in ((count, seed) for count in range(1, 11) for seed in range(30)):
        site = with_bad_nodes(1024, count, 100 * count + seed)
        search = site.scan()
        rounds[len(search.rounds)] += 1
        mistakes += [one.nodes for one in search.suspects()] != [[node] for node in sorted(site.faults)]
    return not mistakes and max(
        rounds
    ) <= 4, f"SIMULATED: {mistakes} scans with a mistake; scans by rounds {dict(rounds)}"


def slowed_link(project):
    build(project, "collectives", "--runtime", "venv")
    on_cluster(project, 2, f"{TIMED} --results before\nslow node2\n{TIMED} --results after")
    free, bound = (
        project.command("compare", "before/latest", "after/latest", *more) for more in ([], ["--max-slowdown", "10"])
    )
    slower = [line for line in free.stdout.splitlines() if ": slower;" in line]
    # Only what node2 sends is slowed, and the broadcast that is timed goes to it.
    return (len(slower), free.returncode, bound.returncode) == (5, 0, 1), "\n".join(["", *slower])


def against_itself(project):
    build(project, "collectives", "--runtime", "venv")
    (project.folder / "trainmatrix.toml").write_text('[stack.a]\nenv = {SIDE = "a"}\n[stack.b]\nenv = {SIDE = "b"}')
    for _ in range(10):
        on_cluster(project, 2, TIMED)
    verdicts = Counter(change["verdict"] for run in records(project) for change in run["cells"][1]["speed"])
    return verdicts.total() == 60 and not verdicts["slower"], dict(verdicts)


TRIALS = (
    *(slurm, ray, apptainer, many_ranks, local_rank),
    *(wrong_node, slow_node, cut_off_node, three_at_once, scan_under_ray, healthy, simulated),
    *(slowed_link, against_itself),
)


def main(names):
    trials = {trial.__name__: trial for trial in TRIALS}
    if unknown := set(names) - trials.keys():
        sys.exit(f"There is no trial {min(unknown)}. Choose from {', '.join(trials)}.")
    failed = False
    for name in names or trials:
        with Project(Path(tempfile.mkdtemp(prefix=f"{name}-"))) as project:
            as_expected, seen = trials[name](project)
        print(f"{name}: {'as expected' if as_expected else 'NOT AS EXPECTED'}, in {project.folder}: {seen}", flush=True)
        failed |= not as_expected
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
