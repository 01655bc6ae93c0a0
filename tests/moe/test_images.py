"""Images against the digests of hyper-parallel's generator, and back again."""

import hashlib
import json

import numpy as np
import pytest

from pyhccl_aiv import moe
from tests.support import VECTOR_DIRECTORY

VECTORS = json.loads((VECTOR_DIRECTORY / "moe_schedules.json").read_text())
CASES = {case["name"]: case for case in VECTORS["cases"]}
both_directions = pytest.mark.parametrize("direction", ["forward", "backward"])


def compute_digest(data):
    return hashlib.sha256(data).hexdigest()


def create_plan(name, direction):
    return moe.plan(backward=direction == "backward", **CASES[name]["params"])


@both_directions
@pytest.mark.parametrize("name", CASES)
def test_fixed_image_matches_reference_digests(name, direction):
    plan, expected = create_plan(name, direction), CASES[name][direction]
    assert list(plan.task_counts.items()) == list(expected["task_counts"].items())
    assert {key: getattr(plan.tsv, key) for key in CASES[name]["derived"]} == CASES[name]["derived"]
    for rank in expected["ranks"]:
        schedule, image = plan.schedule(rank["rank"]), memoryview(plan.image(rank["rank"]))
        operators = {
            op.name: compute_digest(schedule.tasks[op.span].tobytes()) for op in schedule.operators()
        }
        assert operators == rank["operators"]
        for section, extent in VECTORS["sections"].items():
            assert (
                compute_digest(image[extent["offset"] :][: extent["bytes"]]) == rank["sections"][section]
            ), section
        assert compute_digest(image) == rank["sha256"]


def test_defaults_are_those_of_hyper_parallel():
    assert compute_digest(moe.plan().image(0)) == CASES["default"]["forward"]["ranks"][0]["sha256"]


@both_directions
def test_loaded_image_can_be_queried_field_by_field(direction):
    expected = CASES["small"][direction]
    decoded, schedule = expected["decoded"], moe.from_image(create_plan("small", direction).image(1))
    assert schedule.cube_queue.tolist() == expected["ranks"][1]["cube_queue"]
    assert schedule.vector_queue.tolist() == expected["ranks"][1]["vector_queue"]
    assert schedule.dynamic_data._asdict() == decoded["dynamic_data"]
    assert schedule.task_num == decoded["header"]["task_num"]
    for task in decoded["tasks"]:
        assert schedule.operator(task["operator"]).task_ids[-1] == task["task_id"]
        record = schedule.tasks_of(task["operator"])[-1]
        for field in task.keys() - {"task_id", "operator", "inputs", "outputs"}:
            assert record[field] == task[field], field
        for side in ("inputs", "outputs"):
            for desc, fields in zip(record[side], task[side], strict=False):
                assert {field: desc[field].tolist() for field in fields} == fields


@both_directions
def test_image_round_trip_preserves_schedule(direction):
    plan = create_plan("clamped", direction)
    image = plan.image(1)
    loaded, planned = moe.from_image(bytes(image)), plan.schedule(1)
    for field, value in vars(planned).items():
        assert np.array_equal(getattr(loaded, field), value), field
    assert moe.to_image(loaded) == moe.to_image(planned) == image
    assert [op.clamp_limit for op in loaded.operators() if op.is_swiglu] == [7.0]


def test_schedules_and_images_are_independent_copies():
    plan = create_plan("small", "forward")
    image, schedule = plan.image(0), plan.schedule(0)
    for edited in (plan.schedule(0), schedule.copy(), moe.from_image(image)):
        edited.tasks["trigger_event"] = 0
        edited.thresholds[:] = edited.cube_queue[:] = edited.vector_queue[:] = 0
    plan.image(0)[:8] = bytes(8)
    assert image == moe.to_image(schedule) == plan.image(0)
    assert compute_digest(image) == CASES["small"]["forward"]["ranks"][0]["sha256"]


@pytest.mark.parametrize("case", VECTORS["clamp_bits"], ids=str)
def test_clamp_limit_is_stored_as_float32_bits(case):
    tasks = moe.plan(seq_size=512, clamp_limit=case["clamp_limit"]).schedule(0).tasks_of("swiglu")
    assert set(tasks["extra_value_0"]) == {case["extra_value_0"]}


@pytest.mark.parametrize("limit", [0, -1.0, float("nan"), float("inf"), 1e39, 1e-46, 10**400, True, "7", [7]])
def test_bad_clamp_limit_is_rejected(limit):
    with pytest.raises(ValueError, match="clamp_limit"):
        moe.plan(clamp_limit=limit)


@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (3, "task_num"),
        (4, "num_workers"),
        (8, "queue_capacity"),
        (14_766_099, "task_index_num"),
        (-32, "atomic_add"),
    ],
)
def test_damaged_image_is_rejected(offset, message):
    image = create_plan("small", "forward").image(0)
    image[offset] = 255
    with pytest.raises(ValueError, match=message):
        moe.from_image(image)
