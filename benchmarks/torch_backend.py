"""Times the torch.distributed backend against Gloo, on one host and on two emulated hosts.

Both backends run in the same processes, in short interleaved repetitions, and every result is checked. A
backend whose methods do nothing shows how much of a small call is PyTorch's. The two hosts need iproute2.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from harness.formatting import format_size
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pyhccl_aiv.torch._compat import c10d

COLLECTIVES = ("all_reduce", "all_gather_single", "reduce_scatter_single", "all_to_all_single", "broadcast")
SIZES = (*(64 * 4**power for power in range(9)), 32 << 20)
FEW_SIZES = (64, 16 << 10, 1 << 20, 32 << 20)
SMALL_SIZE = 64
MODELS = ((256, 4), (1024, 8))  # Width and layer count.
BATCH_SIZE = 16
REPETITION_COUNT, REPETITION_SECONDS = 5, 0.01

type Call = Callable[[], object]


class EmptyBackend(c10d.Backend):
    """Returns a completed `Work` from each call, which the flight recorder needs to retire the entry."""

    def __init__(self, request: Any, _backend_options: object) -> None:
        super().__init__(request.group_rank, request.group_size)
        self._options = c10d.create_backend_options("empty", request.group_id, [], request.timeout)
        self._work = c10d.create_completed_work()

    @property
    def options(self) -> c10d.BackendOptions:
        return self._options

    def getBackendName(self) -> str:
        return "empty"

    def skip_call(self, *arguments: object) -> dist.Work:
        return self._work

    allreduce = all_gather_single = reduce_scatter_single = all_to_all_single = broadcast = skip_call


def time_call(call: Call, call_count: int) -> float:
    """Returns the slowest rank's seconds for one call, so that all ranks get the same value."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    seconds = torch.tensor((time.perf_counter() - start) / call_count)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def time_interleaved(
    calls: Sequence[Call],
    repetition_seconds: float = REPETITION_SECONDS,
    repetition_count: int = REPETITION_COUNT,
) -> list[float]:
    """Returns the median seconds of each call."""
    call_counts = [max(1, int(repetition_seconds / time_call(call, 2))) for call in calls]
    repetitions = [list(map(time_call, calls, call_counts)) for _ in range(repetition_count)]
    return [statistics.median(times) for times in zip(*repetitions, strict=True)]


def create_checked_call(name: str, size: int, group: dist.ProcessGroup) -> partial[object]:
    """`size` is the bytes of the larger of a rank's input and output."""
    rank, rank_count = group.rank(), group.size()
    inputs = [torch.arange(size // 4).remainder_(251).float().add_(peer) for peer in range(rank_count)]
    x, chunks = inputs[rank], [peer_input.chunk(rank_count)[rank] for peer_input in inputs]
    operands, expected = {
        "all_reduce": lambda: ([x], sum(inputs)),
        "all_gather_single": lambda: (
            [torch.zeros_like(x), x.chunk(rank_count)[0]],
            torch.cat([peer_input.chunk(rank_count)[0] for peer_input in inputs]),
        ),
        "reduce_scatter_single": lambda: ([torch.zeros_like(chunks[0]), x], sum(chunks)),
        "all_to_all_single": lambda: ([torch.zeros_like(x), x], torch.cat(chunks)),
        "broadcast": lambda: ([x, 0], inputs[0].clone()),
    }[name]()
    call = partial(getattr(dist, name), *operands, group=group)
    call()
    if not torch.equal(operands[0], expected):
        raise AssertionError(f"{name} of {size} bytes is wrong on {dist.get_backend(group)}")
    if name == "all_reduce":
        x.zero_()  # Or it would grow without limit.
    return call


def print_once(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def print_row(*cells: object) -> None:
    print_once(f"| {' | '.join(map(str, cells))} |")


def print_header(title: str, *cells: str) -> None:
    print_once(f"\n{title}\n")
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def time_collectives(setup: str, groups: Sequence[dist.ProcessGroup], sizes: Sequence[int]) -> None:
    print_header(f"{setup}, float32: aiv µs / Gloo µs, and the speed-up", "Size", *COLLECTIVES)
    ratios = []
    for size in sizes:
        row = [
            time_interleaved([create_checked_call(name, size, group) for group in groups])
            for name in COLLECTIVES
        ]
        ratios += [gloo / aiv for aiv, gloo in row]
        print_row(
            format_size(size),
            *(f"{aiv * 1e6:,.1f} / {gloo * 1e6:,.0f}, {gloo / aiv:.1f}x" for aiv, gloo in row),
        )
    columns = [ratios[index :: len(COLLECTIVES)] for index in range(len(COLLECTIVES))]
    print_row("Geometric mean", *(f"{statistics.geometric_mean(column):.1f}x" for column in columns))
    print_once(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}x, worst cell {min(ratios):.1f}x.")


def time_overhead(setup: str) -> None:
    print_header(
        f"{setup}: µs of a {SMALL_SIZE} B call. The difference includes the collective, shown last",
        *("Collective", "aiv", "Empty backend", "Difference", "On the Communicator"),
    )
    dist.Backend.register_backend("empty", EmptyBackend, extended_api=True, devices=["cpu"])
    empty_group, communicator = dist.new_group(backend="empty"), dist.group.WORLD.communicator
    for name in COLLECTIVES:
        call = create_checked_call(name, SMALL_SIZE, dist.group.WORLD)
        method = getattr(communicator, name.removesuffix("_single"))
        if name == "broadcast":
            direct_call = partial(method, *call.args)
        else:
            direct_call = partial(method, call.args[-1], out=call.args[0])
        aiv, empty, direct = time_interleaved(
            [call, partial(call, group=empty_group), direct_call], 0.003, 101
        )
        print_row(name, *(f"{seconds * 1e6:.2f}" for seconds in (aiv, empty, aiv - empty, direct)))


def run_training_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def time_ddp(setup: str, groups: Sequence[dist.ProcessGroup]) -> None:
    print_header(
        f"{setup}: a DDP step of an MLP, batch {BATCH_SIZE}", "Parameters", "aiv ms", "Gloo ms", "Speed-up"
    )
    torch.manual_seed(dist.get_rank())
    for width, layer_count in MODELS:
        layers = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layer_count)]
        network, batch = nn.Sequential(*layers), torch.randn(BATCH_SIZE, width)
        models = [DistributedDataParallel(copy.deepcopy(network), process_group=group) for group in groups]
        steps = [
            partial(run_training_step, model, torch.optim.SGD(model.parameters(), 0.1), batch)
            for model in models
        ]
        for call in steps * 2:  # DDP rebuilds its buckets in the second step.
            call()
        torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in models))
        aiv, gloo = time_interleaved(steps, 10 * REPETITION_SECONDS)
        parameter_count = sum(weight.numel() for weight in network.parameters())
        print_row(f"{parameter_count:,}", f"{aiv * 1e3:.2f}", f"{gloo * 1e3:.2f}", f"{gloo / aiv:.2f}x")


def run_rank(is_quick: bool) -> None:
    dist.init_process_group("aiv")
    groups = [dist.group.WORLD, dist.new_group(backend="gloo")]
    if os.environ["GROUP_WORLD_SIZE"] == "1":
        setup = f"{dist.get_world_size()} ranks on one host"
        time_overhead(setup)
        time_collectives(setup, groups, FEW_SIZES if is_quick else SIZES)
    else:
        setup = "2 network namespaces of 2 ranks"
        time_collectives(setup, groups, FEW_SIZES)
    if not is_quick:
        time_ddp(setup, groups)
    dist.destroy_process_group()


def launch_jobs(is_quick: bool, is_one_host: bool) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*torchrun, "--nproc-per-node=2", __file__, *sys.argv[1:]], env=environment, check=True)
    if not (is_quick or is_one_host):
        subprocess.run([Path(__file__).with_name("two_hosts.sh"), sys.executable, __file__], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one host, four sizes and no DDP")
    parser.add_argument("--one-host", action="store_true", help="skip the two emulated hosts")
    arguments = parser.parse_args()
    if dist.is_torchelastic_launched():
        run_rank(arguments.quick)
    else:
        launch_jobs(arguments.quick, arguments.one_host)
