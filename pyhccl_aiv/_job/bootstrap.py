"""`init`: the default communicator of this process."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from . import launchers
from .bootstrap_info import BootstrapInfo

if TYPE_CHECKING:
    from .._communicator import Communicator, Options


@dataclass
class _ProcessState:
    info: BootstrapInfo | None = None
    default: tuple[Communicator, Options] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


# By process id, so that a forked child does not act as its parent's rank.
_states: dict[int, _ProcessState] = {}


def _get_state() -> _ProcessState:
    return _states.setdefault(os.getpid(), _ProcessState())


def set_bootstrap_info(info: BootstrapInfo) -> None:
    """Makes this process the rank that `info` describes, whatever a launcher's variables say."""
    _get_state().info = info
    launchers.mark_environment_owner()


def get_communicator() -> Communicator | None:
    """Returns what `init` last returned in this process."""
    default = _get_state().default
    return default[0] if default else None


def init(**options: Any) -> Communicator:
    """Joins the job that `pyhccl-aiv run`, `spawn`, torchrun, mpirun or srun started.

    Without a launcher, the process is a job of one rank. Later calls return the same communicator until it is
    closed or broken; then every rank calls `init` to get a new one. The options given to `pyhccl-aiv run` or
    `spawn` replace the defaults below.

    Args:
        **options: Any of these keywords.

            - `timeout`: Seconds that a rank waits for the others. Default: `HCCL_EXEC_TIMEOUT`, else 600.
            - `runtime`: "mock", "cann", or by default "auto", which is CANN where there is an NPU.
            - `buffer_size`: Bytes of HCCL's buffer on each rank. Default: `HCCL_BUFFSIZE`, else 200 MiB.
            - `deterministic`: Whether to reduce in the device's fixed order. Default: `HCCL_DETERMINISTIC`,
              else False.
            - `device`: The device that the mock emulates, "910B" or "910_93". Default: the smaller one that
              supports the number of ranks.
            - `servers`: Number of servers that the mock emulates. Default: the minimum for the ranks.

    Returns:
        The default communicator, which the package's own collectives use.

    Raises:
        TypeError: If an option is unknown or has the wrong type.
        ValueError: If an option is out of range or differs from that of the open default communicator.
        CollectiveTimeout: If a rank does not call `init` within `timeout`.
        PeerLostError: If a rank exits without calling `init`.
        MismatchError: If the ranks' options differ.
        UnsupportedError: If the ranks are on several hosts that are not a CANN superpod.
        HcclError: If the launcher needs PyTorch or mpi4py and that is not installed, or the runtime fails.
    """
    return join_job(options)


def create_options(values: Mapping[str, Any]) -> Options:
    from .._communicator import Options

    known_names = [option.name for option in fields(Options) if option.init]
    for name in values:
        if name not in known_names:
            raise TypeError(
                f"there is no option {name!r}; the options are {', '.join(known_names)}. "
                "The ranks come from the launcher, and spawn passes its function positional arguments only."
            )
    return Options(**values)


def join_job(requested: dict[str, Any], min_join_timeout: float = 0) -> Communicator:
    from .._communicator import set_default

    state = _get_state()
    with state.lock:
        options = create_options({**(state.info.default_options if state.info else {}), **requested})
        if state.default:
            comm, current_options = state.default
            if not (comm.closed or comm.broken):
                _check_options_unchanged(comm, current_options, requested)
                return comm
            comm.close()
        if state.info is None:
            state.info = launchers.detect_job(options)
        comm = state.info.connect(options, max(options.settings.timeout, min_join_timeout))
        state.default = comm, options
        set_default(comm)
        return comm


def _check_options_unchanged(comm: Communicator, current: Options, requested: dict[str, Any]) -> None:
    def resolve_options(options: Options) -> object:
        placement = options.get_placement(comm.size - 1, comm.size, 0)
        return options.settings, options.chosen_runtime.name, placement

    for name, value in requested.items():
        if value is not None and resolve_options(replace(current, **{name: value})) != resolve_options(
            current
        ):
            current_value = getattr(current, name)
            setting = f"the default {name}" if current_value is None else f"{name}={current_value!r}"
            raise ValueError(
                f"init({name}={value!r}): the default communicator is already open with {setting}. "
                "Call init() without options, or close it first."
            )
