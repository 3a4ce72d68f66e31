"""A supervisor's event loop. It has no thread, because a supervisor forks."""

import selectors
from collections.abc import Callable

Handler = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        #: What to call when a descriptor can be read, and when it can be written.
        self.readers: dict[int, Handler] = {}
        self.writers: dict[int, Handler] = {}

    def turn(self, seconds: float) -> None:
        """Wait this long at most, and call the handlers of what is ready."""
        tables = {selectors.EVENT_READ: self.readers, selectors.EVENT_WRITE: self.writers}
        with selectors.PollSelector() as selector:
            for descriptor in {*self.readers, *self.writers}:
                selector.register(descriptor, sum(event for event, table in tables.items() if descriptor in table))
            ready = selector.select(max(seconds, 0))
        for key, events in ready:
            for event, table in tables.items():
                # An earlier handler may have removed this one.
                if events & event and (handler := table.get(key.fd)):
                    handler()
