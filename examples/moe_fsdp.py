"""Trains a small MoE language model under FSDP2 with expert parallelism, and resumes at another world size.

    pyhccl-aiv run -n 4 examples/moe_fsdp.py checkpoint            # Steps 0 to 7. Saves before step 4.
    pyhccl-aiv run -n 2 examples/moe_fsdp.py checkpoint --resume   # Steps 4 to 7, with the same losses.

It also runs under torchrun, and with `--backend gloo`.
"""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from pyhccl_aiv.torch import MoEExperts, clip_grad_norm_

VOCABULARY_SIZE, HIDDEN_SIZE, EXPERT_COUNT, TOP_K = 32, 32, 8, 2
EXPERT_PARALLEL_SIZE = 2
BATCH_SIZE, STEP_COUNT, CHECKPOINT_STEP = 256, 8, 4


class Block(nn.Module):
    """A residual MoE layer."""

    def __init__(self, expert_mesh: DeviceMesh) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(HIDDEN_SIZE)
        self.router = nn.Linear(HIDDEN_SIZE, EXPERT_COUNT, bias=False)
        self.experts = MoEExperts(HIDDEN_SIZE, 2 * HIDDEN_SIZE, EXPERT_COUNT, expert_mesh)

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns [tokens, HIDDEN_SIZE]."""
        normalized = self.norm(x)
        weights, expert_ids = self.router(normalized).softmax(-1).topk(TOP_K)
        return x + self.experts(normalized, expert_ids, weights)


def create_model() -> nn.Module:
    """Shards the experts over "ep" and then over their replicas, and all other parameters over all ranks."""
    world_size = dist.get_world_size()
    dense_mesh = init_device_mesh("cpu", (world_size,))
    mesh_shape = (world_size // EXPERT_PARALLEL_SIZE, EXPERT_PARALLEL_SIZE)
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("dp", "ep"))

    torch.manual_seed(0)
    blocks = [Block(mesh["ep"]) for _ in range(2)]
    embedding, head = nn.Embedding(VOCABULARY_SIZE, HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, VOCABULARY_SIZE)
    for block in blocks:
        fully_shard(block.experts, mesh=mesh["dp"])
        fully_shard(block, mesh=dense_mesh)
    return fully_shard(nn.Sequential(embedding, *blocks, head), mesh=dense_mesh)


def create_batch(step: int) -> tuple[Tensor, Tensor]:
    """Returns this rank's tokens and their labels. The global batch does not depend on the world size."""
    batch = torch.randint(VOCABULARY_SIZE, (BATCH_SIZE,), generator=torch.Generator().manual_seed(step))
    tokens = batch.chunk(dist.get_world_size())[dist.get_rank()]
    return tokens, (5 * tokens + 3) % VOCABULARY_SIZE


def get_checkpoint_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    """Returns the keyword arguments of `set_state_dict`."""
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model_state_dict": model_state, "optim_state_dict": optimizer_state}


def main() -> None:
    """Prints the loss of each step on rank 0."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint_directory")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--backend", default="aiv")
    arguments = parser.parse_args()

    dist.init_process_group(arguments.backend)
    model = create_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    if arguments.resume:
        state = get_checkpoint_state(model, optimizer)
        dcp.load(state, checkpoint_id=arguments.checkpoint_directory)
        set_state_dict(model, optimizer, **state)

    for step in range(CHECKPOINT_STEP if arguments.resume else 0, STEP_COUNT):
        if step == CHECKPOINT_STEP and not arguments.resume:
            dcp.save(get_checkpoint_state(model, optimizer), checkpoint_id=arguments.checkpoint_directory)
        tokens, labels = create_batch(step)
        loss = nn.functional.cross_entropy(model(tokens), labels)
        loss.backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

        mean_loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean_loss)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean_loss:.5f} on {dist.get_world_size()} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
