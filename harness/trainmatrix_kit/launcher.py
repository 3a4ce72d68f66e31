"""Making a process a rank, as torchrun does. `python -m trainmatrix_kit.launcher N COMMAND...` needs no torch."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from trainmatrix_kit.ports import reserve_ports

_INTERPRETER = re.compile(r"(ba|da|k|z)?sh|python[\d.]*|perl|ruby|node")
_VARIABLE = re.compile(r"\$\$|\$(\w+)|\$\{(\w+)\}")

LOOPBACK = "127.0.0.1"
#: In a cell that spans nodes, this variable has the address of each, separated by commas.
ADDRESSES = "TRAINMATRIX_NODE_ADDRESSES"
#: A program that takes Python's arguments, and runs them in a fork of the worker. It is empty if there is none.
WARM_PYTHON = "TRAINMATRIX_WARM_PYTHON"


def rank_variables(rank: int, size: int, port: int, per_node: int = 0, address: str = LOOPBACK) -> dict[str, str]:
    """What torchrun sets for a rank. The ranks fill one node after another, and by default all are on one."""
    per_node = per_node or size
    node, local = divmod(rank, per_node)
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "LOCAL_RANK": str(local),
        "LOCAL_WORLD_SIZE": str(min(per_node, size - node * per_node)),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(-(-size // per_node)),
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": f"trainmatrix-{port}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


LAUNCHER_VARIABLES = frozenset(rank_variables(0, 1, 0))


def expanded(command: Sequence[str], env: Mapping[str, str] = os.environ) -> list[str]:
    """With each $NAME and ${NAME} that is set filled in. A program's text, as of `sh -c`, reads its own."""
    words, interpreted, program_follows = [], False, False
    for word in command:
        is_program = program_follows and not word.startswith("-")
        words.append(
            word if is_program else _VARIABLE.sub(lambda found: env.get(found[1] or found[2] or "", found[0]), word)
        )
        interpreted = (interpreted and word != "-m" and not is_program) or bool(
            _INTERPRETER.fullmatch(os.path.basename(word))
        )
        program_follows = interpreted and (program_follows or bool(re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word)))
        program_follows |= interpreted and word == "-e" and not any(each.endswith("sh") for each in words)
    return words


def run_ranks(devices: int, command: Sequence[str], env: Mapping[str, str] = os.environ) -> list[int | None]:
    """Their exit codes, as soon as one has failed or all have ended. Those that still run then are ended."""
    with reserve_ports() as port:
        envs = [{**env, **rank_variables(rank, devices, port)} for rank in range(devices)]
        ranks = [subprocess.Popen(expanded(command, own), env=own) for own in envs]
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.05)
        for rank in ranks:
            rank.kill()
            rank.wait()
        return codes


def launch(devices: int, command: Sequence[str]) -> int:
    """Returns the exit code of the first rank that fails, and ends the others."""
    return next(filter(None, run_ranks(devices, command)), 0)


if __name__ == "__main__":
    sys.exit(launch(int(sys.argv[1]), sys.argv[2:]))
