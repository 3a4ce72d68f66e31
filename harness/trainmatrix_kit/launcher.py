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


def rank_variables(rank: int, size: int, port: int) -> dict[str, str]:
    """What torchrun sets for a rank of a job on one machine."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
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


def launch(devices: int, command: Sequence[str]) -> int:
    """Returns the exit code of the first rank that fails, and ends the others."""
    with reserve_ports() as port:
        envs = [os.environ | rank_variables(rank, devices, port) for rank in range(devices)]
        ranks = [subprocess.Popen(expanded(command, env), env=env) for env in envs]
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.05)
        for rank in ranks:
            rank.kill()
            rank.wait()
        return next(filter(None, codes), 0)


if __name__ == "__main__":
    sys.exit(launch(int(sys.argv[1]), sys.argv[2:]))
