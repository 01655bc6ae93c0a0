"""A stub of torch_npu: PyTorch's PrivateUse1 device, implemented in Python on the mock ACL runtime.

registration  registers the device, its kernels and its module with PyTorch
patches       replaces the Python methods of PyTorch that would need a native backend
npu           the module `torch.npu`
operators     runs any operator with PyTorch's CPU kernel, in stream order
formats       torch_npu's storage formats
graphs        capture and replay
memory        the caching allocator, and tensors over its blocks
streams       devices, task queues, streams and events
acl           the mock's C functions
"""

# This can autoload the stub, which must find its submodules either complete or not yet started.
import torch  # noqa: F401
