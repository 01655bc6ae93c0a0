"""Contiguous 1-D buffers for c10d's tensors, whose ranks must agree on the element count but not the shape.

A buffer is outside autograd, and writing it leaves the tensor's version counter unchanged, as on Gloo.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .transport import Epilogue

CPU = torch.device("cpu")


def get_input_buffer(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns the elements of `tensor` on `device`: a view if possible, or else a copy."""
    view = _get_flat_view(tensor, device)
    return _copy_to_buffer(tensor, device) if view is None else view


def get_output_buffer(tensor: Tensor, device: torch.device) -> tuple[Tensor, Epilogue | None]:
    """As `get_input_buffer`, with the function that copies the buffer back if it is not a view."""
    view = _get_flat_view(tensor, device)
    if view is not None:
        return view, None
    epilogue = create_unpacker([tensor])
    return _copy_to_buffer(tensor, device), epilogue


def pack_inputs(tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a new buffer with the elements of `tensors`, which all have `dtype`."""
    if not tensors:
        return torch.empty(0, dtype=dtype, device=device)
    return torch.cat([get_input_buffer(tensor, device) for tensor in tensors])


def allocate_output_buffer(
    tensors: Sequence[Tensor], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Epilogue]:
    """Returns an uninitialized buffer for all of `tensors`, and the function that copies it to them."""
    epilogue = create_unpacker(tensors)
    return torch.empty(sum(count_elements(tensors)), dtype=dtype, device=device), epilogue


def list_tensors(values: Sequence[object]) -> list[Tensor]:
    """Returns the tensors among `values`, and in their nested lists."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list):
            tensors += list_tensors(value)
    return tensors


def count_elements(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def create_unpacker(tensors: Sequence[Tensor]) -> Epilogue:
    """Returns a function that copies consecutive ranges of a buffer to `tensors`."""
    outputs = [_get_writable_alias(tensor) for tensor in tensors]

    def unpack(buffer: Tensor) -> None:
        with torch.inference_mode():  # The tensors may have been created in that mode, on another thread.
            for output, chunk in zip(outputs, buffer.split_with_sizes(count_elements(outputs)), strict=True):
                output.copy_(chunk if output.dim() == 1 else chunk.view_as(output))

    return unpack


def create_replicator(tensor_lists: Sequence[Sequence[Tensor]]) -> Epilogue:
    """Returns a function that unpacks the same buffer to each list of tensors."""
    unpackers = [create_unpacker(tensors) for tensors in tensor_lists]

    def replicate(buffer: Tensor) -> None:
        for unpack in unpackers:
            unpack(buffer)

    return replicate


def view_as_bytes(buffer: Tensor) -> Tensor:
    # A tensor with one element is contiguous with any stride, but `view` needs a stride of 1.
    return buffer.as_strided(buffer.shape, (1,)).view(torch.uint8)


def _get_flat_view(tensor: Tensor, device: torch.device) -> Tensor | None:
    if tensor.device != device or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    return tensor.data if tensor.dim() == 1 else tensor.data.view(-1)


def _copy_to_buffer(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.data.to(device, copy=True, memory_format=torch.contiguous_format).view(-1)


def _get_writable_alias(tensor: Tensor) -> Tensor:
    if any(length > 1 and stride == 0 for length, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(
            f"an output of shape {list(tensor.shape)} has strides {list(tensor.stride())}, "
            "so several of its elements share memory"
        )
    return tensor.data
