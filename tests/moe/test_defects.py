"""Each known defect of hyper-parallel's generator, at the smallest topology that shows it."""

import dataclasses
import warnings
from collections import Counter

import numpy as np
import pytest

from pyhccl_aiv import moe


def create_plan(ep, tokens, experts, **params):
    return moe.plan(**{"tp": 1, "top_k": 1, "ep": ep, "seq_size": tokens, "all_expert_num": experts} | params)


def assert_plan_is_correct(ep, tokens, experts, **params):
    """Both passes are proved from their images, and their tiles reach each row once under the worst skew."""
    for backward in (False, True):
        planned = create_plan(ep, tokens, experts, backward=backward, **params)
        schedules = [moe.from_image(planned.image(rank)) for rank in range(ep)]
        local_tokens = -(-tokens // params.get("tp", 1))
        moe.verify(schedules, tokens=local_tokens, top_k=params.get("top_k", 1))
        schedule = schedules[-1]
        for op in schedule.operators():
            if op.is_put or op.is_swiglu:
                groups, rows = (experts, local_tokens) if op.is_put else (experts // ep, local_tokens * ep)
                touched = Counter()
                for task in schedule.tasks[[i for i in schedule.vector_queue if i in op.task_ids]]:
                    group, tile = divmod(int(task["task_index"]), int(task["task_split_num"]) // groups)
                    split = int(task["task_split_value"])
                    touched.update((group, row) for row in range(tile * split, min((tile + 1) * split, rows)))
                assert len(touched) == groups * rows and set(touched.values()) == {1}


@pytest.mark.parametrize("tokens", [1, 127])
def test_token_count_below_tile_size_is_covered(tokens):
    assert_plan_is_correct(1, tokens, 2)


@pytest.mark.parametrize(("tokens", "params"), [(129, {}), (384, {"swiglu_split": 256}), (257, {"tp": 2})])
def test_tile_counts_round_up(tokens, params):
    assert_plan_is_correct(1, tokens, 2, **params)


def test_experts_must_divide_among_ranks():
    with pytest.raises(ValueError, match=r"all_expert_num \(3\) must be a multiple of ep \(2\)"):
        create_plan(2, 128, 3)


@pytest.mark.parametrize(
    ("ep", "experts", "params", "counts"),
    [
        (1, 1, {}, [1, 24, 1, 24, 1]),
        (2, 2, {"num_cube_cores": 1}, [2, 1, 2, 1, 2]),
        (2, 2, {"swiglu_split": 256}, [2, 24, 1, 24, 2]),
    ],
)
def test_one_task_operator_leaves_its_successors_split(ep, experts, params, counts):
    assert list(create_plan(ep, 128, experts, **params).task_counts.values()) == counts
    assert_plan_is_correct(ep, 128, experts, **params)


@pytest.mark.parametrize(("tokens", "split"), [(256, 256), (512, 512), (256, 64)])
def test_combine_is_rotated_by_its_own_tile_count(tokens, split):
    assert_plan_is_correct(2, tokens, 2, combine_split=split)
    schedule = create_plan(2, tokens, 2, combine_split=split).schedule(1)
    combine = schedule.tasks[schedule.vector_queue[-1 - 2 * tokens // split : -1]]
    assert combine["inputs"]["base_ptr_offset"][:, 0].tolist() == [1, 0] * (tokens // split)


@pytest.mark.parametrize(("ep", "experts"), [(1, 256), (1, 254), (64, 1024), (1012, 1012)])
def test_too_many_events_are_rejected_only_for_the_image(ep, experts):
    planned = create_plan(ep, 128, experts)
    assert len(planned.schedule(0).thresholds) > 1017
    with pytest.raises(ValueError, match=r"event id, where the limit is 1016 \(lower all_expert_num"):
        planned.image(0)


def test_maximum_event_id_fits_fixed_layout():
    assert len(moe.from_image(create_plan(1011, 128, 1011).image(0)).thresholds) == 1017


def test_too_many_tasks_are_rejected_only_for_the_image():
    assert len(create_plan(32, 4096, 256).image(0)) == moe.IMAGE_BYTES
    planned = create_plan(32, 4224, 256)
    assert len(planned.schedule(0).tasks) == 25729
    for rejected in (lambda: planned.image(0), lambda: moe.to_image(planned.schedule(0))):
        with pytest.raises(ValueError, match=r"25729 tasks, where the limit is 25600 \(lower seq_size"):
            rejected()


def test_backward_plan_exceeds_task_limit_that_forward_meets():
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    create_plan(16, 4096, 256, **sizes).image(0)
    with pytest.raises(ValueError, match="25600"):
        create_plan(16, 4096, 256, backward=True, **sizes).image(0)


def test_huge_plan_is_rejected_before_it_is_built():
    planned = create_plan(32, 2**28, 256)
    with pytest.raises(ValueError, match=r"25600.*2147483647 \(lower seq_size or hidden_size"):
        planned.image(0)
    with pytest.raises(ValueError, match="limit is 4194304"):
        planned.verify()


def test_wrapped_offset_is_kept_and_reported():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert moe.from_image(create_plan(1, 128, 2).image(0)).tasks_of("up_proj")["inputs"][-1, 0][
            "base_ptr_offset"
        ] == (4096 * 7168)
    with pytest.warns(moe.OffsetWrapWarning, match="in swiglu;"):
        image = create_plan(32, 4096, 256, intermediate_size=3072).image(0)
    last = moe.from_image(image).tasks_of("swiglu")[-1]
    assert last["inputs"][0]["base_ptr_offset"] == 8191 * 128 * 6144 % 2**32


@pytest.mark.parametrize(("experts", "top_k"), [(2, 1), (2, 2), (8, 3)])
def test_max_received_rows_equals_worst_case_skew(experts, top_k):
    rows_from_one_rank = moe.count_rows(np.tile(np.arange(top_k), (128, 1)), experts)
    assert (
        create_plan(2, 128, experts, top_k=top_k).tsv.max_received_rows
        == 2 * rows_from_one_rank[: experts // 2].sum()
    )


def test_new_counters_are_zero():
    schedule = create_plan(2, 128, 2).schedule(0)
    schedule.new_counters()[: len(schedule.thresholds)] = schedule.thresholds
    counters = schedule.new_counters()
    assert not counters.any() and len(counters) == schedule.tasks["trigger_event"].max() + 8


def test_count_rows_rejects_duplicate_and_invalid_experts():
    assert moe.count_rows([[0, 2, -1], [-1, -1, 2]], 4).tolist() == [1, 0, 2, 0]
    assert moe.count_rows(np.zeros((0, 2), int), 2).tolist() == [0, 0]
    with pytest.raises(ValueError, match="token 1 names expert 0 more than once"):
        moe.count_rows([[0, 1], [0, 0]], 2)
    for expert in (2, -2):
        with pytest.raises(ValueError, match=f"token 0 names expert {expert}; ids run from 0 to 1"):
            moe.count_rows([[0, expert]], 2)


@pytest.mark.parametrize(
    ("experts", "cores", "message"),
    [(17, 24, r"limit is 16 \(raise ep"), (2, 33, r"32 \(lower num_cube_cores")],
)
def test_group_lists_that_would_overlap_on_the_device_are_rejected(experts, cores, message):
    planned = create_plan(1, 128, experts, num_cube_cores=cores)
    planned.verify()
    with pytest.raises(ValueError, match=message):
        planned.image(0)


def test_weight_gradients_are_listed_for_zeroing():
    assert moe.from_image(create_plan(1, 128, 2, backward=True).image(0)).zeroed_slots() == [6, 18]
    assert create_plan(1, 128, 2).schedule(0).zeroed_slots() == []


def test_build_runtime_config_finishes_the_image():
    planned = create_plan(2, 128, 2)
    assert moe.build_runtime_config(moe.forward_graph(planned.tsv), planned.tsv, rank_id=1) == planned.image(
        1
    )
    unfinished = [
        dataclasses.replace(s, dynamic_data=moe.DynamicData(0, 0, 0, 0)) for s in planned.schedules()
    ]
    with pytest.raises(moe.ScheduleError, match="skip every matmul"):
        moe.verify(unfinished)


@pytest.mark.parametrize("rank", [2, -1])
def test_rank_outside_the_group_is_rejected(rank):
    for method in (create_plan(2, 128, 2).image, create_plan(2, 128, 2).schedule):
        with pytest.raises(ValueError, match=f"from 0 to 1, not {rank}"):
            method(rank)


@pytest.mark.parametrize("seed", range(12))
def test_random_uneven_topologies_verify(seed):
    random = np.random.default_rng(seed)
    ep, local_experts, tp = random.integers(1, 5, size=3)
    splits = {f"{name}_split": random.integers(8, 90) for name in ("dispatch", "swiglu", "combine")}
    top_k, cores = random.integers(ep * local_experts) + 1, random.integers(1, 8)
    assert_plan_is_correct(
        ep, random.integers(1, 300), ep * local_experts, tp=tp, top_k=top_k, num_cube_cores=cores, **splits
    )
