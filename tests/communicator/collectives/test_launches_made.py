"""What the runtime receives for a call, and what `history` says of it."""

import numpy as np
import pytest

import pyhccl_aiv as aiv

ADDRESSES = {
    "input",
    "output",
    "buffersIn",
    "buffersOut",
    "headCounterAddr",
    "tailCounterAddr",
    "addOneAddr",
    "tag",
}


def unpack_without_addresses(args):
    return {name: value for name, value in aiv.launcher.unpack(args).items() if name not in ADDRESSES}


def compare_with_explain(comm):
    me, size = comm.rank, comm.size
    matrix = np.arange(size * size).reshape(size, size)
    compared = set()
    for count in (1, 300_000):
        x = np.ones(size * max(count, size * size), np.float16)
        one, all_ranks, counts = x[:count], x[: size * count], [count] * size
        for op, args, keys in [
            (
                "all_to_all_v",
                (x, matrix[me], matrix[:, me]),
                {"send_counts": matrix[me], "recv_counts": matrix[:, me]},
            ),
            ("all_to_all_vc", (x, matrix), {"send_count_matrix": matrix}),
            ("all_to_all", (all_ranks,), {"count": count}),
            ("all_reduce", (one, "max"), {"count": count, "reduce_op": "max"}),
            ("reduce_scatter", (all_ranks,), {"count": count}),
            ("reduce_scatter_v", (all_ranks, counts), {"counts": counts}),
            ("all_gather", (one,), {"count": count}),
            ("all_gather_v", (one, counts), {"counts": counts}),
            ("broadcast", (one, 1), {"count": count, "root": 1}),
        ]:
            with aiv.mock.record() as recording:
                getattr(comm, op)(*args)
            call, launches = comm.history()[-1], recording.launches
            assert (
                recording.names.count("aclrtLaunchKernelWithHostArgs") == len(launches) == call.launches > 0
            )
            assert call[1:5] == (op, "done", "float16", args[0].nbytes)
            assert call.kernel == launches[-1].kernel
            machine = {"device": comm.device, "servers": comm.servers}
            if comm.runtime == "cann" and (op, count) == ("all_reduce", 1):
                machine["deterministic"] = True  # The default kernel can give the ranks different bits.
            try:
                planned = aiv.explain(op, dtype="half", size=size, rank=me, timeout=61, **machine, **keys)
            except aiv.UnsupportedError:
                assert all(launch.kernel.startswith("aiv_all_to_all_v_") for launch in launches)
                continue
            (launch,) = launches
            assert (launch.kernel, launch.num_blocks) == (planned.kernel.name, planned.num_blocks)
            assert launch.attributes["timeout_us"] == planned.timeout_us
            actual, expected = unpack_without_addresses(launch.args), unpack_without_addresses(planned.args)
            assert {
                name: (actual[name], value) for name, value in expected.items() if actual[name] != value
            } == {}
            compared.add(op)
    return {kernel.op for kernel in aiv.kernels()} - compared


def test_each_call_is_the_launch_that_explain_gives(spawn):
    assert spawn(compare_with_explain, 3) == [set()] * 3


@pytest.mark.parametrize(
    ("servers", "composed"),
    [(1, {"reduce_scatter_v", "all_gather_v"}), (2, {"reduce_scatter_v", "all_gather_v", "broadcast"})],
)
def test_the_910_93_composes_what_it_has_no_kernel_for(servers, composed):
    assert aiv.spawn(compare_with_explain, 4, device="910_93", servers=servers, timeout=60) == [composed] * 4


@pytest.mark.ranks(2, deterministic=True)
def test_composed_calls_use_the_expected_kernels(comm):
    def record_kernels(call, *args):
        with aiv.mock.record() as recording:
            result = call(*args)
        assert comm.history()[-1].launches == len(recording.launches)
        return [launch.kernel.removeprefix("aiv_") for launch in recording.launches], result

    assert record_kernels(comm.all_reduce, np.ones(4, np.int64))[0] == ["all_to_all_v_int64_t"]
    assert record_kernels(comm.all_reduce, np.ones(4, np.float32), "prod")[0] == ["all_to_all_v_float"]
    assert record_kernels(comm.all_reduce, np.ones(4, np.float32), "avg")[0] == ["all_to_all_v_float"]
    assert record_kernels(comm.all_gather, np.ones(4, bool))[0] == ["all_gather_uint8_t"]
    assert record_kernels(comm.all_gather, np.ones(4, np.complex64))[0] == ["all_gather_uint32_t"]
    assert record_kernels(comm.all_to_all_v, np.ones(2, np.int8), [1, 1])[0] == [
        "all_to_all_uint64_t",
        "all_to_all_v_int8_t",
    ]
    assert record_kernels(comm.all_reduce, np.ones(0, np.float32))[0] == []

    above_limit = np.arange(2**21 + 1, dtype=np.float32)
    names, total = record_kernels(comm.all_reduce, above_limit)
    assert names == ["all_reduce_float"] * 2
    assert np.array_equal(total, 2 * above_limit)


@pytest.mark.ranks(2)
def test_history_keeps_the_last_64_calls(comm):
    for _ in range(70):
        comm.barrier()
    with pytest.raises(ValueError, match="op must be"):
        comm.all_reduce(np.ones(1), "mean")
    comm.close()
    history = comm.history()
    assert [call.number for call in history] == list(range(8, 72))
    assert [call[1:3] for call in history[-2:]] == [("barrier", "done"), ("all_reduce", "refused")]
