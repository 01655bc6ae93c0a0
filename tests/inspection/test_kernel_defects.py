"""The planner avoids the launches on which HCCL's kernels hang, and changes no others."""

import collections
import random

import pytest

import pyhccl_aiv as aiv

KiB, MiB = 1 << 10, 1 << 20
SUPERPOD = {"device": "910_93", "servers": 2}


def find_hazard(kernel, fields, block_count):
    """Returns the name of the defect that a launch would trigger, judging only by its arguments."""
    stem = kernel.name.removeprefix("aiv_").removesuffix("_t").rpartition("_")[0]
    ranks, buffer_bytes, itemsize = fields["rankSize"], fields["bufferSize"], kernel.data_type.itemsize
    size, is_op_base, is_deterministic = fields["len"] * itemsize, fields["isOpBase"], fields["deterministic"]

    def get_last_pass(pass_bytes):
        return size % pass_bytes or pass_bytes if size > pass_bytes else None

    match stem:
        case "reduce_scatter_cn" if not is_deterministic and block_count // fields["step"] in (2, 3):
            return "slot collision"
        case "reduce_scatter" if is_deterministic and ranks * size > 8 * MiB:
            return "deterministic reduce_scatter"
        case "broadcast" if last := get_last_pass(buffer_bytes // 32 * 32):
            return "short last pass" if -(-last // (190 * KiB)) < max(ranks - 1, 2) else None
        case "all_reduce" if is_op_base and not is_deterministic and size >= 16 * MiB:
            unit = 32 * ranks
            last = get_last_pass(min(buffer_bytes, 200 * MiB) // unit * unit)
            return "empty slice" if last and (ranks - 1) * 32 * -(-last // unit) >= last else None
        case "all_reduce_cn":
            minimum = ((ranks + 1) ** 2 + 2 * ranks) * itemsize if is_deterministic else 32 * ranks
            return "zero pass size" if buffer_bytes < minimum else None
        case "all_gather_cn" if is_op_base and size > buffer_bytes and fields["step"] < ranks:
            return "more ranks than blocks"
    return None


def create_random_call(rng):
    """Lengths cluster at the kernels' thresholds and just above multiples of the buffer size."""
    op = rng.choice(["all_reduce", "reduce_scatter", "all_gather", "broadcast"])
    device = rng.choice(["910B", "910_93"])
    size = rng.randint(2, 8 if device == "910B" else rng.choice([8, 16, 64, 768]))
    data_type = rng.choice(aiv.kernels(op)).data_type
    buffer_size = rng.choice([MiB, 16 * MiB, 200 * MiB, 300 * MiB, rng.randint(MiB, 40 * MiB)])
    base = rng.choice([0, 28 * KiB, 112 * KiB, 8 * MiB // size, 200 * MiB, buffer_size * rng.randint(1, 20)])
    byte_count = base + rng.choice([-1, 1]) * int(2 ** rng.uniform(0, rng.choice([8, 22])))
    return {
        "op": op,
        "dtype": data_type,
        "size": size,
        "count": max(byte_count // data_type.itemsize, 1),
        "device": device,
        "servers": 1 if device == "910B" else max(-(-size // 16), rng.choice([1, 2])),
        "cores": rng.choice([48, 48, 40, rng.randint(2, 48)]),
        "buffer_size": buffer_size,
        "deterministic": rng.random() < 0.3,
        "graph_mode": rng.random() < 0.25,
    }


def test_seeded_sweep_reaches_no_hazard():
    rng, avoided = random.Random(0), collections.Counter()
    for _ in range(8000):
        call = create_random_call(rng)
        try:
            launch = aiv.explain(**call)
        except aiv.UnsupportedError as error:
            if "hangs" in str(error) or "divides" in str(error):
                avoided[str(error)] += 1
            continue
        assert find_hazard(launch.kernel, launch.fields, launch.num_blocks) is None, call
        if launch.deviation:
            avoided[launch.deviation] += 1
        elif launch.data_buffer == "ccl":
            assert launch.buffer_size == call["buffer_size"], call
    assert len(avoided) == 7, avoided  # Each of the planner's rules applied at least once.


@pytest.mark.parametrize(
    ("op", "options", "declined_counts", "planned_counts"),
    [
        ("reduce_scatter", {"size": 2, "deterministic": True}, [4 * MiB + 1], [4 * MiB]),
        ("reduce_scatter", {"size": 2, "deterministic": True, "graph_mode": True}, [4 * MiB + 1], [4 * MiB]),
        (
            "broadcast",
            {"size": 2, "buffer_size": MiB},
            [MiB + 1, MiB + 190 * KiB],
            [MiB, MiB + 190 * KiB + 1],
        ),
        ("broadcast", {"size": 4}, [200 * MiB + 380 * KiB], [200 * MiB + 380 * KiB + 1, 400 * MiB]),
        ("broadcast", {"size": 8, "buffer_size": MiB}, [2 * MiB], [MiB]),
        ("all_gather", SUPERPOD | {"size": 3, "cores": 2, "buffer_size": MiB}, [MiB + 1], [MiB]),
        ("all_gather", SUPERPOD | {"size": 49, "servers": 4, "buffer_size": MiB}, [MiB + 1], [MiB]),
    ],
)
def test_call_on_which_the_kernel_hangs_is_declined(op, options, declined_counts, planned_counts):
    for count in planned_counts:
        assert aiv.explain(op, dtype="int8", count=count, **options).deviation is None
    for count in declined_counts:
        with pytest.raises(aiv.UnsupportedError, match="hangs"):
            aiv.explain(op, dtype="int8", count=count, **options)


def test_op_base_all_reduce_with_zero_pass_size_is_declined():
    options = {"device": "910_93", "servers": 48, "deterministic": True, "buffer_size": MiB}
    assert aiv.explain("all_reduce", dtype="float32", count=1, size=510, **options).deviation is None
    with pytest.raises(aiv.UnsupportedError, match="divides by zero"):
        aiv.explain("all_reduce", dtype="float32", count=1, size=511, **options)


@pytest.mark.parametrize(
    ("size", "count", "cores", "block_count", "deviates"),
    [
        (2, 28 * KiB - 1, 48, 2, False),
        (2, 28 * KiB, 48, 2, True),
        (2, 112 * KiB, 48, 8, False),
        (12, 112 * KiB, 40, 12, True),
        (14, 112 * KiB, 48, 14, True),
        (24, MiB, 48, 24, True),
    ],
)
def test_cross_node_reduce_scatter_never_has_2_or_3_blocks_per_peer(
    size, count, cores, block_count, deviates
):
    launch = aiv.explain("reduce_scatter", dtype="int8", size=size, count=count, cores=cores, **SUPERPOD)
    assert (launch.num_blocks, launch.fields["numBlocks"]) == (block_count, block_count)
    assert (launch.deviation is not None) == deviates


@pytest.mark.parametrize(
    ("size", "count", "buffer_size", "expected"),
    [
        (2, 16 * MiB + 1, 16 * MiB, 16 * MiB - 64),
        (2, 16 * MiB + 33, 16 * MiB, 16 * MiB),
        (3, 200 * MiB, 200 * MiB, 200 * MiB - 32 - 2 * 96),
        (3, 200 * MiB, 300 * MiB, 200 * MiB - 32 - 2 * 96),
        (4, 200 * MiB, 300 * MiB, 300 * MiB),
    ],
)
def test_all_reduce_buffer_size_is_lowered_until_no_slice_is_empty(size, count, buffer_size, expected):
    launch = aiv.explain("all_reduce", dtype="int8", size=size, count=count, buffer_size=buffer_size)
    assert (launch.buffer_size, launch.deviation is None) == (expected, expected == buffer_size)


@pytest.mark.parametrize(
    ("deterministic", "count", "expected"), [(False, 1, 64), (False, 4, 68), (True, 1, 52)]
)
def test_graph_mode_scratch_is_raised_to_one_pass(deterministic, count, expected):
    options = SUPERPOD | {"graph_mode": True, "deterministic": deterministic}
    assert aiv.explain("all_reduce", dtype="float32", size=2, count=count, **options).buffer_size == expected
