"""The guard, a worker's top process. It imports no framework, so it survives a hung import or a killed server."""

import contextlib
import os
import select
import signal
import sys
from pathlib import Path

from trainmatrix_kit.wire.homes import open_home
from trainmatrix_kit.wire.protocol import IMPORT_TIMED_OUT
from trainmatrix_kit.worker import processes


def main() -> int:
    # PYTHONOPTIMIZE would turn off every assertion outside the test modules. The host, an image or --env may set it.
    if os.environ.pop("PYTHONOPTIMIZE", None) and sys.flags.optimize:
        os.execv(sys.executable, sys.orig_argv)
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with open_home() as home:
        return _guard(home)


def _guard(home: Path) -> int:
    requests, to_server = os.pipe()

    def serve() -> int:
        from trainmatrix_kit.worker import server

        os.close(to_server)
        processes.die_with_parent()
        return server.serve(requests, home)

    try:
        server = processes.fork(serve)
        os.close(requests)
        return _relay(server, to_server)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.close(to_server)
        processes.end_descendants()


def _relay(server: int, to_server: int) -> int:
    """Pass the host's requests on until either side ends."""
    with processes.child_exits() as exits:
        while (code := processes.reap().get(server)) is None:
            ready, _, _ = select.select([0, exits], [], [])
            if exits in ready:
                os.read(exits, 4096)
            if 0 in ready:
                if not (data := os.read(0, 65536)):
                    return 0
                with contextlib.suppress(BrokenPipeError):
                    processes.write_all(to_server, data)
    if code == -signal.SIGALRM:
        return IMPORT_TIMED_OUT
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main())
