"""`stand_in.py ADDRESS ARGUMENTS...` is what a launcher starts in place of `python ARGUMENTS...`.

It asks for a fork of a warm process, hands over its arguments, variables, folder and descriptors, passes signals on,
and ends as the fork does. It runs with `-I -S`, so it imports nothing of the kit.
"""

import contextlib
import marshal
import os
import signal
import socket
import sys

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def _pass_on(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def main(address: str, arguments: list[str]) -> int:
    # The listing has a descriptor of its own, which is closed by now.
    descriptors = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as answers:
        server.connect(address)
        socket.send_fds(server, [b"."], descriptors)
        server.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd(), descriptors)))
        # A pipe must read as ended once the fork has closed it.
        for descriptor in set(descriptors) - {2}:
            os.close(descriptor)
        pid = marshal.load(answers)
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: _pass_on(pid, number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
        code, late_errors = marshal.load(answers)
    if code < 0:
        os.write(2, late_errors)
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code


if __name__ == "__main__":
    os._exit(main(sys.argv[1], sys.argv[2:]))
