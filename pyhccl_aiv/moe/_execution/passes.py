"""The executors of a layer's forward and backward passes, and the slots of their tensors."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._dispatch.operands import Array
from .._graphs.ffn import FfnConfig, backward_graph, forward_graph
from .._planning import plan
from .._schedules.schedule import Operator, Schedule
from .executor import Executor

_MIN_BUCKET_TOKENS = 128  # The device's tile size.
_MAX_TILES = 16  # Per rank and expert. Beyond it the tiles grow instead, which bounds the compile time.


class LayerConfig(NamedTuple):
    """The sizes of one rank's part of a layer."""

    rank: int
    size: int
    local_experts: int
    hidden_size: int
    intermediate_size: int
    clamp_limit: float | None


def get_standard_executor(config: LayerConfig, tokens: int, top_k: int, backward: bool) -> Executor:
    """Token counts share a plan up to the next power of two."""
    bucket = max(_MIN_BUCKET_TOKENS, 1 << (tokens - 1).bit_length())
    return _compile_executor(config, bucket, min(max(top_k, 1), config.size * config.local_experts), backward)


def create_custom_executor(config: LayerConfig, schedules: Iterable[Schedule], backward: bool) -> Executor:
    """Rejects schedules whose operators differ from the layer's. Their order and events are not checked."""
    name = "backward_schedules" if backward else "schedules"
    schedules = list(schedules)
    if len(schedules) != config.size:
        raise ValueError(f"{name} has the schedules of {len(schedules)} ranks, not of all {config.size}")
    executor = Executor(schedules, config.rank)
    standard = get_standard_executor(config, 1, 1, backward)
    actual, expected = (
        {"experts on a rank": each.local_experts} | dict(map(_describe_operator, each.operators))
        for each in (executor, standard)
    )
    for key in expected | actual:
        if actual.get(key) != expected.get(key):
            raise ValueError(
                f"{name} do not match this layer's {'backward' if backward else 'forward'} pass: "
                f"for {key} they have {actual.get(key, 'nothing')}, "
                f"and it needs {expected.get(key, 'nothing')}"
            )
    return executor


def map_to_slots(tensors: Mapping[str, Array], backward: bool) -> dict[int, Array]:
    """`tensors` are named as in the standard graph."""
    slots = _get_slots(backward)
    return {slots[name]: array for name, array in tensors.items()}


@functools.lru_cache(maxsize=128)
def _compile_executor(config: LayerConfig, tokens: int, top_k: int, backward: bool) -> Executor:
    split = max(_MIN_BUCKET_TOKENS, tokens // _MAX_TILES)
    standard = plan(
        backward=backward,
        clamp_limit=config.clamp_limit,
        tp=1,
        ep=config.size,
        seq_size=tokens,
        all_expert_num=config.size * config.local_experts,
        top_k=top_k,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        dispatch_split=split,
        swiglu_split=split,
        combine_split=split,
    )
    return Executor(standard, config.rank)


@functools.cache
def _get_slots(backward: bool) -> dict[str, int]:
    graph = (backward_graph if backward else forward_graph)(FfnConfig())
    return {tensor.name: tensor.param_position for op in graph.topological_sort() for tensor in op.operands}


def _describe_operator(op: Operator) -> tuple[str, str]:
    widths = [list(shape[1:]) for shape in op.shapes if shape[1:]]
    clamp = f" and clamp_limit {op.clamp_limit}" if op.is_swiglu else ""
    return f"the {op.kind} of slots {list(op.inputs + op.outputs)}", f"row shapes {widths}{clamp}"
