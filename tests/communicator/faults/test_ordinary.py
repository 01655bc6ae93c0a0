"""Unusual calls and machines, on which the collectives must simply work."""

import ctypes
import errno
import itertools
import os
import platform
import random
import resource
import struct
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import generate_variants, label_case
from tests.communicator.faults.steps import COLLECTIVES, LARGE, SMALL, WITH_DATA, WITH_OUT, Call, Step

VARYING = [
    "all_to_all_v",
    "all_to_all_v?",
    "all_to_all_vc",
    "reduce_scatter_v",
    "all_gather_v",
    "all_gather_v?",
]


def run_all(comm, steps):
    for step in steps:
        with label_case(step):
            Call(comm, step).run()


@pytest.mark.ranks(3, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_overlapping_input_and_output_match_separate_arrays(comm):
    for step in generate_variants(WITH_OUT):
        for shift in (0, 1, -1, step.rows, -step.rows, comm.rank * step.rows, -comm.rank * step.rows):
            call = Call(comm, step)
            x, out = call.arguments["x"], call.arguments["out"]
            base = call.copy_array(np.zeros((abs(shift) + max(len(x), len(out)), 4), x.dtype))
            call.arguments["out"] = base[max(shift, 0) :][: len(out)]
            call.arguments["x"] = base[max(-shift, 0) :][: len(x)]
            call.arguments["x"][...] = x
            with label_case((step, shift)):
                call.run()


VIEWS = {
    "every other row": (lambda rows: (2 * rows, 4), lambda base: base[::2]),
    "some columns": (lambda rows: (rows, 6), lambda base: base[:, 1:5]),
    "transposed": (lambda rows: (4, rows + 1), lambda base: base.T[1:]),
    "reversed": (lambda rows: (rows + 1, 4), lambda base: base[:0:-1, ::-1]),
}


@pytest.mark.ranks(2, timeout=60)
def test_strided_arrays_are_read_and_written_in_logical_order(comm):
    for step, layout in itertools.product(generate_variants(WITH_DATA), VIEWS):
        shape_for, view_of = VIEWS[layout]
        call = Call(comm, step)
        bases = {}
        for name in call.arguments.keys() & {"x", "out"}:
            array = call.arguments[name]
            bases[name] = call.copy_array(np.full(shape_for(len(array)), -1, array.dtype))
            call.arguments[name] = view_of(bases[name])
            call.arguments[name][...] = array
        with label_case((step, layout)):
            call.run()
            call.check(view_of(bases.get("out", bases["x"])))
            for base in bases.values():
                assert (base == -1).sum() == base.size - view_of(base).size


@pytest.mark.ranks(3, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_ranks_with_zero_counts_get_correct_results(comm):
    for step in generate_variants(VARYING):
        for non_senders, non_receivers in [([1], []), ([], [1]), ([1], [1]), ([0], [2]), ([0, 1, 2], [])]:
            counts = step.get_count_matrix(3)
            counts[non_senders], counts[:, non_receivers] = 0, 0
            run_all(comm, [replace(step, counts=counts.tolist())])


@pytest.mark.ranks(1, 2, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_empty_zero_width_and_0_d_arrays_give_correct_results(comm):
    for step in generate_variants(COLLECTIVES):
        run_all(comm, [step, replace(step, rows=0), replace(step, row_shape=(0,))])
    scalar = np.array(comm.rank + 1.0)
    total = comm.all_reduce(scalar)
    assert (total.shape, total) == ((), sum(range(comm.size + 1)))
    assert comm.all_gather(scalar).tolist() == list(range(1, comm.size + 1))
    assert comm.broadcast(scalar, comm.size - 1) == comm.size


@pytest.mark.usefixtures("either_mode")
def test_messages_larger_than_the_buffer_give_correct_results(monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "1")
    steps = [Step(name, 2**19, pooled=index % 2 == 1) for index, name in enumerate(WITH_DATA)]
    aiv.spawn(run_all, 2, steps, timeout=60)


@pytest.mark.ranks(3, timeout=60)
def test_calls_across_the_tag_wrap_with_random_delays_give_correct_results(comm):
    common, local = random.Random(0), random.Random(comm.rank)
    calls = [
        Call(comm, Step(name, rows, pooled=seed == 1, passes_out=False, seed=seed))
        for name in COLLECTIVES
        for seed, rows in enumerate([SMALL, 100, 1100])
    ]
    for call in common.choices(calls, k=2200):  # The tag wraps at 1000.
        if local.random() < 0.02:
            time.sleep(local.random() * 0.003)
        call.run()


@pytest.mark.ranks(2, timeout=60)
def test_nothing_is_kept_in_dev_shm(comm):
    """So its size does not matter."""
    result = comm.all_gather(comm.empty(40 * 2**20, np.uint8))
    assert result.nbytes > 64 * 2**20
    assert "/dev/shm" not in Path("/proc/self/maps").read_text()
    assert not [file for file in psutil.Process().open_files() if file.path.startswith("/dev/shm")]


@pytest.mark.ranks(2, timeout=60)
def test_thousands_of_live_results_need_no_open_files(comm):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    results = [comm.all_gather(np.full(2048, index, np.int32)) for index in range(2000)]
    assert all((result == index).all() for index, result in enumerate(results))


def forbid_process_vm_readv():
    """Has the kernel reject it to this process, as a container's seccomp profile does."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    load_number, jump_if_equal, return_value = 0x20, 0x15, 0x06
    program = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, number),
        (return_value, 0, 0, 0x50000 | errno.EPERM),
        (return_value, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc = ctypes.CDLL(None, use_errno=True)
    no_new_privileges, set_seccomp, as_filter = 38, 22, 2
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(set_seccomp, as_filter, struct.pack("HP", len(program), ctypes.addressof(code))) == 0
    assert libc.process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1
    assert ctypes.get_errno() == errno.EPERM


@pytest.mark.ranks(3, timeout=60)
def test_calls_succeed_when_seccomp_forbids_process_vm_readv(comm):
    if comm.rank != 0:
        forbid_process_vm_readv()
    run_all(comm, [Step(name, 4 * LARGE) for name in WITH_DATA])


def test_calls_succeed_when_the_environment_disables_peer_reads(monkeypatch):
    monkeypatch.setenv("PYHCCL_AIV_MOCK_NO_PEER_READS", "1")
    steps = [step for step in generate_variants(WITH_DATA) if step.rows == LARGE]
    aiv.spawn(run_all, 2, [replace(step, rows=4 * LARGE) for step in steps[::3]], timeout=60)
