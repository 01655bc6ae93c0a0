"""Mixture of experts: token dispatch and combine, an expert-parallel layer, and the MoE-FFN scheduler."""

from ._dispatch.dispatcher import TokenDispatcher
from ._dispatch.results import DispatchHandle, DispatchResult
from ._dispatch.work import DispatchWork
from ._execution.executor import Executor
from ._execution.layer import Backward, ExpertLayer, Gradients
from ._execution.memory import MemoryNeeds, memory_needs
from ._graphs.ffn import FfnConfig, backward_graph, forward_graph
from ._graphs.graph import ComputeGraph
from ._graphs.nodes import (
    FillConfig,
    OperatorNode,
    OperatorTasks,
    OpType,
    Scope,
    SplitSpec,
    TensorSpec,
    make_tensor_desc,
)
from ._graphs.tasks import (
    AllToAllFillConfig,
    AllToAllType,
    GmmFillConfig,
    SwiGLUFillConfig,
)
from ._graphs.topology import TaskSplitValue
from ._planning import OffsetWrapWarning, Plan, build_runtime_config, plan
from ._records import TASK_DESC, TENSOR_DESC, TaskAiCoreType, TaskType
from ._routing import count_rows
from ._schedules.files import load_image, load_images
from ._schedules.findings import Finding, ScheduleError
from ._schedules.image_layout import IMAGE_BYTES
from ._schedules.image_reader import from_image
from ._schedules.image_writer import to_image
from ._schedules.schedule import DynamicData, Operator, Schedule
from ._schedules.workers import Run, simulate
from ._sharding import Layout, SwiGLUSharding, deinterleave_gate_up, interleave_gate_up, swiglu_sharding
from ._verifier.report import Report, audit, verify
from ._views.timeline import CostModel, Timeline

__all__ = [
    "IMAGE_BYTES",
    "TASK_DESC",
    "TENSOR_DESC",
    "AllToAllFillConfig",
    "AllToAllType",
    "Backward",
    "ComputeGraph",
    "CostModel",
    "DispatchHandle",
    "DispatchResult",
    "DispatchWork",
    "DynamicData",
    "Executor",
    "ExpertLayer",
    "FfnConfig",
    "FillConfig",
    "Finding",
    "GmmFillConfig",
    "Gradients",
    "Layout",
    "MemoryNeeds",
    "OffsetWrapWarning",
    "OpType",
    "Operator",
    "OperatorNode",
    "OperatorTasks",
    "Plan",
    "Report",
    "Run",
    "Schedule",
    "ScheduleError",
    "Scope",
    "SplitSpec",
    "SwiGLUFillConfig",
    "SwiGLUSharding",
    "TaskAiCoreType",
    "TaskSplitValue",
    "TaskType",
    "TensorSpec",
    "Timeline",
    "TokenDispatcher",
    "audit",
    "backward_graph",
    "build_runtime_config",
    "count_rows",
    "deinterleave_gate_up",
    "forward_graph",
    "from_image",
    "interleave_gate_up",
    "load_image",
    "load_images",
    "make_tensor_desc",
    "memory_needs",
    "plan",
    "simulate",
    "swiglu_sharding",
    "to_image",
    "verify",
]
