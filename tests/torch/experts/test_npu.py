"""`MoEExperts` and `TokenSwitchAIV` on the NPU tensors of the torch_npu stub. No real NPU has run them."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from pyhccl_aiv.torch import MoEExperts, TokenSwitchAIV, clip_grad_norm_
from tests.torch.experts.models import (
    MAX_NORM,
    Model,
    assert_clamp_gradient,
    assert_matches_reference,
    create_optimizer,
    create_tokens,
    get_local,
    train_reference,
)


@pytest.mark.ranks(2, runtime="cann")
def test_experts_on_npu_match_reference(comm, npu_stub):
    torch.npu.set_device(comm.rank)
    assert_matches_reference(comm, [9, 0], device="npu")
    assert_matches_reference(comm, [5, 7], clamp_limit=0.75, device="npu")
    assert_matches_reference(comm, [5, 7], torch.bfloat16, device="npu")
    identity = torch.eye(2).expand(2, 2, 2)
    module = MoEExperts.from_weights(identity, torch.ones(2, 1, 2), comm, clamp_limit=1).to("npu")
    assert_clamp_gradient(module, "npu")

    x, weights = torch.ones(2, 3, 2, dtype=torch.float16, device="npu"), torch.ones(6, 1, device="npu")
    y = module(x, torch.ones(2, 3, 1, dtype=torch.int64, device="npu"), weights)
    assert_close(y.cpu(), torch.ones_like(x.cpu()).sigmoid())
    with pytest.raises(ValueError, match="99"):
        module(x, torch.full((6, 1), 99 * comm.rank, device="npu"), weights)

    switch = TokenSwitchAIV(comm, 2, 12)
    routing = switch.create_routing(torch.tensor([[0, 1]] * 6, device="npu"), layout="flat")
    tokens = torch.randn(6, 2).to("npu").requires_grad_()
    combined = switch.combine(routing, switch.dispatch(routing, tokens, weights.expand(6, 2), 12)[0])
    combined.sum().backward()
    assert_close(
        [combined.detach().cpu(), tokens.grad.cpu()], [2 * tokens.detach().cpu(), torch.full((6, 2), 2.0)]
    )


@pytest.mark.ranks(2, runtime="cann")
def test_ddp_on_npu_matches_one_process(comm, npu_stub):
    torch.npu.set_device(comm.rank)
    dist.init_process_group("aiv")
    model = DistributedDataParallel(Model(dist.init_device_mesh("npu", [2])).to("npu"))
    optimizer = create_optimizer(model)
    model(create_tokens(comm.rank).to("npu")).square().mean().backward()
    norm = clip_grad_norm_(model, MAX_NORM)
    optimizer.step()
    reference, norms = train_reference([2])
    assert norm.item() == pytest.approx(norms[0], rel=1e-4)
    assert_close(get_local(model.module[0].experts.w_up).cpu(), reference[0].experts.w_up.chunk(2)[comm.rank])
    dist.destroy_process_group()
