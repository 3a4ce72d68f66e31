"""Runs one cell: starts its ranks, starts new ones after a check fails, and sends their files to the host.

A cell that spans nodes has a supervisor on each. The first does all this, and the others follow its orders.
"""

import contextlib
import json
import os
import shutil
import time
from pathlib import Path

from trainmatrix_kit.phrases import listed
from trainmatrix_kit.wire.masking import Masker
from trainmatrix_kit.wire.names import CellName
from trainmatrix_kit.wire.protocol import Go, Part, Run, Skip, Waiting
from trainmatrix_kit.worker import peers, processes
from trainmatrix_kit.worker.channel import Channel
from trainmatrix_kit.worker.group import RankGroup
from trainmatrix_kit.worker.imported import WatchedPackages, absent
from trainmatrix_kit.worker.logs import CappedLog
from trainmatrix_kit.worker.node_ranks import NodeRanks
from trainmatrix_kit.worker.operator_locks import unlock_operators
from trainmatrix_kit.worker.state import OUTPUT_SECONDS, CellState
from trainmatrix_kit.worker.variables import foreign_launcher

# The first node keeps the time limit. Another waits this many seconds longer, and then ends its ranks unasked.
_OVERTIME = 15.0


def supervise(run: Run, server: Channel, home: Path, watched: WatchedPackages, *, cold: bool) -> int:
    processes.adopt_orphans()
    part = run.get("part")
    node, nodes = (part["node"], part["nodes"]) if part else (0, 1)
    per_node = CellName.from_json(run["cell"]).devices // nodes if run["launch"] == "ranks" else 1
    masker = Masker({}, os.environ, also_given=[run["env"]])
    cell = CellState(
        run=run,
        server=server,
        home=home,
        cold=cold,
        deadline=time.monotonic() + run["timeout"],
        node=node,
        size=per_node * nodes,
        logs={node * per_node + number: CappedLog(masker) for number in range(per_node)},
        watched=watched,
    )
    unlock_operators()
    orders: list[Go] = []
    cell.loop.readers[server.socket.fileno()] = lambda: _hear_host(cell, orders)
    try:
        if not part or _meet(cell, part, orders):
            _follow(cell) if node else _lead(cell)
        for peer in cell.peers.values():
            peer.close()
        for number, log in cell.logs.items():
            while log.read():
                pass
            cell.send_file(f"rank-{number}.log", log.content())
        server.send(cell.done())
    except ConnectionError:
        return 1
    return 0


def _hear_host(cell: CellState, orders: list[Go]) -> None:
    if (lines := cell.server.read()) is None:
        raise ConnectionError("the worker has gone")
    for message in map(json.loads, lines):
        cell.give_up(message["reason"]) if message["kind"] == "cancel" else orders.append(message)


def _meet(cell: CellState, part: Part, orders: list[Go]) -> bool:
    """Wait until the cell's worker is ready on every node, and connect to them. Returns whether that worked."""
    with contextlib.nullcontext() if cell.node else peers.open_listener() as listener:
        port = listener.getsockname()[1] if listener else 0
        cell.server.send(Waiting(kind="waiting", ticket=cell.run["ticket"], port=port))
        while not orders and not cell.given_up:
            cell.loop.turn(OUTPUT_SECONDS)
        if cell.given_up:
            return False
        cell.names, cell.deadline = orders[0]["names"], time.monotonic() + cell.run["timeout"]
        if listener:
            cell.peers = peers.admit(listener, part, cell.loop, lambda: cell.given_up)
            if missing := [name for node, name in enumerate(cell.names) if node and node not in cell.peers]:
                cell.give_up(f"{listed(missing)} did not connect to {cell.name} in {peers.PATIENCE} s")
            return not cell.given_up
    try:
        cell.peers = {0: peers.join(orders[0], part, cell.loop)}
    except OSError as error:
        where = f"{cell.names[0]} at {orders[0]['address']}, port {orders[0]['port']}"
        cell.give_up(f"{cell.name} cannot reach {where}: {error.strerror or error}")
    return not cell.given_up


def _lead(cell: CellState) -> None:
    groups, more = 0, _has_frameworks(cell)
    if more and cell.run["command"] and (foreign := foreign_launcher(cell.run["command"][0])):
        cell.crash(foreign)
        more = False
    with contextlib.ExitStack() as stack:
        if more and cell.shared:
            stack.callback(shutil.rmtree, cell.shared, ignore_errors=True)
        while more:
            groups += 1
            more = RankGroup(cell, groups).run()
    if cell.status != "deselected" and (shadow := cell.watched.shadow(cell.origins)):
        cell.crash(shadow)


def _follow(cell: CellState) -> None:
    _has_frameworks(cell)
    first = cell.peers[0]
    ranks = NodeRanks(cell, first.send)
    first.listen(ranks.obey)
    try:
        while first.open and not cell.given_up and time.monotonic() < cell.deadline + _OVERTIME:
            cell.loop.turn(OUTPUT_SECONDS)
            cell.send_output()
    finally:
        ranks.end()
        # The first node may be gone.
        if cell.shared:
            shutil.rmtree(cell.shared, ignore_errors=True)


def _has_frameworks(cell: CellState) -> bool:
    """Skips the checks whose frameworks are not installed, and returns False if that is the whole cell."""
    for needed in cell.run["frameworks"]:
        if missing := absent(needed["modules"]):
            lack = f"{listed(missing)} {'are' if len(missing) > 1 else 'is'} not installed"
            reason = f"{lack}: {needed['reason']}" if needed["reason"] else lack
            if not needed["checks"]:
                cell.status, cell.reason = "deselected", reason
                return False
            cell.run["skips"].append(Skip(checks=needed["checks"], reason=reason, incomplete=True))
    return True
