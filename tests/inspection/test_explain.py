"""Both sides of each threshold and hard limit. Counts are of int8, so they are also bytes."""

import random

import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv.launcher._table import COMMANDS

K, M, G = 1 << 10, 1 << 20, 1 << 30
A3 = {"device": "910_93"}
POD = {"device": "910_93", "servers": 2}
GRAPH = {"graph_mode": True}
DET = {"deterministic": True}


def explain(op, size, count, **options):
    """Describes any collective by the elements in its largest share."""
    if op == "all_to_all_v":
        call = {"send_counts": [count] + [0] * (size - 1), "recv_counts": [count] * size}
    elif op == "all_to_all_vc":
        call = {"send_count_matrix": [[count] * size] * size}
    elif op.endswith("_v"):
        call = {"counts": [count] + [0] * (size - 1)}
    else:
        call = {"count": count}
    return aiv.explain(op, size=size, **{"dtype": "int8"} | call | options)


def summarize_plan(op, size, count, **options):
    launch = explain(op, size, count, **options)
    return (
        launch.kernel.name.removeprefix("aiv_").removesuffix("_int8_t"),
        launch.data_buffer,
        launch.num_blocks,
    )


@pytest.mark.parametrize(
    ("op", "size", "options", "last", "below", "above"),
    [
        ("all_reduce", 4, {}, 16 * M - 1, ("", "data", 4), ("", "ccl", 8)),
        ("all_reduce", 4, DET, M - 1, ("", "data", 8), ("", "data", 12)),
        ("reduce_scatter", 4, {}, 2 * M, ("", "data", 4), ("", "ccl", 8)),
        ("reduce_scatter", 4, A3, M, ("", "data", 4), ("", "ccl", 8)),
        ("reduce_scatter", 4, DET, M // 4 - 1, ("", "data", 8), ("", "data", 12)),
        ("reduce_scatter_v", 4, {}, 2 * M, ("", "data", 4), ("", "ccl", 8)),
        ("all_gather", 4, A3, 700 * K, ("", "data", 4), ("", "ccl", 5)),
        ("all_gather_v", 4, {}, 700 * K, ("", "data", 4), ("", "ccl", 5)),
        ("all_to_all", 4, A3, 512 * K - 1, ("", "ccl", 4), ("_vc", "ccl", 8)),
        ("all_to_all", 16, A3 | {"cores": 20}, 512 * K - 1, ("", "ccl", 16), ("", "ccl", 16)),
        ("all_gather", 8, POD, 28 * K - 1, ("_cn", "ccl", 8), ("_cn", "ccl", 16)),
        ("all_gather", 12, POD, 112 * K - 1, ("_cn", "ccl", 24), ("_cn", "ccl", 48)),
        ("all_gather", 14, POD, 112 * K - 1, ("_cn", "ccl", 28), ("_cn", "ccl", 42)),
        ("all_gather", 14, POD | {"cores": 40}, 28 * K - 1, ("_cn", "ccl", 14), ("_cn", "ccl", 28)),
        ("all_reduce", 4, A3 | GRAPH, 190 * K, ("", "data", 4), ("", "input", 4)),
        ("reduce_scatter", 16, A3 | GRAPH, 570 * K, ("", "data", 48), ("", "input", 48)),
        ("all_gather", 4, A3 | GRAPH, 760 * K, ("", "data", 16), ("", "input", 16)),
        ("all_to_all", 13, A3 | GRAPH, 760 * K, ("", "data", 39), ("", "input", 39)),
    ],
)
def test_plan_changes_at_size_threshold(op, size, options, last, below, above):
    for count, (suffix, buffer, blocks) in ((last, below), (last + 1, above)):
        assert summarize_plan(op, size, count, **options) == (op + suffix, buffer, blocks)


@pytest.mark.parametrize(
    ("op", "size", "options", "expected"),
    [
        ("all_to_all_v", 12, A3, ("all_to_all_v", "ccl", 48)),
        ("all_to_all_v", 12, A3 | {"cores": 40}, ("all_to_all_v", "ccl", 36)),
        ("all_to_all_v", 12, A3 | {"cores": 11}, ("all_to_all_v_sp", "ccl", 10)),
        ("all_to_all_vc", 12, A3 | {"cores": 11}, ("all_to_all_v_sp", "ccl", 10)),
        ("all_to_all_v", 12, A3 | GRAPH, ("all_to_all_v", "input", 12)),
        ("all_to_all_vc", 12, A3 | GRAPH | {"cores": 20}, ("all_to_all_vc", "input", 12)),
        ("all_gather", 12, A3 | {"cores": 11}, ("all_gather_cn", "ccl", 11)),
        ("all_reduce", 8, DET | {"cores": 15}, ("all_reduce", "data", 8)),
        ("all_reduce", 5, A3 | {"deterministic": 2}, ("all_reduce_cn", "ccl", 5)),
        ("reduce_scatter", 5, A3 | DET | GRAPH, ("reduce_scatter_cn", "scratch", 5)),
        ("reduce_scatter", 5, POD | GRAPH, ("reduce_scatter_cn", "input", 5)),
        ("all_gather", 4, A3 | DET, ("all_gather", "data", 4)),
        ("broadcast", 4, A3 | GRAPH, ("broadcast", "data", 4)),
        ("all_to_all", 768, A3 | {"servers": 48, "cores": 40}, ("all_to_all", "ccl", 40)),
    ],
)
def test_topology_selects_kernel_buffer_and_blocks(op, size, options, expected):
    assert summarize_plan(op, size, 100, **options) == expected


@pytest.mark.parametrize(
    ("op", "size", "options", "last", "reason"),
    [
        ("all_reduce", 4, DET, 8 * M, "at most 8 MiB"),
        ("all_reduce", 8, DET | {"cores": 16}, M - 1, "too few vector cores"),
        ("all_to_all", 8, {"buffer_size": M}, 128 * K, "fit in the CCL buffer"),
        ("all_gather", 3, {}, G - 1, r"2\^31"),
        ("all_gather", 4, GRAPH, G // 2 - 1, r"2\^31"),
        ("reduce_scatter", 4, GRAPH, G // 2 - 1, r"2\^31"),
        ("broadcast", 4, A3 | GRAPH, 16 * M, "at most 16 MiB"),
        ("all_reduce", 4, GRAPH, 2**35 - 1, r"2\^35"),
        ("reduce_scatter_v", 2, {"displs": [15 * M, 0]}, M, "first 16 MiB"),
        ("reduce_scatter_v", 2, {"displs": [0, 2 * G]}, None, "first 16 MiB"),
    ],
)
def test_count_above_hard_limit_is_declined(op, size, options, last, reason):
    if last:
        assert explain(op, size, last, **options).kernel.op == op
    with pytest.raises(aiv.UnsupportedError, match=reason):
        explain(op, size, (last or 0) + 1, **options)


@pytest.mark.parametrize(
    ("op", "size", "options", "fits", "too_much"),
    [
        ("all_to_all_v", 2, {}, 2900 * M, 3000 * M),
        ("all_to_all_vc", 2, POD, 2900 * M, 3000 * M),
        ("all_gather_v", 2, {}, 2900 * M, 3000 * M),
        ("reduce_scatter_v", 2, {"displs": [0, 0]}, 2900 * M, 3000 * M),
        ("all_reduce", 4, {}, 4 * 2900 * M, 4 * 3000 * M),
        ("broadcast", 2, {}, 5800 * M, 6100 * M),
        ("all_to_all_v", 16, A3 | {"buffer_size": M}, G, 2 * G),  # 2^15 passes of 64 KiB.
    ],
)
def test_launch_that_exceeds_its_sub_tags_is_declined(op, size, options, fits, too_much):
    explain(op, size, fits, **options)
    with pytest.raises(aiv.UnsupportedError, match="per peer"):
        explain(op, size, too_much, **options)


@pytest.mark.parametrize(
    ("op", "size", "count", "options", "reason"),
    [
        ("all_gather", 1, 8, {}, "single rank"),
        ("all_gather", 2, 0, {}, "no elements"),
        ("all_gather_v", 2, 0, {}, "no elements"),
        ("all_gather", 9, 8, {}, "at most 8 ranks"),
        ("all_gather", 17, 8, A3, "at most 16 ranks"),
        ("all_gather", 769, 8, A3 | {"servers": 49}, "768"),
        ("all_gather", 4, 8, {"servers": 2}, "across servers"),
        ("all_gather", 2, 8, {"dtype": np.complex64}, "complex64"),
        ("all_gather", 2, 8, {"device": "Ascend910B"}, "this device is 'Ascend910B'"),
        ("all_reduce", 2, 8, {"dtype": "uint8"}, "reduce only int8"),
        ("all_reduce", 2, 8, {"reduce_op": "avg"}, "sum, max and min"),
        ("all_reduce", 2, 8, {"deterministic": 2}, "strict"),
        ("reduce_scatter_v", 2, 8, DET, "no deterministic kernel"),
        ("reduce_scatter_v", 2, 8, A3, "910B only"),
        ("reduce_scatter_v", 2, 3 * M, {"displs": [0, 2 * G]}, r"displacements below 2\^31"),
        ("all_gather_v", 2, 8, GRAPH, "graph mode"),
        ("broadcast", 2, 8, GRAPH, "graph mode"),
        ("broadcast", 8, 8, A3 | {"cores": 7}, "too few vector cores"),
        ("all_to_all_vc", 8, 8, A3 | {"cores": 15}, "too few vector cores"),
        ("all_to_all_vc", 16, 8, A3 | {"buffer_size": M}, "95 KiB"),
        ("all_reduce", 4, 8, POD | {"cores": 1}, "too few vector cores"),
        ("all_gather", 64, 8, A3 | {"servers": 4, "cores": 3}, "too few vector cores"),
    ],
)
def test_unsupported_call_is_declined_with_reason(op, size, count, options, reason):
    with pytest.raises(aiv.UnsupportedError, match=reason):
        explain(op, size, count, **options)


@pytest.mark.parametrize(
    ("op", "options", "error", "reason"),
    [
        ("all_gather", {"rank": 2}, ValueError, "rank must be below"),
        ("all_gather", {"rank": -1}, ValueError, "rank must be from 0"),
        ("all_gather", {"rank": 0.5}, TypeError, "rank must be an integer"),
        ("all_gather", {"servers": 0}, ValueError, "number of servers"),
        ("all_gather", {"buffer_size": 200}, ValueError, "at least 1 MiB"),
        ("all_gather", {"deterministic": 3}, ValueError, "level"),
        ("all_gather", {"device": "310P"}, ValueError, "device must be"),
        ("all_gather", {"dtype": "i8"}, ValueError, "they take int8"),
        ("all_gather", {"root": 1}, ValueError, "not by root"),
        ("all_reduce", {"reduce_op": "xor"}, ValueError, "reduce_op must be"),
        ("broadcast", {"root": 2}, ValueError, "root must be below"),
        ("scatter", {}, ValueError, "the collectives are"),
        ("all_to_all_v", {"recv_counts": None}, ValueError, "needs recv_counts"),
        ("all_to_all_v", {"send_displs": [0]}, ValueError, "send_displs needs one entry for each of 2"),
        ("all_to_all_v", {"recv_displs": [0, 2**63]}, ValueError, "exceeds the address space"),
        ("all_to_all_vc", {"send_count_matrix": [[1, 2], [3]]}, ValueError, r"send_count_matrix\[1\]"),
        ("all_to_all_vc", {"send_count_matrix": [1, 2, 3, 4]}, ValueError, "one row for each"),
    ],
)
def test_invalid_arguments_are_rejected(op, options, error, reason):
    with pytest.raises(error, match=reason):
        explain(op, 2, 8, **options)


@pytest.mark.parametrize("options", [{}, A3, POD])
def test_all_to_all_v_plan_is_independent_of_counts(options):
    assert len({summarize_plan("all_to_all_v", 4, count, **options) for count in (0, 1, 512 * K, G)}) == 1


def test_graph_mode_buffer_size_is_the_input_or_a_dummy():
    displaced = {"send_counts": [3, 2], "send_displs": [10, 0], "dtype": "float32"}
    assert explain("all_to_all_v", 2, 3, **displaced, **GRAPH).buffer_size == 52
    assert explain("all_to_all_v", 2, 0, **GRAPH).buffer_size == 32
    assert explain("reduce_scatter", 4, 10, **A3, **DET, **GRAPH).buffer_size == 80


def test_argument_bytes_do_not_depend_on_earlier_launches():
    """The packer reuses its structs, so nothing of one launch may show in the next."""
    ops = sorted({kernel.op for kernel in aiv.kernels()})
    forms = [{}, A3, POD, GRAPH, A3 | {"cores": 2}]
    calls = [
        (op, size, count, form) for op in ops for size in (3, 8) for count in (7, 3 * M) for form in forms
    ]
    seen = {}
    order = random.Random(0)
    for index in order.choices(range(len(calls)), k=2000):
        op, size, count, form = calls[index]
        try:
            plan = explain(op, size, count, **form)
        except aiv.UnsupportedError:
            continue
        args = plan.with_addresses(input=1, output=2, data=[3] * size, flags=[4] * size, info=5).args
        assert seen.setdefault(index, args) == args
    assert len(seen) > 100


@pytest.mark.parametrize(
    ("timeout", "granted_us", "reason"),
    [
        (None, 600_000_000, "as asked"),
        (0.5, 4_294_967, "raised to one step"),
        (1836, 1_090_921_618, "254 steps"),
        (5000, 1_091_000_000, "reduced to the maximum"),
        (0, 1_091_000_000, "the maximum"),
    ],
)
def test_timeout_is_clamped_with_reason(timeout, granted_us, reason):
    launch = explain("all_gather", 2, 8, timeout=timeout)
    assert launch.timeout_us == granted_us
    assert reason in launch.timeout_reason


def test_numpy_scalars_are_accepted():
    launch = explain("all_reduce", np.int64(4), np.uint8(5), deterministic=np.True_)
    assert launch == explain("all_reduce", 4, 5, deterministic=True)
    assert aiv.launcher.find_kernel(np.int64(launch.kernel.stub_key)) is launch.kernel


@pytest.mark.parametrize("options", [{}, POD])
def test_command_without_kernels_is_declined(options, monkeypatch):
    monkeypatch.setitem(COMMANDS, "all_gather", 3)  # HCCL's reduce.
    with pytest.raises(aiv.UnsupportedError, match="no kernel supports"):
        explain("all_gather", 4, 8, **options)


def test_stuck_detection_off_disables_counters(monkeypatch):
    monkeypatch.setenv("HCCL_DFS_CONFIG", "stuck_detection:off")
    fields = explain("all_gather", 2, 8).fields
    assert (fields["isEnableCounter"], fields["counterMemSize"]) == (0, 0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"data": [1]}, "each of 2 ranks"),
        ({"counters": (1, 0, 0)}, "three addresses"),
        ({"tag": 1001}, "from 1 to 1000"),
        ({"info": 0}, "needs info"),
    ],
)
def test_with_addresses_rejects_invalid_arguments(change, reason):
    addresses = {"input": 1, "output": 2, "data": [3, 4], "flags": [5, 6], "info": 7}
    with pytest.raises(ValueError, match=reason):
        explain("all_gather", 2, 8, **POD).with_addresses(**addresses | change)
