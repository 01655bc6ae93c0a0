"""Registers the Python functions that the native collectives call."""

from typing import Any

from .._native import communicator as _native
from . import arrays, dtypes, host_reduction, npu_tensors, tensors


def _prepare_gradient(*arguments: Any) -> object:
    from .autograd import prepare_gradient  # It imports PyTorch.

    return prepare_gradient(*arguments)


def register_callbacks() -> None:
    """Must run before the first communicator is created."""
    _native.register_callbacks(
        create_operand=arrays.create_operand,
        describe_dtype=dtypes.describe_dtype,
        find_dlpack_dtype=dtypes.find_dlpack_dtype,
        find_exchange_api=tensors.find_exchange_api,
        get_autograd_api=tensors.get_autograd_api,
        is_npu_capturing=npu_tensors.is_npu_capturing,
        may_overlap=arrays.may_overlap,
        prepare_gradient=_prepare_gradient,
        reduce_arrays=host_reduction.reduce_arrays,
    )
