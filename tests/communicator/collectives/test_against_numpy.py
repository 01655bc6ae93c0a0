"""Every collective, on each side of each size at which a kernel changes algorithm, against plain NumPy."""

import functools

import ml_dtypes
import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv._core.dtypes import DATA_TYPES
from tests.communicator.collectives.reference import UFUNCS, check_collectives, copy_to_pool

HCCL_TYPES = [entry.name for entry in DATA_TYPES]
OTHER_TYPES = ["bool", "complex64", "complex128", "longdouble", "float8_e4m3fn", "float8_e5m2"]
TOPOLOGIES = {
    "1": (1, {}),
    "2": (2, {}),
    "3": (3, {}),
    "4-910_93": (4, {"device": "910_93"}),
    "5-two-servers": (5, {"servers": 2}),
}


def check_types(comm):
    for dtype in HCCL_TYPES + OTHER_TYPES:
        with np.errstate(all="ignore"):
            check_collectives(comm, 5, dtype, ops=("sum", "max", "min") if "float8" in dtype else UFUNCS)
    check_collectives(comm, 2, ml_dtypes.float8_e5m2, ops=["prod"] if comm.size < 4 else [])


def check_sizes(comm):
    pooled = functools.partial(copy_to_pool, comm)
    mixed = pooled if comm.rank % 2 else np.array
    for rows in (0, 1, 90, 1400, 2900, 23_000, 100_003):
        for convert, passes_out in [(np.array, True), (np.array, False), (pooled, True), (mixed, True)]:
            check_collectives(comm, rows, "float32", convert, passes_out)
        check_collectives(comm, rows, "float64", mixed, width=1)
    check_collectives(comm, 4, "int16", width=0)


@pytest.mark.parametrize("body", [check_types, check_sizes])
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_collectives_match_numpy_on_the_mock(body, topology):
    size, options = TOPOLOGIES[topology]
    aiv.spawn(body, size, timeout=60, **options)


@pytest.mark.parametrize("body", [check_types, check_sizes])
@pytest.mark.parametrize("size", [1, 3])
def test_collectives_match_numpy_on_the_hardware_path(spawn_on_cann, body, size):
    spawn_on_cann(body, size)


def test_collectives_on_tensors_match_numpy(spawn):
    import torch

    def body(comm):
        for rows in (0, 1, 5, 3000):
            for dtype in ("float16", "int64", "bool", "complex64"):
                for passes_out in (False, True):
                    check_collectives(comm, rows, dtype, torch.tensor, passes_out)

    spawn(body, 2)


@pytest.mark.parametrize("options", [{"deterministic": True}, {"buffer_size": 1 << 20}], ids=str)
@pytest.mark.parametrize("topology", ["3", "4-910_93", "5-two-servers"])
def test_collectives_match_numpy_with_non_default_options(topology, options):
    size, topology_options = TOPOLOGIES[topology]
    aiv.spawn(
        lambda comm: [check_collectives(comm, rows, "float32") for rows in (1, 2900, 60_000)],
        size,
        timeout=60,
        **topology_options,
        **options,
    )


@pytest.mark.parametrize("device", ["910B", "910_93"])
def test_launches_fit_the_lowest_vector_core_limit(spawn_on_cann, device):
    def body(comm):
        for cores in {"910B": (6, 7, 12), "910_93": (3, 4, 7, 12)}[device]:
            aiv.mock.imitate(device, vector_cores=cores + 5 * comm.rank)  # Rank 0 has the fewest.
            with comm.split(0) as group, aiv.mock.record() as recording:
                for rows in (1, 25_000):
                    check_collectives(group, rows, "float32")
            assert group.device == device
            assert 0 < max(launch.num_blocks for launch in recording.launches) <= cores

    spawn_on_cann(body, 3)


def check_displacements(comm):
    """Ranges in any order, with gaps that must stay unchanged, and a rank that sends nothing."""
    me, size = comm.rank, comm.size
    random = np.random.default_rng(size)

    def draw_displs(counts):
        order = random.permutation(size)
        displs = np.empty(size, int)
        displs[order] = np.cumsum(counts[order] + random.integers(0, 3, size)) - counts[order]
        return displs

    for dtype in HCCL_TYPES:
        matrix = random.integers(0, 6, (size, size))
        matrix[size // 2] *= size == 1
        send_displs, recv_displs = ([draw_displs(counts) for counts in side] for side in (matrix, matrix.T))
        shape = (8 * size, 3)
        xs = random.integers(0, 256, (size, 8 * size, 3 * np.dtype(dtype).itemsize), np.uint8)
        expected = np.full_like(xs[me], 0xA5)
        out = expected.copy()
        for peer, count in enumerate(matrix[:, me]):
            expected[recv_displs[me][peer] :][:count] = xs[peer][send_displs[peer][me] :][:count]
        displacements = {"send_displs": send_displs[me], "recv_displs": recv_displs[me]}
        result = comm.all_to_all_v(
            xs[me].view(dtype), matrix[me], matrix[:, me], out=out.view(dtype), **displacements
        )
        assert result.shape == shape
        assert np.array_equal(out, expected)


def test_displacements_on_1_to_16_ranks_in_every_type():
    def body(world):
        for size in range(1, 9):  # Each split gives `size` ranks and the rest.
            with world.split(world.rank < size) as group:
                check_displacements(group)
        check_displacements(world)

    aiv.spawn(body, 16, timeout=120)


def test_displacements_on_the_hardware_path(spawn_on_cann):
    spawn_on_cann(check_displacements, 5)


@pytest.mark.parametrize(("size", "topology"), [(8, ("910B", 1)), (16, ("910_93", 1)), (32, ("910_93", 2))])
def test_collectives_match_numpy_on_many_ranks(size, topology):
    def body(comm):
        for rows in (2, 700):
            check_collectives(comm, rows, "bfloat16")
        return comm.device, comm.servers

    assert set(aiv.spawn(body, size, timeout=120)) == {topology}
