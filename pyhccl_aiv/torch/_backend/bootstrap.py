"""Connects the ranks of a new process group, starting from its store."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ..._communicator import Communicator, Options
from ..._communicator.options import Placement
from ..._communicator.splitting import Group
from ..._core.call_descriptor import describe_call
from ..._job import rendezvous
from ..._job.waiting import LOADING_SECONDS, create_join_timeout, format_ranks, poll_with_backoff
from .described_gather import plan_described_gather
from .gloo import Gloo, all_gather_bytes, close_connections, connect_gloo
from .hierarchical import HierarchicalTransport
from .placement import RankLocation, get_process_placement, partition_ranks, record_placement
from .transport import get_transport


@dataclass
class Connections:
    """What a process group communicates through.

    Attributes:
        local: The communicator of this rank's host, on the mock runtime.
        hierarchical: None if `local` holds all ranks.
        message_group: The Gloo group for point-to-point messages, or None after `close`.
        npu: The communicator of the same ranks on CANN, once `connect_npus` has created it.
    """

    local: Communicator
    hierarchical: HierarchicalTransport | None
    message_group: Gloo
    npu: Communicator | None = None

    def connect_npus(self, device: torch.device, timeout: timedelta) -> Communicator:
        """Creates `npu` on `device`, for a group inside one host. Every rank must call it.

        As in HCCL's backend, this waits for the first call on NPU tensors, which shows each rank's device.
        """
        local, tokens = self.local, list[torch.Tensor]()
        token = torch.frombuffer(bytearray(rendezvous.create_token().encode()), dtype=torch.uint8)
        descriptor = describe_call("a collective on NPU tensors")
        plan_described_gather(get_transport(local), local.rank, descriptor, [token], tokens.extend).run()
        try:
            options = Options(timeout=timeout.total_seconds(), runtime="cann")
            self.npu = _create_communicator(
                bytes(tokens[0].tolist()).decode(),
                local.rank,
                range(local.size),
                local.name,
                options,
                Placement(device.index),
            )
        except BaseException as error:
            self.abort(f"it could not connect {device}: {error}")
            raise
        return self.npu

    def reject_call(self, operation: str, error: BaseException, is_on_npu: bool) -> None:
        if is_on_npu and self.npu:
            self.npu._reject_call(operation, error)
        elif self.hierarchical:
            self.hierarchical.reject_call(operation, error)
        else:
            self.local._reject_call(operation, error)

    def set_timeout(self, timeout: timedelta) -> None:
        for communicator in filter(None, (self.local, self.npu)):
            communicator._set_timeout(timeout.total_seconds())
        if self.hierarchical:
            self.hierarchical.set_timeout(timeout)
        if self.message_group is not None:
            self.message_group.set_timeout(timeout)

    def abort(self, reason: str) -> None:
        for transport in filter(None, (self.hierarchical or self.local, self.npu)):
            transport.abort(reason)
        if self.message_group is not None:
            close_connections(self.message_group)

    def close(self) -> None:
        """Finishes this rank's calls. Dropping the Gloo groups also releases the store."""
        if self.hierarchical:
            self.hierarchical.close()
        for communicator in filter(None, (self.npu, self.local)):
            communicator.close()
        self.message_group = None


def connect_ranks(store: dist.Store, rank: int, size: int, timeout: timedelta, name: str) -> Connections:
    """Returns once all `size` ranks have called it with the same `store`."""
    options = Options(timeout=timeout.total_seconds(), runtime="mock")
    join_timeout = max(timeout, timedelta(seconds=LOADING_SECONDS))
    store = dist.PrefixStore(_agree_on_prefix(store, rank, size, join_timeout), store)
    message_group = connect_gloo(store, "messages", rank, size, join_timeout)
    locations, token = _gather_locations(message_group, options)
    partitions = partition_ranks(locations, options)
    hosts = [list(partition) for partition in partitions]
    host = next(index for index, ranks in enumerate(hosts) if rank in ranks)
    host_ranks, placement = hosts[host], partitions[host][rank]
    local = _create_communicator(f"{token} {host}", rank, host_ranks, name, options, placement)
    record_placement(local, placement)
    hierarchical = None
    if len(hosts) > 1:
        cross_host_group = None
        if local.rank < min(map(len, hosts)):
            cross_host_group = connect_gloo(store, f"cross_host/{local.rank}", host, len(hosts), join_timeout)
        # Its calls start on another thread, in no fixed order with those on `message_group`. It connects
        # last, so that the rank which runs the store cannot exit while others still need it.
        flat_group = connect_gloo(store, "flat", rank, size, join_timeout)
        hierarchical = HierarchicalTransport(flat_group, hosts, local, cross_host_group)
    connections = Connections(local, hierarchical, message_group)
    connections.set_timeout(timeout)
    return connections


def _create_communicator(
    token: str, rank: int, host_ranks: Sequence[int], name: str, options: Options, placement: Placement
) -> Communicator:
    """Connects `host_ranks`, which share `token`. The communicator numbers them from 0."""
    join_timeout = max(options.settings.timeout, LOADING_SECONDS)
    control_block = rendezvous.exchange_control_block(token, rank, host_ranks, join_timeout)
    size = len(host_ranks)
    group = Group(control_block, host_ranks.index(rank), size, range(size), None)
    return Communicator(group, name, options, placement)


def _agree_on_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Returns a new key prefix, equal on all ranks, whatever earlier groups have left in `store`.

    Each rank posts a nonce, and rank 0 answers under that nonce. Rank 0 may read a stale nonce, so it repeats
    this until the rank has acknowledged under the new prefix.
    """
    nonce = rendezvous.create_token()
    if rank != 0:
        store.set(f"nonce/{rank}", nonce)
        try:
            store.wait([f"prefix/{nonce}"], timeout)
        except RuntimeError as error:
            if "timeout" not in str(error).lower():
                raise
            raise create_join_timeout("rank 0", timeout.total_seconds(), rank) from error
        prefix = store.get(f"prefix/{nonce}").decode()
        store.set(f"{prefix}/acknowledged/{rank}", "1")
        return prefix

    missing_ranks, answered_nonces = list(range(1, size)), set[str]()
    for _ in poll_with_backoff(timeout.total_seconds()):
        missing_ranks = [peer for peer in missing_ranks if not store.check([f"{nonce}/acknowledged/{peer}"])]
        if not missing_ranks:
            return nonce
        posted_keys = [key for peer in missing_ranks if store.check([key := f"nonce/{peer}"])]
        for peer_nonce in {store.get(key).decode() for key in posted_keys} - answered_nonces:
            store.set(f"prefix/{peer_nonce}", nonce)
            answered_nonces.add(peer_nonce)
    raise create_join_timeout(format_ranks(missing_ranks), timeout.total_seconds(), rank)


def _gather_locations(gloo: Gloo, options: Options) -> tuple[list[RankLocation], str]:
    """Returns each rank's location, and the secret of the rendezvous, which must stay out of the store."""
    host, placement = f"{rendezvous.get_host_identity()} {os.geteuid()}", get_process_placement(options)
    message = json.dumps([host, placement and dataclasses.asdict(placement), rendezvous.create_token()])
    records = [json.loads(record) for record in all_gather_bytes(gloo, message.encode())]
    locations = [RankLocation(host, Placement(**fields) if fields else None) for host, fields, _ in records]
    return locations, records[0][2]
