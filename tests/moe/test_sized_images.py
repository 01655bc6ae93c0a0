"""The graph-sized image layout, against the digests of hyper-multicore's generator."""

import hashlib
import json
import struct

import numpy as np
import pytest

from pyhccl_aiv import moe
from tests.support import VECTOR_DIRECTORY

VECTORS = json.loads((VECTOR_DIRECTORY / "moe_images_sized.json").read_text())
CASES = {case["name"]: case for case in VECTORS["cases"]}
SECTIONS = CASES["small"]["forward"]["section_ranges"]


@pytest.fixture
def small_plan():
    return moe.plan(**CASES["small"]["params"])


def assert_schedules_equal(actual, expected):
    for field, value in vars(expected).items():
        assert np.array_equal(getattr(actual, field), value), field


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("name", CASES)
def test_sized_image_matches_reference_digests_and_round_trips(name, direction):
    plan, expected = (
        moe.plan(backward=direction == "backward", **CASES[name]["params"]),
        CASES[name][direction],
    )
    for rank in expected["ranks"]:
        image = plan.image(rank["rank"], layout="sized")
        for section, (offset, length) in expected["section_ranges"].items():
            assert hashlib.sha256(image[offset : offset + length]).hexdigest() == rank["sections"][section], (
                section
            )
        assert hashlib.sha256(image).hexdigest() == rank["sha256"]
        loaded = moe.from_image(image)
        assert_schedules_equal(loaded, plan.schedule(rank["rank"]))
        assert moe.to_image(loaded, layout="sized") == image


@pytest.mark.parametrize(("ep", "ready_event"), [(1, 0), (2, 9)])
def test_ready_event_is_set_only_with_peers(ep, ready_event):
    image = moe.plan(tp=1, ep=ep, seq_size=128, all_expert_num=2, top_k=1).image(0, "sized")
    assert struct.unpack_from("<I", image, 16) == (ready_event,)
    assert moe.to_image(moe.from_image(image), "sized") == image


def test_fixed_layout_error_names_the_sized_option():
    plan = moe.plan(**CASES["deepseek_v3_256_experts_8_ranks"]["params"])
    with pytest.raises(ValueError, match=r'32 experts on a rank.*layout="sized" or --layout sized'):
        plan.image(0)


def test_unknown_layout_is_rejected(small_plan, tmp_path):
    with pytest.raises(ValueError, match="layout must be 'fixed' or 'sized', not 'big'"):
        small_plan.save(tmp_path / "images", layout="big")
    assert not (tmp_path / "images").exists()


def test_trailing_bytes_are_ignored(small_plan):
    assert_schedules_equal(moe.from_image(small_plan.image(1, "sized") + bytes(7)), small_plan.schedule(1))


@pytest.mark.parametrize("field", ["extra_value_1", "extra_value_3", "extra_value_4"])
def test_reserved_task_field_is_rejected(small_plan, field):
    schedule = small_plan.schedule(0)
    schedule.tasks[field][2] = 5
    with pytest.raises(ValueError, match=f"task 2 has {field}=5"):
        moe.to_image(schedule, "sized")


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (0, 10**6, "task_num is 1000000"),
        (4, 5, "num_workers is 5"),
        (4, 6, "ready and completion thresholds"),
        (4, 2**31, "num_workers=2147483648"),
        (8, 17, "task_capacity=17"),
        (8, 2**32 - 16, "task_capacity=4294967280"),
        (12, 1008, "event_capacity=1008"),
        (16, 3, "ready_event is 3"),
        (20, 3, "diagnostic_mode is 3"),
        (36, 1, "protocol_version=1"),
        (40, 2, "queue_layout=2"),
        (56, 1, "padding"),
        (SECTIONS["all_tasks"][0] + 560, 2, "extra_value_1=2"),
        (SECTIONS["task_index_num"][0], 10**6, "task_index_num"),
        (SECTIONS["dynamic_data"][0] + 8, 10**6, "dynamic_group_size=1000000"),
        (SECTIONS["atomic_add_values"][0], 2, "atomic_add_values"),
    ],
)
def test_damaged_field_is_named(small_plan, offset, value, message):
    image = small_plan.image(0, "sized")
    struct.pack_into("<I", image, offset, value)
    with pytest.raises(ValueError, match=message):
        moe.from_image(image)


def test_truncation_in_any_section_is_rejected(small_plan):
    image = small_plan.image(0, "sized")
    for offset, length in SECTIONS.values():
        with pytest.raises(ValueError, match="truncated"):
            moe.from_image(image[: offset + length - 1])


def test_random_corruption_raises_only_value_error(small_plan):
    random, rejected_count = np.random.default_rng(0), 0
    images = [small_plan.image(rank, "sized") for rank in range(3)]
    for _ in range(150):
        damaged = bytearray(images[1])
        offset, length = list(SECTIONS.values())[random.integers(len(SECTIONS))]
        damaged[offset + random.integers(min(length, 600))] ^= 1 << random.integers(8)
        try:
            moe.verify(map(moe.from_image, [images[0], damaged, images[2]]))
        except ValueError:
            rejected_count += 1
    assert rejected_count > 50
