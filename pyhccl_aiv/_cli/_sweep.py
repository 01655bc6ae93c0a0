"""Measures the collectives of `bench` on each rank."""

import os
import sys
import time
from dataclasses import dataclass

import click
import numpy as np

from .._communicator import Communicator
from .._core.dtypes import DataType
from ._output import format_size
from ._workload import REDUCING_COLLECTIVES, Workload, count_chunks

_SECONDS_PER_SIZE = 0.1
_MIN_CALL_COUNT = 5
_ARRAYS_PER_RANK = 4  # The input, the output, the expected result, and one temporary.


@dataclass(frozen=True)
class Row:
    collective: str
    size: int
    """Bytes in the larger of a rank's input and output."""
    count: int
    """Elements in one rank's chunk."""
    redop: str | None
    root: int | None
    iters: int
    time_us: float
    """The mean of the calls, on the slowest rank."""
    algbw: float
    busbw: float
    wrong: int
    kernel: str | None


@dataclass(frozen=True)
class Report:
    runtime: str
    device: str
    ranks: int
    dtype: str
    pooled: bool
    rows: list[Row]

    def describe(self) -> str:
        arrays = "arrays from comm.empty" if self.pooled else "NumPy arrays"
        machine = f"the mock {self.device} (CPU)" if self.runtime == "mock" else f"CANN {self.device}"
        staging = "" if self.runtime == "mock" else " copied to and from the device"
        return f"{self.ranks} rank{'s' * (self.ranks > 1)} of {machine}, {arrays}{staging}"


@dataclass(frozen=True)
class Sweep:
    ops: list[str]
    sizes: list[int]
    dtype: DataType
    reduction: str
    root: int
    iters: int | None
    warmup_iters: int
    pooled: bool

    def run(self, comm: Communicator) -> Report:
        _check_memory(self.sizes[-1], comm.size)
        cases = dict.fromkeys(
            (op, max(size // (self.dtype.itemsize * count_chunks(op, comm.size)), 1))
            for op in self.ops
            for size in self.sizes
        )
        is_hidden = comm.rank != 0 or not sys.stderr.isatty()
        with click.progressbar(cases, label="Measuring", file=sys.stderr, hidden=is_hidden) as progress:
            rows = [self._measure_case(comm, op, count) for op, count in progress]
        return Report(comm.runtime, comm.device, comm.size, self.dtype.name, self.pooled, rows)

    def _measure_case(self, comm: Communicator, op: str, count: int) -> Row:
        workload = Workload(
            comm, op, self.dtype, count, reduction=self.reduction, root=self.root, pooled=self.pooled
        )
        workload.call()
        kernel, wrong = comm.history()[-1].kernel, workload.count_wrong_elements()
        workload.poison_output()
        estimate = _time_calls(comm, workload, self.warmup_iters)
        iters = self.iters or max(int(_SECONDS_PER_SIZE / estimate), _MIN_CALL_COUNT)
        seconds = _time_calls(comm, workload, iters)
        wrong = int(comm.all_reduce(np.array(max(wrong, workload.count_wrong_elements()))))

        size = count * self.dtype.itemsize * count_chunks(op, comm.size)
        algbw = size / seconds / 1e9
        remote_fraction = (comm.size - 1) / comm.size
        busbw = algbw * {"all_reduce": 2 * remote_fraction, "broadcast": 1}.get(op, remote_fraction)
        redop, root = (
            self.reduction if op in REDUCING_COLLECTIVES else None,
            self.root if op == "broadcast" else None,
        )
        return Row(op, size, count, redop, root, iters, seconds * 1e6, algbw, busbw, wrong, kernel)


def _time_calls(comm: Communicator, workload: Workload, call_count: int) -> float:
    call = workload.call
    comm.barrier()
    begin = time.perf_counter()
    for _ in range(call_count):
        call()
    return float(comm.all_reduce(np.array(time.perf_counter() - begin), "max")) / call_count


def _check_memory(size: int, ranks: int) -> None:
    required_bytes = size * _ARRAYS_PER_RANK * ranks
    if required_bytes > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(
            f"{format_size(size)} on {ranks} ranks needs about {required_bytes >> 20} MiB, "
            f"but this machine has {memory >> 20} MiB: lower --maxbytes"
        )
