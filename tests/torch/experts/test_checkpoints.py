"""Saving and loading `MoEExperts` and their optimizer state."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from pyhccl_aiv.torch import MoEExperts
from tests.support.torch_ranks import run_torch_ranks
from tests.torch.experts.models import (
    Model,
    assert_same_outputs,
    assert_same_weights,
    create_optimizer,
    create_tokens,
    get_local,
    train,
    train_reference,
)


def create_ddp_model(seed):
    return DistributedDataParallel(Model(seed=seed))


def create_fsdp_model(seed):
    """Two shards of the experts, which FSDP2 shards further if there are more than two ranks."""
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "ep"))
    model = Model(mesh["ep"], seed)
    for block in model:
        fully_shard(block.experts, mesh=mesh["dp"])
    return fully_shard(model, mesh=init_device_mesh("cpu", [size]))


def serialize(state):
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def deserialize(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def get_from_rank_0(value):
    dist.broadcast_object_list(values := [value], 0)
    return values[0]


@pytest.mark.parametrize("backend", ["aiv", "gloo"])
def test_distributed_checkpoint_resumes_at_other_world_sizes(backend, tmp_path):
    sizes = [4, 2, 4]

    def run_step(step):
        for index, create_model in enumerate([create_ddp_model, create_fsdp_model]):
            model = create_model(seed=step)
            optimizer = create_optimizer(model)
            if step:  # From the checkpoint of the other kind of model.
                state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
                dcp.load(state, checkpoint_id=tmp_path / f"{step - 1}-{1 - index}")
                set_state_dict(
                    model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
                )
            train(model, optimizer, [step])
            assert_same_weights(model, train_reference(sizes[: step + 1])[0])
            state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=tmp_path / f"{step}-{index}")

    for step, size in enumerate(sizes):
        run_torch_ranks(lambda rank, size, step=step: run_step(step), "a" * size, backend=backend)


def test_full_and_per_rank_state_dicts_load():
    def body(rank, size):
        reference = Model("dense")
        expert_rank = {"world": rank, "pairs": rank % 2}
        for kind, create_model in [
            ("world", lambda: Model(seed=1)),
            ("world", lambda: Model(dist.group.WORLD.communicator, seed=1)),
            ("pairs", lambda: create_fsdp_model(seed=1).requires_grad_(False)),
        ]:
            # Release 0.1 saved a rank's experts as plain tensors.
            shard_count = size if kind == "world" else 2
            for block, dense in zip(model := create_model(), reference, strict=True):
                plain = OrderedDict(
                    (name, weight.chunk(shard_count)[expert_rank[kind]].clone())
                    for name, weight in dense.experts.state_dict().items()
                )
                block.experts.load_state_dict(deserialize(serialize(plain)))
            if kind == "world":
                model.load_state_dict(
                    {k: v for k, v in reference.state_dict().items() if "router" in k}, False
                )
                assert_same_outputs(model, reference, rank)
                (restored := create_model()).load_state_dict(deserialize(serialize(model.state_dict())))
                assert_same_outputs(restored, reference, rank)
                (restored := create_model()).load_state_dict(reference.state_dict(), assign=True)
                assert_same_outputs(restored, reference, rank)
            else:
                assert_same_weights(model[1].experts, reference[1].experts)

        options = StateDictOptions(full_state_dict=True)
        full = get_model_state_dict(create_fsdp_model(seed=0), options=options)
        torch.testing.assert_close(full, dict(reference.state_dict()))
        set_model_state_dict(model := create_fsdp_model(seed=1), full, options=options)
        assert_same_weights(model, reference)

        # The optimizer state of release 0.1 holds plain shards too.
        model = create_ddp_model(seed=0)
        train(model, optimizer := create_optimizer(model), [0])
        state = copy.deepcopy(optimizer.state_dict())
        for entry in state["state"].values():
            entry["momentum_buffer"] = get_local(entry["momentum_buffer"])
        (optimizer := create_optimizer(model)).load_state_dict(deserialize(serialize(state)))
        for parameter, entry in optimizer.state.items():  # So that it can be saved again before a step.
            assert entry["momentum_buffer"].shape == parameter.shape
        train(model, optimizer, [1])
        assert_same_weights(model, train_reference([size] * 2)[0])

    run_torch_ranks(body, "aaaa")


def test_state_of_one_rank_is_rejected(tmp_path):
    def body(rank, size):
        model = create_ddp_model(seed=0)
        train(model, optimizer := create_optimizer(model), [0])
        model_state, optimizer_state = deserialize(
            get_from_rank_0(serialize([model.state_dict(), optimizer.state_dict()]))
        )
        wide_model = Model().double()
        if rank == 1:
            with pytest.raises(
                RuntimeError, match=r"0\.experts\.w_up is a DTensor that holds only shard 0 of 2"
            ):
                model.load_state_dict(model_state)
            for target in (optimizer, create_optimizer(wide_model)):  # The second one casts the state.
                with pytest.raises(ValueError, match=r"buffer of w_up is a DTensor that holds only shard 0"):
                    target.load_state_dict(optimizer_state)
        with pytest.raises(RuntimeError, match="w_up has 3 experts: expected all 8, or the 4 of this rank"):
            model.module[0].experts.load_state_dict({"w_up": torch.ones(3, 6, 6)}, strict=False)

        on_communicator = Model(dist.group.WORLD.communicator)
        for save in (dcp.save, lambda *args, **options: dcp.async_save(*args, **options).result()):
            with pytest.raises(BaseException, match=r"would save only one rank's 0\.experts\.w_up"):
                save(on_communicator.state_dict(), checkpoint_id=tmp_path)
        with pytest.raises(RuntimeError, match=r"would return only this rank's 0\.experts\.w_up"):
            get_model_state_dict(on_communicator, options=StateDictOptions(full_state_dict=True))
        plain_state = deserialize(get_from_rank_0(serialize(on_communicator.state_dict())))
        for model in (on_communicator, Model()):
            model.load_state_dict(plain_state)
            with pytest.raises(RuntimeError, match="ranks 0 and 1 have loaded the same experts"):
                model(create_tokens(rank))

        upcycled = MoEExperts(2, 1, 4)
        upcycled.load_state_dict({"w_up": torch.ones(2, 2, 2), "w_down": torch.ones(2, 1, 2)})
        assert upcycled(torch.ones(1, 2), torch.tensor([[3]]), torch.ones(1, 1)).all()

    run_torch_ranks(body)
