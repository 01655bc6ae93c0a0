"""Array kinds, layouts and dtypes, as input and as output."""

import abc
import array
import ctypes
import gc
import inspect
import pickle
import subprocess
import sys
import typing
import warnings

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyhccl_aiv as aiv


class OnlyDlpack:
    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)


class OldDlpack(OnlyDlpack):
    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


def misalign(values):
    view = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


LAYOUTS = [
    np.asfortranarray,
    lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    lambda values: values[::-1].copy()[::-1],
    lambda values: values.astype(values.dtype.newbyteorder()),
    misalign,
    lambda values: memoryview(values.copy()),
    lambda values: memoryview(np.asfortranarray(values)),
    lambda values: OnlyDlpack(np.asfortranarray(values)),
    lambda values: OldDlpack(values.copy()),
    lambda values: values.copy().view(np.recarray),
]


def read_values(given):
    return np.asarray(getattr(given, "source", given))


def create_rows(rank):
    return np.arange(12, dtype=np.int32).reshape(4, 3) + 100 * rank


def test_layouts_as_input_and_output(spawn):
    def body(comm):
        local, total = create_rows(comm.rank), create_rows(0) + create_rows(1)
        for convert in LAYOUTS:
            assert_array_equal(comm.all_reduce(convert(local)), total, strict=True)
            for async_op in (False, True):
                out = convert(np.zeros_like(local))
                result = comm.all_reduce(convert(local), out=out, async_op=async_op)
                assert (result.wait() if async_op else result) is out
                assert_array_equal(read_values(out), total)
            x = convert(local)
            assert_array_equal(read_values(comm.broadcast(x, 1)), create_rows(1))
            assert_array_equal(read_values(comm.all_reduce(x, out=x)), 2 * create_rows(1))
        expanded = np.broadcast_to(np.float32(comm.rank), (2, 2))
        assert comm.all_gather(expanded).tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]

    spawn(body, 2)


def test_buffers_scalars_and_uncommon_dtypes(spawn):
    def body(comm):
        me = comm.rank
        assert comm.all_gather_v(b"ab" * me + b"c").tobytes() == b"cabc"
        assert comm.broadcast(bytearray([me] * 3), 1) == b"\1\1\1"
        assert comm.broadcast(b"root" if me == 0 else bytearray(4)) == b"root"
        numbers = array.array("d", [me, 2])
        assert comm.all_reduce(numbers, out=numbers).tolist() == [1, 4]
        assert comm.all_reduce((ctypes.c_int16 * 2)(me, 5)).tolist() == [1, 10]

        assert_array_equal(comm.all_reduce(np.float32(me + 1)), np.array(3, np.float32), strict=True)
        assert comm.all_gather(np.array(me)).tolist() == [0, 1]
        assert comm.broadcast(np.array(me), 1) == 1
        assert comm.all_to_all_v(np.zeros((3, 0, 2)), [1, 2]).shape == (2 + 2 * me, 0, 2)

        record = np.dtype([("id", "u1"), ("weight", ">f4"), ("name", "S2")])
        for dtype in ("U3", "S5", "datetime64[s]", ml_dtypes.int4, ml_dtypes.float4_e2m1fn, record):
            both = np.arange(4).astype(dtype)
            assert comm.all_gather(both[2 * me : 2 * me + 2]).tolist() == both.tolist()

        for prefix in ("", "a"):  # One of the names is truncated inside a character.
            comm.all_gather(np.zeros(1, [(prefix + "é" * 30, "i4")]))
            assert comm.history()[-1].dtype.endswith("é")

    spawn(body, 2)


def test_result_dtype_does_not_depend_on_earlier_calls(spawn):
    def body(comm):
        record = np.dtype([("a", "u1"), ("b", "i4")], align=True)
        unaligned_record = np.dtype({"names": ["a", "b"], "formats": ["u1", "i4"], "offsets": [0, 4]})
        for equal_dtypes in [
            [np.dtype("l"), np.dtype("q"), np.dtype("l", metadata={"unit": "m"})],
            [np.dtype("D"), pickle.loads(pickle.dumps(np.dtype("D")))],
            [record, unaligned_record, np.dtype((np.record, record))],
        ]:
            for dtype in equal_dtypes[:: 1 if comm.rank else -1]:
                x = np.arange(2).astype(dtype)
                result = comm.all_gather(x)
                assert result.dtype is x.dtype and comm.empty(1, dtype).dtype is dtype
                assert result.tolist() == 2 * x.tolist()

        x = np.zeros(1, "i4,i4")
        comm.all_gather(x)
        x.dtype.names = ("p", "q")
        assert comm.all_gather(x if comm.rank else np.zeros(1, [("p", "i4"), ("q", "i4")])).dtype == x.dtype
        assert comm.all_gather(np.zeros(1, "i4,i4")).dtype.names == ("f0", "f1")

    spawn(body, 2)


def test_output_view_is_the_only_memory_written(spawn):
    def body(comm):
        inner = np.dtype([("a", "i2"), ("b", ">i2"), ("c", "i2")])
        for fields in (["a", "c"], ["c", "a"], ["b"], ["a", "b"]):
            for step in (1, 2):
                records = np.full(4, comm.rank + 1, inner)
                expected = records.copy()
                for field in fields:
                    expected[field][::step] = 1
                comm.broadcast(records[fields][::step])
                assert records.tolist() == expected.tolist()

            records = np.full((1, 2), comm.rank + 1, inner)
            comm.broadcast(np.ndarray(1, [("pair", inner[fields], 2)], records), async_op=True).wait()
            assert records.tolist() == [[expected[0].tolist()] * 2]

        as_strided, memory = np.lib.stride_tricks.as_strided, np.zeros(8, np.int8)
        with pytest.raises(ValueError, match="overlaps itself"):
            comm.all_reduce(np.ones((3, 2), np.int8), out=as_strided(memory, (3, 2), (1, 2)))
        comm.all_reduce(np.ones((3, 2), np.int8), out=as_strided(memory, (3, 2), (2, 3)))
        assert memory.tolist() == [2, 0, 2, 2, 2, 2, 0, 2]

    spawn(body, 2)


def test_public_classes_combine_with_abstract_and_generic_bases():
    class HasRank(typing.Protocol):
        rank: int

    for base in (aiv.Communicator, aiv.Graph, aiv.HcclError):

        class Derived[T](base, abc.ABC):
            pass

        class Conforming(base, HasRank):
            pass

        assert issubclass(Derived, base) and issubclass(Conforming, base)
    assert typing.get_origin(aiv.Work[int]) is aiv.Work


def test_input_and_output_may_overlap(spawn):
    def body(comm):
        for rows in (4, 40_000):
            for dtype in (np.float32, np.float64):
                xs = [np.arange(rows, dtype=dtype) + rank * rows for rank in range(2)]
                local = slice(comm.rank * rows // 2, (comm.rank + 1) * rows // 2)
                exchanged = np.concatenate([x[local] for x in xs])
                for call, expected in [
                    (comm.all_reduce, xs[0] + xs[1]),
                    (comm.reduce_scatter, (xs[0] + xs[1])[local]),
                    (comm.all_gather, np.concatenate(xs)),
                    (comm.all_gather_v, np.concatenate(xs)),
                    (comm.all_to_all, exchanged),
                    (lambda x, out: comm.all_to_all_v(x, [len(x) // 2] * 2, out=out), exchanged),
                ]:
                    for shift in (0, 1, -1, local.start, -comm.rank * rows):
                        memory = comm.empty(4 * rows + 1, dtype)
                        x, out = memory[rows : 2 * rows], memory[rows + shift :][: len(expected)]
                        x[:] = xs[comm.rank]
                        assert_array_equal(call(x, out=out), expected)

    spawn(body, 2)


def test_displacements_and_counts(spawn):
    def body(comm):
        me = comm.rank
        x = np.arange(10, dtype=np.int16).repeat(2).reshape(10, 2) + 10 * me
        counts, displs = [[2, 3], [3, 0]][me], [[7, 1], [4, 99]][me]
        displacements = {"send_displs": displs, "recv_displs": [5, 1]}
        expected = np.array([[-1, 14, 15, 16, -1, 7, 8, -1], [-1, -1, -1, -1, -1, 1, 2, 3]][me])
        for kind in (
            list,
            tuple,
            np.array,
            lambda values: np.array(values, np.uint8),
            lambda values: np.array(values, ">i8"),
            lambda values: np.repeat(values, 2)[::2],
            lambda values: array.array("i", values),
            lambda values: list(map(np.int32, values)),
        ):
            out = np.full((8, 2), -1, np.int16)
            given = {name: kind(values) for name, values in displacements.items()}
            assert_array_equal(
                comm.all_to_all_v(x, kind(counts), kind(counts), out=out, **given)[:, 1], expected
            )
        fresh = comm.all_to_all_v(x, counts, **displacements)
        assert_array_equal(fresh[:, 0], expected.clip(0)[: 7 + me])
        assert comm.exchange_counts(range(me, me + 2)).tolist() == [me, me + 1]
        twice = comm.all_to_all_v(x, [1, 1], send_displs=[3, 3])
        assert twice[:, 0].tolist() == [3, 13]

    spawn(body, 2)


@pytest.mark.ranks(1)
def test_invalid_array_is_rejected_by_name(comm):
    frozen = np.ones(2)
    frozen.flags.writeable = False
    for error, text, x, out in [
        (TypeError, "x must be an array.*list", [1.0, 2.0], None),
        (TypeError, "Python objects", np.array([None]), None),
        (TypeError, "masked", np.ma.array([1.0], mask=[True]), None),
        (TypeError, "cannot reduce dtype <U1", np.array(["a"]), None),
        (ValueError, "out is read-only", frozen, frozen),
        (ValueError, "out is read-only", frozen, OnlyDlpack(frozen)),
        (
            ValueError,
            "out is an expanded view",
            frozen,
            np.lib.stride_tricks.as_strided(np.ones(1), [2], [0]),
        ),
        (TypeError, "out has dtype float32", frozen, np.ones(2, np.float32)),
        (ValueError, r"out has shape \(3, 2\)", np.ones((2, 3)), np.ones((3, 2))),
    ]:
        with pytest.raises(error, match=text):
            comm.all_reduce(x, out=out)


def test_empty_validates_its_arguments_and_outlives_close(spawn):
    def body(comm):
        for shape, dtype, expected in [(3, "bf16", (3,)), ([2, np.int8(0)], float, (2, 0)), ((), "u1", ())]:
            made = comm.empty(shape, dtype)
            assert (type(made), made.shape, made.flags.carray) == (np.ndarray, expected, True)
        assert comm.empty(1, "bf16").dtype == ml_dtypes.bfloat16
        like = comm.empty_like(np.ones((2, 3), ">f2").T)
        assert (like.shape, like.dtype) == ((3, 2), np.float16)
        for error, text, shape, dtype in [
            (ValueError, "negative", (2, -1), float),
            (ValueError, "past the limit", (2**40, 2**40), float),
            (TypeError, "integer", 1.5, float),
            (TypeError, "Python objects", 1, object),
            (TypeError, "byte order", 1, ">f4"),
            (TypeError, "no dtype", 1, "float17"),
        ]:
            with pytest.raises(error, match=text):
                comm.empty(shape, dtype)
        kept = comm.all_reduce(np.ones(50_000))[10:]
        comm.close()
        comm.empty(50_000)[:] = 0
        assert (kept == 2).all()

    spawn(body, 2)


@pytest.mark.ranks(2)
def test_package_functions_use_the_default_communicator(comm):
    x = np.arange(2, dtype=np.int32) + comm.rank
    for name, args in {
        "all_to_all_v": (x, [1, 1]),
        "all_to_all_vc": (x, [[1, 1], [0, 2]]),
        "all_to_all": (x,),
        "all_reduce": (x, "max"),
        "reduce_scatter": (x,),
        "reduce_scatter_v": (x, [2, 0]),
        "all_gather": (x,),
        "all_gather_v": (x,),
        "broadcast": (x.copy(), 1),
        "barrier": (),
        "exchange_counts": (x,),
    }.items():
        function, method = getattr(aiv, name), getattr(comm, name)
        result = function(*args)
        assert comm.history()[-1].operation == name
        assert_array_equal(result, method(*args))
        assert inspect.signature(function) == inspect.signature(method)


def get_launch_addresses(comm, x, out):
    """Returns the input and output addresses that the kernel receives."""
    with aiv.mock.record() as recording:
        comm.all_reduce(x, out=out)
    fields = aiv.launcher.unpack(recording.launches[0].args)
    return fields["input"], fields["output"]


@pytest.mark.ranks(2)
def test_torch_tensors(comm):
    import torch

    me = comm.rank
    values = torch.arange(6.0).reshape(2, 3)
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.complex128):
        both = torch.cat([values, values + 1]).to(dtype)
        for x in (both[2 * me :][:2], both[2 * me :][:2].T.contiguous().T):
            gathered = comm.all_gather(x)
            assert gathered.dtype == dtype and gathered.tolist() == both.tolist()
        assert comm.all_reduce(both[0, 1]).item() == 2
        assert comm.empty_like(both).dtype == dtype
    bf16 = values.bfloat16()
    assert comm.all_reduce(OnlyDlpack(bf16.T)).dtype == ml_dtypes.bfloat16
    assert comm.all_reduce(OldDlpack(bf16)).tolist() == (2 * values).tolist()

    weight = torch.nn.Parameter(values + me)
    assert comm.broadcast(weight, 1) is weight and torch.equal(weight, values + 1)
    with torch.no_grad():
        assert comm.all_reduce(weight.T, out=weight.T).tolist() == (2 * values + 2).T.tolist()
    assert type(comm.all_reduce(weight)) is torch.Tensor
    assert comm.all_to_all_v(values, torch.tensor([1, 1]), torch.tensor([1, 1], dtype=torch.int32)).shape == (
        2,
        3,
    )
    with torch.inference_mode():
        assert comm.all_reduce(values + 0).tolist() == (2 * values).tolist()

    for shape in [(), (1,), (3,)]:
        conjugate = torch.full(shape, 1 + 2j).conj()
        assert torch.equal(comm.all_reduce(conjugate), torch.full(shape, 2 - 4j))
        assert torch.equal(comm.all_reduce(conjugate.imag), torch.full(shape, -4.0))

    # An asynchronous call reads a lazy view only after the earlier calls have written it.
    x = torch.full((3,), 1 + 2j)
    comm.all_reduce(x, out=x, async_op=True)
    comm.all_reduce(x.conj().imag, out=x.conj().imag, async_op=True)
    assert comm.all_reduce(x.conj(), async_op=True).wait().tolist() == [4 - 16j] * 3
    with pytest.raises(ValueError, match="out is an expanded view"):
        comm.all_reduce(x, out=x[:1].expand(3).conj())

    with warnings.catch_warnings(action="ignore"):  # PyTorch calls these types experimental.
        for dtype in (torch.bcomplex32, torch.complex32):
            x = torch.tensor([me + 2j, 3 - 1j]).to(dtype)
            for op, expected in [("sum", [1 + 4j, 6 - 2j]), ("avg", [0.5 + 2j, 3 - 1j])]:
                result = comm.all_reduce(x, op)
                assert (result.dtype, result.to(torch.complex64).tolist()) == (dtype, expected)
        assert comm.all_gather(x.conj()).to(torch.complex64).tolist() == [-2j, 3 + 1j, 1 - 2j, 3 + 1j]

    for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.float8_e5m2, torch.complex64):
        for shape in [(), (0, 2), (2, 3)]:
            made = comm.empty(shape, dtype)
            assert (type(made), made.dtype, made.shape) == (torch.Tensor, dtype, shape)

    # FSDP frees a tensor by resizing its storage, so a collective must leave that possible.
    for view in (torch.Tensor.detach, torch.Tensor.t, torch.nn.Parameter):
        x = torch.ones(4, 4)
        with torch.no_grad():
            comm.all_reduce(view(x), out=view(x), async_op=True).wait()
        x.untyped_storage().resize_(0)

    x = torch.ones(50_000)
    work = comm.all_reduce(x, async_op=True)
    x.data = torch.zeros(1)
    gc.collect()
    assert work.wait().unique().tolist() == [2]

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *args: NotImplemented)

    for text, x in [
        ("dense tensor", values.to_sparse()),
        ("on meta", values.to("meta")),
        ("Wrapper, which keeps its data elsewhere", torch.Tensor._make_wrapper_subclass(Wrapper, (2,))),
        ("float4_e2m1fn_x2", torch.empty(2, dtype=torch.float4_e2m1fn_x2)),
    ]:
        with pytest.raises(TypeError, match=text):
            comm.all_gather(x)

    # A contiguous array of any kind is not copied.
    x, out = np.ones(8, np.float32), np.ones(8, np.float32)
    for wrap in (np.asarray, memoryview, OnlyDlpack, torch.from_numpy):
        assert get_launch_addresses(comm, wrap(x), wrap(out)) == (x.ctypes.data, out.ctypes.data)

    # A large result returns to the pool with its last view.
    aiv.trim_cache()
    part = comm.all_reduce(torch.ones(1 << 18))[5:]
    assert aiv.trim_cache() == 0
    del part
    assert aiv.trim_cache() == 1 << 20


@pytest.mark.parametrize(
    "first_use",
    [
        "assert comm.empty(2, 'bf16').dtype.name == 'bfloat16'",
        "import torch; assert comm.all_reduce(torch.ones(2, dtype=torch.bfloat16)).tolist() == [1, 1]",
    ],
    ids=["name", "tensor"],
)
def test_ml_dtypes_is_imported_at_first_use(first_use):
    program = f"""
import sys, numpy, pyhccl_aiv, pyhccl_aiv.moe
comm = pyhccl_aiv.init()
comm.all_reduce(numpy.ones(2))
assert "ml_dtypes" not in sys.modules
{first_use}"""
    subprocess.run([sys.executable, "-c", program], check=True)
