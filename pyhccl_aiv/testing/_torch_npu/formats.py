"""torch_npu's storage formats. The stub records a format, and does not rearrange the data."""

import torch

_ND_FORMAT = 2


def get_npu_format(tensor: torch.Tensor) -> int:
    """Returns the `aclFormat` of the tensor's storage: ND (2), unless `npu_format_cast` chose another."""
    if tensor.device.type != "npu":
        raise RuntimeError(f"expected an NPU tensor, not one on {tensor.device}")
    return getattr(tensor.untyped_storage(), "_npu_format", _ND_FORMAT)


def npu_format_cast(tensor: torch.Tensor, acl_format: int) -> torch.Tensor:
    """Returns `tensor` if it has `acl_format`, and otherwise a copy that does."""
    if get_npu_format(tensor) == acl_format:
        return tensor
    result = tensor.clone()
    vars(result.untyped_storage())["_npu_format"] = int(acl_format)
    return result
