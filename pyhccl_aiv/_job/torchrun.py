"""Gives the ranks of `spawn` and `run` what torchrun gives its workers: the `env://` variables and a store.

The supervisor binds a loopback port before it forks, so concurrent jobs cannot race for one. Like torchrun's
agent it owns the `TCPStore`, which therefore outlives every rank. The store's process starts, and imports
PyTorch, only when the first client connects.
"""

import functools
import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from .import_hooks import call_after_import
from .rendezvous import create_token

_ADDRESS = "127.0.0.1"
_AGENT_STORE_VARIABLE = "TORCHELASTIC_USE_AGENT_STORE"
# Gloo, RPC's TensorPipe and NCCL otherwise listen on the address of the host's name.
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class Agent:
    """The part of torchrun's agent that workers can observe, for a job of `size` ranks on one host."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._run_id = create_token()
        self._listener: socket.socket | None = None
        with suppress(OSError):  # A network namespace may lack loopback, which only `env://` needs.
            self._listener = socket.create_server((_ADDRESS, 0), backlog=socket.SOMAXCONN)

    def has_pending_client(self) -> bool:
        """Returns whether a client has connected to a store that is not running yet."""
        if self._listener is None:
            return False
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        return bool(poller.poll(0))

    def run_store(self) -> NoReturn:
        """Serves the store until this process, a fork of the supervisor, is killed."""
        assert self._listener is not None
        from torch.distributed import TCPStore

        port = self._listener.getsockname()[1]
        # Without `master_listen_fd` the store would listen on every interface.
        _store = TCPStore(
            _ADDRESS, port, is_master=True, wait_for_workers=False, master_listen_fd=self._listener.detach()
        )
        while True:
            signal.pause()

    def configure_rank(self, rank: int) -> None:
        """Sets the variables of `rank` in this process, replacing those of any enclosing job."""
        for name in [name for name in os.environ if name.startswith("TORCHELASTIC_")]:
            del os.environ[name]
        os.environ.update(
            dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(self._size)),
            GROUP_RANK="0",
            GROUP_WORLD_SIZE="1",
            ROLE_NAME="default",
            TORCHELASTIC_RUN_ID=self._run_id,
            TORCHELASTIC_RESTART_COUNT="0",
            TORCHELASTIC_MAX_RESTARTS="0",
        )
        for name in _INTERFACE_VARIABLES:
            os.environ.setdefault(name, "lo")
        if self._listener is None:
            for name in ("MASTER_ADDR", "MASTER_PORT"):
                os.environ.pop(name, None)
            return
        port = self._listener.getsockname()[1]
        os.environ.update({"MASTER_ADDR": _ADDRESS, "MASTER_PORT": str(port), _AGENT_STORE_VARIABLE: "True"})
        call_after_import("torch.distributed.rendezvous", functools.partial(_wrap_store_factory, port))
        call_after_import("multiprocessing.process", _wrap_process_start)
        self.close()

    def close(self) -> None:
        """Closes this process's copy of the listening socket."""
        if self._listener is not None:
            self._listener.close()
            self._listener = None


def _wrap_process_start(process_module: Any) -> None:
    """Hides the agent's flag from `multiprocessing` children.

    A nested job, such as one of `torch.multiprocessing.spawn`, would wait for an agent to serve its own port.
    """
    start = process_module.BaseProcess.start

    @functools.wraps(start)
    def start_without_flag(process: object) -> None:
        flag = os.environ.pop(_AGENT_STORE_VARIABLE, None)
        try:
            start(process)
        finally:
            if flag is not None:
                os.environ[_AGENT_STORE_VARIABLE] = flag

    process_module.BaseProcess.start = start_without_flag


def _wrap_store_factory(job_port: int, rendezvous: Any) -> None:
    """Wraps the private function through which `env://` and `tcp://` open their store.

    A PyTorch without that function behaves exactly as under torchrun.
    """
    if create_store := getattr(rendezvous, "_create_c10d_store", None):
        rendezvous._create_c10d_store = functools.partial(_open_store, create_store, job_port)


def _open_store(
    create_store: Callable[..., Any],
    job_port: int,
    hostname: str,
    port: int,
    rank: int,
    world_size: int,
    timeout: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from torch.distributed import PrefixStore, TCPStore

    if port != job_port:  # The program chose its own port, so its rank 0 must start a server.
        os.environ.pop(_AGENT_STORE_VARIABLE, None)
        return create_store(hostname, port, rank, world_size, timeout, *args, **kwargs)
    # Each `init_process_group` gets a new prefix. Gloo would read the addresses of a destroyed group.
    store = TCPStore(hostname, port, is_master=False, timeout=timeout)
    generation = store.add(f"pyhccl_aiv/generation/{world_size}/{rank}", 1)
    return PrefixStore(f"pyhccl_aiv/{world_size}/{generation}", store)
