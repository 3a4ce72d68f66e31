"""A small Ray instance that is one cell's own, and listens on loopback only."""

import importlib
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster
from ray.train.torch import TorchConfig

LOOPBACK = "127.0.0.1"
#: The least that Ray accepts is 75 MiB.
_OBJECT_STORE_BYTES = 80 * 2**20


@contextmanager
def running(*, nodes: int, devices: int, gpus: bool, folder: Path, launcher: str | None) -> Iterator[None]:
    """Start nodes that share the cell's devices equally, and connect this process to them."""
    if (address := ray.util.get_node_ip_address()) != LOOPBACK:
        raise RuntimeError(f"Ray would listen on {address}: run with the variables of this suite's suite.toml")
    share = devices // nodes
    leased = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(devices)))).split(",") if gpus else []
    home = Path(tempfile.mkdtemp(prefix="", dir=folder))
    variables = {
        "RAY_TMPDIR": str(home),
        # Otherwise Ray keeps a token in the user's home.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    (home / "ray").mkdir()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, variables))
        for patch in _economies(launcher):
            stack.enter_context(patch)
        cluster = Cluster(shutdown_at_exit=False)
        stack.callback(cluster.shutdown)
        for node in range(nodes):
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(leased[node * share : (node + 1) * share])):
                cluster.add_node(
                    node_ip_address=LOOPBACK,
                    num_cpus=share,
                    num_gpus=share if gpus else 0,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    include_log_monitor=False,
                    no_monitor=True,
                    dashboard_agent_listen_port=0,
                    setup_worker_path=launcher,
                    # Ray's own names are too long for a socket under most temporary folders.
                    raylet_socket_name=str(home / f"raylet{node}"),
                    plasma_store_socket_name=str(home / f"store{node}"),
                )
        stack.callback(ray.shutdown)
        ray.init(address=cluster.address, log_to_driver=False)
        yield


def _economies(launcher: str | None) -> Iterator[Any]:
    """What Ray has no setting for. A release that lacks one of these names is only slower."""
    # Taken for a minimal installation, a node's agent collects no metrics and serves nothing.
    yield mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError(), create=True)
    # Even with no dashboard Ray starts its process, for usage statistics that ask which cloud this machine is in.
    yield mock.patch.object(Node, "start_api_server")
    # A fit's cleaner of placement groups asks that process about the controller, and the fit ends half a minute late
    # when none answers (Ray 2.61). This instance's placement groups end with it.
    trainer = sys.modules.get("ray.train.v2.api.data_parallel_trainer")
    if hasattr(trainer, "PlacementGroupCleanerCallback"):
        callbacks = importlib.import_module("ray.train.v2._internal.execution.callback")
        yield mock.patch.object(trainer, "PlacementGroupCleanerCallback", callbacks.ControllerCallback)
    if launcher:
        interpreter = "ray._private.services._build_python_executable_command_memory_profileable"
        yield mock.patch(interpreter, return_value=[sys.executable, launcher], create=True)


def _listen_on_loopback() -> None:
    """Whatever address it is given, torch's rendezvous store listens on all, unless it is handed a socket."""
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    original = rendezvous.TCPStore

    def store(**settings: Any) -> Any:
        if settings["is_master"]:
            settings["master_listen_fd"] = socket.create_server((LOOPBACK, settings["port"])).detach()
        return original(**settings)

    rendezvous.TCPStore = store


class _LoopbackBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute_single(0, _listen_on_loopback)
        super().on_start(worker_group, backend_config)


class LoopbackTorchConfig(TorchConfig):
    """Ray's own way of starting the process group, with nothing open to the network."""

    @property
    def backend_cls(self) -> type:
        return _LoopbackBackend
