"""Times starting 8 ranks for one barrier beside both MPIs, and each command from start to exit."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.jobs import OURS, build_launch_command
from rich import box
from rich.console import Console
from rich.table import Table

RANKS = 8
TARGET = 2
REPETITIONS = 7
BARRIERS = {
    OURS: "import pyhccl_aiv as aiv; aiv.init().barrier()",
    "openmpi": "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()",
    "intelmpi": "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()",
}
COMMANDS = (
    "--help",
    "kernels",
    "explain all_reduce --dtype half --size 8 --count 4096",
    "moe plan --output_dir images",
    "moe verify images",
    "doctor",
)

Command = tuple[list[str], dict[str, str] | None]


def measure_median_seconds(commands: dict[str, Command], directory: str) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(REPETITIONS):
        for name, (command, environment) in commands.items():
            start = time.perf_counter()
            subprocess.run(command, env=environment, cwd=directory, check=True, stdout=subprocess.DEVNULL)
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def time_jobs(directory: str) -> Table:
    table = Table(f"{RANKS} ranks, one barrier", *BARRIERS, f"Ratio (target {TARGET}x)", box=box.MARKDOWN)
    for title, preamble in {"alone": "", "with NumPy imported": "import numpy; "}.items():
        commands: dict[str, Command] = {}
        for library, program in BARRIERS.items():
            script = Path(directory, f"barrier_{library}.py")
            script.write_text(preamble + program)
            command, environment = build_launch_command(library, RANKS)
            commands[library] = ([*command, str(script)], environment)
        ours, *peers = measure_median_seconds(commands, directory).values()
        table.add_row(title, *(f"{seconds:.3f} s" for seconds in (ours, *peers)), f"{min(peers) / ours:.1f}x")
    return table


def time_commands(directory: str) -> Table:
    commands: dict[str, Command] = {
        f"python -c {code!r}": ([sys.executable, "-c", code], None)
        for code in ("pass", "import numpy", "import pyhccl_aiv", "import pyhccl_aiv; pyhccl_aiv.init()")
    }
    program = str(Path(sys.executable).with_name("pyhccl-aiv"))
    commands |= {f"pyhccl-aiv {words}": ([program, *words.split()], None) for words in COMMANDS}
    table = Table("Command", "Start to exit", box=box.MARKDOWN)
    for name, seconds in measure_median_seconds(commands, directory).items():
        table.add_row(name, f"{seconds:.3f} s")
    return table


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Console(width=150).print(time_jobs(scratch), time_commands(scratch))
