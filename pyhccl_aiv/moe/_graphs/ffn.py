"""The standard MoE-FFN graphs, with the kernel slots of hyper-parallel's forward and backward operators."""

from dataclasses import dataclass, replace
from itertools import pairwise

from ..._core.validation import MAX_UINT32, validate_integer
from .._indexing import ceil_divide
from .graph import ComputeGraph
from .nodes import OperatorNode, OpType, SplitSpec, TensorSpec
from .tasks import AllToAllFillConfig, AllToAllType, GmmFillConfig, SwiGLUFillConfig
from .topology import DEFAULT_CUBE_CORES, TaskSplitValue


@dataclass(frozen=True)
class FfnConfig(TaskSplitValue):
    """A topology, with the widths and splits of the layer.

    Attributes:
        hidden_size: Elements in a token.
        intermediate_size: Elements in a row after SwiGLU.
        dtype_size: Bytes per element: 1, 2, 4 or 8.
        num_cube_cores: Cube workers. There are as many vector workers.
        dispatch_split: Rows per dispatch task.
        swiglu_split: Rows per SwiGLU task.
        combine_split: Rows per combine task.
        gmm_split: Only recorded in the matmul tasks: all cube cores always share an expert's rows.
    """

    hidden_size: int = 7168
    intermediate_size: int = 2048
    dtype_size: int = 2
    num_cube_cores: int = DEFAULT_CUBE_CORES
    dispatch_split: int = 128
    swiglu_split: int = 128
    combine_split: int = 128
    gmm_split: int = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype_size not in (1, 2, 4, 8):
            raise ValueError(f"dtype_size is bytes per element: 1, 2, 4 or 8, not {self.dtype_size}")
        validate_integer(
            "the rows that a rank sends, seq_size / tp * top_k,", self.per_rank_seq, 1, MAX_UINT32
        )


def forward_graph(config: FfnConfig, clamp_limit: float | None = None) -> ComputeGraph:
    """Builds the forward graph: dispatch, up_proj, swiglu, down_proj and combine, in a chain.

    Args:
        config: The topology, widths and splits.
        clamp_limit: The limit of the clipped SwiGLU, or None.

    Returns:
        A new graph, which may be extended.
    """
    builder, hidden, inner = (
        _OperatorBuilder(config, clamp_limit),
        config.hidden_size,
        config.intermediate_size,
    )
    x = replace(builder.make_received("x", 0, hidden), tensor_type=0)
    u = replace(builder.make_received("u", 7, 2 * inner), tensor_type=0)
    a, y = builder.make_received("a", 8, inner), builder.make_received("y", 11, hidden)
    w_up, w_down = (
        builder.make_weight("w_up", 5, hidden, 2 * inner),
        builder.make_weight("w_down", 9, inner, hidden),
    )
    return _build_chain(
        builder.make_put(AllToAllType.DISPATCH, builder.make_sent("sent_x", 2), x, tables=(1, 3, 4)),
        builder.make_matmul("up_proj", x, w_up, u, group_list=6, tiling=17),
        builder.make_swiglu(OpType.SWIGLU, [u], a, tiling=18),
        builder.make_matmul("down_proj", a, w_down, y, group_list=10, tiling=19),
        builder.make_put(AllToAllType.COMBINE, y, builder.make_sent("returned_y", 12), tables=(13, 14, 15)),
    )


def backward_graph(config: FfnConfig, clamp_limit: float | None = None) -> ComputeGraph:
    """Builds the backward graph.

    The input's gradient is a chain, from which w1_grad (of `w_down`) and w2_grad (of `w_up`) branch off.

    Args:
        config: The topology, widths and splits.
        clamp_limit: The limit of the clipped SwiGLU, or None.

    Returns:
        A new graph, which may be extended.
    """
    builder, hidden, inner = (
        _OperatorBuilder(config, clamp_limit),
        config.hidden_size,
        config.intermediate_size,
    )
    sent_dy, returned_dx = (
        builder.make_sent("sent_dy", 2, tensor_type=1),
        builder.make_sent("returned_dx", 13, tensor_type=1),
    )
    dy, da = builder.make_received("dy", 0, hidden), builder.make_received("da", 8, inner)
    du, dx = builder.make_received("du", 10, 2 * inner), builder.make_received("dx", 12, hidden)
    u = builder.make_received("u", 9, 2 * inner)
    a_t = replace(builder.make_received("a", 5, inner), transpose=True)
    x_t = replace(builder.make_received("x", 17, hidden), transpose=True)
    w_down_t = replace(builder.make_weight("w_down", 7, inner, hidden), transpose=True)
    w_up_t = replace(builder.make_weight("w_up", 11, hidden, 2 * inner), transpose=True)
    dw_down, dw_up = (
        builder.make_weight("dw_down", 6, inner, hidden),
        builder.make_weight("dw_up", 18, hidden, 2 * inner),
    )
    graph = _build_chain(
        builder.make_put(AllToAllType.DISPATCH, sent_dy, dy, tables=(1, 3, 4)),
        builder.make_matmul("act_grad", dy, w_down_t, da, group_list=19, tiling=20),
        builder.make_swiglu(OpType.SWIGLU_GRAD, [da, u], du, tiling=24),
        builder.make_matmul("gate_grad", du, w_up_t, dx, group_list=19, tiling=21),
        builder.make_put(AllToAllType.COMBINE, dx, returned_dx, tables=(14, 15, 16)),
    )
    graph.add_op(builder.make_matmul("w1_grad", a_t, dy, dw_down, group_list=19, tiling=23))
    graph.add_op(builder.make_matmul("w2_grad", x_t, du, dw_up, group_list=19, tiling=22))
    return (
        graph.add_edge("dispatch", "w1_grad")
        .add_edge("gate_grad", "w2_grad")
        .interleave("w1_grad", "act_grad")
    )


def _build_chain(*ops: OperatorNode) -> ComputeGraph:
    graph = ComputeGraph().add_op(ops[0])
    for before, op in pairwise(ops):
        graph.add_op(op).add_edge(before, op)
    return graph


@dataclass(frozen=True)
class _OperatorBuilder:
    config: FfnConfig
    clamp_limit: float | None

    def make_sent(self, name: str, slot: int, tensor_type: int = 0) -> TensorSpec:
        shape = (self.config.per_rank_seq, self.config.hidden_size)
        return TensorSpec(name, shape, slot, self.config.dtype_size, tensor_type)

    def make_received(self, name: str, slot: int, width: int) -> TensorSpec:
        shape = (self.config.per_rank_seq, width)
        return TensorSpec(name, shape, slot, self.config.dtype_size, tensor_type=1, is_dynamic=True)

    def make_weight(self, name: str, slot: int, rows: int, columns: int) -> TensorSpec:
        shape = (self.config.single_rank_expert_num, rows, columns)
        return TensorSpec(name, shape, slot, self.config.dtype_size, tensor_type=1)

    def make_put(
        self, kind: AllToAllType, rows: TensorSpec, out: TensorSpec, tables: tuple[int, int, int]
    ) -> OperatorNode:
        name, shape = kind.value, (self.config.all_expert_num,)
        dispatches = kind is AllToAllType.DISPATCH
        split = self.config.dispatch_split if dispatches else self.config.combine_split
        inputs = [
            TensorSpec(f"{name}_target_offset", shape, tables[0], dtype_size=8),
            rows,
            TensorSpec(f"{name}_source_offset", shape, tables[1], dtype_size=8),
            TensorSpec(f"{name}_size", shape, tables[2], dtype_size=4),
        ]
        return OperatorNode(
            name,
            OpType.ALLTOALL,
            inputs,
            [out],
            split_value=split,
            split_spec=SplitSpec(
                None if dispatches else [(1, 0)],
                lambda tsv: tsv.all_expert_num * ceil_divide(tsv.per_expert_seq_to_other, split),
            ),
            fill_config=AllToAllFillConfig(kind),
        )

    def make_matmul(
        self, name: str, left: TensorSpec, right: TensorSpec, out: TensorSpec, group_list: int, tiling: int
    ) -> OperatorNode:
        groups = TensorSpec("group_list", (self.config.single_rank_expert_num,), group_list, dtype_size=8)
        # A weight gradient's left operand comes from the forward pass, so only its right one is split.
        split_input = 1 if left.transpose else 0
        return OperatorNode(
            name,
            OpType.GMM,
            [left, right, groups],
            [out],
            split_value=self.config.gmm_split,
            split_spec=SplitSpec(
                [(split_input, 0)], lambda tsv: tsv.single_rank_expert_num * self.config.num_cube_cores
            ),
            fill_config=GmmFillConfig(),
            tiling_position=tiling,
        )

    def make_swiglu(
        self, op_type: OpType, inputs: list[TensorSpec], out: TensorSpec, tiling: int
    ) -> OperatorNode:
        split = self.config.swiglu_split
        return OperatorNode(
            op_type.value,
            op_type,
            inputs,
            [out],
            split_value=split,
            split_spec=SplitSpec(
                [(0, 0)], lambda tsv: tsv.single_rank_expert_num * ceil_divide(tsv.per_expert_seq, split)
            ),
            fill_config=SwiGLUFillConfig(self.clamp_limit),
            tiling_position=tiling,
        )
