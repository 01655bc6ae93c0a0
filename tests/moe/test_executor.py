"""The executor follows its schedules: correct ones match the reference, and faulty ones do not."""

import json

import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv import moe
from pyhccl_aiv._core import trace
from tests.moe.moe_problems import Problem

TOPOLOGY = {
    "tp": 1,
    "ep": 2,
    "seq_size": 16,
    "all_expert_num": 4,
    "top_k": 4,
    "hidden_size": 12,
    "intermediate_size": 5,
    "num_cube_cores": 2,
    "dispatch_split": 8,
    "swiglu_split": 16,
    "combine_split": 8,
}
KEYWORDS = {False: "schedules", True: "backward_schedules"}


@pytest.fixture(scope="module")
def dense_problem():
    """Every task of the topology has rows."""
    return Problem([16, 16], top_k=4).compute_reference()


def delete_task(schedules, rank, task):
    """Lowers the threshold too, as otherwise the job would only deadlock."""
    schedule = schedules[rank]
    record = schedule.tasks[task]
    is_put = record["task_type"] == moe.TaskType.SHMEM_PUT_MEM_SIGNAL
    signalled = record["inputs"]["base_ptr_offset"][0] // 2 if is_put else rank
    schedules[signalled].thresholds[record["trigger_event"]] -= 1
    schedule.cube_queue = schedule.cube_queue[schedule.cube_queue != task]
    schedule.vector_queue = schedule.vector_queue[schedule.vector_queue != task]


def matches_reference(comm, problem, backward, schedules):
    layer = problem.create_layer(comm, **{KEYWORDS[backward]: schedules})
    mismatches = problem.find_mismatches(problem.run_layer(layer, comm.rank), comm.rank)
    return not comm.all_reduce(np.array([len(mismatches)], np.int32))[0]


@pytest.mark.ranks(2, timeout=60)
def test_deleting_any_task_changes_the_result(comm, dense_problem):
    for backward in (False, True):
        plan = moe.plan(backward=backward, **TOPOLOGY)
        assert matches_reference(comm, dense_problem, backward, plan)
        for task in range(sum(plan.task_counts.values())):
            schedules = plan.schedules()
            delete_task(schedules, task % 2, task)
            assert not matches_reference(comm, dense_problem, backward, schedules), (backward, task)


@pytest.mark.ranks(2, timeout=60)
def test_removed_wait_changes_the_result_and_raised_threshold_deadlocks(comm, dense_problem):
    for backward, names in [
        (False, ["up_proj", "swiglu", "down_proj", "combine"]),
        (True, ["w1_grad", "swiglu_grad", "gate_grad", "combine"]),
    ]:
        for name in names:
            schedules = moe.plan(backward=backward, **TOPOLOGY).schedules()
            schedules[1].tasks_of(name)["dependent_event"] = 0
            assert not matches_reference(comm, dense_problem, backward, schedules), (backward, name)

            schedules = moe.plan(backward=backward, **TOPOLOGY).schedules()
            event = schedules[1].tasks_of(name)["dependent_event"][0]
            schedules[1].thresholds[event] += 1
            with pytest.raises(moe.ScheduleError, match=f"deadlock(.|\n)*event {event}"):
                matches_reference(comm, dense_problem, backward, schedules)


def test_verified_splits_and_queue_orders_match_the_reference():
    random, cases = np.random.default_rng(0), []
    for seed in range(8):
        local, routing = int(random.integers(1, 4)), ["even", "skewed", "masked", 0][seed % 4]
        problem = Problem(random.integers(0, 17, 3).tolist(), local=local, routing=routing, seed=seed)
        sizes = {name: int(random.integers(1, 9)) for name in TOPOLOGY if name.endswith(("split", "cores"))}
        topology = TOPOLOGY | sizes | {"ep": 3, "all_expert_num": 3 * local, "top_k": 2}
        for backward in (False, True):
            schedules = moe.plan(backward=backward, **topology).schedules()
            for schedule in schedules:
                for op in schedule.operators():
                    in_operator = np.isin(schedule.vector_queue, op.task_ids)
                    schedule.vector_queue[in_operator] = random.permutation(
                        schedule.vector_queue[in_operator]
                    )
            moe.verify(schedules, tokens=16, top_k=2)
            cases.append((problem.compute_reference(), backward, schedules))
    results = aiv.spawn(lambda comm: [matches_reference(comm, *case) for case in cases], 3, timeout=60)
    assert results == [[True] * 16] * 3


def test_schedules_loaded_from_images_match_the_reference(tmp_path):
    problem = Problem([16, 9], top_k=4, clamp=0.75).compute_reference()
    for backward, keyword in KEYWORDS.items():
        moe.plan(backward=backward, clamp_limit=0.75, **TOPOLOGY).save(tmp_path / keyword)

    def main(comm):
        loaded = {keyword: moe.load_images(tmp_path / keyword) for keyword in KEYWORDS.values()}
        problem.assert_matches(problem.run_layer(problem.create_layer(comm, **loaded), comm.rank), comm.rank)

    aiv.spawn(main, 2, timeout=60)


@pytest.mark.ranks(2, timeout=60)
def test_schedules_for_another_layer_are_rejected(comm, dense_problem):
    for message, change in [
        ("schedules of 4 ranks", {"ep": 4}),
        ("experts on a rank they have 4", {"all_expert_num": 8}),
        (r"row shapes \[\[16\]", {"hidden_size": 16}),
        ("clamp_limit 2.0", {"clamp_limit": 2}),
        ("do not match this layer's forward pass", {"backward": True}),
    ]:
        with pytest.raises(ValueError, match=message):
            dense_problem.create_layer(comm, schedules=moe.plan(**TOPOLOGY | change))
    layer = dense_problem.create_layer(comm, schedules=moe.plan(**TOPOLOGY | {"seq_size": 8}))
    with pytest.raises(ValueError, match=r"16 rows from one rank.*covers only 8"):
        layer(*dense_problem.get_inputs(comm.rank))
    assert not comm.broken


class AddOne(moe.FillConfig):
    def fill(self, tasks):
        tasks.records["task_type"] = moe.TaskType.ADD_CUSTOM


@pytest.mark.ranks(2, timeout=60)
def test_custom_graph_runs_its_kernel_and_validates_its_tensors(comm):
    config = moe.FfnConfig(**TOPOLOGY)
    dispatch = moe.forward_graph(config).get_op("dispatch")
    x = dispatch.outputs[0]
    split = moe.SplitSpec([(0, 0)], lambda tsv: tsv.single_rank_expert_num)
    add = moe.OperatorNode(
        "add", moe.OpType.CUSTOM, [x], [x], split_value=1, split_spec=split, fill_config=AddOne()
    )
    plan = moe.Plan(moe.ComputeGraph().add_op(dispatch).add_op(add).add_edge(dispatch, add), config)

    def add_one(expert, tensors, bounds):
        tensors[0][bounds[expert] : bounds[expert + 1]] += 100 * (expert + 1)

    with pytest.raises(ValueError, match="'add' needs a function"):
        moe.Executor(plan.schedules(), comm.rank)
    executor = moe.Executor(plan.schedules(), comm.rank, {"add": add_one})
    rows = [[1, 1, 0, 2], [2, 0, 1, 1]]
    sent = np.repeat(np.arange(4.0)[:, None] + 10 * comm.rank, 12, axis=1)
    received = np.zeros_like(sent)
    executor.run(comm, rows, {2: sent, 0: received})
    assert received[:, 0].tolist() == [[100, 110, 111, 201], [112, 202, 203, 213]][comm.rank]

    error, message = (ValueError, "needs 4 rows in slot 0") if comm.rank else (aiv.PeerLostError, "slot 0")
    with pytest.raises(error, match=message):
        executor.run(comm, rows, {2: sent, 0: received[comm.rank :]})


@pytest.mark.ranks(2, timeout=60)
def test_puts_are_merged_into_few_calls_and_every_task_is_traced(comm, dense_problem, tmp_path):
    plan = moe.plan(**TOPOLOGY)
    layer, path = dense_problem.create_layer(comm, schedules=plan), tmp_path / str(comm.rank)
    trace.active = trace.Tracer(trace.TraceFile(path), comm.rank)
    layer(*dense_problem.get_inputs(comm.rank))
    assert [call.operation for call in comm.history()].count("all_to_all_v") == 1 + 4

    spans = [event for event in json.loads(path.read_text() + "]") if event.get("cat") == "moe"]
    names = [name for name, count in plan.task_counts.items() for _ in range(count)]
    assert sorted((span["args"]["task"], span["name"]) for span in spans) == list(enumerate(names))
    in_time_order = sorted(spans, key=lambda span: span["ts"])
    assert list(dict.fromkeys(span["name"] for span in in_time_order)) == list(plan.task_counts)
