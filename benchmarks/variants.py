"""Times each other way of making a call beside the plain one, on 2 ranks."""

import contextlib
from typing import Any, NamedTuple

from harness.cases import Mode
from harness.formatting import format_size, format_time
from harness.jobs import OURS, start_job, time_interleaved
from rich import box
from rich.console import Console
from rich.table import Table

from pyhccl_aiv._core.dtypes import DATA_TYPES

SIZES = (64, 4 << 10, 64 << 10, 1 << 20, 16 << 20)
REPETITIONS = 21
JOBS: dict[str, dict[str, Any]] = {
    "default": {},
    "strict": {"variables": {"PYHCCL_AIV_MOCK_STRICT": "1"}},
    "910_93": {"device": "910_93"},
    "superpod": {"servers": 2},
    "deterministic": {"deterministic": True},
}


class Variant(NamedTuple):
    mode: Mode
    job: str = "default"


def make_job_variants(*names: str) -> dict[str, Variant]:
    return {name: Variant(Mode(), name) for name in names}


# The first variant of each table is its plain call.
TABLES: list[tuple[str, dict[str, Variant]]] = [
    (
        "all_to_all_v",
        {
            "method, NumPy, counts as lists": Variant(Mode()),
            "module-level function": Variant(Mode(interface="function")),
            "PyTorch tensors": Variant(Mode(interface="torch")),
            "counts as arrays": Variant(Mode(interface="count arrays")),
            "recv_counts omitted": Variant(Mode(interface="omitted counts")),
            "async_op, then wait": Variant(Mode(interface="async")),
            "bool": Variant(Mode(dtype="bool")),
            "complex64": Variant(Mode(dtype="complex64")),
            **make_job_variants("strict", "910_93", "superpod"),
        },
    ),
    (
        "all_to_all_v",
        {
            "comm.empty": Variant(Mode(pooled=True)),
            "graph replay": Variant(Mode(pooled=True, interface="graph")),
        },
    ),
    (
        "all_reduce",
        {
            "float32 sum": Variant(Mode()),
            **{
                entry.name: Variant(Mode(dtype=entry.name)) for entry in DATA_TYPES if entry.name != "float32"
            },
            "complex64": Variant(Mode(dtype="complex64")),
            "bool max": Variant(Mode(dtype="bool", op="max")),
            **{op: Variant(Mode(op=op)) for op in ("max", "avg", "prod")},
            **make_job_variants("deterministic", "strict", "910_93", "superpod"),
        },
    ),
    ("reduce_scatter_v", {"910B": Variant(Mode()), **make_job_variants("910_93")}),
    ("all_gather_v", {"910B": Variant(Mode()), **make_job_variants("910_93")}),
    ("broadcast", {"910B": Variant(Mode()), **make_job_variants("superpod")}),
]


def main() -> None:
    with contextlib.ExitStack() as stack:
        jobs = {name: stack.enter_context(start_job(OURS, 2, **options)) for name, options in JOBS.items()}
        for collective, variants in TABLES:
            entries = {name: (jobs[variant.job], variant.mode) for name, variant in variants.items()}
            columns = [time_interleaved(entries, collective, size, REPETITIONS) for size in SIZES]
            plain, *others = variants
            table = Table(collective, *map(format_size, SIZES), box=box.MARKDOWN)
            table.add_row(plain, *(f"{format_time(times[plain])} µs" for times in columns))
            for name in others:
                table.add_row(name, *(f"{times[name] / times[plain]:.2f}x" for times in columns))
            Console(width=150).print(table)


if __name__ == "__main__":
    main()
