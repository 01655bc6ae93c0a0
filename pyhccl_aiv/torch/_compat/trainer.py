"""The methods of `transformers.Trainer` that assume replicated parameters. Two of them are private."""

import sys

from .wrapping import Wrapper, wrap_function


def wrap_trainer_methods(*, save_model: Wrapper, save_optimizer: Wrapper, clip_gradients: Wrapper) -> None:
    """Wraps three methods of `Trainer`, once, if the program has imported it.

    Callbacks cannot do this: none runs on all ranks directly before a save.
    """
    trainer_class = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    wrappers = {
        "save_model": save_model,
        "_save_optimizer_and_scheduler": save_optimizer,
        "_clip_grad_norm": clip_gradients,
    }
    for name, wrapper in wrappers.items():
        if hasattr(trainer_class, name):  # transformers 4 clips inside its training loop.
            wrap_function(trainer_class, name, wrapper)
