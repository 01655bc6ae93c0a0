"""An unmodified `transformers.Trainer` with `MoEExperts`. It covers each name in `_compat/trainer.py`."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.testing import assert_close

from pyhccl_aiv.torch import MoEExperts
from tests.support.torch_ranks import run_torch_ranks
from tests.torch.experts.transformers_models import TRANSFORMERS_MODULES, create_model, gather_weights

BATCH_SIZE = 4


def create_trainer(directory, seed=0, group=None, is_sharded=True):
    from transformers import Trainer, TrainingArguments

    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    model = create_model("Mixtral", seed)  # transformers renames its keys when it saves.
    for layer in model.model.layers if is_sharded else ():
        dense = layer.mlp.experts
        layer.mlp.experts = MoEExperts.from_weights(dense.gate_up_proj.mT, dense.down_proj.mT, group)
    tokens = torch.randint(32, (4 * BATCH_SIZE, 6), generator=torch.Generator().manual_seed(0))
    arguments = TrainingArguments(
        directory,
        use_cpu=True,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=BATCH_SIZE // size,
        learning_rate=1e-2,
        adam_epsilon=1e-3,  # Large enough that a wrong scale of the gradients shows in the weights.
        max_grad_norm=0.5,
        disable_tqdm=True,
    )
    return Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])


def test_trainer_saves_all_experts_and_resumes_at_any_world_size(tmp_path):
    def train_and_resume(rank, size):
        trainer = create_trainer(tmp_path / "first")
        trainer.train()
        trainer.save_model(tmp_path / "final")
        resumed = create_trainer(tmp_path / "second", seed=1)
        resumed.train(resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-2"))
        assert_close(gather_weights(resumed.model), gather_weights(trainer.model), rtol=0, atol=1e-6)

        on_communicator = create_trainer(tmp_path / "third", group=dist.group.WORLD.communicator)
        with pytest.raises(RuntimeError, match="create it on a process group"):
            on_communicator.train()
        MoEExperts.exclude_from_ddp(on_communicator.model)
        with pytest.raises(RuntimeError, match="divide w_up"):
            on_communicator.train()
        return gather_weights(trainer.model)

    def compare_with_one_process(rank, size):
        reference = create_trainer(tmp_path / "reference", is_sharded=False)
        reference.train()
        resumed = create_trainer(tmp_path / "fourth", seed=1)
        resumed.train(resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-2"))
        assert_close(gather_weights(resumed.model), weights, rtol=0, atol=1e-5)
        for name, expected in gather_weights(reference.model).items():
            key = name.replace("gate_up_proj", "w_up").replace("down_proj", "w_down")
            assert_close(weights[key], expected if key == name else expected.mT, rtol=0, atol=1e-5)

    weights = run_torch_ranks(train_and_resume, preload=TRANSFORMERS_MODULES)[0]
    run_torch_ranks(compare_with_one_process, "a", preload=TRANSFORMERS_MODULES)
    saved = load_file(tmp_path / "final" / "model.safetensors")
    name = "model.layers.0.mlp.experts.w_up"
    assert torch.equal(saved[name], weights[name])
