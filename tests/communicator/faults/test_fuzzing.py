"""Random invalid arguments. `make sanitize` also checks that none causes an access out of bounds."""

import collections
import fractions
import random

import numpy as np
import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import label_case
from tests.communicator.faults.steps import COLLECTIVES, Call, Step

NAMES = ["x", "out", "op", "root", "counts", "count_matrix", "async_op", "", "名前"]
NAMES += ["send_counts", "recv_counts", "send_displs", "recv_displs"]
SCALARS = [
    *(
        0,
        1,
        2,
        3,
        -1,
        2**31,
        2**32,
        2**62,
        2**63,
        2**64,
        -(2**63),
        10**5000,
        np.int8(-1),
        np.uint64(2**64 - 1),
    ),
    *(None, True, 1.0, float("nan"), 1j, fractions.Fraction(1, 2), ..., int, {}, {0, 1}, range(2)),
    *(
        "",
        "sum",
        "MAX",
        "12",
        "a\0b",
        "\ud800",
        "é" * 99,
        b"",
        b"\1\2",
        bytearray(2),
        memoryview(b"abcd")[::2],
    ),
]
DTYPES = ["f4", ">f4", "i8", ">i8", "u8", "i1", "?", "c8", "O", "U2", "V3", "M8[s]", "i1,f4", "longdouble"]


class InvalidArrayLike:
    """Raises, or returns an invalid value, from every conversion protocol."""

    def __init__(self, value):
        self.value = value

    def convert(self, *_, **__):
        if self.value is None:
            raise ValueError("conversion failed")
        return self.value

    __index__ = __dlpack__ = __dlpack_device__ = __array__ = tolist = convert


class ListClearingIndex:
    """Empties the list that it is read from."""

    def __init__(self, items):
        self.items = items

    def __index__(self):
        self.items.clear()
        return 1


def make_random_argument(rng, size, depth=0):
    kind = rng.randrange(6 if depth < 2 else 1)
    if kind == 0:
        return rng.choice(SCALARS)
    if kind == 1:
        return [rng.randrange(4) for _ in range(size)]
    if kind == 2:
        return rng.choice([list, tuple])(
            make_random_argument(rng, size, depth + 1) for _ in range(rng.choice([size, 0, 3]))
        )
    if kind == 3:
        items = []
        items += [ListClearingIndex(items)] * size
        return rng.choice([items, InvalidArrayLike(None), InvalidArrayLike(rng.choice(SCALARS))])
    array = np.ones([rng.choice([0, 1, size, 4]) for _ in range(rng.randrange(4))], rng.choice(DTYPES))
    return rng.choice([array, array.T, np.flip(array), np.broadcast_to(array, (size, *array.shape))])


@pytest.mark.ranks(1, 2, timeout=60)
def test_random_arguments_are_rejected_or_accepted_and_the_next_call_is_correct(comm):
    outcomes = collections.Counter()
    for seed in range(4000 // comm.size**2):
        rng = random.Random(seed)
        call = Call(comm, Step(rng.choice(COLLECTIVES)))
        arguments = dict(call.arguments)
        for _ in range(rng.choice([1, 1, 2])):
            arguments[rng.choice([*arguments] * 8 + NAMES)] = make_random_argument(rng, comm.size)
        positional = [arguments.pop(name) for name in rng.sample([*arguments], rng.random() < 0.1)]
        with label_case(f"seed {seed}"):
            try:
                result = getattr(comm, call.step.name)(*positional, **arguments)
                if isinstance(result, aiv.Work):
                    result.wait()
                outcomes["accepted"] += 1
            except (TypeError, ValueError, MemoryError, aiv.MismatchError) as error:
                assert str(error).startswith(f"rank {comm.rank} of {comm.size}: {call.step.name} (call ")
                outcomes["rejected"] += 1
            try:
                Call(comm, Step("all_gather")).run()
            except aiv.MismatchError:  # The argument was valid on only one rank.
                assert comm.size > 1
                comm = aiv.init()
    assert min(outcomes["accepted"], outcomes["rejected"]) > 10
