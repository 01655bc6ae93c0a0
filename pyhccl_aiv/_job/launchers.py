"""Detects a job that torchrun, mpirun or srun started, and this process's rank in it."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING

from ..errors import HcclError, UnsupportedError
from .bootstrap_info import BootstrapInfo
from .channels import Channel, MpiChannel, StoreChannel
from .rendezvous import create_token, get_host_identity
from .thread_pools import limit_thread_pools

if TYPE_CHECKING:
    from .._communicator import Options


@dataclass(frozen=True)
class _Launcher:
    name: str
    channel: type[Channel]
    rank_variables: tuple[str, ...]  # The rank and, if the launcher sets it, the size.
    job_variables: tuple[str, ...] = ("PMIX_NAMESPACE", "SLURM_STEP_ID")  # They differ between nested jobs.

    def get_fingerprint(self, environment: Mapping[str, str]) -> str:
        return ",".join(environment.get(name, "") for name in (*self.rank_variables, *self.job_variables))


# Innermost first: srun may start mpirun, and either may start torchrun.
_LAUNCHERS = (
    _Launcher("torchrun", StoreChannel, ("RANK", "WORLD_SIZE"), ("MASTER_PORT", "TORCHELASTIC_ERROR_FILE")),
    _Launcher("mpirun", MpiChannel, ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")),
    _Launcher("mpirun", MpiChannel, ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")),
    _Launcher("mpirun or srun", MpiChannel, ("PMI_RANK", "PMI_SIZE")),
    # Not SLURM_NTASKS, which a batch script has too.
    _Launcher("srun", MpiChannel, ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("SLURM_STEP_ID",)),
    _Launcher("a PMIx launcher", MpiChannel, ("PMIX_RANK",)),
)
_OWNER_VARIABLE = "PYHCCL_AIV_ENVIRONMENT_OWNER"


def mark_environment_owner() -> None:
    """Records that every launcher's current variables describe this process, as its children inherit them."""
    fingerprints = [launcher.get_fingerprint(os.environ) for launcher in _LAUNCHERS]
    os.environ[_OWNER_VARIABLE] = json.dumps([os.getpid(), fingerprints])


def _is_inherited(launcher: _Launcher) -> bool:
    """Returns whether `launcher`'s variables describe an ancestor of this process.

    An ancestor that never joined may be a wrapper such as a shell, unless `multiprocessing` started us.
    """
    fingerprint = launcher.get_fingerprint(os.environ)
    owner_pid, fingerprints = json.loads(os.environ.get(_OWNER_VARIABLE, "[0, []]"))
    if fingerprints and fingerprints[_LAUNCHERS.index(launcher)] == fingerprint:
        return bool(owner_pid != os.getpid())
    import multiprocessing

    if (parent := multiprocessing.parent_process()) is None:
        return False
    import psutil

    return launcher.get_fingerprint(psutil.Process(parent.pid).environ()) == fingerprint


def detect_job(options: Options) -> BootstrapInfo:
    """Joins the innermost launcher's job, or returns a job of one rank if there is no launcher."""
    for launcher in _LAUNCHERS:
        if all(os.environ.get(name) for name in launcher.rank_variables) and not _is_inherited(launcher):
            return _join_launcher_job(launcher, options)
    return BootstrapInfo.for_single_rank()


def _join_launcher_job(launcher: _Launcher, options: Options) -> BootstrapInfo:
    variables = " and ".join(f"{name}={os.environ[name]}" for name in launcher.rank_variables)
    try:
        rank, *sizes = (int(os.environ[name]) for name in launcher.rank_variables)
    except ValueError:
        raise ValueError(f"{variables} must be integers, as {launcher.name} sets them") from None
    if rank < 0 or any(rank >= size for size in sizes):
        raise ValueError(f"{variables} are out of range: expected 0 <= rank < size")
    if sizes == [1]:
        return BootstrapInfo.for_single_rank()
    for size in sizes:
        options.validate_size(size)

    try:
        channel = launcher.channel(options.settings.timeout)
    except ImportError as error:
        raise HcclError(
            f"{variables} say that {launcher.name} started this process, and joining its job needs "
            f"{launcher.channel.package} ({error}). "
            "Install that, use `pyhccl-aiv run`, or unset them to run as a single rank."
        ) from error
    if channel.rank != rank or any(channel.size != size for size in sizes):
        raise HcclError(
            f"{variables}, but {launcher.channel.package} sees rank {channel.rank} of {channel.size}. "
            f"It probably uses another MPI library than {launcher.name} does. "
            "With srun, pass --mpi=pmix or --mpi=pmi2."
        )
    mark_environment_owner()
    _install_exception_hook(channel)
    return _exchange_peer_info(channel, options)


def _exchange_peer_info(channel: Channel, options: Options) -> BootstrapInfo:
    cores = os.sched_getaffinity(0)
    local = {"host": get_host_identity(), "pid": os.getpid(), "cores": list(cores), "token": create_token()}
    parts = channel.all_gather(json.dumps(local).encode(), options.settings.timeout)
    peers = [json.loads(part) for part in parts]
    host_ranks = [rank for rank, peer in enumerate(peers) if peer["host"] == local["host"]]
    host_count = len({peer["host"] for peer in peers})
    if host_count > 1 and options.chosen_runtime.name != "cann":
        raise UnsupportedError(
            f"rank {channel.rank}: this job's {channel.size} ranks are on {host_count} hosts or containers, "
            "and init() spans hosts only on a CANN superpod. Use the torch.distributed backend: "
            '`init_process_group("aiv")`.'
        )
    limit_thread_pools(sum(not cores.isdisjoint(peers[rank]["cores"]) for rank in host_ranks))
    return BootstrapInfo(
        channel.rank,
        channel.size,
        peers[host_ranks[0]]["token"],
        host_ranks,
        has_exited=lambda rank: has_process_exited(peers[rank]["pid"]),
        gather_across_hosts=channel.all_gather if host_count > 1 else None,
    )


def has_process_exited(pid: int) -> bool:
    """True also for a process that its parent has not reaped."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    return True


def _install_exception_hook(channel: Channel) -> None:
    """Has an uncaught exception on this rank end the whole job."""
    previous_hook, pid = sys.excepthook, os.getpid()

    def handle_exception(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        previous_hook(kind, error, traceback)
        if os.getpid() == pid:
            channel.fail_at_exit()

    sys.excepthook = handle_exception
