"""Random programs of collectives. Each is a function of its seed."""

import random
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.steps import COLLECTIVES, Call, Step
from tests.support.processes import Job, schedule_kill

DTYPES = [
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "bool"),
]
ROW_SHAPES = [(), (), (1,), (3,), (8,), (2, 5), (0,)]


@dataclass(frozen=True)
class Program:
    size: int
    options: dict
    steps: list


def make_random_step(rng, size, max_bytes):
    """Its messages are spread evenly over the powers of two up to `max_bytes`."""
    dtype, row_shape = rng.choice(DTYPES), rng.choice(ROW_SHAPES)
    row_bytes = max(np.dtype(dtype).itemsize * int(np.prod(row_shape)), 1)
    rows = int(max_bytes ** rng.random() / row_bytes) + (rng.random() < 0.9)
    collective = rng.choice(COLLECTIVES)
    counts = [[rng.choice([0, 1, rows, rng.randint(0, rows)]) for _ in range(size)] for _ in range(size)]
    return Step(
        collective,
        rows,
        pooled=rng.random() < 0.5,
        is_async=rng.random() < 0.3,
        dtype=dtype,
        row_shape=row_shape,
        op=rng.choice(["sum", "sum", "max", "min", "prod", *["avg"] * (dtype in ("float32", "float64"))]),
        root=rng.randrange(size),
        passes_out=rng.random() < 0.5,
        seed=rng.randrange(2**32),
        counts=tuple(map(tuple, counts)) if "_v" in collective else (),
    )


def make_random_program(seed, length, max_bytes=2**20, sizes=(1, 2, 2, 3, 4, 5, 8)):
    rng = random.Random(seed)
    size = rng.choice(sizes)
    device = rng.choice(["910B", "910_93"])
    options = {
        "device": device,
        "servers": rng.choice([1, min(size, 2)]) if device == "910_93" else 1,
        "deterministic": rng.random() < 0.3,
        "buffer_size": rng.choice([1, 3, 200]) * 2**20,
    }
    return Program(size, options, [make_random_step(rng, size, max_bytes // size) for _ in range(length)])


def run_steps(comm, steps, rng):
    """Each rank chooses its own delays, kinds of memory and order of waits."""
    pending = []
    for step in steps:
        local_step = (
            replace(step, pooled=not step.pooled, is_async=not step.is_async) if rng.random() < 0.3 else step
        )
        call = Call(comm, local_step)
        if rng.random() < 0.05:
            time.sleep(rng.random() * 0.004)
        pending.append((call, call.start()))
        while pending and rng.random() < 0.7:
            call, wait = pending.pop(rng.randrange(len(pending)))
            call.check(wait())
    for call, wait in pending:
        call.check(wait())


def check_program(seed, length):
    program = make_random_program(seed, length)

    def body(comm):
        run_steps(comm, program.steps, random.Random(f"{seed} {comm.rank}"))
        comm.close()

    with Job(body, program.size, **program.options) as job:
        job.get_results()


def check_program_with_a_kill(seed):
    """A timer kills a rank wherever it is. Until the others detect that, all their results are right."""
    program = make_random_program(seed, 20, max_bytes=2**22, sizes=(2, 3, 4))
    rng = random.Random(seed)
    victim, seconds = rng.randrange(program.size), rng.uniform(0.0001, 0.02)

    def body(comm):
        calls = [Call(comm, replace(step, passes_out=False)) for step in program.steps]
        with pytest.raises(aiv.PeerLostError, match=f"rank {victim} has died"):
            comm.barrier()
            if comm.rank == victim:
                schedule_kill(seconds)
            while True:
                for call in calls:
                    call.run()
        comm.close()

    with Job(body, program.size, **program.options) as job:
        for rank in set(range(program.size)) - {victim}:
            job.get_result(rank)
