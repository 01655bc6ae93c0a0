"""A seeded property test: random dtypes, views, array kinds and call orders in one process, against NumPy.

The ranks draw the calls and all data from a shared seed, and their own array kinds from another.
"""

import functools
import pickle

import ml_dtypes
import numpy as np
import pytest

from tests.communicator.collectives.reference import UFUNCS

TENSOR_DTYPES = "bool uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128".split()  # noqa: SIM905
OTHER_DTYPES = "longlong uint64 longdouble clongdouble float8_e4m3fn float8_e5m2 int4 complex32".split()  # noqa: SIM905
OPAQUE_DTYPES = ["U2", "datetime64[s]", "i4,f4", "u1,>i8"]
OPERATIONS = [
    "all_to_all",
    "all_to_all_v",
    "all_to_all_vc",
    "all_reduce",
    "reduce_scatter",
    "reduce_scatter_v",
    "all_gather",
    "all_gather_v",
    "broadcast",
]
GUARD_VALUE = 5


class Operand:
    """An argument of a random kind, with `read` for its logical values, and any elements around its view."""

    def __init__(self, comm, values, random):
        import torch

        self.guard = None
        kinds = ["plain", "pooled", "unpickled", "strided", "transposed", "swapped"]
        if values.dtype.name in TENSOR_DTYPES:
            kinds += ["tensor", "pooled tensor", "strided tensor"]
            kinds += ["negative tensor"] * (values.dtype.kind in "fc")
            kinds += ["conjugate tensor"] * 2 * (values.dtype.kind == "c")
        kinds += ["multi-field"] * 3 * (values.dtype.names is not None)
        self.kind = random.choice(kinds)
        self.dtype = values.dtype

        def to_tensor(array):
            tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
            if array.size:
                tensor.view(-1).view(torch.uint8).numpy()[:] = array.ravel().view(np.uint8)
            return tensor

        interleaved = np.stack([values, np.full_like(values, GUARD_VALUE)], axis=-1, dtype=values.dtype)
        match self.kind:
            case "pooled":
                self.array = comm.empty_like(values)
                self.array[...] = values
            case "unpickled":
                self.array = pickle.loads(pickle.dumps(values, protocol=4))
            case "strided":
                self.array, self.guard = interleaved[..., 0], interleaved[..., 1]
            case "transposed":
                self.array = values.copy(order="F")
            case "swapped" if values.dtype.isbuiltin == 1:
                self.array = values.astype(values.dtype.newbyteorder())
            case "multi-field":
                self.array = values.copy()
                self.guard = self.array.view(np.uint8)[..., values.itemsize - 1 :: values.itemsize]
                self.guard[...] = GUARD_VALUE
            case "tensor":
                self.array = to_tensor(values)
            case "pooled tensor":
                self.array = comm.empty(values.shape, getattr(torch, values.dtype.name)).copy_(
                    to_tensor(values)
                )
            case "strided tensor":
                self.array, self.guard = to_tensor(interleaved).unbind(-1)
            case "negative tensor":
                self.array = torch._neg_view(-to_tensor(values))
            case "conjugate tensor":
                self.array = to_tensor(values.conj()).conj()
            case _:
                self.array = values.copy()
        self._initial_guard = None if self.guard is None else self.guard.tolist()

    def assert_holds(self, expected):
        assert_equal(self.array, expected)
        assert self.guard is None or self.guard.tolist() == self._initial_guard


def assert_equal(actual, expected):
    assert tuple(actual.shape) == expected.shape
    if isinstance(actual, np.ndarray):
        assert actual.dtype.name == expected.dtype.name
        assert (actual == expected).all()
    else:
        assert str(actual.dtype) == f"torch.{expected.dtype.name}"
        assert actual.tolist() == expected.tolist()


def draw_dtype(random, reduces):
    name = random.choice(TENSOR_DTYPES * 2 + OTHER_DTYPES + ([] if reduces else OPAQUE_DTYPES * 2))
    if "," not in name:
        return np.dtype(getattr(ml_dtypes, name, name))
    # The multi-field view of a record whose last byte is another field.
    return np.dtype(name + ",u1")[["f0", "f1"]]


def draw_values(random, shape, dtype):
    values = random.integers(0, 2 if dtype == "bool" else 3, shape)
    return (values + 1j * random.integers(0, 3, shape) if "complex" in dtype.name else values).astype(dtype)


def reduce_reference(inputs, op):
    dtype = inputs[0].dtype
    if op != "avg":
        return functools.reduce(UFUNCS[op], inputs).astype(dtype)
    if "int" in dtype.name:
        return (sum(x.astype(np.int64) for x in inputs) // len(inputs)).astype(dtype)
    if "complex" not in dtype.name:
        return (
            sum(x.astype(np.longdouble if dtype.itemsize > 8 else float) for x in inputs) / len(inputs)
        ).astype(dtype)
    real_dtype = np.dtype(f"f{dtype.itemsize // 2}")
    return reduce_reference([x.view(real_dtype) for x in inputs], op).view(dtype)


def draw_call(random, rank, size):
    """Returns the operation, this rank's input and other arguments, and its expected result."""
    operation, ranks = random.choice(OPERATIONS), range(size)
    dtype = draw_dtype(random, "reduce" in operation)
    op = random.choice(["sum", "max", "min", "prod"] + ["avg"] * 3 * (dtype != "bool"))
    op = "sum" if dtype.name == "complex32" and op in ("max", "min") else op
    max_rows = random.choice([2, 5, 5, 40, 2000])
    row_shape = [(), (1,), (3,), (2, 2)][random.integers(4)]
    matrix = random.integers(0, max_rows, (size, size))
    if not operation.endswith(("_v", "_vc")):
        matrix[...] = matrix[0, 0]
    if operation == "reduce_scatter_v":
        matrix[...] = matrix[0]
    blocks = [[draw_values(random, (rows, *row_shape), dtype) for rows in row] for row in matrix]
    omits_counts, root = random.integers(2), int(random.integers(size))

    def concatenate(arrays):
        return np.concatenate(arrays, dtype=dtype)

    if operation.startswith("all_gather"):
        counts = () if operation == "all_gather" or omits_counts else (matrix[:, 0],)
        return operation, blocks[rank][0], counts, concatenate([blocks[i][0] for i in ranks])
    inputs, received = [concatenate(row) for row in blocks], [blocks[i][rank] for i in ranks]
    if operation == "broadcast":
        return operation, inputs[rank], (root,), inputs[root]
    if operation == "all_reduce":
        return operation, inputs[rank], (op,), reduce_reference(inputs, op)
    if operation.startswith("reduce_scatter"):
        arguments = (op,) if operation == "reduce_scatter" else (matrix[0], op)
        return operation, inputs[rank], arguments, reduce_reference(received, op)
    arguments = {
        "all_to_all": (),
        "all_to_all_v": (matrix[rank].tolist(), None if omits_counts else matrix[:, rank]),
        "all_to_all_vc": (matrix,),
    }[operation]
    return operation, inputs[rank], arguments, concatenate(received)


def start_call(comm, shared_random, local_random):
    """Makes a random call, and returns a function that awaits it and checks its arrays."""
    operation, values, arguments, expected = draw_call(shared_random, comm.rank, comm.size)
    x = Operand(comm, values, local_random)
    out = x if operation == "broadcast" else None
    keywords = {"async_op": bool(local_random.integers(2))}
    if out is None and local_random.integers(2):
        is_in_place = expected.shape == values.shape and local_random.integers(2)
        out = x if is_in_place else Operand(comm, np.zeros(expected.shape, expected.dtype), local_random)
        keywords["out"] = out.array
    returned = getattr(comm, operation)(x.array, *arguments, **keywords)

    def check_call():
        result = returned.wait() if keywords["async_op"] else returned
        try:
            if out is None:
                assert type(result) is type(x.array)
                assert_equal(result, expected)
            else:
                assert result is out.array
                out.assert_holds(expected)
            if out is not x:
                x.assert_holds(values)
        except AssertionError as error:
            error.add_note(
                f"{operation}{arguments} of {values.dtype} {values.shape}: {x.kind} to {out and out.kind}"
            )
            raise

    return check_call


@pytest.mark.parametrize(("size", "seed"), [(2, 0), (3, 1)])
def test_random_call_sequence_matches_numpy(spawn, size, seed):
    def body(comm):
        import torch

        torch.set_num_threads(1)
        shared_random, local_random = np.random.default_rng(seed), np.random.default_rng([seed, comm.rank, 1])
        pending_checks = []
        for _ in range(400):
            pending_checks.append(start_call(comm, shared_random, local_random))
            while pending_checks and local_random.integers(3):
                pending_checks.pop(local_random.integers(len(pending_checks)))()
        for check_call in pending_checks:
            check_call()

    spawn(body, size)
