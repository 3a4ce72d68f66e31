"""Where the commands print."""

import os

from rich.console import Console


class Terminal(Console):
    """A reader that goes away, as `head` does, does not end the run or change its exit code."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
