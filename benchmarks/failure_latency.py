"""Measures how long a blocked rank takes to raise after Ctrl-C, a peer's death, a mismatch or its timeout."""

import contextlib
import os
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

import click
import numpy as np

import pyhccl_aiv as aiv

BLOCKED_SECONDS = 0.1  # Long enough for the waiting rank to have gone from spinning to sleeping.
TIMEOUT_SECONDS = 0.25


def time_failure(call, error_type):
    """Returns the monotonic time, which all processes share, at which `call` raised."""
    try:
        call()
    except error_type:
        return time.monotonic()
    raise click.ClickException(f"the call did not raise {error_type.__name__}")


def measure_interrupt(comm):
    group, latency = comm.split(0), 0
    if comm.rank == 0:
        sent_at = []

        def send_sigint():
            sent_at.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGINT)

        threading.Timer(BLOCKED_SECONDS, send_sigint).start()
        latency = time_failure(group.barrier, KeyboardInterrupt) - sent_at[0]
    comm.barrier()
    return latency


def measure_mismatch(comm):
    group = comm.split(0)
    time.sleep(BLOCKED_SECONDS * comm.rank)
    start = time.monotonic()
    end = time_failure(lambda: group.all_reduce(np.ones(1 + comm.rank, np.float32)), aiv.MismatchError)
    last_start, last_end = comm.all_reduce(np.array([start, end]), "max")
    return last_end - last_start


def measure_timeout(comm):
    group, latency = comm.split(0), 0
    if comm.rank == 0:
        group._set_timeout(TIMEOUT_SECONDS)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        latency = time_failure(group.barrier, aiv.CollectiveTimeout) - deadline
    comm.barrier()
    return latency


def measure_lost_peer(comm, result_path):
    pid = comm.broadcast(np.array([os.getpid()]), 1).item()
    if comm.rank == 1:
        signal.pause()
    killed_at = []

    def kill_peer():
        killed_at.append(time.monotonic())
        os.kill(pid, signal.SIGKILL)

    threading.Timer(BLOCKED_SECONDS, kill_peer).start()
    result_path.write_text(str(time_failure(comm.barrier, aiv.PeerLostError) - killed_at[0]))


@click.command()
@click.option("--repetitions", default=10, help="Failures of each kind.")
def main(repetitions):
    def repeat(comm, measure):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return [measure(comm) for _ in range(repetitions)]

    def lose_peer():
        with tempfile.TemporaryDirectory() as directory:
            result_path = Path(directory, "seconds")
            with contextlib.suppress(aiv.PeerLostError):  # The killed rank fails the job.
                aiv.spawn(measure_lost_peer, 2, result_path)
            return float(result_path.read_text())

    rows = {
        "Ctrl-C (limit 200 ms)": aiv.spawn(repeat, 2, measure_interrupt)[0],
        "mismatch (limit 1000 ms)": aiv.spawn(repeat, 2, measure_mismatch)[0],
        "killed peer (limit 1000 ms)": [lose_peer() for _ in range(repetitions)],
        "past the timeout": aiv.spawn(repeat, 2, measure_timeout)[0],
    }
    for name, seconds in rows.items():
        click.echo(
            f"{name:<28} median {statistics.median(seconds) * 1e3:6.1f} ms, max {max(seconds) * 1e3:6.1f} ms"
        )


if __name__ == "__main__":
    main()
