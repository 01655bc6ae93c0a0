"""Tiny MoE models from transformers. Only the ranks import that library."""

import torch

from tests.support.torch_ranks import TORCH_MODULES
from tests.torch.experts.models import gather_tensor

TRANSFORMERS_MODULES = (
    *TORCH_MODULES,
    "transformers.trainer",
    "transformers.models.mixtral.modeling_mixtral",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
)


def create_model(family, seed=0):
    """`family` is "Qwen3Moe" or "Mixtral"."""
    import transformers

    sizes = (
        {"num_local_experts": 4} if family == "Mixtral" else {"num_experts": 4, "moe_intermediate_size": 8}
    )
    config = getattr(transformers, f"{family}Config")(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts_per_tok=2,
        initializer_range=0.2,
        **sizes,
    )
    torch.manual_seed(seed)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def gather_weights(model):
    return {name: gather_tensor(parameter) for name, parameter in model.named_parameters()}
