"""Makes `transformers.Trainer`, which writes checkpoints on one rank, save the experts of all ranks.

Resuming needs no counterpart: the experts and their optimizer state accept full tensors.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat.trainer import wrap_trainer_methods
from .._groups import is_dtensor
from .clipping import clip_grad_norm_
from .parameters import ExpertParameters, find_experts, is_expert_tensor


def extend_trainer() -> None:
    """Has no effect until the program imports `Trainer`, and none on models without `MoEExperts`."""
    wrap_trainer_methods(
        save_model=_save_model, save_optimizer=_save_optimizer, clip_gradients=_clip_gradients
    )


def _find_unmanaged_experts(trainer: Any) -> list[ExpertParameters]:
    """With `fsdp=`, `Trainer` saves through torch.distributed.checkpoint, which handles DTensors."""
    return [] if trainer.is_fsdp_enabled else find_experts(trainer.model)


def _gather(trainer: Any, experts: ExpertParameters, tensor: Tensor) -> Tensor:
    """Returns all experts in host memory on the ranks that write files, and `tensor` on the others."""
    full = tensor.detach().full_tensor() if is_dtensor(tensor) else experts._sharding.all_gather(tensor)  # type: ignore[attr-defined]
    return full.to("cpu", copy=True) if trainer.args.should_save else tensor


def _replace_entries(tensors: dict[str, Tensor], _: Any, state: dict[str, Any], prefix: str, __: Any) -> None:
    state.update({prefix + name: tensor for name, tensor in tensors.items()})


def _save_model(method: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    found = _find_unmanaged_experts(trainer)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False) if found else None
    with contextlib.ExitStack() as stack:
        if save_pretrained := getattr(model, "save_pretrained", None):
            # By default it renames keys (Mixtral's `mlp`, for one), which Trainer then skips when it resumes.
            vars(model)["save_pretrained"] = functools.partial(save_pretrained, save_original_format=False)
            stack.callback(vars(model).pop, "save_pretrained")
        for experts in found:
            full = {name: _gather(trainer, experts, weight) for name, weight in experts.named_parameters()}
            hook = functools.partial(_replace_entries, full)
            stack.enter_context(experts.register_state_dict_post_hook(hook))  # type: ignore[no-untyped-call]
        return method(trainer, *args, **kwargs)


def _save_optimizer(method: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for experts in _find_unmanaged_experts(trainer):
            experts._convert_optimizer_state(trainer.optimizer.state)
            for parameter in experts.parameters():
                state = trainer.optimizer.state.get(parameter, {})
                shards = {key: value for key, value in state.items() if is_expert_tensor(value)}
                stack.callback(state.update, shards)
                state.update({key: _gather(trainer, experts, shard) for key, shard in shards.items()})
        return method(trainer, *args, **kwargs)


def _clip_gradients(method: Callable[..., Any], trainer: Any, model: Any) -> Any:
    """`Trainer` itself would take the weights of experts on a `Communicator` for replicas."""
    if not _find_unmanaged_experts(trainer):
        return method(trainer, model)
    trainer.accelerator.unscale_gradients()
    return clip_grad_norm_(model, trainer.args.max_grad_norm)
