"""Runs random programs against NumPy for a long time, and checks that a rank leaks no resources."""

import gc
import random
import time

import click
import psutil

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import label_case
from tests.communicator.faults.programs import check_program, check_program_with_a_kill, make_random_step
from tests.communicator.faults.steps import Call
from tests.support.processes import Job

ROUNDS = 20
STEPS_PER_ROUND = 500
MAX_GROWTH_MIB = 2


def count_resources(comm):
    """Resident memory, as PSS also moves with what other processes map."""
    gc.collect()
    comm.barrier()
    aiv.trim_cache()
    comm.barrier()
    process = psutil.Process()
    return process.memory_info().rss / 2**20, process.num_fds(), aiv.mock.resources()


def run_long_job(comm, calls, seed):
    """Every round makes the same calls in a new order, partly on a communicator that it opens and closes."""
    rng = random.Random(seed)
    steps = [
        make_random_step(rng, comm.size, 2**20 if index % 10 == 0 else 2**12)
        for index in range(STEPS_PER_ROUND)
    ]
    world_calls = [Call(comm, step) for step in steps[50:]]
    samples = []
    for done in range(1, ROUNDS + 1):
        with comm.split(0) as group:
            group_calls = [Call(group, step) for step in steps[:50]]
            for call in rng.choices(world_calls + group_calls, k=-(-calls // ROUNDS)):
                if "out" in call.arguments:
                    call.arguments["out"].fill(0)
                call.run()
        del group_calls, call
        samples.append(count_resources(comm))
        if comm.rank == 0:
            mib, descriptors, _ = samples[-1]
            click.echo(f"{calls * done // ROUNDS:>10,} calls: {mib:.2f} MiB, {descriptors} descriptors")
    baseline, last = samples[ROUNDS // 4], samples[-1]
    assert last[0] - baseline[0] <= MAX_GROWTH_MIB, f"memory grew from {baseline[0]} to {last[0]} MiB"
    assert last[1:] == baseline[1:], f"descriptors and resources went from {baseline[1:]} to {last[1:]}"


@click.command()
@click.option("--calls", default=1_000_000, help="The collectives that each rank of the long job makes.")
@click.option("--ranks", default=2, help="The size of the long job.")
@click.option("--programs", default=200, help="How many short jobs of random size and device follow.")
@click.option("--seed", default=1000, help="The first seed.")
def main(calls, ranks, programs, seed):
    start = time.monotonic()
    with Job(lambda comm: run_long_job(comm, calls, seed), ranks) as job:
        job.get_results(timeout=None)
    for done, each in enumerate(range(seed, seed + programs), 1):
        with label_case(f"seed {each}"):
            check_program(each, 100)
            check_program_with_a_kill(each)
        if done % 20 == 0:
            click.echo(f"{done:>10,} programs and kills")
    seconds = time.monotonic() - start
    click.echo(f"{calls:,} calls, {programs} programs and {programs} kills passed in {seconds:.0f} s")


if __name__ == "__main__":
    main()
