"""The verifier on correct schedules, on mutated images, and beside a task-by-task model of the workers."""

import pickle
from collections import Counter

import numpy as np
import pytest

from pyhccl_aiv import moe

# Forward task ids: dispatch 0-7, up_proj 8-11, swiglu 12-19, down_proj 20-23, combine 24-31, terminate 32.
# Events: dispatch 1-4, up_proj 5-6, swiglu 7-8, down_proj 9-10, final 11.
SMALL = {"tp": 1, "ep": 2, "seq_size": 256, "all_expert_num": 4, "top_k": 2, "num_cube_cores": 2}
LOAD = {"tokens": 256, "top_k": 2}


def verify_mutated_image(mutate, backward=False):
    """Mutates rank 1, and checks what its image loads back as."""
    schedules = moe.plan(backward=backward, **SMALL).schedules()
    mutate(schedules[1])
    schedules[1] = moe.from_image(moe.to_image(schedules[1]))
    with pytest.raises(moe.ScheduleError) as caught:
        moe.verify(schedules, **LOAD)
    return caught.value.findings


def set_field(field, task, value):
    return lambda schedule: schedule.tasks[field].__setitem__(task, value)


def set_input(field, task, position, value):
    return lambda schedule: schedule.tasks["inputs"][field].__setitem__((task, position), value)


def set_entries(table, where, values):
    return lambda schedule: getattr(schedule, table).__setitem__(where, values)


def drop_task(task):
    return lambda schedule: setattr(
        schedule, "vector_queue", schedule.vector_queue[schedule.vector_queue != task]
    )


def shift_returned_rows(schedule):
    schedule.tasks["outputs"]["base_ptr_offset"][25, 0] = 8


def move_to_cube_queue(schedule):
    drop_task(32)(schedule)
    schedule.cube_queue = np.append(schedule.cube_queue, np.int32(32))


@pytest.mark.parametrize("backward", [False, True])
def test_standard_plans_are_proved(backward):
    assert set(moe.plan(backward=backward).verify().checks.values()) == {"proved"}


def test_coverage_is_unchecked_without_the_token_count():
    schedules = moe.plan(**SMALL).schedules()
    assert moe.verify(schedules).checks["coverage"] == "unchecked"
    with pytest.raises(ValueError, match="both"):
        moe.verify(schedules, tokens=256)


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ({"tokens": 257, "top_k": 1}, "covers 256 of the 257 rows"),
        ({"tokens": 256, "top_k": 3}, "declares 512"),
    ],
)
def test_coverage_is_refuted_for_more_rows_than_planned(load, message):
    with pytest.raises(moe.ScheduleError, match=message):
        moe.verify(moe.plan(**SMALL).schedules(), **load)


MUTANTS = {
    "threshold raised": (set_entries("thresholds", 5, 3), "deadlock", 13, 5),
    "threshold lowered": (set_entries("thresholds", 5, 1), "thresholds", 12, 5),
    "final threshold lowered": (set_entries("thresholds", 11, 7), "thresholds", 32, 11),
    "task dropped": (drop_task(13), "queues", 13, 7),
    "terminate dropped": (drop_task(32), "queues", 32, 12),
    "task repeated": (set_entries("vector_queue", 9, 12), "queues", 12, 7),
    "wrong core": (move_to_cube_queue, "queues", 32, 12),
    "unknown task": (set_entries("cube_queue", 0, 999), "structure", 999, None),
    "negative task": (set_entries("cube_queue", 0, -1), "structure", -1, None),
    "unknown event": (set_field("trigger_event", 12, 5000), "structure", 12, 5000),
    "wait removed": (set_field("dependent_event", 12, 0), "races", 12, 0),
    "wait disabled": (set_field("dependent_event", 8, 0xFFFFFFFF), "races", 8, 0xFFFFFFFF),
    "waits for another expert": (set_field("dependent_event", slice(22, 24), 7), "races", 22, 7),
    "waits for another rank's expert": (set_field("dependent_event", 8, 1), "deadlock", 8, 1),
    "terminate does not wait": (set_field("dependent_event", 32, 0), "races", 32, 0),
    "signals swapped": (set_field("trigger_event", [14, 17], [8, 7]), "races", 20, 7),
    "terminate with an input": (set_field("num_inputs", 32, 1), "structure", 32, 11),
    "tile repeated": (set_field("task_index", 14, 1), "structure", 14, 5),
    "split changed": (set_field("task_split_value", 14, 64), "structure", 14, 5),
    "type changed": (set_field("task_type", 14, 101), "structure", 14, 5),
    "input changed": (set_input("input_position", 14, 0, 0), "structure", 14, 5),
    "size of another expert": (set_input("base_ptr_offset", 2, 3, 0), "structure", 2, 0),
    "rows to send shifted": (set_input("base_ptr_offset", 2, 1, 8), "structure", 2, 0),
    "weight shifted": (set_input("base_ptr_offset", 9, 1, 8), "structure", 9, 3),
    "returned rows shifted": (shift_returned_rows, "structure", 25, 9),
    "weight narrowed": (set_input("dim", 10, 1, [2, 7168, 64, 0]), "structure", 10, 4),
    "one core does two shares": (set_entries("cube_queue", [1, 2], [10, 9]), "coverage", 8, 5),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_mutated_image_is_rejected_with_rank_task_and_event(name):
    mutate, check, task, event = MUTANTS[name]
    assert (check, 1, task, event) in [
        (f.check, f.rank, f.task, f.event) for f in verify_mutated_image(mutate)
    ]


def test_deadlock_lists_its_chain_of_waits():
    (finding,) = verify_mutated_image(set_entries("cube_queue", [0, 1, 4, 5], [20, 21, 8, 9]))
    assert finding.message == "the waits form a cycle"
    assert finding.chain[-2:] == (
        "task 20 (down_proj) of rank 1, cube worker 0 waits for event 7, at 0 of 4; "
        "it needs task 12 (swiglu) of rank 1, vector worker 0",
        "task 12 (swiglu) of rank 1, vector worker 0 waits for event 5, at 0 of 2; "
        "it needs task 8 (up_proj) of rank 1, cube worker 0, queued behind task 20",
    )


def test_missing_and_mixed_images_are_rejected():
    forward, backward = moe.plan(**SMALL), moe.plan(backward=True, **SMALL)
    with pytest.raises(moe.ScheduleError, match="an image is missing"):
        moe.verify([forward.schedule(0)])
    with pytest.raises(moe.ScheduleError, match="deadlock"):
        moe.verify(reversed(forward.schedules()))
    for other in (backward, moe.plan(clamp_limit=7, **SMALL), moe.plan(hidden_size=64, **SMALL)):
        with pytest.raises(moe.ScheduleError, match="from rank 0's"):
            moe.verify([forward.schedule(0), other.schedule(1)])


def test_verify_accepts_plan_and_rejects_raw_image():
    plan = moe.plan(**SMALL)
    assert moe.verify(plan, **LOAD) == plan.verify()
    with pytest.raises(TypeError, match=r"not a bytearray.*from_image"):
        moe.verify([plan.image(0)])


def test_schedule_error_survives_pickling():
    error = moe.ScheduleError(verify_mutated_image(drop_task(13)))
    assert pickle.loads(pickle.dumps(error)).findings == error.findings


def test_waves_order_each_task_after_its_signallers():
    plan = moe.plan(backward=True, **SMALL)
    schedule, waves = plan.schedule(1), plan.simulate().waves(1)
    assert [set(waves[op.span]) for op in schedule.operators()] == [{0}, {1}, {1}, {2}, {3}, {4}, {4}, {5}]


def find_finished_tasks(schedules, blocked_task=None):
    """The (rank, task) pairs that finish when `blocked_task` never does, one task at a time."""
    counters, done = Counter(), set()
    workers = [
        (rank, schedule, queue[core::2].tolist())
        for rank, schedule in enumerate(schedules)
        for queue in (schedule.cube_queue, schedule.vector_queue)
        for core in range(2)
    ]
    before = None
    while before != len(done):
        before = len(done)
        for rank, schedule, queue in workers:
            while queue and (rank, queue[0]) != blocked_task:
                task = schedule.tasks[queue[0]]
                if counters[rank, task["dependent_event"]] < schedule.thresholds[task["dependent_event"]]:
                    break
                target = task["task_index"] // 4 if task["task_type"] == 105 else rank
                counters[target, task["trigger_event"]] += 1
                done.add((rank, queue.pop(0)))
    return done


def find_consumers(rank, task):
    """Returns the tasks that read what a task of the small forward plan writes."""
    if task < 8:
        return {(task // 4, 8 + task // 2 % 2 * 2 + core) for core in range(2)} | {(task // 4, 32)}
    if task < 12:
        return {(rank, 12 + (task - 8) // 2 * 4 + tile) for tile in range(4)}
    if task < 20:
        return {(rank, 20 + (task - 12) // 4 * 2 + core) for core in range(2)}
    if task < 24:
        return {(rank, 24 + home * 4 + (task - 20) // 2 * 2 + tile) for home in range(2) for tile in range(2)}
    return {((task - 24) // 4, 32)}


def test_verifier_matches_reference_that_blocks_each_task():
    random, plan, outcomes = np.random.default_rng(0), moe.plan(**SMALL), Counter()
    for _ in range(120):
        schedules = plan.schedules()
        for _ in range(random.integers(1, 3)):
            schedule, (a, b) = schedules[random.integers(2)], random.integers(32, size=2)
            match random.integers(3):
                case 0:
                    schedule.tasks["dependent_event"][a + 1] = random.integers(11)
                case 1:
                    schedule.vector_queue[[a % 25, b % 25]] = schedule.vector_queue[[b % 25, a % 25]]
                case 2:
                    pair = np.array([a, b]) % 16 + 8
                    schedule.tasks["trigger_event"][pair] = schedule.tasks["trigger_event"][pair[::-1]]
        everything = find_finished_tasks(schedules)
        if len(everything) < 2 * 33:
            expected = ("refuted", "unchecked")
        else:
            racy = any(
                find_consumers(*t) & find_finished_tasks(schedules, blocked_task=t)
                for t in everything
                if t[1] != 32
            )
            expected = ("proved", "refuted" if racy else "proved")
        checks = moe.audit(schedules).checks
        assert (checks["deadlock"], checks["races"]) == expected
        outcomes[expected] += 1
    assert len(outcomes) == 3 and min(outcomes.values()) >= 10
