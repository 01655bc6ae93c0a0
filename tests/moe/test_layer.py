"""`ExpertLayer` between real ranks, against single-process PyTorch autograd."""

import sys
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16

import pyhccl_aiv as aiv
from pyhccl_aiv import moe
from pyhccl_aiv.moe._execution import matmul
from tests.moe.moe_problems import TOLERANCES, Problem, Results


def generate_problems(size):
    random = np.random.default_rng(size)
    for seed, dtype in enumerate(TOLERANCES):
        for clamp in (None, 0.75):
            yield Problem(random.integers(1, 40, size).tolist(), dtype=dtype, clamp=clamp, top_k=3, seed=seed)
    for routing in ("even", "skewed", "masked", "all_masked", 0, -1):
        yield Problem([0, 129, 1, 300, 0, 128, 7, 64][-size:][::-1], routing=routing, local=3)
    yield Problem([9] * size, dtype=bfloat16, hidden=32, inner=16, routing="skewed")
    yield Problem([0] * size)
    yield Problem([0] * (size - 1) + [5])
    yield Problem([3] * size, top_k=0)
    yield Problem([9] * size, local=1, top_k=size, hidden=1, inner=1)
    yield Problem([2100] + [3] * (size - 1), routing="skewed", hidden=40, inner=33, clamp=1.5)


def run_problems(comm, problems):
    for problem in problems:
        problem.assert_matches(problem.run_layer(problem.create_layer(comm), comm.rank), comm.rank)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_outputs_and_gradients_match_pytorch(size):
    aiv.spawn(
        run_problems, size, [problem.compute_reference() for problem in generate_problems(size)], timeout=60
    )


def test_strict_mode_matches_pytorch(monkeypatch):
    monkeypatch.setenv("PYHCCL_AIV_MOCK_STRICT", "1")
    aiv.spawn(run_problems, 2, [problem.compute_reference() for problem in generate_problems(2)], timeout=60)


@pytest.mark.parametrize("choice", ["native", "float32"])
def test_either_bfloat16_matmul_matches_pytorch(monkeypatch, choice):
    monkeypatch.setenv("PYHCCL_AIV_BFLOAT16_MATMUL", choice)
    problem = Problem(
        [70, 3], dtype=bfloat16, routing="skewed", local=3, hidden=48, inner=16
    ).compute_reference()

    def main(comm):
        problem.w_up.flags.writeable = False
        problem.w_down = problem.w_down[:, ::-1].copy()[:, ::-1]
        run_problems(comm, [problem])
        backward = problem.create_layer(comm).vjp(*problem.get_inputs(comm.rank))[1]
        return backward.saved.u.dtype.name, "torch" in sys.modules

    expected = ("bfloat16", True) if choice == "native" else ("float32", False)
    assert aiv.spawn(main, 2, timeout=60) == [expected] * 2


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_matmul_follows_the_cpu_by_default(monkeypatch, has_instructions):
    monkeypatch.setattr(matmul, "has_bfloat16_instructions", lambda: has_instructions)
    monkeypatch.delenv("PYHCCL_AIV_BFLOAT16_MATMUL", raising=False)
    assert matmul.uses_native_bfloat16.__wrapped__() == has_instructions
    monkeypatch.setenv("PYHCCL_AIV_BFLOAT16_MATMUL", "fast")
    with pytest.raises(ValueError, match="must be auto, native or float32, not 'fast'"):
        matmul.uses_native_bfloat16.__wrapped__()


def test_expert_count_beyond_the_image_limit_matches_pytorch():
    assert moe.plan(tp=1, ep=2, seq_size=128, all_expert_num=600).list_exceeded_limits()
    aiv.spawn(run_problems, 2, [Problem([20, 7], local=300, top_k=8).compute_reference()], timeout=60)


def test_value_at_the_clamp_limit_keeps_its_gradient():
    problem = Problem([6], local=1, top_k=1, hidden=2, inner=1, clamp=1.0)
    problem.w_up[0] = np.eye(2)
    problem.x[:] = [[1, 1], [1, -1], [1.5, 1], [1, 1.5], [-200, 0.5], [200, -200]]
    aiv.spawn(run_problems, 1, [problem.compute_reference()])


def test_outstanding_backward_passes_run_in_any_shared_order():
    calls = [Problem(tokens, seed=seed) for seed, tokens in enumerate([[5, 200], [0, 3], [130, 0]])]
    for problem in calls:
        problem.w_up, problem.w_down = calls[0].w_up, calls[0].w_down
        problem.compute_reference()

    def main(comm):
        layer, passes = calls[0].create_layer(comm), []
        for problem in calls:
            inputs = problem.get_inputs(comm.rank)
            passes.append(layer.vjp(*inputs))
            for array in inputs:
                array[...] = 0
        for index in (1, 2, 0, 1):
            problem, (y, backward) = calls[index], passes[index]
            problem.assert_matches(
                Results(y, *backward(problem.dy[problem.get_token_slice(comm.rank)])), comm.rank
            )
        with pytest.raises(ValueError, match="forward_pass must be the same"):
            passes[comm.rank][1](passes[comm.rank][0])

    aiv.spawn(main, 2, timeout=60)


@pytest.fixture(scope="module")
def problem():
    return Problem([6, 8]).compute_reference()


@pytest.mark.ranks(2, timeout=60)
def test_other_dtypes_strides_and_batch_shapes_give_the_same_output(comm, problem):
    layer, (x, ids, weights) = problem.create_layer(comm), problem.get_inputs(comm.rank)
    y = layer(x, ids, weights)
    for dtype in (np.int8, np.uint8, np.int32, np.uint64):
        assert np.array_equal(layer(x, ids.astype(dtype), weights), y)
    assert np.array_equal(layer(*map(np.asfortranarray, (x, ids, weights))), y)
    assert np.array_equal(layer(x[::-1], ids[::-1], weights[::-1])[::-1].round(4), y.round(4))
    assert np.allclose(layer(x, ids.tolist(), weights.tolist()), y, atol=1e-6)
    batches = [array.reshape(2, -1, array.shape[1]) for array in (x, ids, weights)]
    assert np.array_equal(layer(*batches), y.reshape(batches[0].shape))

    narrow, backward = layer.vjp(x.astype(bfloat16), ids, weights)
    assert np.allclose(narrow.astype(np.float32), y, atol=0.05)
    assert [array.dtype for array in (narrow, *backward(y))] == [bfloat16] * 2 + [np.float32] * 3

    layer.w_up = np.ascontiguousarray(layer.w_up.swapaxes(1, 2)).swapaxes(1, 2)
    layer.w_down *= 2
    assert np.allclose(layer(x, ids, weights), 2 * y, atol=1e-5)


@pytest.mark.ranks(2, timeout=60)
def test_nan_affects_only_its_token(comm, problem):
    layer, (x, ids, weights) = problem.create_layer(comm), problem.get_inputs(comm.rank)
    ids[2, 1] = -1
    y = layer(x, ids, weights)
    x[0, 0], weights[2, 1] = np.nan, np.inf
    with_nan = layer(x, ids, weights)
    assert np.isnan(with_nan[0]).all()
    assert np.array_equal(with_nan[1:], y[1:])


@pytest.mark.ranks(2, timeout=60)
def test_invalid_call_raises_on_every_rank_and_leaves_the_layer_usable(comm, problem):
    layer, valid = problem.create_layer(comm), problem.get_inputs(comm.rank)
    x, ids, weights = valid

    def with_row(row):
        return x, np.vstack([ids[:3], [row], ids[4:]]), weights

    for error, message, arguments in [
        (ValueError, "token 3 names expert 4; ids run from 0 to 3", with_row([0, 4])),
        (ValueError, "token 3 names expert -2", with_row([-2, 1])),
        (ValueError, "token 3 names expert 1 more than once", with_row([1, 1])),
        (TypeError, "expert_ids must be integers, not float32", (x, weights, ids.astype(float))),
        (TypeError, "x must be float32, float64, float16 or bfloat16", (x.astype(int), ids, weights)),
        (TypeError, "x must be an array", (None, ids, weights)),
        (ValueError, r"x must have the shape \[tokens, 12\]", (x[:, 1:], ids, weights)),
        (ValueError, "expert_ids must have the shape", (x, ids[1:], weights)),
        (ValueError, "expert_ids must have the shape", (x, ids[:, 0], weights[:, 0])),
        (ValueError, "weights must have the shape of expert_ids", (x, ids, weights[:, 1:])),
    ]:
        with pytest.raises(error if comm.rank else ValueError, match=message) as caught:
            layer(*(arguments if comm.rank else valid))
        assert ("rank 1 rejected" in str(caught.value)) == (comm.rank == 0)
        problem.assert_matches(problem.run_layer(layer, comm.rank), comm.rank)

    y, backward = layer.vjp(*valid)
    with pytest.raises(ValueError, match="dy must have the shape of y"):
        backward(y[comm.rank :])


@pytest.mark.ranks(2, timeout=60)
def test_differing_layers_raise_with_the_field_and_both_values(comm, problem):
    for message, options in [
        ("local_experts=2, but rank 1 with local_experts=3", {"local": 3}),
        ("hidden_size=12, but rank 1 with hidden_size=8", {"hidden": 8}),
        ("intermediate_size=5, but", {"inner": 8}),
        ("dtype=float32, but rank 1 with dtype=float16", {"dtype": np.float16}),
        ("clamp_limit=None, but rank 1 with clamp_limit=7.0", {"clamp": 7}),
    ]:
        local = Problem([4, 4], **(options if comm.rank else {}))
        with pytest.raises(ValueError, match=f"rank 0 called ExpertLayer with {message}"):
            local.run_layer(local.create_layer(comm), comm.rank)

    layers = [problem.create_layer(comm), problem.create_layer(comm)]
    for layer in layers:
        problem.assert_matches(problem.run_layer(layer, comm.rank), comm.rank)
    with pytest.raises(ValueError, match="layer must be the same"):
        problem.run_layer(layers[comm.rank], comm.rank)

    with pytest.raises(ValueError, match=r"not \[4, 5, 12\] and \[4, 12, 10\]"):
        moe.ExpertLayer(comm, problem.w_down, problem.w_up)
    with pytest.raises(ValueError, match="clamp_limit must be"):
        moe.ExpertLayer(comm, problem.w_up, problem.w_down, clamp_limit=0)
    with pytest.raises(TypeError, match="comm must be a Communicator"):
        moe.ExpertLayer(None, problem.w_up, problem.w_down)


def test_failure_within_a_pass_raises_on_the_peers(problem):
    def main(comm):
        def raise_memory_error(*_):
            raise MemoryError("cannot allocate the rows")

        layer = problem.create_layer(comm)
        if comm.rank == 1:
            comm.empty = raise_memory_error
        with pytest.raises(MemoryError if comm.rank else aiv.PeerLostError, match="cannot allocate the rows"):
            layer(*problem.get_inputs(comm.rank))

    aiv.spawn(main, 2, timeout=60)


def test_memory_follows_the_rows_and_stays_within_memory_needs(monkeypatch):
    monkeypatch.setenv("PYHCCL_AIV_BFLOAT16_MATMUL", "float32")
    topology = {"all_expert_num": 4, "top_k": 2, "hidden_size": 256, "intermediate_size": 64}
    needs = moe.memory_needs(ep=2, tokens=1024, dtype="bf16", **topology)
    assert (needs.received_rows, needs.receive_bytes, needs.buffer_size) == (4096, 2 << 20, 1 << 20)

    def main(comm):
        problem = Problem([1024, 1024], hidden=256, inner=64, dtype=bfloat16)
        layer, (x, ids, weights) = problem.create_layer(comm), problem.get_inputs(comm.rank)
        ids[:] = [0, 1]
        layer.vjp(x, ids, weights)[1](x)
        pooled, empty = [], comm.empty
        comm.empty = lambda *arguments: pooled.append(empty(*arguments)) or pooled[-1]
        tracemalloc.start()
        _, backward = layer.vjp(x, ids, weights)
        unpooled = tracemalloc.get_traced_memory()[1]
        saved = sum(array.nbytes for array in backward.saved if any(array is each for each in pooled))
        return sum(array.nbytes for array in pooled), saved, unpooled

    busy, idle = aiv.spawn(main, 2, buffer_size=needs.buffer_size, timeout=60)
    assert busy[:2] == (needs.pass_bytes, needs.saved_bytes)
    assert idle[0] == 2 * 2048 * 512
    assert idle[2] < needs.receive_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [({"ep": 3}, "all_expert_num"), ({"tokens": 0}, "tokens"), ({"dtype": "int8"}, "dtype must be")],
)
def test_memory_needs_rejects_an_invalid_topology(change, message):
    topology = {
        "ep": 2,
        "tokens": 8,
        "all_expert_num": 4,
        "top_k": 2,
        "hidden_size": 8,
        "intermediate_size": 8,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        moe.memory_needs(**topology | change)
