"""The kernels between real processes, against NumPy."""

import itertools

import pytest

import pyhccl_aiv as aiv
from tests.native.host_kernels.raw_device import KiB, MiB
from tests.native.host_kernels.raw_ranks import Case, start_job

OPS = sorted({kernel.op for kernel in aiv.kernels()})
DTYPES = sorted({kernel.data_type.name for kernel in aiv.kernels()})
A2, A3, SUPERPOD = {"device": "910B"}, {"device": "910_93"}, {"device": "910_93", "servers": 2}
GRAPH, DETERMINISTIC = {"graph_mode": True}, {"deterministic": True}


@pytest.fixture(scope="module")
def two():
    with start_job(2) as job:
        yield job


@pytest.fixture(scope="module")
def three():
    with start_job(3) as job:
        yield job


@pytest.fixture(scope="module")
def six():
    with start_job(6) as job:
        yield job


@pytest.mark.parametrize("mode", [{}, GRAPH], ids=["op-base", "graph"])
def test_every_kernel_matches_numpy(three, mode):
    launched = set()
    reduce_ops = itertools.cycle(["sum", "max", "sum", "min", "sum"])
    for machine, op, dtype in itertools.product([A2, A3, SUPERPOD], OPS, DTYPES):
        for count in (5, 2999):
            case = Case(op, dtype, count, machine | mode, next(reduce_ops))
            if three.is_supported(case):
                launched.add(three.run(case))
    op_base_only = ("reduce_scatter_v", "all_gather_v") if mode else ()
    assert launched == {kernel.name for kernel in aiv.kernels() if kernel.op not in op_base_only}


@pytest.mark.parametrize(
    ("op", "machine", "threshold"),
    [
        ("all_reduce", A2, 16 * MiB),
        ("all_reduce", A2 | DETERMINISTIC, MiB),
        ("all_reduce", A3 | GRAPH, 190 * KiB),
        ("reduce_scatter", A2, 2 * MiB),
        ("reduce_scatter", A3, MiB),
        ("reduce_scatter", A3 | GRAPH, 760 * KiB),
        ("reduce_scatter", A2 | DETERMINISTIC, MiB // 3),
        ("reduce_scatter_v", A2, 2 * MiB),
        ("all_gather", A2, 700 * KiB),
        ("all_gather", A3 | GRAPH, 760 * KiB),
        ("all_gather", SUPERPOD, 112 * KiB),
        ("all_gather_v", A2, 700 * KiB),
        ("all_to_all", A2, 512 * KiB),
        ("all_to_all", A3 | GRAPH, 760 * KiB),
        ("broadcast", A2, 190 * KiB),
    ],
    ids=str,
)
def test_both_sides_of_threshold_match_numpy(three, op, machine, threshold):
    for count in (threshold // 4 - 1, threshold // 4 + 1):
        three.run(Case(op, "float32", count, machine))


@pytest.mark.parametrize("op", OPS)
def test_host_memory_matches_numpy(three, op):
    for count in (3, 9001, 150_001):
        three.run(Case(op, "float32", count, host_memory=True))


@pytest.mark.parametrize("op", [op for op in OPS if "all_to_all" not in op])
@pytest.mark.parametrize("host_memory", [False, True], ids=["device", "host"])
def test_in_place_matches_numpy(three, op, host_memory):
    for count in (3, 700, 9001, 150_001):
        three.run(Case(op, "float32", count, in_place=True, host_memory=host_memory))


@pytest.mark.parametrize("op", ["all_to_all_v", "all_to_all_vc"])
@pytest.mark.parametrize("machine", [A2, A2 | GRAPH, SUPERPOD, SUPERPOD | GRAPH], ids=str)
def test_zero_counts_complete(three, op, machine):
    three.run(Case(op, "int8", 0, machine))


@pytest.mark.parametrize("op", ["all_reduce", "reduce_scatter"])
@pytest.mark.parametrize("machine", [A2, A3, A2 | GRAPH, SUPERPOD | GRAPH], ids=str)
def test_deterministic_sums_follow_the_devices_tree(six, op, machine):
    for dtype, count in (("float16", 100), ("bfloat16", 20_001), ("float32", 70_001)):
        six.run(Case(op, dtype, count, machine | DETERMINISTIC))


@pytest.mark.parametrize(
    "op", [op for op in OPS if op not in ("reduce_scatter_v", "all_gather_v", "broadcast")]
)
def test_fewer_cores_than_ranks_matches_numpy(six, op):
    six.run(Case(op, "float16", 1001, A3 | {"cores": 5}))


def test_superpod_of_32_ranks_matches_numpy():
    with start_job(32) as job:
        cases = [
            Case(op, "float16", 601, SUPERPOD | mode) for op in OPS for mode in ({}, GRAPH | DETERMINISTIC)
        ]
        launched = {job.run(case) for case in cases if job.is_supported(case)}
    stems = ["all_reduce_cn", "reduce_scatter_cn", "all_gather_cn", "all_to_all", "all_to_all_v_sp"]
    assert launched == {f"aiv_{stem}_half" for stem in stems}


@pytest.mark.parametrize(
    ("case", "counted", "steps"),
    [
        (Case("all_reduce", "float32", 8), True, 1),
        (Case("all_reduce", "float32", 500_000), True, 1),
        (Case("all_gather", "int8", 8, SUPERPOD), True, 1),
        (Case("all_to_all_v", "int8", 8, SUPERPOD), True, 1),
        (Case("all_reduce", "float32", 8), False, 0),
        (Case("broadcast", "int8", 190 * KiB), True, 0),
        (Case("broadcast", "int8", 190 * KiB + 1), True, 1),
    ],
)
def test_op_counters_count_entry_and_exit(three, case, counted, steps):
    three.call_each("set_counters", 10, 20, 3)
    three.run(case, counted=counted)
    assert three.call_each("get_counters") == [[10 + 3 * steps, 20 + 3 * steps, 3]] * 3


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (Case("all_reduce", "float32", 8), {"tag": 7}),
        (Case("all_reduce", "float32", 8), {"devType": 4}),
        (Case("all_to_all_v", "int8", 8, A3), {"numBlocks": 2}),
        (Case("all_to_all_v", "int8", 8), {"bufferSize": 8 * MiB}),
        (Case("reduce_scatter_v", "int8", 8), {"sendDispls": [100, 3]}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value.op,
)
def test_mismatched_ranks_fault_with_head_counter_ahead(two, case, changes):
    two.call_each("reset")
    for fault in two.call_each("run_changed", case, {1: changes}):
        assert "another tag, count, root, op or setting" in fault
    assert two.call_each("get_counters") == [[1, 0, 1]] * 2


@pytest.mark.parametrize(("blocks_per_peer", "collides"), [(1, False), (2, True), (3, True), (4, False)])
def test_all_reduce_after_colliding_reduce_scatter_is_rejected_until_tag_1(two, blocks_per_peer, collides):
    scatter, reduce = (
        Case("reduce_scatter", "int8", 112 * KiB, SUPERPOD),
        Case("all_reduce", "int8", 8, SUPERPOD),
    )
    two.call_each("reset")
    assert two.call_each("run_with_tag", scatter, 1, numBlocks=2 * blocks_per_peer) == [None, None]
    two.run(Case("all_gather", "int8", 8, SUPERPOD))
    for fault in two.call_each("run_with_tag", reduce, 3):
        assert ("numBlocks / step of 2 or 3" in fault) if collides else fault is None
    assert two.call_each("run_with_tag", reduce, 1) == [None, None]
