"""Checks of c10d's arguments. Each message starts with the phrase that c10d's own backends use."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class ArgumentTypeError(TypeError, RuntimeError):
    """A `TypeError` that programs for Gloo or NCCL also catch, as those raise `RuntimeError`."""


class ArgumentValueError(ValueError, RuntimeError):
    """A `ValueError` that programs for Gloo or NCCL also catch, as those raise `RuntimeError`."""


def convert_argument_error(error: TypeError | ValueError) -> RuntimeError:
    error_type = ArgumentTypeError if isinstance(error, TypeError) else ArgumentValueError
    return error_type(*error.args).with_traceback(error.__traceback__)


def validate_device(device: torch.device) -> None:
    if device.type not in ("cpu", "npu"):
        raise TypeError(f"unsupported device type: the backend takes CPU and NPU tensors, not {device}")


def validate_root(root: int, size: int) -> int:
    if not 0 <= root < size:
        raise ValueError(f"invalid root rank: {root}, in a group of {size} ranks")
    return root


def validate_root_tensor(index: int, tensors: Sequence[Tensor]) -> int:
    if not 0 <= index < len(tensors):
        raise ValueError(f"invalid root tensor: index {index}, in a list of {len(tensors)} tensors")
    return index


def validate_not_empty(items: Sequence[object], description: str) -> None:
    if not items:
        raise ValueError(f"the call requires non-empty {description}")


def get_single_element[Item](items: Sequence[Item], description: str) -> Item:
    if len(items) != 1:
        raise ValueError(f"the call requires a single-element {description}, not one of length {len(items)}")
    return items[0]


def validate_list_size(items: Sequence[object], size: int, description: str) -> None:
    if len(items) != size:
        raise ValueError(f"{description} size {len(items)} does not match world size {size}")


def get_root_list(lists: Sequence[list[Tensor]], role: str, is_root: bool, size: int) -> list[Tensor]:
    """Returns the root's tensor for each rank in a gather or scatter, and an empty list on other ranks."""
    if not is_root:
        if any(lists):
            raise ValueError(f"the call requires empty {role} on non-root ranks")
        return []
    tensors = get_single_element(lists, f"{role} list")
    if len(tensors) != size:
        raise ValueError(
            f"Incorrect {role} list size {len(tensors)}. {role.title()} list size should be {size}, "
            "one tensor for each rank"
        )
    return tensors


def validate_tensors(tensors: Sequence[Tensor], reference: Tensor, description: str) -> None:
    """Checks that `tensors` are dense, and have the dtype and device of `reference`."""
    validate_properties(tensors, reference, description)
    validate_dense(reference)


def validate_dense(tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise TypeError(f"unsupported layout {tensor.layout}: only all_reduce takes sparse COO tensors")


def validate_properties(tensors: Sequence[Tensor], reference: Tensor, description: str) -> None:
    """Checks that `tensors` have the layout, dtype and device of `reference`."""
    for index, tensor in enumerate(tensors):
        if tensor.layout != reference.layout:
            raise TypeError(
                f"invalid tensor layout at index {index} of {description}: "
                f"expected {reference.layout}, got {tensor.layout}"
            )
        if tensor.dtype != reference.dtype:
            raise TypeError(
                f"invalid tensor type at index {index} of {description}: "
                f"expected dtype {reference.dtype}, got {tensor.dtype}. "
                "Input and output tensors must all have the same type"
            )
        if tensor.device != reference.device:
            raise ValueError(
                f"invalid tensor device at index {index} of {description}: "
                f"expected {reference.device}, got {tensor.device}"
            )


def validate_shapes(tensors: Sequence[Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise ValueError(
                f"invalid tensor size at index {index}: "
                f"expected shape {list(tensors[0].shape)}, got {list(tensor.shape)}"
            )


def validate_element_count(tensor: Tensor, expected: int, description: str) -> None:
    if tensor.numel() != expected:
        raise ValueError(
            f"invalid tensor size: {description} has {tensor.numel()} elements, expected {expected}"
        )


def convert_split_sizes(name: str, tensor: Tensor, split_sizes: Sequence[int], size: int) -> list[int]:
    """Returns the element count for each rank, from `all_to_all_single`'s row counts, which may be empty."""
    row_count, *row_shape = tensor.shape or (1,)
    if not split_sizes:
        if row_count % size:
            raise ValueError(f"{name} has {row_count} rows, which is not divisible by the {size} ranks")
        return [tensor.numel() // size] * size
    validate_list_size(split_sizes, size, f"{name}_split_sizes list")
    if min(split_sizes) < 0:
        raise ValueError(f"{name}_split_sizes must not be negative, but are {list(split_sizes)}")
    if sum(split_sizes) != row_count:
        raise ValueError(f"{name}_split_sizes add up to {sum(split_sizes)}, but {name} has {row_count} rows")
    row_length = math.prod(row_shape)
    return [count * row_length for count in split_sizes]
