"""The reductions against NumPy, bit for bit, on every instruction set that this CPU has.

`make test-arm` runs the same tests on an emulated aarch64, by setting REDUCTION_DRIVER to a command.
"""

import contextlib
import functools
import os
import shlex
import struct
import subprocess
import sysconfig
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

TEST_DIRECTORY = Path(__file__).parent
# In the order of HCCL's enums.
DTYPES = [np.dtype(t) for t in ("i1", "i2", "i4", "f2", "f4", "i8", "u8", "u1", "u2", "u4", "f8")]
DTYPES.append(np.dtype(ml_dtypes.bfloat16))
OPS = ["sum", "prod", "max", "min"]
ORDERS = ["ranks", "adjacent_tree", "halving_tree"]
FLOATS = [dtype for dtype in DTYPES if dtype.kind not in "iu"]
SHORT_FLOATS = [dtype for dtype in FLOATS if dtype.itemsize == 2]


def view_bits(values):
    return values.view(f"u{values.itemsize}")


def combine(op, a, b):
    with np.errstate(all="ignore"):
        result = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[op](a, b)
        if op in ("max", "min"):  # NumPy leaves the order of -0 and +0 open.
            tie = view_bits(a) & view_bits(b) if op == "max" else view_bits(a) | view_bits(b)
            result = np.where(a == b, tie, view_bits(result)).view(a.dtype)
    return result


def reduce_reference(op, sources, order="ranks"):
    if len(sources) == 1:
        return sources[0]
    if order == "ranks":
        return functools.reduce(functools.partial(combine, op), sources)
    if order == "halving_tree":
        halves = sources[0::2], sources[1::2]
    else:
        split = 1 << (len(sources) - 1).bit_length() - 1
        halves = sources[:split], sources[split:]
    return combine(op, *(reduce_reference(op, half, order) for half in halves))


def is_nan(values):
    with np.errstate(invalid="ignore"):
        return values != values


def list_special_values(dtype):
    if dtype not in FLOATS:
        info = np.iinfo(dtype)
        return np.array([0, 1, 2, info.max, info.max - 1, info.max // 2 + 1, info.min, info.min + 1], dtype)
    info = ml_dtypes.finfo(dtype)
    values = [0, 1, 0.5, 3, info.eps, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan]
    centres = view_bits(np.array(values, dtype))
    one = centres.dtype.type(1)
    nearby = np.concatenate([centres, centres + one, centres - one])  # With signalling NaNs among them.
    return np.concatenate([nearby, nearby ^ one << 8 * dtype.itemsize - 1]).view(dtype)


def draw_values(dtype, shape, seed=0):
    """Any bit patterns, mixed with values close enough in size for every step to round."""
    rng = np.random.default_rng(seed)
    arbitrary = np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    if dtype not in FLOATS:
        return arbitrary
    near_one = (rng.uniform(0.7, 1.35, shape) * rng.choice([-1, 1], shape)).astype(dtype)
    return np.where(rng.random(shape[-1]) < 0.3, view_bits(arbitrary), view_bits(near_one)).view(dtype)


class Drivers:
    """Sends each request to one driver per instruction set, and asserts that their results are identical."""

    def __init__(self, processes):
        self.processes = processes

    def run(self, sources, op="sum", order="ranks", output_index=-1, slack=0, non_default_mode=False):
        sources = np.asarray(sources)
        kind = DTYPES.index(sources.dtype), 0 if op == "avg" else OPS.index(op), ORDERS.index(order)
        request = struct.pack("9q", *kind, *sources.shape, op == "avg", output_index, slack, non_default_mode)
        answers = {}
        for name, process in self.processes.items():
            process.stdin.write(request + sources.tobytes())
            process.stdin.flush()
            answers[name] = np.frombuffer(process.stdout.read(sources[0].nbytes), sources.dtype)
            np.testing.assert_array_equal(
                view_bits(answers[name]), view_bits(answers["baseline"]), err_msg=name
            )
        return answers["baseline"]

    def check(self, sources, op, order="ranks", **options):
        assert_same(self.run(sources, op, order, **options), reduce_reference(op, sources, order))


def assert_same(actual, expected):
    np.testing.assert_array_equal(is_nan(actual), is_nan(expected))
    np.testing.assert_array_equal(view_bits(actual)[~is_nan(actual)], view_bits(expected)[~is_nan(expected)])


@pytest.fixture(scope="module")
def command():
    if "REDUCTION_DRIVER" in os.environ:
        return shlex.split(os.environ["REDUCTION_DRIVER"])
    build = TEST_DIRECTORY.parents[2] / "build" / "reduction-driver"
    cmake = Path(sysconfig.get_path("scripts")) / "cmake"
    subprocess.run([cmake, "-S", TEST_DIRECTORY, "-B", build, "-DCMAKE_BUILD_TYPE=Release"], check=True)
    subprocess.run([cmake, "--build", build, "--parallel", "2"], check=True)
    return [build / "driver"]


@pytest.fixture(scope="module")
def listing(command):
    return subprocess.check_output(command, text=True).splitlines()


@pytest.fixture(scope="module")
def drivers(command, listing):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        names = [line.split()[0] for line in listing]
        processes = {name: stack.enter_context(subprocess.Popen([*command, name], **pipes)) for name in names}
        yield Drivers(processes)
    assert [process.returncode for process in processes.values()] == [0] * len(names)


def test_the_widest_instruction_set_is_the_default(listing):
    flags = set() if "REDUCTION_DRIVER" in os.environ else set(Path("/proc/cpuinfo").read_text().split())
    required_flags = {
        "baseline": set(),
        "avx2": {"avx2", "f16c"},
        "avx512": {"avx512bw", "avx512dq", "avx512vl"},
    }
    *narrower, widest = [name for name, needed in required_flags.items() if needed <= flags]
    assert listing == [*narrower, f"{widest} default"]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
class TestEveryTypeAndOp:
    def test_every_pair_of_special_values(self, drivers, dtype, op):
        values = list_special_values(dtype)
        drivers.check([np.repeat(values, len(values)), np.tile(values, len(values))], op)

    def test_each_step_rounds_in_the_given_order(self, drivers, dtype, op):
        for order in ORDERS:
            for count in (1, 2, 3, 6, 17):
                drivers.check(draw_values(dtype, (count, 1500), seed=count), op, order)

    def test_bits_depend_on_neither_position_nor_count_nor_alignment(self, drivers, dtype, op):
        sources = draw_values(dtype, (3, 4500))
        sources = np.concatenate([np.resize(list_special_values(dtype), (3, 67)), sources], axis=1)
        whole = drivers.run(sources, op)
        for start, count in enumerate([0, 1, 3, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 255, 257, 4400, 4401]):
            for slack in (0, start):
                part = drivers.run(
                    sources[:, start : start + count], op, slack=slack, output_index=start % 4 - 1
                )
                np.testing.assert_array_equal(view_bits(part), view_bits(whole[start : start + count]))


@pytest.mark.parametrize("order", ORDERS)
def test_any_source_may_be_the_output(drivers, order):
    sources = draw_values(np.dtype("f4"), (7, 5001))
    for source in range(len(sources)):
        drivers.check(sources, "sum", order, output_index=source)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("count", [33, 511, 768])
def test_many_sources(drivers, count, order):
    drivers.check(draw_values(np.dtype("f2"), (count, 101)), "sum", order, output_index=count - 1)


def test_trees_match_the_device_orders(drivers):
    x = sources = draw_values(np.dtype("f2"), (6, 500))
    with np.errstate(all="ignore"):
        adjacent = ((x[0] + x[1]) + (x[2] + x[3])) + (x[4] + x[5])
        halving = ((x[0] + x[4]) + x[2]) + ((x[1] + x[5]) + x[3])
    assert_same(drivers.run(sources, order="adjacent_tree"), adjacent)
    assert_same(drivers.run(sources, order="halving_tree"), halving)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", SHORT_FLOATS, ids=str)
def test_every_16_bit_float(drivers, dtype, op):
    every = np.arange(1 << 16, dtype="u2")
    partners = [every, np.roll(every, 1), np.roll(every, 1500), np.random.default_rng(0).permutation(every)]
    drivers.check(np.stack([np.tile(every, len(partners)), np.concatenate(partners)]).view(dtype), op)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_arithmetic_yields_the_canonical_nan(drivers, dtype):
    nan = np.array([np.nan], dtype)
    other_nan = (~np.zeros_like(view_bits(nan))).view(dtype)
    a, b = np.array([np.inf, 1, 0], dtype), np.array([-np.inf, 0, np.inf], dtype)
    b[1:2] = other_nan
    assert (view_bits(drivers.run([a, b], "sum"))[:2] == view_bits(nan)).all()
    assert (view_bits(drivers.run([a, b], "prod"))[1:] == view_bits(nan)).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_thread_float_mode_does_not_affect_the_result(drivers, dtype):
    values = list_special_values(dtype)
    for op in ("sum", "prod"):
        drivers.check(
            [np.repeat(values, len(values)), np.tile(values, len(values))], op, non_default_mode=True
        )
    pairs = [np.repeat(values, len(values)), np.tile(values, len(values))]
    assert_same(drivers.run(pairs, "avg", non_default_mode=True), drivers.run(pairs, "avg"))


@pytest.mark.parametrize("count", [1, 2, 3, 7, 64, 767])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
class TestAverage:
    def test_adds_in_the_wide_type_and_scales_only_on_overflow(self, drivers, dtype, count):
        special = np.random.default_rng(count).choice(list_special_values(dtype), (count, 200))
        sources = np.concatenate([draw_values(dtype, (count, 333)), special], axis=1)
        with np.errstate(all="ignore"):
            wide = sources.astype("f8" if dtype == "f8" else "f4")
            mean = functools.reduce(np.add, wide) / count
            scaled_mean = functools.reduce(np.add, wide / 1024) / count * 1024
            expected = np.where(np.isfinite(mean), mean, scaled_mean).astype(dtype)
        assert_same(drivers.run(sources, "avg", output_index=count - 1), expected)

    def test_extreme_values_average_to_themselves(self, drivers, dtype, count):
        info = ml_dtypes.finfo(dtype)
        values = np.resize(np.array([info.max, -info.max, info.smallest_subnormal, -0.0], dtype), 301)
        result = drivers.run([values] * count, "avg")
        tolerance = 0 if dtype in SHORT_FLOATS else count * float(info.eps)
        np.testing.assert_allclose(result.astype("f8"), values.astype("f8"), rtol=tolerance)
        np.testing.assert_array_equal(np.signbit(result.astype("f8")), np.signbit(values.astype("f8")))
