"""Seeded random programs against NumPy. `make soak` runs many more."""

import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import label_case
from tests.communicator.faults.programs import check_program, check_program_with_a_kill

pytestmark = pytest.mark.usefixtures("either_mode")


def seeds(count):
    return range(count, 2 * count) if aiv.mock.is_strict() else range(count)


@pytest.mark.ranks(1)
def test_random_programs_match_numpy():
    for seed in seeds(6):
        with label_case(f"seed {seed}"):
            check_program(seed, 100)


@pytest.mark.ranks(1)
def test_random_programs_match_numpy_until_a_killed_rank_is_detected():
    for seed in seeds(6):
        with label_case(f"seed {seed}"):
            check_program_with_a_kill(seed)
