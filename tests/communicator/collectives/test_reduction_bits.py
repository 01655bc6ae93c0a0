"""Reductions give the stated bits, whichever launches compute them."""

import functools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyhccl_aiv as aiv
from tests.communicator.collectives.reference import UFUNCS

FLOATS = ["float16", "bfloat16", "float32", "float64", "complex64", "float8_e5m2"]
COMPLEX_NAMES = {
    "float16": "complex32",
    "bfloat16": "bcomplex32",
    "float32": "complex64",
    "float64": "complex128",
    "longdouble": "clongdouble",
}


def reduce_in_rank_order(f, x):
    return functools.reduce(f, x)


def reduce_adjacent_tree(f, x):
    return f(f(f(x[0], x[1]), f(x[2], x[3])), f(x[4], x[5]))


def reduce_halving_tree(f, x):
    return f(f(f(x[0], x[4]), x[2]), f(f(x[1], x[5]), x[3]))


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, reduce_in_rank_order),
        ({"servers": 2}, reduce_in_rank_order),
        ({"deterministic": True}, reduce_adjacent_tree),
        ({"deterministic": True, "device": "910_93"}, reduce_halving_tree),
        ({"deterministic": True, "servers": 2}, reduce_halving_tree),
    ],
    ids=["default", "superpod", "910B-tree", "910_93-tree", "superpod-tree"],
)
def test_the_order_is_the_same_on_every_rank_and_at_every_length(options, order):
    def body(comm):
        random = np.random.default_rng(7)
        for dtype in FLOATS:
            pattern = (random.standard_normal((6, 96)) * 2.0 ** random.integers(-2, 3, (6, 96))).astype(dtype)
            if dtype == "complex64":
                pattern *= 1 + 0.3j
            for op in ("sum", "prod"):
                expected = order(UFUNCS[op], pattern)
                others = {reduce_in_rank_order, reduce_adjacent_tree, reduce_halving_tree} - {order}
                assert all(other(UFUNCS[op], pattern).tobytes() != expected.tobytes() for other in others)
                longest = [2_200_002] if (dtype, op) == ("float32", "sum") else []
                for length in (6, 18, 96, 40_002, *longest):
                    x, whole = np.resize(pattern[comm.rank], length), np.resize(expected, length)
                    counts = [1, 0, length - 4, 1, 1, 1]
                    assert comm.all_reduce(x, op).tobytes() == whole.tobytes()
                    assert comm.reduce_scatter(x, op).tobytes() == np.split(whole, 6)[comm.rank].tobytes()
                    local_block = np.split(whole, np.cumsum(counts))[comm.rank]
                    assert comm.reduce_scatter_v(x, counts, op).tobytes() == local_block.tobytes()
                for index in range(8):
                    x = pattern[comm.rank, index : index + 1].copy()
                    assert comm.all_reduce(x, op, out=x).tobytes() == expected[index].tobytes()

    aiv.spawn(body, 6, timeout=60, **options)


def test_special_values_match_numpy_on_every_rank(spawn):
    def body(comm):
        np.seterr(all="ignore")
        for dtype in ("float16", "bfloat16", "float32", "float64", "float8_e5m2"):
            info = ml_dtypes.finfo(dtype)
            tiny, huge = float(info.smallest_subnormal), float(info.max)
            special = np.array([np.nan, np.inf, -np.inf, tiny, -3 * tiny, huge, -huge, 0.5]).astype(dtype)
            xs = [grid.ravel() for grid in np.meshgrid(special, special, special)]
            for op, step in UFUNCS.items():
                result = comm.all_reduce(xs[comm.rank], op)
                assert_array_equal(result.astype(float), functools.reduce(step, xs).astype(float))
                assert len({row.tobytes() for row in comm.all_gather(result[None])}) == 1
            assert np.signbit(comm.all_reduce(np.array([-0.0]).astype(dtype)).astype(float))

    spawn(body, 3)


def test_integers_wrap_and_booleans_are_logical(spawn):
    def body(comm):
        for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"):
            info = np.iinfo(dtype)
            edges = [info.max, info.min, info.max // 2 + 1, 3]
            x = np.array(edges, dtype)

            def wrap_around(values, info=info):
                return [(value - info.min) % 2**info.bits + info.min for value in values]

            assert comm.all_reduce(x).tolist() == wrap_around(3 * edge for edge in edges)
            assert comm.all_reduce(x, "prod").tolist() == wrap_around(edge**3 for edge in edges)
            assert comm.all_reduce(np.roll(x, comm.rank), "max")[:3].tolist() == [info.max] * 3
        votes = np.array([False, comm.rank == 1, True])
        for op, expected in {"sum": True, "max": True, "prod": False, "min": False}.items():
            assert comm.all_reduce(votes, op).tolist() == [False, expected, True]

    spawn(body, 3)


def compute_averages(comm, x):
    """Returns the average from each reducing collective. The length of `x` is a multiple of 3."""
    in_place, counts = x.copy(), [1, 0, len(x) - 1]
    return [
        comm.all_reduce(x, "avg"),
        comm.all_reduce(in_place, "avg", out=in_place),
        comm.all_gather(comm.reduce_scatter(x, "avg")),
        comm.all_gather_v(comm.reduce_scatter_v(x, counts, "avg")),
    ]


def test_float_average_is_correct_wherever_the_mean_fits(spawn):
    def body(comm):
        narrow_names = [name for name in dir(ml_dtypes) if name.startswith("float")]
        for name in ["float16", "bfloat16", "float32", "float64", "longdouble", *narrow_names]:
            dtype = np.dtype(name)
            info = ml_dtypes.finfo(dtype)
            huge, tiny = info.max, info.smallest_subnormal
            columns = [[huge] * 3, [tiny] * 3, [huge, huge, info.min], [tiny, huge, tiny], [1, 2, 4]]
            xs = np.array([*columns, [info.min, info.min, 1]], dtype).T.copy()
            exact = xs.astype(np.longdouble if dtype.itemsize > 4 else float)
            expected = np.where(
                abs(exact).max(0) > 8, (exact / 4).sum(0) / 3 * 4, exact.clip(-8, 8).sum(0) / 3
            )
            for length in (6, 60_000):
                x = np.resize(xs[comm.rank], length)
                results = compute_averages(comm, x)
                if complex_name := COMPLEX_NAMES.get(name):
                    pairs = compute_averages(comm, x.view(complex_name))
                    results += [result.view(dtype) for result in pairs]
                error = abs(results[0][:6].astype(exact.dtype) - expected)
                assert (error <= abs(expected) * float(info.eps)).all(), name
                assert {result.tobytes() for result in results} == {
                    np.resize(results[0][:6], length).tobytes()
                }
                assert len({row.tobytes() for row in comm.all_gather(results[0][None])}) == 1

    spawn(body, 3)


def test_average_does_not_round_partial_sums_to_a_narrow_type():
    def body(comm):
        return [
            float(comm.all_reduce(np.ones(1, name), "avg")[0]) for name in ("float4_e2m1fn", "float8_e5m2")
        ]

    assert aiv.spawn(body, 10, timeout=60) == [[1, 1]] * 10


def test_integer_average_is_exact_and_rounded_down(spawn):
    def body(comm):
        for dtype in ("int8", "int32", "int64", "uint64"):
            info = np.iinfo(dtype)
            xs = [[info.max - rank, info.min + rank**2, rank // 2] for rank in range(3)]
            expected = [Fraction(sum(column), 3).__floor__() for column in zip(*xs, strict=True)]
            assert comm.all_reduce(np.array(xs[comm.rank], dtype), "avg").tolist() == expected
        with pytest.raises(TypeError, match="cannot average dtype bool"):
            comm.all_reduce(np.ones(1, bool), "avg")

    spawn(body, 3)
