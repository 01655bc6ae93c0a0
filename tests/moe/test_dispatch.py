"""`TokenDispatcher` on NumPy arrays between real ranks, against an exact reference."""

import copy
import pickle

import numpy as np
import psutil
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import pyhccl_aiv as aiv
from pyhccl_aiv import moe
from pyhccl_aiv._native.moe import BufferCache
from tests.moe.dispatch_reference import DispatchCase, assert_identical
from tests.support.waiting import wait_until

FLOAT_TYPES = [bfloat16, np.float16, np.float32, np.float64]


def generate_cases(size):
    random = np.random.default_rng(size)
    for layout in ("expert_major", "flat"):
        for seed, routing in enumerate(["even", "skewed", "masked", "all_masked"] * 2):
            yield DispatchCase(
                random.integers(0, 20, size).tolist(),
                local=int(random.integers(1, 5)),
                top_k=int(random.integers(1, 9)),
                width=int(random.integers(1, 200)),
                dtype=[*FLOAT_TYPES, np.int8, float8_e4m3fn][(seed + size) % 6],
                weight_dtype=FLOAT_TYPES[seed // 2],
                scale_shape=[(), (3,)][seed % 2],
                routing=routing,
                layout=layout,
                alignment=1 if layout == "flat" else [1, 4, 3][seed % 3],
                seed=seed,
            )
        yield DispatchCase([0] * size, layout=layout)
        yield DispatchCase([0] * (size - 1) + [5], layout=layout, width=0)
        yield DispatchCase([300] + [1] * (size - 1), layout=layout, width=512, dtype=bfloat16)
    yield DispatchCase([3] * size, top_k=0, layout="flat")


def run_cases(comm):
    for index, case in enumerate(generate_cases(comm.size)):
        dispatcher = moe.TokenDispatcher(comm, case.num_experts)
        received = dispatcher.dispatch(
            *case.get_inputs(comm.rank), scales=case.scales[comm.rank], **case.options
        )
        case.assert_dispatch(received, comm.rank)
        assert received.scales is not None
        outputs = case.create_expert_outputs([5, 130][index % 2], FLOAT_TYPES[index % 4])
        for weighted in (True, False):
            y = dispatcher.combine(outputs[comm.rank], received.handle, weighted=weighted)
            assert_identical(y, case.compute_combine(outputs, comm.rank, weighted))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_dispatch_and_combine_equal_the_reference(size):
    aiv.spawn(run_cases, size, timeout=60)


def test_strict_mode_equals_the_reference(monkeypatch):
    monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", "1")
    aiv.spawn(run_cases, 2, timeout=60)


@pytest.mark.ranks(2, timeout=60)
def test_outputs_larger_than_the_caches_are_complete(comm):
    random, dispatcher = np.random.default_rng(comm.rank), moe.TokenDispatcher(comm, 16)
    x = random.integers(-30, 30, (1200, 1029)).astype(bfloat16)
    received = dispatcher.dispatch(x, random.random((1200, 16)).argsort()[:, :8], np.full((1200, 8), 0.125))
    assert received.tokens.nbytes > 16 << 20
    assert_identical(dispatcher.combine(received.tokens, received.handle), x)


@pytest.mark.ranks(2, timeout=60)
def test_token_crosses_once_per_rank_in_one_all_to_all_v(comm):
    dispatcher, x = moe.TokenDispatcher(comm, 16), np.ones((10, 4096), np.float32)
    received = dispatcher.dispatch(x, np.tile(np.arange(16), (10, 1)), np.ones((10, 16)), scales=np.ones(10))
    dispatcher.combine(received.tokens, received.handle)
    assert [call.operation for call in comm.history()] == ["all_to_all_v"] * 2
    assert all(x.nbytes < call.input_bytes < 1.1 * x.nbytes for call in comm.history())


@pytest.mark.ranks(3, timeout=60)
def test_result_bits_do_not_depend_on_the_batch_or_the_rank(comm):
    case = DispatchCase([40] * 3, top_k=6, dtype=bfloat16)
    dispatcher, inputs = moe.TokenDispatcher(comm, case.num_experts), case.get_inputs(0)

    def run_tokens(indices):
        received = dispatcher.dispatch(*(array[indices] for array in inputs))
        factors = np.repeat(np.array(dispatcher.local_experts) / 7 + 0.1, received.tokens_per_expert)
        return dispatcher.combine((received.tokens * factors[:, None]).astype(bfloat16), received.handle)

    whole = run_tokens(np.arange(40))
    assert len({row.tobytes() for row in comm.all_gather(whole[None])}) == 1
    subset = np.random.default_rng(comm.rank).permutation(40)[: 1 + 9 * comm.rank]
    assert run_tokens(subset).tobytes() == whole[subset].tobytes()


@pytest.mark.ranks(2, timeout=60)
def test_handles_are_reusable_and_combine_in_any_shared_order(comm):
    cases = [
        DispatchCase([5, 9], alignment=4),
        DispatchCase([7, 0], layout="flat"),
        DispatchCase([2, 3], seed=1),
    ]
    dispatcher, rank = moe.TokenDispatcher(comm, 6), comm.rank
    handles = []
    for case in cases:
        inputs = [array.copy() for array in case.get_inputs(rank)]
        handles.append(dispatcher.dispatch(*inputs, **case.options).handle)
        for array in inputs:
            array[...] = 0
    for index in (1, 2, 0, 1):
        case, handle = cases[index], handles[index]
        case.x = case.create_rows(map(len, case.x), 11, np.int8)
        received = dispatcher.dispatch(case.x[rank], handle=handle, scales=case.scales[rank])
        case.assert_dispatch(received, rank)
        assert received.handle is handle
        outputs = case.create_expert_outputs(4, np.float32)
        assert_identical(dispatcher.combine(outputs[rank], handle), case.compute_combine(outputs, rank))

    case = cases[0]
    outputs = case.create_expert_outputs(4, np.float32)
    with_old_weights = case.compute_combine(outputs, rank)
    case.weights = [weights + 1 for weights in case.weights]
    received = dispatcher.dispatch(case.x[rank], weights=case.weights[rank], handle=handles[0])
    case.assert_dispatch(received, rank)
    assert_identical(dispatcher.combine(outputs[rank], received.handle), case.compute_combine(outputs, rank))
    assert_identical(dispatcher.combine(outputs[rank], handles[0]), with_old_weights)


@pytest.mark.ranks(2, timeout=60)
def test_strided_swapped_and_listed_operands_equal_contiguous_ones(comm):
    case, dispatcher = DispatchCase([6, 8]), moe.TokenDispatcher(comm, 6)
    x, ids, weights = case.get_inputs(comm.rank)
    for inputs in [
        map(np.asfortranarray, (x, ids, weights)),
        (array.astype(array.dtype.newbyteorder()) for array in (x, ids, weights)),
        (x, ids.tolist(), weights),
        *((x, ids.astype(dtype), weights) for dtype in (np.int8, np.uint8, np.int32, np.uint64)),
    ]:
        case.assert_dispatch(dispatcher.dispatch(*inputs), comm.rank)

    received = dispatcher.dispatch(x, ids)
    assert received.weights is received.scales is None
    outputs = case.create_expert_outputs(37, np.float32)
    expected = case.compute_combine(outputs, comm.rank, weighted=False)
    rows = outputs[comm.rank]
    for out in (np.empty_like(x), np.empty_like(x, order="F"), rows[: len(x)]):
        assert dispatcher.combine(rows, received.handle, out=out) is out
        assert_identical(out, expected)
    assert copy.deepcopy(dispatcher) is dispatcher
    for unpicklable in (dispatcher, received.handle):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(unpicklable)


@pytest.mark.ranks(2, timeout=60)
def test_async_calls_return_before_the_peer_calls_and_keep_their_order(comm, tmp_path):
    cases, rank = [DispatchCase([5, 900], seed=seed) for seed in range(2)], comm.rank
    dispatcher = moe.TokenDispatcher(comm, 6)
    directory = type(tmp_path)(comm.broadcast(np.array([str(tmp_path)], "U500"))[0])
    if rank == 1:
        wait_until((directory / "started").exists)
    works = [dispatcher.dispatch(*case.get_inputs(rank), async_op=True) for case in cases]
    if rank == 0:
        assert not works[0].is_completed()
        (directory / "started").touch()
    assert comm.all_reduce(np.ones(1, np.int32))[0] == 2
    for case, work in list(zip(cases, works, strict=True))[:: 1 - 2 * rank]:
        case.assert_dispatch(work.wait(), rank)

    outputs = cases[0].create_expert_outputs(3, np.float32)
    out = np.empty((len(cases[0].x[rank]), 3), np.float32)
    work = dispatcher.combine(outputs[rank], works[0].wait().handle, out=out, async_op=True)
    wait_until(work.is_completed)
    assert_identical(out, cases[0].compute_combine(outputs, rank))
    assert work.wait() is out

    x, ids, weights = cases[0].get_inputs(rank)
    with pytest.raises(ValueError, match="names expert 6"):
        dispatcher.dispatch(x, np.full((len(x), 1), 6) if rank else ids, async_op=True).wait()
    cases[0].assert_dispatch(dispatcher.dispatch(x, ids, weights), rank)


@pytest.mark.ranks(2, timeout=60)
def test_invalid_argument_raises_on_every_rank_and_leaves_the_group_usable(comm):
    case, dispatcher = DispatchCase([6, 8]), moe.TokenDispatcher(comm, 6)
    x, ids, weights = case.get_inputs(comm.rank)
    received = dispatcher.dispatch(x, ids, weights)
    rows, handle = received.tokens, received.handle
    foreign_handle = moe.TokenDispatcher(comm, 6).dispatch(x, ids).handle
    valid = {
        "dispatch": {"x": x, "expert_ids": ids, "weights": weights},
        "combine": {"expert_output": rows, "handle": handle},
    }

    def replace_token(token_ids):
        return {"expert_ids": np.vstack([ids[:3], [token_ids], ids[4:]])}

    reuse = {"expert_ids": None, "handle": handle}
    for name, error, message, change in [
        ("dispatch", ValueError, "token 3 names expert 6; ids run from 0 to 5", replace_token([0, 6, 1])),
        ("dispatch", ValueError, "token 3 names expert -2", replace_token([-2, 0, 1])),
        ("dispatch", ValueError, "token 3 names expert 1 more than once", replace_token([1, 0, 1])),
        ("dispatch", TypeError, "expert_ids must be integers", {"expert_ids": weights}),
        ("dispatch", ValueError, "expert_ids must have the shape", {"expert_ids": ids[0]}),
        ("dispatch", TypeError, "exactly one of expert_ids and handle", {"handle": handle}),
        ("dispatch", TypeError, "exactly one of expert_ids and handle", {"expert_ids": None}),
        ("dispatch", TypeError, "x must be an array", {"x": None}),
        ("dispatch", TypeError, "x must have an integer or floating-point dtype", {"x": x.astype(object)}),
        ("dispatch", ValueError, r"x must have the shape \[rows, width\]", {"x": x[None]}),
        ("dispatch", ValueError, "x has 7 rows, but expert_ids has 8", {"x": x[1:]}),
        ("dispatch", ValueError, "x has 7 rows", reuse | {"x": x[1:]}),
        ("dispatch", ValueError, r"weights must have the shape \[8, 3\]", {"weights": weights[:, 1:]}),
        ("dispatch", TypeError, "weights must be float32", {"weights": ids}),
        ("dispatch", ValueError, "scales has 2 rows", {"scales": np.ones(2)}),
        ("dispatch", ValueError, "scales must have the shape", {"scales": x[None]}),
        ("dispatch", ValueError, "layout must be 'expert_major' or 'flat'", {"layout": "dense"}),
        ("dispatch", ValueError, "layout is 'flat', but that of handle", reuse | {"layout": "flat"}),
        ("dispatch", ValueError, "alignment must be from 1", {"alignment": 0}),
        ("dispatch", ValueError, "alignment=2 needs layout", {"alignment": 2, "layout": "flat"}),
        ("combine", TypeError, "handle must be the .handle", {"handle": received}),
        ("combine", ValueError, "another TokenDispatcher", {"handle": foreign_handle}),
        ("combine", ValueError, r"expert_output has \d+ rows, but", {"expert_output": rows[1:]}),
        ("combine", TypeError, "expert_output must be float32", {"expert_output": rows.astype(np.int8)}),
        ("combine", ValueError, r"out must have the shape \[8, 37\]", {"out": x[1:]}),
        ("combine", TypeError, "out must have the dtype", {"out": x.astype(float)}),
        ("combine", TypeError, "out must be of the same kind", {"out": []}),
        ("combine", ValueError, "out is read-only", {"out": np.broadcast_to(x, x.shape)}),
    ]:
        with pytest.raises(error if comm.rank else ValueError, match=f"rank 1.*{message}"):
            getattr(dispatcher, name)(**valid[name] | (change if comm.rank else {}))
        case.assert_dispatch(dispatcher.dispatch(x, ids, weights), comm.rank)

    with pytest.raises(ValueError, match=r"num_experts \(5\) must be a multiple of the 2 ranks"):
        moe.TokenDispatcher(comm, 5)
    with pytest.raises(TypeError, match="comm must be a Communicator"):
        moe.TokenDispatcher(None, 6)


@pytest.mark.ranks(3, timeout=60)
def test_differing_calls_raise_on_every_rank_with_the_field_and_both_values(comm):
    case, dispatcher = DispatchCase([6, 0, 8]), moe.TokenDispatcher(comm, 9)
    x, ids, weights = case.get_inputs(comm.rank)
    first, second = (dispatcher.dispatch(x, ids, weights) for _ in range(2))

    def dispatch(x=x, ids=ids, weights=weights, dispatcher=dispatcher, **options):
        dispatcher.dispatch(x, ids, weights, **options)

    def combine(rows=first.tokens, handle=first.handle, **options):
        dispatcher.combine(rows, handle, **options)

    for message, call, change in [
        ("num_experts=9.*rank 2.*num_experts=12", dispatch, {"dispatcher": moe.TokenDispatcher(comm, 12)}),
        ("width=37.*rank 2.*width=36", dispatch, {"x": x[:, 1:]}),
        ("dtype=float32.*rank 2.*dtype=int32", dispatch, {"x": x.view(np.int32)}),
        ("layout=expert_major.*rank 2.*layout=flat", dispatch, {"layout": "flat"}),
        ("top_k=3.*rank 2.*top_k=2", dispatch, {"ids": ids[:, 1:], "weights": weights[:, 1:]}),
        ("weights=float32.*rank 2.*weights=None", dispatch, {"weights": None}),
        (r"scales=None.*rank 2.*scales=float32\[T, 3\]", dispatch, {"scales": weights}),
        (r"handle=None.*rank 2.*handle=\(from call", dispatch, {"ids": None, "handle": first.handle}),
        (r"handle=\(from call.*rank 2.*handle=\(from call", combine, {"handle": second.handle}),
        ("weighted=True.*rank 2.*weighted=False", combine, {"weighted": False}),
        ("dtype=float32.*rank 2.*dtype=float16", combine, {"rows": first.tokens.astype(np.float16)}),
    ]:
        with pytest.raises(ValueError, match=message):
            call(**(change if comm.rank == 2 else {}))
    with pytest.raises(ValueError, match="rank 0 called dispatch, but rank 2 called combine"):
        (combine if comm.rank == 2 else dispatch)()
    case.assert_dispatch(dispatcher.dispatch(x, ids, weights), comm.rank)

    if comm.rank == 2:
        comm.all_to_all_v(np.zeros(300, np.uint8), [100] * 3)
    else:
        with pytest.raises(aiv.MismatchError, match="rank 2 made another all-to-all call"):
            dispatch()


@pytest.mark.ranks(2, timeout=120)
def test_memory_is_flat_over_10000_steps_with_changing_token_counts(comm):
    random, dispatcher = np.random.default_rng(comm.rank), moe.TokenDispatcher(comm, 8)
    x, weights = np.ones((256, 256), np.float32), np.ones((256, 2), np.float32)
    ids, resident = random.random((256, 8)).argsort()[:, :2].copy(), []
    for step, count in enumerate(random.integers(0, 257, 10_000).tolist(), 1):
        received = dispatcher.dispatch(x[:count], ids[:count], weights[:count])
        dispatcher.combine(received.tokens, received.handle)
        if step in (2000, 10_000):
            resident.append(psutil.Process().memory_info().rss)
    assert resident[1] - resident[0] < 2 << 20


def test_buffer_cache_reuses_freed_blocks_and_never_live_ones():
    cache, byte = BufferCache.get_shared(), np.dtype(np.uint8)
    cache.trim()
    view = cache.allocate(byte, [1 << 20])[1:]
    address = view.ctypes.data - 1
    assert cache.allocate(byte, [1 << 20]).ctypes.data != address
    del view
    assert cache.allocate(byte, [900_000]).ctypes.data == address
    assert cache.allocate(byte, [200_000]).ctypes.data != address
    for _ in range(3000):
        cache.allocate(byte, [200_000])
    assert 200_000 <= cache.trim() < 250_000

    for size in range(1 << 20, 1 << 26, 1 << 19):
        cache.allocate(byte, [size])
    assert cache.trim() <= 1 << 26
    with pytest.raises(MemoryError):
        cache.allocate(byte, [1 << 60])
