"""PyTorch's `TokenSwitch` interface, which is in a private module that older releases lack."""

import torch

try:
    from torch.distributed._token_switch import Routing, TokenSwitch
except ImportError:
    Routing = None  # type: ignore[assignment,misc]

    class TokenSwitch:  # type: ignore[no-redef]
        """Lets the subclass be defined, but not instantiated."""

        def __init__(self) -> None:
            raise ImportError(f"PyTorch {torch.__version__} has no TokenSwitch: install 2.16 or later")


__all__ = ["Routing", "TokenSwitch"]
