"""Times what torch does once in each new rank: starting CUDA, and forming process groups.

It only puts a stopwatch around calls that the code under test makes anyway, and never imports torch. A function that
this release of torch lacks is passed over. The stopwatches leave again as soon as they have nothing more to time.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

CUDA, PROCESS_GROUP = "cuda", "process_group"

# Loading the driver, and choosing a device, which since CUDA 12 creates its context.
_CUDA_CALLS = ("_cuda_init", "_cuda_setDevice")
# The functions of torch.distributed end in these methods of a group.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "scatter", "send", "recv"),
    *("allgather", "_allgather_base", "all_gather_single", "alltoall", "alltoall_base", "all_to_all_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "gather", "gather_single"),
)
# DistributedDataParallel makes its first collectives from C++, through these. They take the group first too.
_DDP_COLLECTIVES = ("_verify_params_across_processes", "_broadcast_coalesced")

# Takes the original function, and then the arguments of a call.
_Around = Callable[..., Any]


class Stopwatches:
    def __init__(self) -> None:
        # By phase. One that was never seen is absent.
        self.seconds: dict[str, float] = {}
        self._watching = False
        # The `id` of each group that has not run a collective yet, and what removes the stopwatches that wait for one.
        self._unused: set[int] = set()
        self._collectives = contextlib.ExitStack()

    def watch(self) -> None:
        """Call it whenever torch may have been imported."""
        if self._watching or not (native := sys.modules.get("torch._C")):
            return
        self._watching = True
        for name in _CUDA_CALLS:
            self._time_first_call(native, name)
        # Frameworks import init_process_group by name, so a stopwatch goes around what it calls.
        c10d = sys.modules.get("torch.distributed.distributed_c10d")
        _wrap(c10d, "rendezvous", self._meet)
        _wrap(c10d, "_new_process_group_helper", self._form_group)

    def _timed(self, phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Time that a call within this one has counted is not counted again."""
        __tracebackhide__ = True
        began = time.perf_counter() - sum(self.seconds.values())
        try:
            return function(*args, **kwargs)
        finally:
            took = time.perf_counter() - sum(self.seconds.values()) - began
            self.seconds[phase] = self.seconds.get(phase, 0.0) + max(took, 0.0)

    def _time_first_call(self, owner: object, name: str) -> None:
        def first(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            remove()
            return self._timed(CUDA, original, *args, **kwargs)

        remove = _wrap(owner, name, first)

    def _meet(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The ranks meet when the iterator that torch's `rendezvous` returns is advanced."""
        __tracebackhide__ = True
        meetings = self._timed(PROCESS_GROUP, original, *args, **kwargs)
        return iter(functools.partial(self._timed, PROCESS_GROUP, next, meetings), None)

    def _form_group(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        formed = self._timed(PROCESS_GROUP, original, *args, **kwargs)
        distributed = sys.modules["torch.distributed"]
        group, plain = formed[0] if isinstance(formed, tuple) else formed, distributed.ProcessGroup
        if type(group) is plain:
            if not self._unused:
                for owner, names in (plain, _COLLECTIVES), (distributed, _DDP_COLLECTIVES):
                    for name in names:
                        self._collectives.callback(_wrap(owner, name, self._collective))
            self._unused.add(id(group))
        elif isinstance(group, plain):
            # For a subclass, pybind11 would take a stopwatch for an overriding method.
            self._unused.clear()
            self._collectives.close()
        return formed

    def _collective(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """NCCL makes a group's communicator in its first collective, before that call returns."""
        __tracebackhide__ = True
        if not args or id(args[0]) not in self._unused:
            return original(*args, **kwargs)
        self._unused.discard(id(args[0]))
        if not self._unused:
            self._collectives.close()
        return self._timed(PROCESS_GROUP, original, *args, **kwargs)


def _wrap(owner: object, name: str, around: _Around) -> Callable[[], None]:
    """Returns what undoes it, unless something else has replaced the function since."""
    if (own := getattr(owner, "__dict__", {}).get(name)) is None:
        return lambda: None
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return around(original, *args, **kwargs)

    def remove() -> None:
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, own)

    with contextlib.suppress(AttributeError, TypeError):
        setattr(owner, name, wrapper)
    return remove
