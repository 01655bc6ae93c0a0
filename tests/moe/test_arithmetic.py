"""The native row kernels at the limits of their types, for each instruction set, against NumPy."""

from itertools import product

import numpy as np
import pytest
from ml_dtypes import bfloat16

from pyhccl_aiv._native import moe as native
from pyhccl_aiv.moe._dispatch.operands import FLOAT_TYPES
from pyhccl_aiv.moe._execution.matmul import multiply_matrices


@pytest.fixture(params=native.get_instruction_sets())
def instruction_set(request):
    native.set_instruction_set(request.param)
    yield
    native.set_instruction_set(native.get_instruction_sets()[-1])


def convert(values, dtype):
    out = np.empty((1, len(values)), dtype)
    native.convert_rows(values[None], out)
    return out[0]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@np.errstate(all="ignore")
def test_16_bit_types_widen_exactly_and_round_to_nearest_even(instruction_set, dtype):
    every = np.arange(1, 1 << 16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    np.testing.assert_array_equal(convert(every, np.float32), wide)
    np.testing.assert_array_equal(convert(every, np.float64), wide)

    ties = wide[1:] / 2 + wide[:-1] / 2
    noise = np.random.default_rng(0).integers(1 << 32, size=100_001, dtype=np.uint32).view(np.float32)
    values = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), noise])
    np.testing.assert_array_equal(convert(values, dtype).astype(float), values.astype(dtype).astype(float))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@np.errstate(all="ignore")
def test_weighted_sum_equals_numpy_bit_for_bit_at_any_width(instruction_set, dtype):
    random, compute_type = np.random.default_rng(0), np.promote_types(dtype, np.float32)
    permutation = native.Permutation(np.array([[2, 0, 1]]), 3)
    payload_nan = np.uint32(0x7FFFFFFF).view(np.float32)
    for width, last_weight in product([1, 7, 31, 64, 129, 300], [0.3, payload_nan]):
        rows = (random.standard_normal((3, width)) * 10.0 ** random.integers(-6, 5, width)).astype(dtype)
        rows[0, width // 2 :: 50], rows[1, 1::70] = np.inf, np.nan
        weights, out = np.array([[1.7, -0.9, last_weight]], np.float32), np.empty((1, width), dtype)
        permutation.unpermute(rows, out, weights)
        terms = rows[[2, 0, 1]].astype(compute_type) * weights.T
        expected = (terms[0] + terms[1] + terms[2]).astype(dtype)
        np.testing.assert_array_equal(out[0].astype(float), expected.astype(float))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_dot_product_has_one_summation_order(instruction_set, dtype):
    random, permutation = np.random.default_rng(0), native.Permutation(np.array([[0]]), 1)
    for width in (1, 31, 32, 1000):
        left, right = random.standard_normal((2, 1, width)).astype(dtype)
        permutation.compute_dot_products(left, right, out := np.empty((1, 1)))
        products = np.multiply(left[0], right[0], dtype=np.promote_types(dtype, np.float32))
        sums = sum(np.pad(products, (0, -width % 32)).reshape(-1, 32))
        while len(sums) > 1:
            sums = np.add(*np.split(sums, 2))
        assert out[0, 0] == sums[0]


@np.errstate(all="ignore")
def test_float32_swiglu_is_accurate_over_its_whole_range(instruction_set):
    gate = np.concatenate(
        [np.linspace(-120, 120, 200_001), [1e30, -1e30, 1e-30, np.inf, np.nan]], dtype=np.float32
    )
    u, ones = np.stack([gate, np.ones_like(gate)]).reshape(1, -1), np.ones((1, len(gate)), np.float32)
    a, du = np.empty_like(ones), np.empty_like(u)
    native.compute_swiglu(u, a, None)
    native.compute_swiglu_gradient(ones, u, du, None)

    sigmoid = 1 / (1 + np.exp(-gate.astype(float)))
    d_gate, d_up = du.reshape(2, -1)
    np.testing.assert_allclose(a[0], gate * sigmoid, rtol=4e-7, atol=1e-35)
    np.testing.assert_allclose(d_gate, sigmoid * (1 + gate * (1 - sigmoid)), rtol=0, atol=2e-6)
    np.testing.assert_array_equal(d_up, a[0])


@pytest.mark.parametrize("shape", [(3, 17, 5), (1, 4, 1), (4, 1, 3), (0, 4, 3), (3, 0, 2)])
def test_matmul_is_exact_for_any_dtypes_and_strides(shape):
    """The values are small integers, so that every type holds the exact result."""
    random = np.random.default_rng(0)
    left, right = random.integers(-3, 4, shape[:2]), random.integers(-3, 4, shape[1:])
    layouts = [np.ascontiguousarray, np.asfortranarray, lambda array: array.repeat(2, axis=1)[:, ::2]]
    for left_type, right_type, out_type, lay_out in product(*[FLOAT_TYPES] * 3, layouts):
        out = np.full(shape[::2], np.nan, out_type)
        multiply_matrices(lay_out(left.astype(left_type)), lay_out(right.astype(right_type)), out)
        assert out.tolist() == (left @ right).tolist()


@pytest.mark.parametrize("row_count", [*range(1, 14), 64, 65])
def test_matmul_with_bfloat16_weights_and_few_rows_is_exact(row_count):
    random = np.random.default_rng(row_count)
    rows, gradients = random.integers(-2, 3, (row_count, 48)), random.integers(-2, 3, (row_count, 32))
    weights = random.integers(-2, 3, (48, 32))
    for dtype in (np.float32, bfloat16):
        x, dy, w = rows.astype(dtype), gradients.astype(np.float32), weights.astype(bfloat16)
        for left, right, out_type in [(x, w, np.float32), (dy, w.T, dtype), (x.T, dy, bfloat16)]:
            out = np.full((len(left), right.shape[1]), np.nan, out_type)
            multiply_matrices(left, right, out)
            assert out.tolist() == (left.astype(int) @ right.astype(int)).tolist()


def test_arrays_of_the_wrong_shape_or_layout_are_rejected():
    permutation, rows = native.Permutation(np.array([[0, 1], [1, -1]]), 2), np.zeros((3, 4))
    for message, function, arguments in [
        (r"rows must have the shape \[3, 4\]", permutation.unpermute, (rows[:2], rows[:2], None)),
        (r"tokens must have the shape \[2, 4\]", permutation.permute, (rows[:1], rows, None)),
        (r"weights must have the shape \[2, 2\]", permutation.compute_dot_products, (rows, rows[:2], rows)),
        (r"u must have the shape \[3, 8\]", native.compute_swiglu, (rows, rows, None)),
        (r"out must have the shape \[3, 4\]", native.convert_rows, (rows, rows[:2])),
        ("C-contiguous", native.compute_swiglu, (rows, rows[:, :2], None)),
        ("read-only", native.compute_swiglu, (rows, np.frombuffer(bytes(48)).reshape(3, 2), None)),
        ("names expert 18446744073709551615", native.Permutation, (np.array([[-1]]).astype(np.uint64), 2)),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
