"""The self-test of `doctor`: runs every collective and compares its results with NumPy's."""

import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click

from .._communicator import Communicator
from .._core.dtypes import DATA_TYPES, DataType, parse_dtype
from .._job.spawning import spawn
from ..launcher import kernels
from ._workload import REDUCING_COLLECTIVES, Workload, count_chunks

_SHORT_CHUNK_LENGTH = 37
_LONG_MESSAGE_BYTES = (200_000, 5_000_000)  # Over all chunks. The kernels change algorithm as messages grow.
_MAX_LISTED_PROBLEMS = 3
_TENSOR_CHECK = "npu_tensors"


@dataclass(frozen=True)
class CheckResult:
    collective: str
    calls: int
    kernels: list[str]
    problems: list[str]


@dataclass(frozen=True)
class SelfTestResult:
    machine: str | None
    checks: list[CheckResult]
    error: str | None

    @property
    def ok(self) -> bool:
        return not self.error and not any(check.problems for check in self.checks)


def run_self_test(size: int, options: dict[str, Any], *, is_cann: bool) -> SelfTestResult:
    names = sorted({kernel.op for kernel in kernels()})
    if is_cann and importlib.util.find_spec("torch_npu"):
        names.append(_TENSOR_CHECK)
    combined = _run_job(names, size, options)
    if not combined.error or (empty := _run_job([], size, options)).error:
        return combined
    # A job can start, so one job for each check shows which of them fail.
    checks = []
    for name in names:
        single = _run_job([name], size, options)
        checks += [CheckResult(name, 0, [], [single.error])] if single.error else single.checks
    return SelfTestResult(empty.machine, checks, combined.error)


def _run_job(names: list[str], size: int, options: dict[str, Any]) -> SelfTestResult:
    try:
        results_by_rank = spawn(_run_checks, size, names, **options)
    except Exception as error:  # Whatever a rank raises belongs in the report.
        return SelfTestResult(None, [], f"{type(error).__name__}: {error}")
    checks = []
    for by_rank in zip(*(result.checks for result in results_by_rank), strict=True):
        problems = [problem for check in by_rank for problem in check.problems]
        if len(problems) > _MAX_LISTED_PROBLEMS:
            problems[_MAX_LISTED_PROBLEMS:] = [f"and {len(problems) - _MAX_LISTED_PROBLEMS} more"]
        checks.append(CheckResult(by_rank[0].collective, by_rank[0].calls, by_rank[0].kernels, problems))
    return SelfTestResult(results_by_rank[0].machine, checks, None)


def _run_checks(comm: Communicator, names: list[str]) -> SelfTestResult:
    is_hidden = comm.rank != 0 or len(names) < 2 or not sys.stderr.isatty()
    with click.progressbar(names, file=sys.stderr, hidden=is_hidden) as progress:
        checks = [
            _check_npu_tensors(comm) if name == _TENSOR_CHECK else _check_collective(comm, name)
            for name in progress
        ]
    machine = f"{comm.runtime} {comm.device}, {comm.servers} server{'s' * (comm.servers > 1)}"
    return SelfTestResult(machine, checks, None)


def _check_collective(comm: Communicator, op: str) -> CheckResult:
    cases, kernel_names, problems = list(_generate_cases(op, comm.size)), set(), []
    for dtype, count, reduction in cases:
        workload = Workload(comm, op, dtype, count, reduction=reduction, root=comm.size - 1, uneven=True)
        workload.call()
        if kernel := comm.history()[-1].kernel:
            kernel_names.add(kernel)
        if wrong_count := workload.count_wrong_elements():
            case = f"{reduction} of {dtype.name}" if op in REDUCING_COLLECTIVES else dtype.name
            problems.append(
                f"rank {comm.rank}: {wrong_count} wrong in {case}, count {count}, through {kernel}"
            )
    return CheckResult(op, len(cases), sorted(kernel_names), problems)


def _generate_cases(op: str, size: int) -> Iterator[tuple[DataType, int, str]]:
    for dtype in DATA_TYPES:
        for reduction in ("sum", "max", "min", "prod", "avg") if op in REDUCING_COLLECTIVES else ("sum",):
            yield dtype, _SHORT_CHUNK_LENGTH, reduction
    half = parse_dtype("float16")
    for nbytes in _LONG_MESSAGE_BYTES:
        yield half, nbytes // half.itemsize // count_chunks(op, size) + 1, "sum"


def _check_npu_tensors(comm: Communicator) -> CheckResult:
    """Checks that a call is ordered between the operators before and after it, on two streams."""
    torch, npu = importlib.import_module("torch"), importlib.import_module("torch_npu").npu
    npu.set_device(comm.rank % npu.device_count())
    streams = {"the default stream": npu.current_stream(), "another stream": npu.Stream()}
    kernel_names, problems = set(), []
    cases = [(name, is_async) for name in streams for is_async in (False, True)]
    for scale, (stream_name, is_async) in enumerate(cases, start=1):
        with npu.stream(streams[stream_name]):
            x = torch.full([1 << 16], comm.rank + 1.0, device="npu") * scale
            total = comm.all_reduce(x, async_op=True).wait() if is_async else comm.all_reduce(x)
            wrong_count = int(((total + 1).cpu() != scale * comm.size * (comm.size + 1) // 2 + 1).sum())
        kernel_names.add(comm.history()[-1].kernel)
        if wrong_count:
            problems.append(f"rank {comm.rank}: {wrong_count} wrong on {stream_name}, async_op={is_async}")
    return CheckResult(_TENSOR_CHECK, len(cases), sorted(filter(None, kernel_names)), problems)
