"""`TokenDispatcher` on NPU tensors, with the torch_npu stub on the strict mock."""

import pytest


@pytest.mark.ranks(2, runtime="cann", timeout=120)
def test_results_gradients_and_errors_on_npu_tensors(comm, npu_stub, tmp_path):
    import torch
    import torch.distributed as dist
    import torch_npu  # noqa: F401

    import pyhccl_aiv.torch  # noqa: F401
    from pyhccl_aiv import moe
    from tests.moe import dispatch_tensor_checks as checks

    torch.npu.set_device(comm.rank)
    checks.run_checks(comm, comm.rank, comm.size, "npu")

    x = torch.ones(3, 4).to("npu" if comm.rank else "cpu")
    with pytest.raises(ValueError, match=r"device=cpu.*rank 1.*device=npu"):
        moe.TokenDispatcher(comm, 2).dispatch(x, [[0]] * 3)

    # Gloo has no NPU support, so the rows are staged through the host.
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=comm.size, rank=comm.rank)
    for group in (dist.group.WORLD, dist.new_group(backend="aiv")):
        checks.check_gradients(group, comm.rank, "npu", [4, 7])
    dist.destroy_process_group()
