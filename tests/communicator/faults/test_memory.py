"""Huge arrays, and what a rank keeps after them."""

import gc

import numpy as np
import psutil
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.steps import WITH_DATA, Call, Step, make_numbers

pytestmark = pytest.mark.unsanitized
MIB = 2**20


def read_pss():
    gc.collect()
    return psutil.Process().memory_full_info().pss


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.parametrize("pooled", [False, True])
def test_offsets_past_32_bits_give_correct_results(comm, pooled):
    """The arrays are sparse: only the pages that hold a message are ever touched."""
    x, out = ((comm.empty if pooled else np.empty)(2**32 + 2 * MIB, np.uint8) for _ in range(2))
    for length, displs in [(100, [2**31 + 1, 2**32 + 1]), (MIB, [2**32 - 5, 2**31 - 5])]:

        def message(source, target, length=length):
            return np.random.default_rng([source, target]).integers(1, 255, length, np.uint8)

        for peer, start in enumerate(displs):
            x[start : start + length] = message(comm.rank, peer)
            out[start - 1 : start + length + 1] = 0
        comm.all_to_all_v(x, [length] * 2, [length] * 2, out=out, send_displs=displs, recv_displs=displs)
        for peer, start in enumerate(displs):
            assert np.array_equal(out[start - 1 : start + length + 1], np.pad(message(peer, comm.rank), 1))


@pytest.mark.ranks(8, timeout=240, buffer_size=MIB)
def test_message_past_the_launch_limit_uses_several_launches(comm):
    """Rank 0 sends it to rank 1, and the others are not told of it."""
    length, stride = 2**31 + 3, 16 * MIB + 1
    marks = np.arange(1, length // stride + 2, dtype=np.uint8)
    x, out = np.zeros(length * (comm.rank == 0), np.uint8), np.empty(length * (comm.rank == 1), np.uint8)
    if comm.rank == 0:
        x[::stride], x[-1] = marks, 255
    comm.all_to_all_v(x, [0, len(x), *[0] * 6], [len(out), *[0] * 7], out=out)
    assert comm.history()[-1].launches == 2
    if comm.rank == 1:
        assert np.array_equal(out[::stride], marks) and out[-1] == 255
        assert np.count_nonzero(out) == len(marks) + 1
    Call(comm, Step("all_reduce")).run()


@pytest.mark.ranks(2, 4, timeout=120)
def test_rank_keeps_at_most_32_mib_beyond_the_cache(comm):
    comm.close()
    before = read_pss()
    comm = aiv.init()
    for rows in (1, 1000, 10_000, 2**23 // comm.size**3):
        for index, name in enumerate(WITH_DATA):
            dtype = "float64" if index % 2 else "float32"  # No kernel sums the first.
            Call(comm, Step(name, rows, index % 3 == 0, index % 4 == 0, dtype, passes_out=False)).run()
    make_numbers.cache_clear()
    comm.barrier()
    aiv.trim_cache()
    comm.barrier()
    assert read_pss() - before <= 32 * MIB


@pytest.mark.ranks(1)
def test_cache_is_reused_capped_and_can_be_trimmed(comm):
    def allocate_filled(size):
        array = comm.empty(size, np.uint8)
        array[::4096] = 1
        return array

    before = read_pss()
    assert len({allocate_filled(MIB).ctypes.data for _ in range(3)}) == 1
    arrays = [allocate_filled(size * MIB) for size in (16, 32, 48, 64, 80, 96, 257)]
    assert read_pss() - before > 512 * MIB
    del arrays
    assert 128 * MIB < read_pss() - before <= (256 + 32) * MIB
    kept = allocate_filled(MIB)
    assert 128 * MIB < aiv.trim_cache() <= 256 * MIB
    assert read_pss() - before <= 32 * MIB
    assert aiv.trim_cache() == 0
    comm.close()
    assert kept[::4096].all()
