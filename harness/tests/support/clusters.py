"""Shell scripts on the head of a real Slurm cluster, whose hosts are namespaces of this machine."""

import os
import shlex
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

LOCAL_CLUSTER = Path(__file__).parents[4] / "shared/bin/local-cluster"

_HELPERS = r"""
trap 'echo "failed in line $LINENO"' ERR
set -e
# As on real nodes, no other sees a node's temporary files.
nodes=$(sinfo --noheader --Node --format %N)
for node in $nodes; do mkdir "$TMPDIR.d/$node"; on "$node" mount --bind "$TMPDIR.d/$node" "$TMPDIR"; done
# await COMMAND...: until it succeeds
await() { for _ in $(seq 1500); do "$@" 2>/dev/null && return; sleep 0.2; done; echo "still not: $*"; return 1; }
checks() { [ "$(grep -c '"check-ended"' results/latest/journal.jsonl)" -ge "$1" ]; }
cut_off() { on "$1" ip link set eth0 down; }
slow() { on "$1" tc qdisc add dev eth0 root tbf rate 50mbit burst 64k latency 1s; }
# The processes of one host of this cluster, which has process numbers of its own.
processes_of() {
    for one in /proc/[0-9]*; do
        [ "$(readlink "$one/ns/net")" != "$(on "$1" readlink /proc/self/ns/net)" ] || echo "${one#/proc/}"
    done
}
clean() {
    ! grep -qsa 'trainmatri[x]\(_kit\.\|\.execution\)' /proc/[0-9]*/cmdline &&
        [ -z "$(find "$TMPDIR" "$TMPDIR.d"/* -mindepth 1)" ]
}
# with_gpus NODES: Slurm then counts four GPUs on each node.
with_gpus() {
    home=$(dirname "$SLURM_CONF")
    for n in 0 1 2 3; do mknod "$home/gpu$n" c 1 $((n + 20)); done
    echo "Name=gpu Type=h100 File=$home/gpu[0-3]" >"$home/gres.conf"
    sed -i 's/CPUs=4/CPUs=4 Gres=gpu:h100:4/; $a GresTypes=gpu' "$SLURM_CONF"
    scontrol shutdown
    await sh -c '! grep -qsx "slurmd\|slurmctld" /proc/[0-9]*/comm'
    slurmctld -c
    for n in $(seq "$1"); do on "node$n" slurmd; done
}
# with_ray NODES: a head that runs no cells, and that many nodes with two CPUs each.
with_ray() {
    export RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$RANDOM$RANDOM$RANDOM RAY_TMPDIR=/run/ray
    export RAY_raylet_start_wait_time_s=90 RAY_worker_register_timeout_seconds=300
    small="--object-store-memory 90000000 --disable-usage-stats"
    ray_start --head --node-ip-address 10.77.0.100 --num-cpus 0 --include-dashboard=false $small
    for n in $(seq "$1"); do
        own="--address 10.77.0.100:6379 --node-ip-address 10.77.0.$n --num-cpus 2 $small"
        on "node$n" bash -c "$(declare -f ray_start); ray_start $own"
    done
}
# Even with no dashboard and no usage statistics, Ray starts a process that asks cloud metadata addresses.
ray_start() {
    python -c 'import ray._private.node as it, ray.scripts.scripts as cli
it.Node.start_api_server = lambda *_, **__: None
cli.main()' start "$@" >/dev/null
}
"""


def on_cluster(project, nodes, script):
    """Runs the script in the project's folder, and returns its output. `$run` has the options of `project.run`."""
    if not LOCAL_CLUSTER.exists() or os.geteuid():
        pytest.skip(f"needs root, and {LOCAL_CLUSTER.name} in ../shared/bin")
    (project.folder / "script.sh").write_text(_HELPERS + textwrap.dedent(script))
    with tempfile.TemporaryDirectory(prefix="c") as temporary:
        for name in ("t", "t.d"):
            Path(temporary, name).mkdir()
        env = {"TMPDIR": f"{temporary}/t", "run": shlex.join(project.arguments()), "UV_OFFLINE": "1"}
        env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"
        words = ["env", *(f"{name}={value}" for name, value in env.items())]
        ended = project.finish(project.spawn([*words, LOCAL_CLUSTER, str(nodes), "bash", "script.sh"]))
    assert ended.returncode == 0, ended.stdout
    return ended.stdout
