"""Users' own graphs and task kinds."""

import copy
import dataclasses

import numpy as np
import pytest

from pyhccl_aiv import moe

TSV = moe.FfnConfig(tp=1, ep=2, seq_size=256, all_expert_num=4, top_k=2, num_cube_cores=3)


@dataclasses.dataclass
class Add(moe.FillConfig):
    scope: moe.Scope = moe.Scope.EXPERT
    queue: moe.TaskAiCoreType = moe.TaskAiCoreType.VECTOR

    def fill(self, tasks):
        tasks.records["task_type"] = moe.TaskType.ADD_CUSTOM
        tasks.records["extra_value_1"] = 10 * tasks.index


def create_tensor(slot):
    return moe.TensorSpec(f"t{slot}", [512, 64], slot)


def create_operator(name, inputs=(), outputs=(), tasks=4, split_inputs=None, kind=None):
    return moe.OperatorNode(
        name,
        moe.OpType.CUSTOM,
        inputs,
        outputs,
        split_value=128,
        split_spec=moe.SplitSpec(split_inputs, lambda tsv: tasks),
        fill_config=kind or Add(),
    )


def build_graph(ops, edges=""):
    graph = moe.ComputeGraph()
    for op in ops:
        graph.add_op(create_operator(op) if isinstance(op, str) else op)
    for src, dst in edges.split():
        graph.add_edge(src, dst)
    return graph


def test_order_is_breadth_first_and_stable():
    assert [op.name for op in build_graph("zdcba", "ab ac bd cd zd").topological_sort()] == list("zabcd")


def test_cycle_error_lists_its_operators():
    with pytest.raises(ValueError, match="cycle: b -> c -> d -> b"):
        build_graph("abcd", "ab bc cd db").topological_sort()


def test_duplicate_and_unknown_operators_are_rejected():
    with pytest.raises(ValueError, match="already has an operator named 'a'"):
        build_graph("aa")
    with pytest.raises(ValueError, match=r"unknown operator 'x'; the graph has \['a'\]"):
        build_graph("a", "ax")
    with pytest.raises(ValueError, match="a different operator named 'a'"):
        build_graph("ab").add_edge(create_operator("a"), "b")


@pytest.mark.parametrize(
    ("params", "error"),
    [
        ({"tp": 0}, ValueError),
        ({"seq_size": -1}, ValueError),
        ({"top_k": 33}, ValueError),
        ({"dtype_size": 16}, ValueError),
        ({"swiglu_split": 0}, ValueError),
        ({"ep": 4.0}, TypeError),
        ({"ep": True}, TypeError),
        ({"experts": 4}, TypeError),
    ],
)
def test_impossible_topology_names_its_parameter(params, error):
    with pytest.raises(error, match=next(iter(params))):
        moe.plan(**params)


def test_split_propagates_only_along_matching_axis():
    x, y, z = create_tensor(0), create_tensor(1), create_tensor(2)
    ops = [
        create_operator("a", [], [x], 1),
        create_operator("b", [x], [y], 6, [(0, 0)]),
        create_operator("c", [y], [z], 6, [(0, 1)]),
    ]
    splits = build_graph(ops, "ab bc").propagate_splits(TSV)
    assert splits.task_num == {"a": 1, "b": 6, "c": 1}
    assert splits.split_dim == {x: 0, y: 0, z: -1}
    assert splits.split_num == {x: 1, y: 6, z: 1}


def test_building_an_image_does_not_modify_the_graph():
    graph = moe.backward_graph(TSV)

    def copy_state():
        return copy.deepcopy([vars(op) for op in graph.topological_sort()])

    before, first = copy_state(), moe.build_runtime_config(graph, TSV)
    assert moe.build_runtime_config(graph, TSV, 1, 3) != first == moe.build_runtime_config(graph, TSV, 0, 3)
    assert copy_state() == before


def test_standard_graph_with_custom_operators_verifies():
    graph = moe.forward_graph(TSV)
    dispatch, combine = graph.get_op("dispatch"), graph.get_op("combine")
    graph.add_op(create_operator("norm", [], [dispatch.inputs[1]], 5, kind=Add(moe.Scope.WHOLE))).add_edge(
        "norm", dispatch
    )
    graph.add_op(create_operator("unpack", [], [graph.get_op("up_proj").inputs[1]])).add_edge(
        "norm", "unpack"
    )
    graph.add_op(create_operator("sum", combine.outputs, [create_tensor(30)], 3, kind=Add(moe.Scope.WHOLE)))
    plan = moe.Plan(graph.add_edge("unpack", "up_proj").add_edge(combine, "sum"), TSV, 3)
    assert plan.verify().checks["coverage"] == "unchecked"
    schedule = plan.schedule(1)
    assert schedule.tasks_of("sum")["extra_value_1"].tolist() == [0, 10, 20]
    assert set(schedule.thresholds[schedule.tasks_of("up_proj")["dependent_event"]]) == {4 + 2}
    assert [op.kind for op in moe.from_image(plan.image(1)).operators()][:3] == [
        "custom",
        "dispatch",
        "custom",
    ]


def test_read_without_an_edge_is_rejected():
    with pytest.raises(ValueError, match=r"add_edge\('a', 'b'\)"):
        moe.Plan(
            build_graph(
                [create_operator("a", [], [create_tensor(0)]), create_operator("b", [create_tensor(0)], [])]
            ),
            TSV,
        )


def test_two_unordered_writers_of_a_slot_race():
    ops = [
        create_operator("a", [], [create_tensor(0)]),
        create_operator("b", [], [create_tensor(0)], kind=Add(queue=moe.TaskAiCoreType.CUBE)),
    ]
    with pytest.raises(moe.ScheduleError, match=r"b can start before task 0 \(a\) .* has written slot 0"):
        moe.Plan(build_graph(ops), TSV).verify()


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (create_operator("a", tasks=3), "a multiple of 2 tasks"),
        (create_operator("a", [create_tensor(0)], split_inputs=[(0, 0)]), "are not split"),
        (create_operator("a", kind=moe.GmmFillConfig()), "three inputs"),
        (create_operator("a", kind=moe.AllToAllFillConfig()), "four inputs"),
        (
            create_operator("a", [create_tensor(0)], [create_tensor(1)], kind=moe.SwiGLUFillConfig()),
            "op_type SWIGLU",
        ),
    ],
)
def test_operator_that_its_kind_cannot_run_is_rejected(op, message):
    with pytest.raises(ValueError, match=f"operator 'a' needs .*{message}"):
        moe.Plan(build_graph([op]), TSV)


def test_task_kind_must_be_an_instance():
    with pytest.raises(TypeError, match=r"such as Add\(\)"):
        create_operator("a", kind=Add)


def test_matmul_tasks_must_match_the_cores():
    with pytest.raises(ValueError, match="48 in all, not 6"):
        moe.Plan(moe.forward_graph(TSV), TSV, num_cube_cores=24)


def test_only_siblings_can_be_interleaved():
    with pytest.raises(ValueError, match="wait for the same operators"):
        moe.Plan(build_graph("ab", "ab").interleave("a", "b"), TSV)


def test_random_graph_verifies_or_error_names_the_fix():
    random, proved = np.random.default_rng(0), 0
    queues = [moe.TaskAiCoreType.CUBE, moe.TaskAiCoreType.VECTOR]
    for _ in range(100):
        ops, edges = [], ""
        for i, name in enumerate("abcdef"):
            sources = np.flatnonzero(random.random(i) < 0.4)[:4].tolist()
            kind = Add(
                moe.Scope.WHOLE if random.random() < 0.2 else moe.Scope.EXPERT, queues[random.integers(2)]
            )
            ops.append(
                create_operator(
                    name,
                    list(map(create_tensor, sources)),
                    [create_tensor(i)],
                    2 * random.integers(1, 4),
                    kind=kind,
                )
            )
            edges += "".join(f" {'abcdef'[source]}{name}" for source in sources)
        try:
            plan = moe.Plan(build_graph(ops, edges), TSV, 3)
        except ValueError as error:
            assert "in a chain" in str(error)
        else:
            plan.verify()
            proved += 1
    assert proved >= 80
